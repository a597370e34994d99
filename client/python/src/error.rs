//! Converts the library's errors to the exceptions of `trunkline.errors`.

use pyo3::prelude::*;
use trunkline::{Ending, Error, RetryAdvice};

use crate::values::Status;

fn get_class_name(error: &Error) -> &'static str {
    match error {
        Error::NotRunning(_) => "ServiceNotRunningError",
        Error::NoPermission(_) => "ServicePermissionError",
        Error::Incompatible(_) => "IncompatibleVersionError",
        Error::Refused(_) => "ServiceRefusedError",
        Error::ServiceLost(_) => "ServiceLostError",
        Error::Launch(_) => "LaunchError",
        Error::NotStarted(_) => "JobNotStartedError",
        Error::NotFound(_) => "NameNotFoundError",
        Error::Gone(departure) if departure.is_other_user() => "OtherUserError",
        Error::Gone(departure) => match departure.ending {
            Ending::Left => "PeerLeftError",
            Ending::Died => "PeerDiedError",
            Ending::Lost => "PeerUnreachableError",
        },
        Error::Alone => "NoSendersError",
        Error::Truncated { .. } => "TruncatedError",
        Error::Mismatch(_) => "MismatchError",
        Error::Cancelled => "OperationCancelledError",
        Error::TimedOut => "OperationTimeoutError",
        Error::Aborted(_) => "ClosedError",
        Error::Access(_) => "AccessError",
        Error::NoSuchPeer(_) | Error::Invalid(_) => "InvalidArgumentError",
        Error::Forked => "ForkedError",
        Error::System { .. } => "SystemCallError",
        _ => "Error",
    }
}

pub(crate) fn convert_error(py: Python<'_>, error: Error) -> PyErr {
    let build_exception = || {
        let errors = py.import("trunkline.errors")?;
        let exception = errors.call_method1(get_class_name(&error), (error.to_string(),))?;
        let advice = match error.get_retry_advice() {
            RetryAdvice::Later => "LATER",
            RetryAdvice::AfterReconnect => "AFTER_RECONNECT",
            RetryAdvice::WithNewEndpoint => "WITH_NEW_ENDPOINT",
            _ => "NEVER",
        };
        exception.setattr("retry", errors.getattr("Retry")?.getattr(advice)?)?;
        match &error {
            Error::Gone(departure) => exception.setattr("peer", departure.peer.index())?,
            Error::Truncated { status, .. } => {
                exception.setattr("status", Status::from(*status))?
            }
            _ => {}
        }
        Ok(exception)
    };
    build_exception().map_or_else(|failure| failure, PyErr::from_value)
}

pub(crate) fn build_invalid_error(py: Python<'_>, message: impl Into<String>) -> PyErr {
    convert_error(py, Error::Invalid(message.into()))
}

/// Runs `call` with the GIL released, and converts its error.
pub(crate) fn run_detached<T: Send>(
    py: Python<'_>,
    call: impl FnOnce() -> trunkline::Result<T> + Send,
) -> PyResult<T> {
    py.detach(call).map_err(|error| convert_error(py, error))
}
