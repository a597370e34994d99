//! Workarounds for faults and limits of MPI libraries and libfabric that no setting of theirs avoids.

pub mod mpich;
pub mod open_mpi;
pub mod verbs_provider;
