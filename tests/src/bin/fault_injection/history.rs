//! What a worker did, as the lines of JSON that it prints. They survive if the worker is killed.

use std::time::Duration;

use rustix::time::{ClockId, clock_gettime};
use serde::{Deserialize, Serialize};

/// The time on a clock that all processes share.
pub fn read_clock() -> Duration {
    clock_gettime(ClockId::Monotonic).try_into().expect("the monotonic clock is not negative")
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum MemoryKind {
    Heap,
    Region,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Operation {
    Attach,
    Join,
    /// A call that involves no other process, such as `alloc`.
    LocalCall,
    SendHandles {
        peer: usize,
    },
    ReceiveHandles {
        peer: usize,
    },
    Send {
        peer: usize,
        sequence: u64,
    },
    Receive {
        peer: usize,
        sequence: u64,
    },
    Flush,
    Put {
        peer: usize,
        window: MemoryKind,
    },
    Get {
        peer: usize,
        window: MemoryKind,
    },
    Atomic {
        peer: usize,
        window: MemoryKind,
    },
    Collective {
        round: u64,
    },
    Revoke,
    Close,
}

impl Operation {
    pub fn get_peer(self) -> Option<usize> {
        match self {
            Self::SendHandles { peer }
            | Self::ReceiveHandles { peer }
            | Self::Send { peer, .. }
            | Self::Receive { peer, .. }
            | Self::Put { peer, .. }
            | Self::Get { peer, .. }
            | Self::Atomic { peer, .. } => Some(peer),
            _ => None,
        }
    }
}

/// The cause that an error reports. Each number is a rank.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Cause {
    Died(usize),
    Left(usize),
    Lost(usize),
    ServiceLost,
    NotStarted,
    Revoked,
    OutcomeUnknown,
    Other,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Failure {
    pub cause: Cause,
    pub message: String,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Event {
    Started(Operation),
    Succeeded(Operation),
    Failed(Operation, Failure),
    /// A receive that was posted beyond the last message has ended without one.
    Unused(Operation),
    /// From `Endpoint::departure`.
    Departure(Failure),
    /// Every further call fails with this error.
    EndpointFailed(Failure),
    /// The slot for `origin`'s puts holds a byte that `origin` never put there.
    ForeignByte {
        origin: usize,
        window: MemoryKind,
        offset: usize,
    },
    /// The final value of the word that only `origin`'s atomics increment.
    Counter {
        origin: usize,
        window: MemoryKind,
        value: u64,
    },
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Record {
    pub time: Duration,
    pub event: Event,
}

pub fn record_event(event: Event) {
    let record = Record { time: read_clock(), event };
    println!("{}", serde_json::to_string(&record).expect("a record is plain data"));
}

/// Ignores a last line that a kill has truncated.
pub fn parse_history(output: &str) -> Vec<Record> {
    let lines = output.split_inclusive('\n').filter(|line| line.ends_with('\n'));
    lines.map(|line| serde_json::from_str(line).expect("a worker prints only records")).collect()
}

/// The operations that have started and not ended.
pub fn list_pending_operations(history: &[Record]) -> Vec<Operation> {
    let mut pending = Vec::new();
    for record in history {
        match record.event {
            Event::Started(operation) => pending.push(operation),
            Event::Succeeded(operation)
            | Event::Failed(operation, _)
            | Event::Unused(operation) => {
                pending.retain(|other| *other != operation);
            }
            _ => {}
        }
    }
    pending
}
