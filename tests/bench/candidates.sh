#!/usr/bin/env bash
# The candidates that `measure` runs. Each takes RANKS WORKLOAD [ARGUMENT...] after its own arguments.
# shellcheck disable=SC2154 # `measure` sets build_directory and script_directory, and cluster.sh the rest.

# Prefixes that modify a candidate.

regions() { "$@" --buffers region; }
delayed() { DELAY_MICROSECONDS=1000 "$@"; }
without_direct() { SERVE_FLAGS="${SERVE_FLAGS-} --set direct_connections=0" "$@"; }

# The Rust library.

launch_job() { "$build_directory/trunkline" run --transport tcp "$@"; }
one_node() { launch_job -n "$1" --bind -- "$build_directory/trunkline" bench "${@:2}"; }
two_nodes() {
  create_hosts 2
  start_services
  run_job measured "$@"
}

example() { launch_job -n "$1" -- "$build_directory/examples/$2" "${@:3}"; }
many_trunks() { "$build_directory/footprint" "$(($1 / 4))" "$2"; }
many_nodes() { "$build_directory/scale" "$1" "$2"; }
hop() { "$build_directory/hop"; }
resilience() { "$script_directory/shaped" 1gbit "$build_directory/resilience" "$2"; }
first_in_first_out() { resilience "$1" flood-fifo; }

# run_job JOB RANKS WORKLOAD...: divides the ranks among the hosts in blocks.
run_job() {
  local -x TRUNKLINE_JOB=$1 TRUNKLINE_SIZE=$2 TRUNKLINE_ROOT=host0
  local rank command=("$build_directory/trunkline" bench "${@:3}") pid pids=()
  for ((rank = 0; rank < $2; rank++)); do
    TRUNKLINE_RANK=$rank "$on_host" "host$((rank * host_count / $2))" exec "${command[@]@Q}" &
    pids+=($!)
  done
  for pid in "${pids[@]}"; do wait "$pid"; done
}

# busy_jobs HOSTS JOBS WORKLOAD...: all run it at once, and each reports.
busy_jobs() {
  local job pids=()
  create_hosts "$1"
  start_services
  for ((job = 0; job < $2; job++)); do
    run_job "job$job" 2 "${@:3}" &
    pids+=($!)
  done
  for job in "${pids[@]}"; do wait "$job"; done
}

# idle_jobs HOSTS JOBS WORKLOAD...: one runs it, while the others stay connected.
idle_jobs() {
  local job
  create_hosts "$1"
  start_services
  for ((job = 1; job < $2; job++)); do
    read -r < <(run_job "job$job" 2 footprint 'sleep infinity')
  done
  run_job measured 2 "${@:3}"
}

# Unmodified MPI. A workload is one of benchmark.c, one of applications.sh, or a program's absolute path.

# provider HOSTS LIBRARY RANKS WORKLOAD...
provider() {
  create_hosts "$1"
  start_services
  eval "$("$on_host" host0 "${build_directory@Q}/trunkline" env)"
  launch_mpi "${@:2}"
}

# under_exec HOSTS LIBRARY RANKS WORKLOAD...
under_exec() {
  # shellcheck disable=SC2034 # `launch_mpi` reads it.
  local rank_prefix=("$build_directory/trunkline" exec --)
  create_hosts "$1"
  start_services
  launch_mpi "${@:2}"
}

# native HOSTS LIBRARY RANKS WORKLOAD...: the library's shared memory within a host, and its TCP between.
native() {
  create_hosts "$1"
  export OMPI_MCA_pml=ob1 OMPI_MCA_btl=self,vader,tcp OMPI_MCA_osc=^ucx
  export MPIR_CVAR_CH4_NETMOD=ofi FI_PROVIDER=tcp FI_TCP_IFACE=eth0
  launch_mpi "${@:2}"
}

# ucx HOSTS RANKS WORKLOAD...: the same, by Open MPI 5 over UCX.
ucx() {
  create_hosts "$1"
  export OMPI_MCA_pml=ucx OMPI_MCA_pml_ucx_tls=any OMPI_MCA_pml_ucx_devices=any UCX_TLS=self,sm
  (($1 == 1)) || export UCX_TLS=self,sm,tcp UCX_NET_DEVICES=eth0
  launch_mpi openmpi5 "${@:2}"
}

# Python. A library and a workload are those of benchmark.py.

# python_library LIBRARY HOSTS RANKS WORKLOAD BYTES
python_library() {
  local index command pid pids=()
  local -x GLOO_SOCKET_IFNAME=eth0 OMP_NUM_THREADS=1
  create_hosts "$2"
  # Mooncake and NIXL poll beside their I/O threads, and lose most of their speed on one CPU.
  [[ $4 != read && $4 != write ]] || (IFS=, && echo "${allowed_cpus[*]}") | tee /run/host*/cpus >/dev/null
  [[ $1 != trunkline* ]] || start_services
  for ((index = 0; index < $2; index++)); do
    command=("$script_directory/../../client/python/with-build" "$build_directory"
      "$tools/pytorch/bin/python" "$script_directory/benchmark.py" "$1" "$index" "${@:2}")
    "$on_host" "host$index" exec "${command[@]@Q}" &
    pids+=($!)
  done
  for pid in "${pids[@]}"; do wait "$pid"; done
}

# The machine's limits.

# limit KIND RANKS WORKLOAD [BYTES]
limit() {
  case $1 in
    switch | start) "$build_directory/limit" "$1" "$2" ;;
    *) "$build_directory/limit" "$1" "$4" ;;
  esac
}

# The RDMA lab, which the harness has booted. `guest` has these candidates' other half.

run_in_guests() {
  local run=$GUESTS_SHARE/run.$SRANDOM node
  for node in 0 1; do
    echo "BENCH_BATCH_SECONDS=${BENCH_BATCH_SECONDS:-0.1} timeout -k 2 $TIMEOUT_SECONDS" \
      "${script_directory@Q}/guest ${build_directory@Q} $run ${*@Q} >$run.output$node 2>$run.errors$node
      echo \$? >$run.status$node" >"$run"
    mv "$run" "$GUESTS_SHARE/command$node.${run##*.}"
  done
  until [[ -s $run.status0 && -s $run.status1 ]]; do sleep 0.2; done
  cat "$run".errors? >&2
  cat "$run.output0"
  [[ $(cat "$run".status?) == $'0\n0' ]]
}

lab_trunkline() { run_in_guests trunkline "$@"; }
lab_second_job() { run_in_guests second_job "$@"; }
lab_provider() { run_in_guests provider "$@"; }
lab_exec() { run_in_guests exec "$@"; }
lab_ucx() { run_in_guests ucx "$@"; }
lab_ib_write_bw() { run_in_guests write_bandwidth "$@"; }
lab_ib_send_lat() { run_in_guests send_latency "$@"; }
