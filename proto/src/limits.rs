//! Sizes and times that the formats fix.

use std::time::Duration;

/// Endpoints of one job on one node.
pub const MAX_SLOTS: u32 = 4096;
/// Ranks of one job.
pub const MAX_RANKS: u32 = 1 << 24;
/// Nodes of one ranked job.
pub const MAX_NODES: u32 = 1 << 16;
/// Areas of one job on one node. An open job's generations wrap here.
pub const MAX_AREAS: u32 = 1 << 20;
/// Memories of one area: the endpoint's own, and those that it registers.
pub const MAX_MEMORIES: usize = 16;
/// The offsets of an area that one memory covers, and so its maximum size.
pub const MEMORY_BYTES: u64 = 1 << 42;
/// The end of an area's offsets.
pub const AREA_BYTES: u64 = MAX_MEMORIES as u64 * MEMORY_BYTES;
/// Where an area's regions start. Its rings and tables lie below.
pub const REGIONS_START: u64 = 28 << 20;
/// The size of an endpoint's scratch buffer, through which collectives copy data within a node.
pub const SCRATCH_BYTES: usize = 1 << 20;
/// Where the scratch buffer lies in an area.
pub const SCRATCH_START: u64 = REGIONS_START - SCRATCH_BYTES as u64;
/// Engines of one service.
pub const MAX_ENGINES: usize = 8;
/// The highest `eager_limit`. Every endpoint can receive this, whatever its node's setting.
pub const MAX_EAGER_BYTES: usize = 32 << 10;
/// The longest message, with the bytes that the client's own protocols take beside a payload.
pub const MAX_PAYLOAD_BYTES: usize = MAX_EAGER_BYTES + 128;
/// The longest batch of messages, headers included, that an inbox takes as one record.
pub const MAX_BATCH_BYTES: usize = 48 << 10;
/// Fast rings that lead to one endpoint.
pub const MAX_FAST_RINGS: usize = 32;
/// Direct connections of one endpoint.
pub const MAX_DIRECT_CONNECTIONS: usize = 64;
/// Windows that one endpoint exposes at a time.
pub const MAX_WINDOWS: usize = 4096;
/// Flows of one endpoint; their ids are below this.
pub const MAX_FLOWS: u32 = 1 << 20;
/// Messages that one endpoint has submitted and not seen acknowledged.
pub const MAX_SUBMITTED: usize = 32768;
/// Operations that one endpoint has submitted to its engines at a time.
pub const MAX_OPERATIONS: usize = 256;
/// The ranges of one packed transfer.
pub const MAX_PACKED_RANGES: usize = 4096;
/// The length of one packed transfer's table and data.
pub const MAX_PACKED_BUFFER_BYTES: usize = 256 << 10;
/// The length of a job's or a published name, in bytes.
pub const MAX_NAME_BYTES: usize = 255;
/// The size of an endpoint's send buffer pool.
pub const SEND_POOL_BYTES: usize = 8 << 20;
/// How long memory stays unchanged after a transfer from it to another node has been abandoned.
pub const READ_LEASE: Duration = Duration::from_millis(100);

/// Whether `len` bytes at `offset` in an area lie in one memory, and outside its rings and tables.
pub fn is_in_regions(offset: u64, len: u64) -> bool {
    (REGIONS_START..AREA_BYTES).contains(&offset) && len <= MEMORY_BYTES - offset % MEMORY_BYTES
}
/// The longest Slurm node list that a client declares when it attaches.
pub const MAX_NODE_LIST_BYTES: usize = 1024;
/// The hosts of one `CallNodes` request.
pub const MAX_CALLED_NODES: usize = 256;
/// The longest timeout of a `CallNodes` request.
pub const MAX_NODE_CALL_TIMEOUT: std::time::Duration = std::time::Duration::from_secs(25);
/// Status reports an endpoint as waiting once it has made no progress for this long, if it has also
/// polled within this time. That is twice its longest sleep.
pub const MIN_REPORTED_WAIT: std::time::Duration = std::time::Duration::from_secs(1);
