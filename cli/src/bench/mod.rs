//! The workloads of `trunkline bench`, and the method by which they are timed.

pub mod asynchronous;
pub mod collectives;
pub mod matching;
pub mod messages;
pub mod method;
pub mod rank;
pub mod resources;
pub mod rma;
