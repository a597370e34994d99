//! The RDMA settings.

use super::ReceiveQueues;
use crate::transport::Interfaces;

/// The transport's settings. The configuration checks each against the range given here.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Settings {
    /// The only adapters (`mlx5_0`) or ports (`mlx5_0:1`) to use. Empty means all.
    pub devices: Vec<String>,
    /// Adapters or ports never to use.
    pub exclude_devices: Vec<String>,
    /// How many ports one trunk stripes bulk data over: 1 to 16.
    pub max_ports: usize,
    /// The bulk lanes of each path, 1 to 8, instead of one for each member of a bond.
    pub bulk_lanes: Option<u32>,
    /// The only RoCE addresses to use. Empty means all.
    pub interfaces: Vec<Interfaces>,
    /// The entry of the GID table to use, instead of the automatic choice.
    pub gid_index: Option<u8>,
    /// A cap on the MTU: 256, 512, 1024, 2048 or 4096.
    pub mtu: Option<u32>,
    /// The partition, with or without its membership bit, instead of the port's first.
    pub partition_key: Option<u16>,
    /// 0 to 15.
    pub service_level: u8,
    /// The traffic class byte: DSCP times four.
    pub traffic_class: u8,
    /// The retransmission timeout is 4.096 us * 2^`timeout`: 1 to 31.
    pub timeout: u8,
    /// The number of retransmissions before a queue pair fails: 0 to 7.
    pub retry_count: u8,
    /// The size classes of receive buffers; a trunk has one lane for each.
    pub receive_queues: ReceiveQueues,
    /// The number of small frames that a trunk receives before it is assigned a ring.
    pub eager_rdma_threshold: u32,
    /// The slots of a ring: 2 to 1024.
    pub eager_rdma_slots: u32,
    /// The rings of each engine. Zero turns eager RDMA off, in both directions.
    pub eager_rdma_peers: u32,
    /// Whether chunks stay registered after their transfer.
    pub leave_pinned: bool,
    /// Whether the next chunks are registered while the previous one is in flight.
    pub pipeline: bool,
    /// How much is registered at a time: a power of two from 64 KiB to 2 MiB.
    pub chunk_bytes: Option<u64>,
    /// The maximum number of inbound chunks in flight on one trunk: 1 to 64.
    pub chunks_in_flight: Option<u32>,
    /// The cap of the registration cache.
    pub cache_bytes: Option<u64>,
    /// The maximum bytes of that cache that one job may hold.
    pub job_pinned_bytes: Option<u64>,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            devices: Vec::new(),
            exclude_devices: Vec::new(),
            max_ports: 16,
            bulk_lanes: None,
            interfaces: Vec::new(),
            gid_index: None,
            mtu: None,
            partition_key: None,
            service_level: 0,
            traffic_class: 0,
            // 0.27 s, so about two seconds in all.
            timeout: 16,
            retry_count: 7,
            receive_queues: ReceiveQueues::default(),
            eager_rdma_threshold: 16,
            eager_rdma_slots: 32,
            eager_rdma_peers: 16,
            leave_pinned: true,
            pipeline: true,
            chunk_bytes: None,
            chunks_in_flight: None,
            cache_bytes: None,
            job_pinned_bytes: None,
        }
    }
}
