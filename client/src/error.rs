//! The library's errors.

use std::io;
use std::path::PathBuf;
use std::sync::Arc;

use trunkline_proto::Malformed;
use trunkline_proto::shm::{Ending, OperationStatus};

use crate::launcher::LaunchError;
use crate::{Peer, Status};

/// The result of a call.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a call or an operation failed.
#[derive(Debug, Clone, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// Nothing listens on the service's socket.
    #[error(
        "no Trunkline service is running at {}; start one with `trunkline serve`, or start this \
         program with `trunkline run`",
        .0.display()
    )]
    NotRunning(PathBuf),
    /// This user may not open the service's socket.
    #[error(
        "no permission to use the Trunkline service at {}; check the owner and mode of the socket \
         and its directory",
        .0.display()
    )]
    NoPermission(PathBuf),
    /// The service and this library have different formats. The text names both.
    #[error("incompatible version: {0}")]
    Incompatible(String),
    /// The service refused a request.
    #[error("the Trunkline service refused: {0}")]
    Refused(String),
    /// The service ended, and none replaced it in time.
    #[error("the Trunkline service is lost: {0}")]
    ServiceLost(String),
    /// The launcher's variables do not describe a job.
    #[error(transparent)]
    Launch(Arc<LaunchError>),
    /// The job's ranks did not all join.
    #[error("the job did not start: {0}")]
    NotStarted(String),
    /// Nothing has been published under a name.
    #[error("{0}")]
    NotFound(String),
    /// An endpoint that the operation depends on is gone.
    #[error("{0}")]
    Gone(Arc<Departure>),
    /// A receive from any source can never be matched.
    #[error("every other rank has left the job, so no message can arrive")]
    Alone,
    /// A message was longer than its receive buffer, which holds the start of it.
    #[error(
        "a message of {} bytes from peer {} does not fit the buffer of {capacity} bytes",
        .status.len, .status.source
    )]
    Truncated {
        /// The message, with its true length.
        status: Status,
        /// The buffer's length in bytes.
        capacity: usize,
    },
    /// The ranks did not all make the same call of a collective. They can continue with the next.
    #[error("the ranks disagree on a collective: {0}")]
    Mismatch(String),
    /// The operation was cancelled before it matched.
    #[error("the operation was cancelled")]
    Cancelled,
    /// The call's deadline has passed.
    #[error("the operation timed out")]
    TimedOut,
    /// The program has [aborted](crate::Endpoint::abort) this endpoint.
    #[error("the endpoint was aborted: {0}")]
    Aborted(String),
    /// The job has no such rank, or the endpoint no such peer.
    #[error("there is no rank or peer {0}")]
    NoSuchPeer(Peer),
    /// A one-sided access was not executed.
    #[error(transparent)]
    Access(#[from] AccessError),
    /// An argument or a variable is invalid, or exceeds a limit.
    #[error("{0}")]
    Invalid(String),
    /// The endpoint belongs to the process that this one was forked from.
    #[error("an endpoint cannot be used in a forked child; attach a new one there")]
    Forked,
    /// A system call failed.
    #[error("cannot {doing}: {cause}")]
    System {
        /// The purpose of the call.
        doing: &'static str,
        /// The operating system's error.
        cause: Arc<io::Error>,
    },
}

/// Whether a call that has failed can succeed if it is made again. See [`Error::get_retry_advice`].
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum RetryAdvice {
    /// It would fail again.
    Never,
    /// It may succeed later, as it is.
    Later,
    /// The peer may be alive. In an open job, [reconnect](crate::Endpoint::reconnect) to it first.
    AfterReconnect,
    /// The endpoint is unusable. Attach a new one first.
    WithNewEndpoint,
}

impl Error {
    /// Whether to make the call again, and what to do before.
    pub fn get_retry_advice(&self) -> RetryAdvice {
        match self {
            Self::Gone(departure)
                if departure.ending == Ending::Lost && !departure.is_other_user() =>
            {
                RetryAdvice::AfterReconnect
            }
            Self::NotRunning(_)
            | Self::Refused(_)
            | Self::NotStarted(_)
            | Self::NotFound(_)
            | Self::Cancelled
            | Self::TimedOut
            | Self::Access(AccessError::NoMemory) => RetryAdvice::Later,
            Self::ServiceLost(_) | Self::Aborted(_) | Self::Forked => RetryAdvice::WithNewEndpoint,
            _ => RetryAdvice::Never,
        }
    }

    /// Whether the [advice](Self::get_retry_advice) is anything but [`RetryAdvice::Never`].
    pub fn is_retryable(&self) -> bool {
        self.get_retry_advice() != RetryAdvice::Never
    }

    /// `cause` if this is the result of a cancellation, and otherwise this error.
    pub(crate) fn replace_cancellation(self, cause: &Self) -> Self {
        if matches!(self, Self::Cancelled) { cause.clone() } else { self }
    }

    /// The same error, for a receive that has matched a message.
    pub(crate) fn mark_message_lost(self) -> Self {
        match self {
            Self::Gone(departure) => {
                Self::Gone(Arc::new(Departure { has_lost_message: true, ..(*departure).clone() }))
            }
            other => other,
        }
    }

    pub(crate) fn system<E: Into<io::Error>>(doing: &'static str) -> impl FnOnce(E) -> Self {
        move |cause| Self::System { doing, cause: Arc::new(cause.into()) }
    }
}

impl From<Malformed> for Error {
    fn from(error: Malformed) -> Self {
        Self::Invalid(error.to_string())
    }
}

impl From<LaunchError> for Error {
    fn from(error: LaunchError) -> Self {
        Self::Launch(Arc::new(error))
    }
}

/// The event that an endpoint is gone. It follows all of the endpoint's messages.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Departure {
    /// The endpoint that is gone.
    pub peer: Peer,
    /// Whether it closed, died or became unreachable.
    pub ending: Ending,
    pub(crate) name: String,
    pub(crate) reason: String,
    pub(crate) has_lost_message: bool,
}

impl Departure {
    pub(crate) fn new(peer: Peer, ending: Ending, name: String, reason: String) -> Self {
        Self { peer, ending, name, reason, has_lost_message: false }
    }

    /// Whether the peer cannot be reached because it belongs to another user.
    pub fn is_other_user(&self) -> bool {
        self.reason == Ending::OTHER_USER_REASON
    }

    /// Whether the receive that failed with this had matched a message, whose payload is lost.
    pub fn has_lost_message(&self) -> bool {
        self.has_lost_message
    }
}

impl std::fmt::Display for Departure {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let what = match self.ending {
            Ending::Left => "has left",
            Ending::Died => "has died",
            Ending::Lost => "cannot be reached",
        };
        let colon = if self.reason.is_empty() { "" } else { ": " };
        write!(f, "{} {what}{colon}{}", self.name, self.reason)
    }
}

/// Why a one-sided access failed. Only its initiator gets the error.
#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum AccessError {
    /// The window has been revoked, or never existed.
    #[error("the window has been revoked")]
    Revoked,
    /// The handle is from another job.
    #[error("the handle belongs to another job")]
    Foreign,
    /// The range exceeds the window's size.
    #[error("the range exceeds the size of the window")]
    OutOfRange,
    /// The window may only be read.
    #[error("the window is read-only")]
    ReadOnly,
    /// An atomic's word is not aligned to its size.
    #[error("an atomic's word is not aligned to its size")]
    Misaligned,
    /// A service died while it applied an atomic.
    #[error("outcome unknown: the target's service died while it applied the atomic")]
    OutcomeUnknown,
    /// The memory of a transfer could not be mapped or registered.
    #[error("the memory of a transfer could not be mapped or registered; see the services' logs")]
    NoMemory,
}

impl AccessError {
    /// The error that `status` stands for. A departure is reported by the caller, which knows the
    /// peer.
    pub(crate) fn check_status(status: OperationStatus) -> Result<(), Self> {
        Err(match status {
            OperationStatus::Success => return Ok(()),
            OperationStatus::PeerUnavailable | OperationStatus::NoWindow => Self::Revoked,
            OperationStatus::OutOfRange => Self::OutOfRange,
            OperationStatus::ReadOnly => Self::ReadOnly,
            OperationStatus::Misaligned => Self::Misaligned,
            OperationStatus::Unknown => Self::OutcomeUnknown,
            OperationStatus::NoMemory | OperationStatus::NotPacked => Self::NoMemory,
        })
    }
}
