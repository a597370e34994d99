//! The exported `MPI_` and `PMPI_` functions.
//!
//! Apart from the `_c` variants, which can fall back, all are in MPI 3.1. A program that probes for
//! a newer function therefore never finds one that its MPI library lacks.
#![allow(unsafe_code)]

mod call;
mod collectives;
mod lifetime;
mod spawn;
mod waits;
