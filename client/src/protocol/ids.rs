//! The ids by which the protocols' components refer to each other's entries.

/// Identifies an operation until its result has been collected.
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct OperationId(pub(super) u32);

/// Identifies a claimed message until it is received or discarded.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct ClaimId(pub(super) usize);

/// Identifies a window until it has been revoked.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct WindowId(pub(super) usize);

/// The sender's id of a rendezvous.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) struct SendId(pub(super) usize);

/// The receiver's id of a rendezvous.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) struct ReceiveId(pub(super) usize);

/// Identifies a message in its peer's send queue. It is never reused.
#[derive(Debug, Clone, Copy)]
pub(super) struct QueuePosition(pub(super) u64);
