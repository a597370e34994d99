//! The launcher, which `trunkline run` and `trunkline check` use to reach other nodes.
//!
//! It assigns ranks to nodes ([`layout`]) and starts one agent per node ([`connection`]). Each agent
//! finds or starts a service, and is the parent of that node's ranks. An agent terminates them when
//! its standard input closes, so they cannot outlive the launcher.

pub mod allocation;
pub mod connection;
pub mod host_options;
pub mod hostfile;
mod input;
pub mod layout;
mod login;
pub mod mpirun_options;
pub mod output;
pub mod supervisor;
