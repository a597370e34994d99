#!/usr/bin/env bash
# Functions that run services and Open MPI in the lab's two guests. The caller sets `trunkline`,
# and `compiled` to a directory that `compile` has filled.
#
# Run as a command, this file replaces ssh: `guests.sh HOST COMMAND...` leaves the command for
# the second guest, which must be in `serve_commands`.
# shellcheck disable=SC2154

if [[ ${BASH_SOURCE[0]} == "$0" ]]; then
  echo "${*:2}" >"$LAB_SHARE/new" && mv "$LAB_SHARE/new" "$LAB_SHARE/command1.$$"
  exit
fi

guest_shell=$(realpath "${BASH_SOURCE[0]}")
# Reading it times out. That costs an emulated guest far less than starting `sleep`.
exec {empty_pipe}<> <(:)
sleep_briefly() { read -rt 0.3 -u "$empty_pipe" || true; }

wait_at_barrier() {
  : >"$LAB_SHARE/$1.$LAB_NODE"
  until [[ -e $LAB_SHARE/$1.$((1 - LAB_NODE)) ]]; do sleep_briefly; done
}

share_key() {
  ((LAB_NODE)) || { "$trunkline" keygen /run/key >/dev/null 2>&1 && cp /run/key "$LAB_SHARE"; }
  wait_at_barrier keyed
  install -m 600 "$LAB_SHARE/key" /run/cluster.key
  mkdir /run/trunkline
}

# start_service [OPTION...]: its id is then in $!.
start_service() {
  coproc service {
    exec "$trunkline" serve --config /dev/null --socket /run/trunkline/trunkline.sock --announce \
      --set key_file=/run/cluster.key --set transport=rdma --set interfaces=eth0 \
      --set metrics_job_labels=false --set log_level=error "$@"
  }
  read -r <&"${service[0]}"
}

# Starts the commands that appear for this guest in the shared directory, until `finished` does.
serve_commands() {
  local command
  until [[ -e $LAB_SHARE/finished ]]; do
    for command in "$LAB_SHARE/command$LAB_NODE".*; do
      [[ -e $command ]] || continue
      mv "$command" /run/
      bash "/run/${command##*/}" &
    done
    sleep_briefly
  done
}

# launch_open_mpi VERSION RANKS-PER-GUEST ARGUMENT...
launch_open_mpi() {
  local launcher=(mpiexec.openmpi --mca plm_rsh_agent "$guest_shell" --mca oob_tcp_if_include eth0)
  (($1 == 4)) || launcher=("$(realpath "$compiled/mpiexec5")" --prtemca plm_ssh_agent "$guest_shell" --prtemca prte_if_include eth0)
  "${launcher[@]}" --allow-run-as-root --bind-to none --host "$LAB_ADDR:$2,$LAB_PEER:$2" -n $((2 * $2)) "${@:3}"
}

# get_metric PATTERN: the sum of this guest's series that match.
get_metric() {
  exec 3<>/dev/tcp/127.0.0.1/9470
  printf 'GET /metrics HTTP/1.0\r\n\r\n' >&3
  awk -v pattern="^trunkline_$1" '$1 ~ pattern { sum += $2 } END { printf "%.0f", sum }' <&3
}

get_rdma_metric() { get_metric "job_$1_total.*transport=\"rdma\""; }

# Runs a command, and fails unless messages were received over RDMA meanwhile.
expect_rdma_traffic() {
  local initial_count
  initial_count=$(get_rdma_metric received_messages)
  "$@"
  (($(get_rdma_metric received_messages) > initial_count)) || { echo "$* sent no message over RDMA" >&2 && exit 1; }
}

# As `launch_open_mpi`, under `trunkline env`.
launch_over_provider() (
  eval "$("$trunkline" env)"
  expect_rdma_traffic launch_open_mpi "$@"
)

# As `launch_open_mpi`, under `trunkline exec`. The program is the first argument in `compiled`.
launch_under_exec() {
  local index
  for ((index = 1; index < $#; index++)); do [[ ${!index} != "$compiled"/* ]] || break; done
  expect_rdma_traffic launch_open_mpi "${@:1:index-1}" "$trunkline" exec -- "${@:index}"
}
