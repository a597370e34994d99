#!/usr/bin/env bash
# The harness of `targets`, `sweep` and `rdma`. It interleaves the runs of a row's candidates,
# and records their results for `report`. Each script is called as
#
#   SCRIPT BUILD_DIRECTORY [PATTERN]
#
# PATTERN, a regular expression, picks rows by their titles. The other rows keep the figures that
# they have in BUILD_DIRECTORY/bench/SCRIPT.tsv, so a pattern that picks none only prints the report.
# Beside it, SCRIPT.log has what candidates print on standard error, and SCRIPT.manual.md has the
# tables in the form of docs/performance.md.
#
#   RUNS                  rounds of each row
#   BENCH_BATCH_SECONDS   the minimum duration of a batch, of which each figure takes about a dozen
#   TIMEOUT_SECONDS       the timeout of one run
#   ONLY                  a regular expression that picks peers by name; "^$" picks none
set -euo pipefail

script_directory=$(realpath "${BASH_SOURCE[0]%/*}")
if (($# < 1 || $# > 2)) || [[ ! -x $1/trunkline ]]; then
  sed -sn '2,/^[^#]/s/^# \{0,1\}//p' "$0" "${BASH_SOURCE[0]}" >&2
  exit 2
fi
[[ ${RUNS-1} =~ ^[1-9][0-9]*$ ]] || { echo "RUNS is '$RUNS', not a count" >&2 && exit 2; }
build_directory=$(realpath "$1") row_pattern=${2-} row_index=0
[[ '' =~ $row_pattern ]] || (($? == 1)) || { echo "'$row_pattern' is not a regular expression" >&2 && exit 2; }
results_file=$build_directory/bench/${0##*/}.tsv log_file=$build_directory/bench/${0##*/}.log
work_directory=$(mktemp -d)
trap 'stop_lab; rm -r "$work_directory"' EXIT
"$script_directory/../mpi/compile" "$build_directory/bench" benchmark wavefront
touch "$results_file" && : >"$log_file"
# A full run also drops the rows that no longer exist.
[[ $row_pattern ]] || : >"$results_file"

# Boots the guests, which then run what `measure` leaves in GUESTS_SHARE.
start_lab() {
  [[ ! ${lab_pid-} ]] || return 0
  : >"$work_directory/lab"
  "$script_directory/../lab/rdma-lab" --nodes 2 --timeout 3600 "$script_directory/guest" "$build_directory" >>"$work_directory/lab" 2>&1 &
  lab_pid=$!
  until GUESTS_SHARE=$(grep -m 1 -oP 'sharing \K.*' "$work_directory/lab"); do
    kill -0 "$lab_pid" 2>/dev/null || { cat "$work_directory/lab" >&2 && exit 1; }
    sleep 0.5
  done
  export GUESTS_SHARE
}

stop_lab() {
  [[ ${lab_pid-} ]] || return 0
  kill "$lab_pid" 2>/dev/null || true
  wait "$lab_pid" || true
  cat "$work_directory/lab" >>"$log_file"
  lab_pid=
}

# run_once METER CANDIDATE... RANKS WORKLOAD...: prints lines of POINT FIGURE UNIT, and then how it
# failed, if it did.
run_once() {
  local status=0
  echo "+ $*" >>"$log_file"
  "$script_directory/measure" "$build_directory" "$@" >"$work_directory/output" 2>>"$log_file" </dev/null || status=$?
  cat "$work_directory/output"
  if ((status == 124)); then
    echo "timed out"
  elif ((status)) || [[ ! -s $work_directory/output ]]; then
    echo failed
  fi
}

# run_candidate ROUND POINT METER CANDIDATE ARGUMENTS: the same lines, or none if it skips this round.
run_candidate() {
  local round=$1 point=$2 candidate=${4#once } command cache_file
  read -ra command <<<"$3 $candidate ${5//@/$point}"
  if [[ $4 == "$candidate" ]]; then
    run_once "${command[@]}"
  elif ((round == 0)); then
    cache_file=$work_directory/once.$(cksum <<<"${command[*]}")
    [[ -e $cache_file ]] || run_once "${command[@]}" >"$cache_file"
    cat "$cache_file"
  fi
}

# run_row TITLE TARGET METER 'RANKS WORKLOAD [ARGUMENT...]' TRUNKLINE [PEER...]
#
# TARGET is as `report` reads it. METER and the candidates are those of `measure`. A candidate after
# the word "once" is slow: it runs in one round, and other rows reuse that run. Set for one row:
#   points='N...'    it is started for each, which replaces @ in the arguments
#   max_peer_point=N the largest point at which peers run
#   unit=UNIT        keeps only the figures in this unit
#   figures='A;B'    reports the meter's points 1 and 2 as the rows "TITLE, A" and "TITLE, B"
run_row() {
  local title=$1 target=$2 meter=$3 arguments=$4 round point candidate role
  row_index=$((row_index + 1))
  [[ $title =~ $row_pattern ]] || return 0
  printf '%4d s  %s\n' "$SECONDS" "$title" >&2
  if [[ $5 == *lab_* ]]; then start_lab; else stop_lab; fi
  for ((round = 0; round < RUNS; round++)); do
    for point in ${points-0}; do
      role=ours
      for candidate in "${@:5}"; do
        if [[ $role != ours ]]; then
          [[ $candidate =~ ${ONLY-} && $point -le ${max_peer_point-$point} ]] || continue
          [[ $candidate != limit\ * ]] || role=limit
        fi
        run_candidate "$round" "$point" "$meter" "$candidate" "$arguments" |
          record_samples "$row_index" "$title" "$target" "$role" "$(get_display_name "$candidate")" "$round"
        role=peer
      done
    done
  done >"$work_directory/row"
  awk -F '\t' 'NR == FNR { is_replaced[$2] } NR == FNR || !($2 in is_replaced)' \
    "$work_directory/row" "$results_file" >"$results_file.new"
  mv "$results_file.new" "$results_file"
  # Its ranks may still be running in the guests.
  if grep -qE '(failed|timed out)$' "$work_directory/row"; then stop_lab; fi
}

get_display_name() {
  local name=${1#once }
  name=${name#delayed }
  case ${name#in_cgroups } in
    native*openmpi?) echo "Open MPI ${name: -1}" ;;
    native*mpich) echo MPICH ;;
    *gloo*) echo Gloo ;;
    *mooncake*) echo Mooncake ;;
    *nixl*) echo NIXL ;;
    ucx* | lab_ucx) echo UCX ;;
    *) name=${name#limit } && echo "${name#lab_}" ;;
  esac
}

# record_samples INDEX TITLE FIELD...: puts its arguments before each line of `run_candidate`. The
# row's point overrides the meter's.
record_samples() {
  local IFS=$'\t'
  awk -v OFS='\t' -v row_index="$1" -v title="$2" -v fields="${*:3}" -v point="$point" -v unit="${unit-}" -v figures="${figures-}" '
    function format_start(figure) { return row_index OFS title (figures ? ", " names[figure] : "") OFS fields }
    BEGIN { figure_count = figures ? split(figures, names, ";") : 1 }
    NF < 3 { for (figure = 1; figure <= figure_count; figure++) print format_start(figure), point, $0 }
    NF == 3 && (unit == "" || $3 == unit) { print format_start($1), point ? point : $1, $2, $3 }'
}

# print_report KIND: prints it, and keeps it beside the figures.
print_report() {
  stop_lab
  "$build_directory/report" "$1" "$results_file" | tee "${results_file%.tsv}.md"
  "$build_directory/report" manual "$results_file" >"${results_file%.tsv}.manual.md"
  printf '\nThis took %d s. The figures are in %s\n' "$SECONDS" "$results_file" >&2
}
