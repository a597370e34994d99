//! One module for each subcommand: its arguments, and its entry point.

pub mod bench;
pub mod check;
pub mod config;
pub mod drain;
pub mod evict;
pub mod key;
pub mod keygen;
pub mod plan;
pub mod run;
pub mod serve;
pub mod status;
pub mod top;
