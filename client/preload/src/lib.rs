//! The library that `trunkline exec` preloads into MPI programs.
//!
//! It is also loaded into wrapper scripts and into every child process, so it does nothing until
//! the program calls one of the functions that it interposes.

mod allocator;
mod mpi;
mod report;
mod switches;
