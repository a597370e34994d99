//! Errors that make RDMA unavailable, on this node or to one peer.

use std::io;

use bytesize::ByteSize;
use trunkline_proto::Malformed;

use super::SizingError;

/// Its text is the reason that status gives for a fallback.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs, reason = "the messages say it")]
pub enum Error {
    #[error("this node has no RDMA adapter")]
    NoAdapter,
    #[error("libibverbs cannot be loaded ({0}); install rdma-core to use RDMA")]
    NoLibrary(String),
    #[error("there is no RDMA device {name:?}; this node has {present}")]
    Absent { name: String, present: String },
    #[error("no RDMA port is usable ({0})")]
    NoPort(String),
    #[error(transparent)]
    Sizing(#[from] SizingError),
    #[error("the RDMA ports share no network: {local} here, and {remote} there")]
    NoNetwork { local: String, remote: String },
    #[error("RDMA port {name:?} changed during the handshake")]
    PortChanged { name: String },
    #[error("{path} carries no packets; check the cables, routes, firewall and partition")]
    Unreachable { path: String },
    #[error(
        "{path} carries small packets, but drops those of the MTU, {mtu_bytes} bytes; raise the \
         MTU of the switches between them, or lower the RDMA MTU in the settings"
    )]
    Mtu { path: String, mtu_bytes: u32 },
    /// Every path that was tried has failed, the best of them for `reason`.
    #[error("{reason}")]
    NoPath { reason: String, has_other_paths: bool },
    #[error("on the other node, {0}")]
    Remote(String),
    #[error(
        "RDMA's buffers and queues need {} more, but have {} of their limit of {}; raise \
         memory_budget, or use fewer P buffers in receive_queues",
        ByteSize(*.bytes), ByteSize(*.used_bytes), ByteSize(*.limit_bytes)
    )]
    PoolsExhausted { bytes: u64, used_bytes: u64, limit_bytes: u64 },
    #[error("transfers in flight hold all of memory_budget")]
    CacheFull,
    #[error(
        "a per-trunk receive queue needs {count} completion entries, but {free_count} are free; \
         raise memory_budget, or use fewer P buffers in receive_queues"
    )]
    CompletionQueueFull { count: u32, free_count: u32 },
    #[error("the peer's RDMA handshake is wrong: {0}")]
    Malformed(#[from] Malformed),
    #[error("{device} cannot {action}: {source}")]
    Verbs { device: String, action: &'static str, source: io::Error },
    #[error("{path} cannot be connected: {source}; check that a route leads there")]
    Connect { path: String, source: io::Error },
    #[error("the RDMA transport cannot start: {0}")]
    Start(#[from] io::Error),
}

impl Error {
    /// Whether an immediate retry of the handshake may succeed.
    pub fn is_transient(&self) -> bool {
        matches!(self, Self::PortChanged { .. } | Self::NoPath { has_other_paths: true, .. })
    }

    /// Whether unpinning idle chunks may help.
    pub(super) fn is_out_of_memory(&self) -> bool {
        match self {
            Self::Verbs { source, .. } => source.kind() == io::ErrorKind::OutOfMemory,
            error => matches!(error, Self::CacheFull),
        }
    }

    pub(super) fn from_verbs(device: &str, action: &'static str) -> impl FnOnce(io::Error) -> Self {
        move |source| Self::Verbs { device: device.to_owned(), action, source }
    }
}
