#!/usr/bin/env bash
# The private cluster inside one run of `measure`: its hosts, their services and the MPI launchers.
#
# Each host has its own network namespace, name and /dev/shm, on one bridge with no route out. A
# single host has every CPU. Of several, each has one CPU, which its ranks and its service share.
# shellcheck disable=SC2154 # `measure` sets build_directory and script_directory.

tools=${XDG_CACHE_HOME:-$HOME/.cache}/trunkline/tools
rank_prefix=()
on_host=$script_directory/on-host
mapfile -t allowed_cpus < <(awk -F '[:,]' '/^Cpus_allowed_list/ {
  for (i = 2; i <= NF; i++) { n = split($i, ends, "-"); for (cpu = +ends[1]; cpu <= +ends[n]; cpu++) print cpu } }' /proc/self/status)

# create_hosts COUNT: names them host0, host1 and so on.
create_hosts() {
  local index host IFS=,
  host_count=$1
  mkdir /run/trunkline
  echo "127.0.0.1 localhost" >/run/hosts
  ip link add bridge0 mtu 9000 up type bridge
  for ((index = 0; index < host_count; index++)); do
    host=host$index
    mkdir -p "/run/$host"/{trunkline,shm,tmp}
    if ((host_count > 1)); then
      echo "${allowed_cpus[index % ${#allowed_cpus[@]}]}"
    else
      echo "${allowed_cpus[*]}"
    fi >"/run/$host/cpus"
    ip netns add "$host"
    ip link add "veth$index" mtu 9000 master bridge0 up type veth peer name eth0 mtu 9000 netns "$host"
    ip -n "$host" -batch - <<<"address add 198.18.0.$((index + 1))/24 dev eth0
      link set eth0 up
      link set lo up"
    nsenter --net="/run/netns/$host" sysctl -qw net.ipv4.tcp_congestion_control=reno
    echo "198.18.0.$((index + 1)) $host" >>/run/hosts
  done
  mount --bind /run/hosts /etc/hosts
  [[ ! ${DELAY_MICROSECONDS-} ]] || delay_second_host
}

# Moves host1 to a bridge of its own, which is DELAY_MICROSECONDS away from the other in each direction.
delay_second_host() {
  cc -O2 "$script_directory/delay_link.c" -o /run/delay_link
  read -r < <(exec /run/delay_link "$DELAY_MICROSECONDS")
  ip -batch - <<<"link add bridge1 mtu 9000 up type bridge
    link set veth1 master bridge1
    link set tap0 mtu 9000 master bridge0 up
    link set tap1 mtu 9000 master bridge1 up"
}

# Starts one on each host, with the flags in SERVE_FLAGS.
start_services() {
  local index
  "$build_directory/trunkline" keygen /run/key >/dev/null 2>&1
  export TRUNKLINE_SOCKET=/run/trunkline/trunkline.sock
  for ((index = 0; index < host_count; index++)); do
    read -r < <(CGROUP_NAME=service "$on_host" "host$index" exec "${build_directory@Q}/trunkline" serve \
      --config /dev/null --socket $TRUNKLINE_SOCKET --announce --set key_file=/run/key \
      --set transport=tcp --set log_level=error "${SERVE_FLAGS-}")
  done
}

# launch_mpi openmpi4|openmpi5|mpich RANKS WORKLOAD...: divides the ranks among the hosts in blocks.
# It passes the flags in MPI_FLAGS to the launcher, starts each rank through the command in
# `rank_prefix`, and writes the launch's duration to launch_seconds.
launch_mpi() {
  local library=$1 rank_count=$2 index host_list='' binding=none launcher flags program start
  local is_oversubscribed=$((rank_count > (host_count > 1 ? host_count : ${#allowed_cpus[@]})))
  local -x OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1
  for ((index = 0; index < host_count; index++)); do
    host_list+=${host_list:+,}host$index:$(((rank_count + host_count - 1 - index) / host_count))
  done
  ((host_count > 1 || is_oversubscribed)) || binding=core
  case $library in
    mpich) launcher=("$tools/mpich/bin/mpiexec" -launcher ssh -launcher-exec "$on_host" -hosts "$host_list" -bind-to "$binding") ;;
    openmpi4) launcher=(mpiexec.openmpi --mca plm_rsh_agent "$on_host") ;;
    # Debian's applications are linked with version 4, whose ABI version 5 keeps.
    openmpi5) launcher=("$tools/openmpi/bin/mpiexec" --prtemca plm_ssh_agent "$on_host" -x "LD_LIBRARY_PATH=$tools/openmpi/lib") ;;
  esac
  [[ $library == mpich ]] || launcher+=(--allow-run-as-root --host "$host_list" --oversubscribe --bind-to "$binding"
    --mca mpi_yield_when_idle "$is_oversubscribed")
  read -ra flags <<<"${MPI_FLAGS-}"
  if [[ $3 == /* ]]; then
    program=("${@:3}")
  elif declare -F "prepare_$3" >/dev/null; then
    "prepare_$3" "$library" "$rank_count"
  else
    program=("$build_directory/bench/benchmark-$library" "${@:3}")
  fi
  start=$EPOCHREALTIME
  "$on_host" host0 exec "${launcher[@]@Q}" "${flags[@]@Q}" -n "$rank_count" "${rank_prefix[@]@Q}" "${program[@]@Q}"
  awk "BEGIN { print $EPOCHREALTIME - $start }" >launch_seconds
}
