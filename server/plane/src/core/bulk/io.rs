//! What `BulkSource` and `BulkTarget` borrow from their connection, and what they report to it.

use std::time::Instant;

use trunkline_proto::shm::OperationStatus;
use trunkline_proto::wire::Record;

use crate::core::common::context::Context;
use crate::core::common::keys::{JobKey, PortKey};
use crate::core::job::JobTable;
use crate::core::port::PortTable;
use crate::transport::{Chunk, ConnectionId, PinError, Transport};

/// Why a sender has stopped.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum SendStatus {
    /// It has nothing left, or waits for an event that will schedule it again.
    Idle,
    /// The transport is out of buffers or registrations, and is retried after each poll.
    Blocked,
}

pub(crate) enum BulkEvent {
    /// A record for the peer.
    Record(Record),
    /// A chunk was granted to the peer on behalf of the job.
    ChunkGranted(JobKey),
    /// A write of this many bytes was posted on behalf of the job.
    WritePosted(JobKey, usize),
    /// A rate cap delays a write until this time.
    Throttled(Instant),
}

pub(crate) struct BulkIo<'a> {
    pub connection: ConnectionId,
    /// The connection's negotiated chunk size.
    pub max_chunk_bytes: u64,
    /// The chunk size that congestion control allows now.
    pub chunk_bytes: u64,
    /// The factor on the grants of each job.
    pub window_scale: u8,
    pub transport: &'a mut dyn Transport,
    pub jobs: &'a mut JobTable,
    pub ports: &'a mut PortTable,
    pub context: &'a mut Context,
}

impl BulkIo<'_> {
    pub(super) fn map_chunk(
        &mut self,
        port: PortKey,
        offset: u64,
        len: u64,
    ) -> Result<Chunk, PinError> {
        let chunk = self.ports[port].map_chunk(offset, len, self.jobs, self.context.settings());
        chunk.map_err(|error| PinError::Failed(error.to_string()))
    }

    /// The bytes from `offset` to the next boundary of a registration chunk.
    pub(super) fn get_bytes_to_boundary(&self, offset: u64) -> u64 {
        let alignment = self.context.settings().chunk_bytes;
        alignment - offset % alignment
    }

    /// Converts a failure to map or pin memory of `port` to the result of its transfer.
    pub(super) fn handle_pin_error(
        &mut self,
        port: PortKey,
        error: PinError,
    ) -> Result<SendStatus, OperationStatus> {
        match error {
            PinError::Retry => Ok(SendStatus::Blocked),
            PinError::Failed(reason) => {
                Err(self.jobs[self.ports[port].job()].report_memory_error(reason, self.context))
            }
        }
    }
}
