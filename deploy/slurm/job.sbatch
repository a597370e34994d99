#!/bin/bash
#SBATCH --job-name=trunkline-example
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --time=5
set -e

# A program that uses the library needs nothing but srun.
srun trunkline bench latency 8

# A program that calls MPI needs the provider:
#   eval "$(trunkline env)"
#   srun --mpi=pmix ./solver
