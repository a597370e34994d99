//! What two Trunkline processes agree on: names, messages, shared memory and wire frames.
//!
//! Programs use the `trunkline` crate instead. This one changes whenever a format does.

pub mod address;
pub mod address_prefix;
pub mod atomic;
pub mod backoff;
#[cfg(not(loom))]
mod contact_message;
pub mod features;
#[cfg(not(loom))]
pub mod grpc;
#[cfg(not(loom))]
pub mod handoff;
pub mod ids;
pub mod limits;
pub mod message;
pub mod shm;
pub mod socket;
pub mod wire;

/// The version of the shared-memory layout and the wire frames. It changes only when they do, so
/// releases that share it work with each other.
pub const FORMAT_VERSION: u8 = 2;

/// Bytes from another process that break the format. Ends that client or connection.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{field} is {value}")]
pub struct Malformed {
    /// The field that is wrong.
    pub field: &'static str,
    /// What it held.
    pub value: u64,
}

impl Malformed {
    /// Names a field and the value that it must not have.
    pub fn new(field: &'static str, value: impl TryInto<u64>) -> Self {
        Self { field, value: value.try_into().unwrap_or(u64::MAX) }
    }
}
