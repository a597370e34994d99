#!/usr/bin/env bash
# The MPI applications. Each has two functions:
#
#   prepare_NAME LIBRARY RANKS   writes its input files, and sets `program` to its command
#   check_NAME                   fails if the result in `output` is wrong, and prints the solver's seconds
# shellcheck disable=SC2034,SC2154 # `measure` sets the directories, and `launch_mpi` reads `program`.

inputs=$script_directory/inputs

# check_value NAME ACTUAL EXPECTED TOLERANCE
check_value() {
  awk -v actual="$2" "BEGIN { exit !(actual ~ /[0-9]/ && (actual - ($3)) ^ 2 <= $4 ^ 2) }" && return
  echo "$1 is '$2', expected $3 within $4" >&2
  return 1
}

prepare_lammps() { program=(lmp -log none -in "$inputs/melt.lammps"); }
check_lammps() {
  check_value "the final total energy" "$(awk '$1 == 400 && NF == 6 { print $5 }' output)" -3.8328721 1e-5
  awk '/^Loop time of/ { print $4 }' output
}

prepare_gromacs() {
  gmx -quiet genconf -f /usr/share/gromacs/top/spc216.gro -nbox 2 2 2 -o water.gro >&2
  gmx -quiet grompp -f "$inputs/water.mdp" -p "$inputs/water.top" -c water.gro -o water.tpr >&2
  program=(gmx_mpi -quiet mdrun -s water.tpr -ntomp 1 -pin off -dlb no -notunepme -noconfout)
}
check_gromacs() {
  check_value "the mean potential energy" \
    "$(awk '/A V E R A G E S/ { is_mean = 1 } is_mean && /Potential/ { getline; print $4; exit }' md.log)" -79175 40
  awk '$1 == "Time:" { print $3 }' md.log
}

prepare_espresso() { program=(pw.x -nk 1 -nd 1 -in "$inputs/silicon.pw"); }
check_espresso() {
  check_value "the total energy" "$(awk '/^! +total energy/ { print $5 }' output)" -63.34186841 1e-6
  awk '$1 == "electrons" && /WALL/ { print $5 + 0 }' output
}

prepare_hpcc() {
  sed "s/^1000  *Ns/600 Ns/; s/^2  *Ps/1 Ps/; s/^2  *Qs/$2 Qs/" /usr/share/doc/hpcc/examples/_hpccinf.txt >hpccinf.txt
  program=(hpcc)
}
# The solver is HPL.
check_hpcc() {
  check_value Success "$(sed -n 's/^Success=//p' hpccoutf.txt)" 1 0
  sed -n 's/^HPL_time=//p' hpccoutf.txt
}

prepare_wavefront() { program=("$build_directory/bench/wavefront-$1"); }
check_wavefront() {
  grep -q '^checksum 6deb1e47c1c1a1c6 ' output || { echo "wrong checksum: $(<output)" >&2 && return 1; }
  awk '/^checksum/ { print $4 }' output
}
