//! The configuration of an engine, and the values derived from it.

use std::time::Duration;

use trunkline_proto::address::Contact;
use trunkline_proto::ids::NodeId;
use trunkline_proto::shm::Ending;

/// The configuration of an engine. It is constant while the engine runs.
#[derive(Debug, Clone)]
pub struct Settings {
    /// This node.
    pub node: NodeId,
    /// The listening address of this node, as in the addresses of its endpoints.
    pub contact: Contact,
    /// The number of engines in the service, at most `MAX_ENGINES`.
    pub engines: usize,
    /// The unit of bulk writes and registration: a power of two from 4 KiB to 64 MiB.
    pub chunk_bytes: u64,
    /// The chunk writes in flight on a trunk at a `WindowScale` of 1. A job grants twice as many.
    pub chunks_in_flight: u32,
    /// An endpoint's staging for each direction at a `WindowScale` of 1.
    pub staging_bytes: u64,
    /// The maximum of unacknowledged frame bytes on a trunk at a `WindowScale` of 1; at most 512
    /// KiB.
    pub window_bytes: usize,
    /// The time without a frame from a node after which its flows end as lost.
    pub link_timeout: Duration,
    /// The interval of keepalive probes. A connection fails after four unanswered intervals.
    pub keepalive: Duration,
    /// The time without traffic after which a connection is closed.
    pub idle_timeout: Duration,
    /// The number of open connections above which the least recently used idle ones are closed.
    pub max_trunks: usize,
    /// The maximum number of flows of one job on this engine, in each direction.
    pub max_flows_per_job: usize,
    /// The same limit for the sum over all jobs of one user.
    pub max_flows_per_user: usize,
    /// The ending reported for an endpoint of which this service has no record: `Lost` if an
    /// earlier service left an incomplete journal, because the endpoint may then be alive.
    pub unknown_endpoint_ending: Ending,
    /// The maximum number of mapped spans over all engines and jobs. Each takes up to three of the
    /// 65,530 mappings that Linux allows a process by default.
    pub max_spans: usize,
    /// Whether jobs are scheduled by deficit round robin. If false, the order is FIFO.
    pub fair_turns: bool,
}

impl Settings {
    /// The defaults, for a service with one engine.
    pub fn new(node: NodeId, contact: Contact) -> Self {
        Self {
            node,
            contact,
            engines: 1,
            chunk_bytes: 1 << 20,
            chunks_in_flight: 4,
            staging_bytes: 4 << 20,
            window_bytes: 128 << 10,
            link_timeout: Duration::from_secs(120),
            keepalive: Duration::from_secs(1),
            idle_timeout: Duration::from_secs(600),
            max_trunks: 4096,
            max_flows_per_job: 1 << 20,
            max_flows_per_user: 2 << 20,
            unknown_endpoint_ending: Ending::Left,
            max_spans: 4096,
            fair_turns: true,
        }
    }

    /// The maximum of unacknowledged bytes of one flow. It leaves part of the trunk's window to
    /// other flows, but lets a job with a high weight use all of its share.
    #[inline]
    pub(crate) fn get_flow_window_bytes(&self) -> usize {
        self.window_bytes / 8 * 7
    }

    /// How long transfers may access the memory of an endpoint that has ended, before their
    /// connections are replaced. It is twice the time in which a silent connection fails.
    pub(crate) fn get_access_timeout(&self) -> Duration {
        self.keepalive * 8
    }

    /// The period of the keepalive tick, which checks every timeout of trunks and connections.
    pub(crate) fn get_tick_interval(&self) -> Duration {
        let interval = self.keepalive.min(self.link_timeout / 8).min(self.idle_timeout / 2);
        interval.max(Duration::from_millis(1))
    }
}
