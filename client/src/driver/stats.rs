//! An endpoint's message counts by protocol.

use std::fmt;

use trunkline_proto::shm::{Counter, Member, Port, Protocol};

/// Messages, and the bytes in them.
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq)]
pub struct Traffic {
    /// The number of messages.
    pub messages: u64,
    /// Their total payload bytes.
    pub bytes: u64,
}

impl Traffic {
    fn sum_counters<'a>(counters: impl IntoIterator<Item = &'a Counter>) -> Self {
        counters.into_iter().map(Counter::read).fold(Self::default(), |sum, (messages, bytes)| {
            Self { messages: sum.messages + messages, bytes: sum.bytes + bytes }
        })
    }
}

/// What an endpoint has sent, by protocol. With `TRUNKLINE_STATS=1` each prints this as it closes.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub struct Stats {
    /// Small messages into an inbox on this node.
    pub inbox: Traffic,
    /// Small messages into a fast ring on this node.
    pub fast_ring: Traffic,
    /// Small messages to other nodes, through the service.
    pub trunk: Traffic,
    /// Small and large messages on direct connections to other nodes.
    pub direct: Traffic,
    /// Large messages that passed through staging.
    pub staged: Traffic,
    /// Large messages that did not.
    pub zero_copy: Traffic,
    /// What engines sent into receive queues, protocol steps and their headers included.
    pub srq: Traffic,
    /// The same for eager RDMA.
    pub eager_rdma: Traffic,
    /// The same for TCP.
    pub tcp: Traffic,
}

impl fmt::Display for Stats {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let rows = [
            ("inbox", self.inbox),
            ("fast_ring", self.fast_ring),
            ("trunk", self.trunk),
            ("staged", self.staged),
            ("zero_copy", self.zero_copy),
            ("srq", self.srq),
            ("eager_rdma", self.eager_rdma),
            ("tcp", self.tcp),
            ("direct", self.direct),
        ];
        let rows = rows
            .map(|(name, Traffic { messages, bytes })| format!("{name} {messages} ({bytes} B)"));
        f.write_str(&rows.join(", "))
    }
}

impl Stats {
    /// Reads an endpoint's own counters, and its engines' counters for it.
    pub(super) fn read_counters(member: &Member, ports: &[&Port]) -> Self {
        let sum_protocols = |protocols: &[Protocol]| {
            Traffic::sum_counters(protocols.iter().map(|&protocol| &member.sent[protocol as usize]))
        };
        let sum_ports = |counter: fn(&Port) -> &Counter| {
            Traffic::sum_counters(ports.iter().copied().map(counter))
        };
        Self {
            inbox: sum_protocols(&[Protocol::Inbox]),
            fast_ring: sum_protocols(&[Protocol::FastRing]),
            trunk: sum_protocols(&[Protocol::Trunk]),
            direct: sum_protocols(&[Protocol::Direct]),
            staged: sum_protocols(&[Protocol::LocalStaged, Protocol::RemoteStaged]),
            zero_copy: sum_protocols(&[Protocol::LocalZeroCopy, Protocol::RemoteZeroCopy]),
            srq: sum_ports(|port| &port.by_receive_queue),
            eager_rdma: sum_ports(|port| &port.by_eager_rdma),
            tcp: sum_ports(|port| &port.by_tcp),
        }
    }
}
