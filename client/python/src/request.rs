//! An operation in progress, and the queue that reports its end to an event loop.

use std::sync::Arc;
use std::time::Instant;

use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;
use pyo3::types::PyBytes;
use trunkline::Error;

use crate::error::{convert_error, run_detached};
use crate::group::Group;
use crate::interrupt::{compute_deadline, wait_interruptibly};
use crate::progress::{Notifier, Operation, Outcome, SharedEndpoint};
use crate::values::{Departure, Status};

/// A reference to an endpoint. The last one joins the progress thread, with the GIL released.
#[derive(Clone)]
pub(crate) struct EndpointRef(Option<Arc<SharedEndpoint>>);

impl EndpointRef {
    pub(crate) fn new(endpoint: trunkline::Endpoint) -> PyResult<Self> {
        Ok(Self(Some(Arc::new(SharedEndpoint::new(endpoint)?))))
    }

    /// Makes the request for the operation that `start` returns.
    pub(crate) fn start_request(
        &self,
        py: Python<'_>,
        start: impl FnOnce(&SharedEndpoint) -> trunkline::Result<Arc<Operation>> + Send,
    ) -> PyResult<Request> {
        Ok(Request { operation: run_detached(py, || start(self))?, endpoint: self.clone() })
    }
}

impl std::ops::Deref for EndpointRef {
    type Target = SharedEndpoint;

    fn deref(&self) -> &SharedEndpoint {
        self.0.as_ref().expect("it is present until the drop")
    }
}

impl Drop for EndpointRef {
    fn drop(&mut self) {
        if let Some(endpoint) = self.0.take().and_then(Arc::into_inner) {
            Python::try_attach(|py| py.detach(|| drop(endpoint)));
        }
    }
}

#[pyclass(frozen, module = "trunkline._native")]
pub(crate) struct Request {
    endpoint: EndpointRef,
    operation: Arc<Operation>,
}

impl Request {
    fn wait_until(&self, py: Python<'_>, deadline: Option<Instant>) -> PyResult<bool> {
        if self.endpoint.is_inherited() {
            return Err(convert_error(py, Error::Forked));
        }
        let wait = |end_time| self.endpoint.wait(&self.operation, end_time).then_some(());
        Ok(wait_interruptibly(py, deadline, wait)?.is_some())
    }
}

#[pymethods]
impl Request {
    /// Returns whether the operation has ended within `timeout` seconds.
    #[pyo3(signature = (timeout=None))]
    fn wait(&self, py: Python<'_>, timeout: Option<f64>) -> PyResult<bool> {
        self.wait_until(py, compute_deadline(py, timeout)?)
    }

    /// Waits, and returns the result. If a signal handler raises, the operation is cancelled.
    pub(crate) fn complete(&self, py: Python<'_>) -> PyResult<Py<PyAny>> {
        if let Err(interruption) = self.wait_until(py, None) {
            // The handler of the exception may reuse the buffer at once.
            if self.cancel(py)? {
                self.wait_until(py, None)?;
            }
            return Err(interruption);
        }
        match self.operation.get_result().expect("it was waited for") {
            Err(error) => Err(convert_error(py, error.clone())),
            Ok(Outcome::Nothing) => Ok(py.None()),
            Ok(Outcome::Status(status)) => Status::from(*status).into_py_any(py),
            Ok(Outcome::Message(status, payload)) => {
                (PyBytes::new(py, payload), Status::from(*status)).into_py_any(py)
            }
            Ok(Outcome::Departure(departure)) => Departure(departure.clone()).into_py_any(py),
            Ok(Outcome::Group(group)) => {
                Group::new(self.endpoint.clone(), group.clone()).into_py_any(py)
            }
        }
    }

    /// Starts to cancel the operation. Returns false for a collective, which continues.
    fn cancel(&self, py: Python<'_>) -> PyResult<bool> {
        run_detached(py, || self.endpoint.cancel(&self.operation))
    }

    /// Has the progress thread advance the operation now.
    fn move_to_background(&self, py: Python<'_>) -> PyResult<()> {
        if self.operation.get_result().is_some() {
            return Ok(());
        }
        run_detached(py, || self.endpoint.move_to_background(&self.operation, None))
    }

    /// Adds `token` to `queue` when the operation has ended.
    fn notify(&self, py: Python<'_>, queue: &CompletionQueue, token: u64) -> PyResult<()> {
        let listener = Some((queue.0.clone(), token));
        run_detached(py, || self.endpoint.move_to_background(&self.operation, listener))
    }
}

#[pyclass(frozen, module = "trunkline._native")]
pub(crate) struct CompletionQueue(Arc<Notifier>);

#[pymethods]
impl CompletionQueue {
    #[new]
    fn new() -> PyResult<Self> {
        Ok(Self(Arc::new(Notifier::new()?)))
    }

    /// A descriptor that is readable while there are tokens.
    fn fileno(&self) -> i32 {
        self.0.get_descriptor()
    }

    fn take_tokens(&self) -> Vec<u64> {
        self.0.take_tokens()
    }
}
