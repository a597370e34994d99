//! Tagged messages, one-sided access and collectives, through the node's Trunkline service.
//!
//! A program that a launcher starts joins its ranked [`Job`]. One whose processes come and go opens
//! an [`Endpoint`] instead.
//!
//! ```
//! use trunkline::Source;
//!
//! # let service = trunkline_server::Service::private()?;
//! # let mut job = trunkline::Job::alone(service.socket())?;
//! # /*
//! let mut job = trunkline::Job::join()?;
//! # */
//! let next = (job.rank() + 1) % job.size();
//! job.send(next, 7, b"hello")?;
//! let mut bytes = [0u8; 16];
//! let status = job.recv(Source::Any, 7, &mut bytes)?;
//! assert_eq!(&bytes[..status.len], b"hello");
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! Messages between two endpoints match in the order sent, exactly once, or else the operations
//! that depend on the lost peer fail with an error that names it. The library links no verbs,
//! installs no signal handler or allocator hook, and leaves no thread behind its blocking calls.
#![warn(missing_docs)]

mod api;
pub mod asynchronous;
mod borrowed;
mod clock;
mod collective;
mod driver;
mod envelope;
mod error;
pub mod launcher;
mod memory;
mod protocol;
mod session;
#[doc(hidden)]
pub mod simulation;
mod sys;
mod transport;

pub use trunkline_proto::address::Address;
pub use trunkline_proto::shm::Ending;

pub(crate) use self::envelope::Channel;
pub use self::{
    api::{Claimed, Endpoint, Job, Joining, Limits, Request, TransferRange, Window, Within, Word},
    borrowed::{Scope, Ticket},
    collective::{
        BitAnd, BitOr, BitXor, Collective, Group, Max, Min, Operator, Product, Running, Sum,
    },
    driver::{Stats, Traffic},
    envelope::{Peer, RecvTag, SendTag, Source, Status},
    error::{AccessError, Departure, Error, Result, RetryAdvice},
    memory::{Buffer, Element, OwnedSlice, OwnedSliceMut, Readable, SharedMemory, Writable},
    protocol::Handle,
};

#[cfg(doctest)]
#[doc = include_str!("../../README.md")]
struct Readme;

/// For libraries that keep buffers valid themselves, such as bindings for C. See [`Endpoint::raw`].
pub mod raw {
    pub use trunkline_proto::address_prefix::AddressPrefix;
    pub use trunkline_proto::atomic::{Atomic, AtomicKind, Width};
    pub use trunkline_proto::backoff::{Backoff, BackoffStep};
    pub use trunkline_proto::ids::EndpointNumber;

    pub use crate::collective::operator::{ByteOperator, TypedOperator};
    pub use crate::driver::{
        AccessRange, CANCEL_GRACE_PERIOD, Driver, ForeignProgress, GetBlockingCall, ProgressStep,
        ProgressThread, ReconnectExchange, ReconnectReply, Reconnection, Sleeper,
    };
    pub use crate::envelope::Channel;
    pub use crate::memory::{ArenaInterface, RecvBuffer, SendBuffer, WindowBuffer};
    pub use crate::memory::{ArrayAtomic, AtomicDatatype, AtomicOperator};
    pub use crate::protocol::{AccessKind, WindowAccess};
    pub use crate::protocol::{ClaimId, Completion, OperationId, Started, UserData, WindowId};
    pub use crate::session::resolve_name;
    pub use crate::sys::{LibraryThread, ProcessMark};
    pub use crate::transport::Receipt;
}
