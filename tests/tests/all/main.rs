//! The tests across processes, a module per topic. One binary links once and runs them in parallel.

mod bootstrap;
mod check;
mod collectives;
mod compatibility;
mod conformance;
mod demo;
mod deploy;
mod direct;
mod faults;
mod harness;
mod interfaces;
mod launchers;
mod memory;
mod monitoring;
mod mpi_defaults;
mod no_service;
mod open_jobs;
mod peers;
mod plan;
mod provider;
mod restart;
mod run;
mod service;
mod top;
mod transfers;
mod wait_descriptor;
