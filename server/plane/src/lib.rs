//! The service's data plane: the core, the engines that drive it, and the transports.
//!
//! It is a crate of its own so that it cannot depend on the async control plane, and so that it
//! alone needs optimizing.

pub mod core;
pub mod engine;
pub mod transport;
