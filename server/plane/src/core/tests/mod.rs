//! Tests of the core, over a fake transport and real shared memory.
//!
//! The unit tests script a raw client on a `TestCluster`. The `simulator` runs the production
//! client.

mod bulk;
mod cluster;
mod endings;
mod fake_transport;
mod malformed_input;
mod mappings;
mod messages;
mod packed;
pub(crate) mod raw_client;
mod scheduling;
mod simulator;
mod stepped_engine;
mod trunks;
mod window_scale;
