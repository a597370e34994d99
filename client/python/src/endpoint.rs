//! An endpoint: attaching, peers, messages, windows and closing.

use std::collections::HashMap;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::types::{PyInt, PyList, PyTuple};
use trunkline::launcher::Placement;
use trunkline::raw::{
    Atomic, AtomicKind, Driver, Started, Width, WindowBuffer, WindowId, resolve_name,
};
use trunkline::{AccessError, Error, Job, Peer, RecvTag, SendTag, Source, TransferRange};
use trunkline_proto::socket::find_socket;
use zerocopy::FromBytes;

use crate::error::{build_invalid_error, convert_error, run_detached};
use crate::group::Group;
use crate::interrupt::{compute_deadline, run_interruptibly, wait_interruptibly};
use crate::memory::{Access, Datatype, PythonBuffer, Region};
use crate::progress::{Outcome, Owners, Task};
use crate::request::{EndpointRef, Request};
use crate::values::{Address, Handle};

/// The range of the interval at which a rank checks whether the others have joined.
const JOIN_POLL_INTERVALS: (Duration, Duration) =
    (Duration::from_micros(200), Duration::from_millis(10));

/// A source or `None` for any, a tag or `None` for any, and the mask of ignored tag bits.
type MatchArguments = (Option<usize>, Option<u64>, u64);

fn build_pattern((source, tag, ignore): MatchArguments) -> (Source, RecvTag) {
    let tag = tag.map_or(RecvTag::ANY, |tag| RecvTag::new(tag).ignoring(ignore));
    (source.map_or(Source::Any, Source::from), tag)
}

/// Reads (local, remote, length) triples from a buffer of 64-bit integers, or from any iterable.
fn extract_ranges(object: &Bound<'_, PyAny>) -> PyResult<Vec<TransferRange>> {
    let is_sequence = object.is_instance_of::<PyList>() || object.is_instance_of::<PyTuple>();
    if !is_sequence && let Ok(buffer) = PythonBuffer::new(object, Access::Read) {
        let triples = buffer.bytes.chunks_exact(size_of::<[u64; 3]>());
        if !matches!(buffer.datatype, Datatype::Signed(8) | Datatype::Unsigned(8))
            || !triples.remainder().is_empty()
        {
            return Err(PyTypeError::new_err(format!(
                "an array of ranges must hold triples of 64-bit integers, not {} bytes of {}",
                buffer.bytes.len(),
                buffer.datatype
            )));
        }
        let read_triple = |bytes| {
            <[u64; 3]>::read_from_bytes(bytes).expect("one triple").map(|word| word as usize)
        };
        return Ok(triples
            .map(read_triple)
            .map(|[local, remote, len]| TransferRange { local, remote, len })
            .collect());
    }
    let extract_range = |item: Bound<'_, PyAny>| match item.cast_exact::<PyTuple>() {
        Ok(tuple) => tuple.extract::<(usize, usize, usize)>(),
        Err(_) => item.extract::<[usize; 3]>().map(Into::into),
    };
    object.try_iter()?.map(|item| extract_range(item?).map(Into::into)).collect()
}

#[pyclass(frozen, module = "trunkline._native")]
pub(crate) struct Endpoint {
    endpoint: EndpointRef,
    world: Option<trunkline::Group>,
    /// The windows that have not been revoked, with the owners of their buffers.
    windows: Mutex<HashMap<Handle, (WindowId, Py<PyAny>)>>,
}

impl Endpoint {
    fn new(endpoint: trunkline::Endpoint, world: Option<trunkline::Group>) -> PyResult<Self> {
        Ok(Self { endpoint: EndpointRef::new(endpoint)?, world, windows: Mutex::default() })
    }

    fn start(
        &self,
        py: Python<'_>,
        owner: Option<Py<PyAny>>,
        timeout: Option<f64>,
        start: impl FnOnce(&mut Driver) -> trunkline::Result<Task> + Send,
    ) -> PyResult<Request> {
        let (owners, deadline): (Owners, _) = ([owner, None], compute_deadline(py, timeout)?);
        self.endpoint.start_request(py, |endpoint| endpoint.start(owners, deadline, start))
    }

    fn call_driver<T: Send>(
        &self,
        py: Python<'_>,
        call: impl FnOnce(&mut Driver) -> trunkline::Result<T> + Send,
    ) -> PyResult<T> {
        run_detached(py, || self.endpoint.with_driver(call))
    }

    fn finish_close(
        &self,
        py: Python<'_>,
        abort_reason: Option<&str>,
        timeout: Duration,
    ) -> PyResult<()> {
        if self.endpoint.is_inherited() {
            return Ok(());
        }
        run_detached(py, || {
            let result = self.endpoint.finish_close(abort_reason, timeout);
            self.windows.lock().clear();
            result.or_else(|error| if abort_reason.is_some() { Ok(()) } else { Err(error) })
        })
    }
}

impl Drop for Endpoint {
    fn drop(&mut self) {
        // Requests and groups may keep the endpoint alive, but not the windows' buffers.
        if !self.windows.get_mut().is_empty() {
            Python::attach(|py| self.finish_close(py, Some("it was dropped"), Duration::ZERO)).ok();
        }
    }
}

#[pymethods]
impl Endpoint {
    #[staticmethod]
    fn open(py: Python<'_>, job: String, socket: Option<PathBuf>) -> PyResult<Self> {
        let socket = socket.unwrap_or_else(find_socket);
        Self::new(run_interruptibly(py, move || trunkline::Endpoint::open_at(socket, &job))?, None)
    }

    /// `placement` is the job's name, the rank, the size and the bootstrap node.
    #[staticmethod]
    fn join(
        py: Python<'_>,
        placement: Option<(String, u32, u32, String)>,
        socket: Option<PathBuf>,
        timeout: Option<f64>,
    ) -> PyResult<Self> {
        let (socket, deadline) =
            (socket.unwrap_or_else(find_socket), compute_deadline(py, timeout)?);
        let mut joining = run_interruptibly(py, move || {
            let placement = match placement {
                Some((job, rank, size, root)) => {
                    Placement { job, rank, size, root, preconnect: false }
                }
                None => Placement::from_env()?,
            };
            Job::start_joining(socket, &placement)
        })?;
        let (mut interval, max_interval) = JOIN_POLL_INTERVALS;
        let result = wait_interruptibly(py, deadline, |_| match joining.is_ready() {
            Ok(false) => {
                std::thread::sleep(interval);
                interval = max_interval.min(2 * interval);
                None
            }
            result => Some(result),
        })?;
        let job = run_detached(py, || {
            result.unwrap_or(Err(Error::TimedOut)).and_then(|_| joining.wait())
        })?;
        let world = job.world();
        Self::new(job.into_endpoint(), Some(world))
    }

    fn get_world(&self) -> Option<Group> {
        self.world.clone().map(|world| Group::new(self.endpoint.clone(), world))
    }

    fn get_address(&self, py: Python<'_>, peer: Option<usize>) -> PyResult<Address> {
        let get_address = |driver: &mut Driver| {
            peer.map_or(Ok(driver.address()), |peer| driver.get_peer_address(peer.into()))
        };
        self.call_driver(py, get_address).map(Address)
    }

    fn connect(&self, py: Python<'_>, address: &Address) -> PyResult<usize> {
        self.call_driver(py, |driver| driver.connect(&address.0)).map(Peer::index)
    }

    fn publish(&self, py: Python<'_>, name: String) -> PyResult<()> {
        let endpoint = self.endpoint.clone();
        run_interruptibly(py, move || endpoint.with_endpoint(|endpoint| endpoint.publish(&name)))
    }

    fn resolve(&self, py: Python<'_>, name: String, node: String) -> PyResult<Address> {
        let socket = self.call_driver(py, |driver| driver.get_socket().map(PathBuf::from))?;
        run_interruptibly(py, move || resolve_name(&socket, &node, &name)).map(Address)
    }

    fn forget(&self, py: Python<'_>, peer: usize) -> PyResult<()> {
        self.call_driver(py, |driver| driver.forget_peer(peer.into()))
    }

    fn disconnect(&self, py: Python<'_>, peer: usize, timeout: Option<f64>) -> PyResult<Request> {
        self.start(py, None, timeout, |driver| {
            driver.start_disconnect(peer.into())?;
            Ok(build_disconnect_task(peer.into()))
        })
    }

    fn reconnect(&self, py: Python<'_>, peer: usize, timeout: Option<f64>) -> PyResult<usize> {
        let (peer, deadline) = (Peer::from(peer), compute_deadline(py, timeout)?);
        let Some(reconnection) = self.call_driver(py, |driver| driver.start_reconnect(peer))?
        else {
            return self.connect(py, &self.get_address(py, Some(peer.index()))?);
        };
        self.start(py, None, timeout, |_| Ok(build_disconnect_task(peer)))?.complete(py)?;
        let exchange = reconnection.create_exchange();
        let reply = run_interruptibly(py, move || exchange.run(deadline))?;
        self.call_driver(py, |driver| driver.finish_reconnect(reconnection, reply)).map(Peer::index)
    }

    fn departure(&self, py: Python<'_>, timeout: Option<f64>) -> PyResult<Request> {
        let take_departure = |driver: &mut Driver| {
            let result = driver.check_usable().map(|()| driver.next_departure());
            Some(result.transpose()?.map(Outcome::Departure))
        };
        self.start(py, None, timeout, |_| Ok(Task::from_condition(take_departure)))
    }

    fn flush(&self, py: Python<'_>, timeout: Option<f64>) -> PyResult<Request> {
        let poll_flush = |driver: &mut Driver| {
            (driver.poll_flush() || driver.check_usable().is_err())
                .then(|| driver.flush().map(|()| Outcome::Nothing))
        };
        self.start(py, None, timeout, |_| Ok(Task::from_condition(poll_flush)))
    }

    fn send(
        &self,
        peer: usize,
        data: &Bound<'_, PyAny>,
        tag: u64,
        immediate: Option<u64>,
        synchronous: bool,
        timeout: Option<f64>,
    ) -> PyResult<Request> {
        let PythonBuffer { owner, bytes, .. } = PythonBuffer::new(data, Access::Read)?;
        let tag =
            immediate.map_or(SendTag::new(tag), |immediate| SendTag::new(tag).immediate(immediate));
        let tag = if synchronous { tag.synchronous() } else { tag };
        self.start(data.py(), Some(owner), timeout, |driver| {
            driver.start_send(peer.into(), tag.polled(), bytes.to_send_buffer()).map(Task::Transfer)
        })
    }

    fn recv(
        &self,
        buffer: &Bound<'_, PyAny>,
        pattern: MatchArguments,
        timeout: Option<f64>,
    ) -> PyResult<Request> {
        let PythonBuffer { owner, bytes, .. } = PythonBuffer::new(buffer, Access::Write)?;
        let (from, tag) = build_pattern(pattern);
        self.start(buffer.py(), Some(owner), timeout, |driver| {
            driver.start_recv(from, tag, bytes.to_recv_buffer()).map(Task::Transfer)
        })
    }

    fn recv_bytes(
        &self,
        py: Python<'_>,
        pattern: MatchArguments,
        timeout: Option<f64>,
    ) -> PyResult<Request> {
        let (from, tag) = build_pattern(pattern);
        self.start(py, None, timeout, |driver| {
            driver.start_unsized_recv(from, tag).map(|id| Task::Transfer(Started::Pending(id)))
        })
    }

    fn probe(
        &self,
        py: Python<'_>,
        pattern: MatchArguments,
        timeout: Option<f64>,
    ) -> PyResult<Request> {
        let (from, tag) = build_pattern(pattern);
        self.start(py, None, timeout, |driver| {
            // With a timeout of zero, this is the only poll.
            driver.probe(from, tag)?;
            Ok(Task::for_probe(from, tag))
        })
    }

    fn alloc(&self, py: Python<'_>, nbytes: usize) -> PyResult<Region> {
        run_detached(py, || self.endpoint.with_endpoint(|endpoint| endpoint.alloc(nbytes)))
            .map(Region::new)
    }

    fn expose(&self, buffer: &Bound<'_, PyAny>, writable: bool) -> PyResult<Handle> {
        let access = if writable { Access::Write } else { Access::Read };
        let PythonBuffer { owner, bytes, .. } = PythonBuffer::new(buffer, access)?;
        self.call_driver(buffer.py(), |driver| {
            let (id, handle) = driver.expose_buffer(match access {
                Access::Write => WindowBuffer::Writable(bytes.to_recv_buffer()),
                Access::Read => WindowBuffer::ReadOnly(bytes.to_send_buffer()),
            })?;
            self.windows.lock().insert(Handle(handle), (id, owner));
            Ok(Handle(handle))
        })
    }

    fn revoke(&self, py: Python<'_>, handle: &Handle, timeout: Option<f64>) -> PyResult<Request> {
        let owner = self.windows.lock().get(handle).map(|(_, owner)| owner.clone_ref(py));
        self.start(py, owner, timeout, |driver| {
            let (id, _) = self.windows.lock().remove(handle).ok_or(AccessError::Revoked)?;
            driver.start_revoke(id).map(|started| Task::Revocation(started, id))
        })
    }

    /// A put if `is_write`, and otherwise a get. `ranges` may instead be one offset in the window.
    fn access(
        &self,
        is_write: bool,
        handle: &Handle,
        buffer: &Bound<'_, PyAny>,
        ranges: &Bound<'_, PyAny>,
        notify: Option<u64>,
        timeout: Option<f64>,
    ) -> PyResult<Request> {
        let access = if is_write { Access::Read } else { Access::Write };
        let PythonBuffer { owner, bytes, .. } = PythonBuffer::new(buffer, access)?;
        let ranges = match ranges.is_instance_of::<PyInt>() {
            true => vec![TransferRange { local: 0, remote: ranges.extract()?, len: bytes.len() }],
            false => extract_ranges(ranges)?,
        };
        let (window, tag) = (&handle.0, notify.map(SendTag::new));
        self.start(buffer.py(), Some(owner), timeout, |driver| {
            let started = match is_write {
                true => {
                    TransferRange::start_put(driver, window, &ranges, bytes.to_send_buffer(), tag)
                }
                false => {
                    TransferRange::start_get(driver, window, &ranges, bytes.to_recv_buffer(), tag)
                }
            };
            started.map(Task::Transfer)
        })
    }

    /// `target` is the offset and the width. `operands` is the operand and the expected value.
    fn atomic(
        &self,
        py: Python<'_>,
        name: &str,
        handle: &Handle,
        target: (u64, usize),
        operands: (u64, u64),
        timeout: Option<f64>,
    ) -> PyResult<Request> {
        let kind = match name {
            "fetch_add" => AtomicKind::FetchAdd,
            "swap" => AtomicKind::Swap,
            "compare_swap" => AtomicKind::CompareSwap,
            _ => return Err(build_invalid_error(py, format!("{name:?} is not an atomic"))),
        };
        let ((offset, width), (operand, expected)) = (target, operands);
        let width = match width {
            4 => Width::Four,
            8 => Width::Eight,
            _ => {
                return Err(build_invalid_error(
                    py,
                    format!("width is {width}, but must be 4 or 8"),
                ));
            }
        };
        let atomic = Atomic { kind, width, operand, expected };
        self.start(py, None, timeout, |driver| {
            driver.start_atomic(&handle.0, offset, atomic).map(Task::Transfer)
        })
    }

    /// Does nothing if the endpoint has been closed, or belongs to the parent process.
    fn close(&self, py: Python<'_>, timeout: Option<f64>) -> PyResult<()> {
        let deadline = compute_deadline(py, timeout)?;
        let Some(operation) = py.detach(|| self.endpoint.start_close()) else { return Ok(()) };
        let wait = |end_time| self.endpoint.wait(&operation, end_time).then_some(());
        match wait_interruptibly(py, deadline, wait) {
            Ok(Some(())) => {
                let get_remaining =
                    |deadline: Instant| deadline.saturating_duration_since(Instant::now());
                self.finish_close(py, None, deadline.map_or(Duration::MAX, get_remaining))
            }
            result => {
                self.abort(py, "its close was interrupted or timed out")?;
                result.and(Err(convert_error(py, Error::TimedOut)))
            }
        }
    }

    fn abort(&self, py: Python<'_>, reason: &str) -> PyResult<()> {
        self.finish_close(py, Some(reason), Duration::ZERO)
    }
}

fn build_disconnect_task(peer: Peer) -> Task {
    Task::from_condition(move |driver| driver.is_disconnected(peer).then_some(Ok(Outcome::Nothing)))
}
