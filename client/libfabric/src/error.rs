//! Converts the client's errors to libfabric's error codes, and prints diagnostics.

use std::ffi::c_int;
use std::fmt::Display;
use std::io::Write;

use trunkline::{AccessError, Ending, Error};

use crate::abi::*;

/// One of libfabric's error codes, positive.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct ErrorCode(pub c_int);

pub type Result<T, E = ErrorCode> = std::result::Result<T, E>;

impl From<&Error> for ErrorCode {
    fn from(error: &Error) -> Self {
        Self(match error {
            Error::Truncated { .. } => FI_ETRUNC,
            Error::Cancelled => FI_ECANCELED,
            Error::Gone(departure) => match departure.ending {
                Ending::Left => FI_ESHUTDOWN,
                Ending::Died => FI_ECONNRESET,
                Ending::Lost => FI_EHOSTUNREACH,
            },
            Error::NotRunning(_) | Error::Refused(_) | Error::Incompatible(_) => FI_ECONNREFUSED,
            Error::NoPermission(_) => FI_EACCES,
            Error::Access(AccessError::NoMemory) => FI_ENOMEM,
            Error::Access(AccessError::Misaligned) => FI_EINVAL,
            Error::Access(AccessError::OutcomeUnknown) => FI_EIO,
            Error::Access(_) => FI_EACCES,
            Error::Invalid(_) | Error::NoSuchPeer(_) => FI_EINVAL,
            Error::Forked => FI_EOPBADSTATE,
            _ => FI_EIO,
        })
    }
}

/// Whether `error` means only that a peer has closed its endpoint, with no message lost.
pub fn is_orderly_close(error: &Error) -> bool {
    matches!(error, Error::Gone(departure) if departure.ending == Ending::Left && !departure.has_lost_message())
}

/// Fails with `code` unless `condition` is true.
#[inline]
pub fn require(condition: bool, code: c_int) -> Result<()> {
    if condition { Ok(()) } else { Err(ErrorCode(code)) }
}

/// Fails if `flags` has a bit that `supported_flags` lacks.
#[inline]
pub fn check_flags(flags: u64, supported_flags: u64) -> Result<()> {
    require(flags & !supported_flags == 0, FI_EBADFLAGS)
}

/// Prints `message` to standard error. MPI libraries report only a code, which names neither a peer nor a remedy.
pub fn print_diagnostic(message: impl Display) {
    // One write, so that the lines of several ranks do not interleave.
    let _ = std::io::stderr().write_all(format!("trunkline: {message}\n").as_bytes());
}
