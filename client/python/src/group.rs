//! The collectives of a group of ranks.

use std::ops::Deref;

use pyo3::prelude::*;
use pyo3::types::PyByteArray;
use trunkline::Collective;
use trunkline::raw::ByteOperator;

use crate::error::build_invalid_error;
use crate::interrupt::compute_deadline;
use crate::memory::{Access, PythonBuffer, RawBytes};
use crate::operator::select_operator;
use crate::progress::{Outcome, Owners};
use crate::request::{EndpointRef, Request};

type Object<'a, 'py> = &'a Bound<'py, PyAny>;

/// The input of a collective. One that overlaps the output is copied first.
enum Input {
    Borrowed(RawBytes),
    Copied(Vec<u8>),
}

impl Deref for Input {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        match self {
            Self::Borrowed(bytes) => bytes,
            Self::Copied(bytes) => bytes,
        }
    }
}

/// The input and the output of a collective. Either is `None` on a rank that does not use it.
struct BufferPair([Option<PythonBuffer>; 2]);

impl BufferPair {
    fn new(input: Object<'_, '_>, output: Object<'_, '_>) -> PyResult<Self> {
        let get_buffer = |object: Object<'_, '_>, access| {
            (!object.is_none()).then(|| PythonBuffer::new(object, access)).transpose()
        };
        Ok(Self([get_buffer(input, Access::Read)?, get_buffer(output, Access::Write)?]))
    }

    fn select_operator(&self, py: Python<'_>, name: &str) -> PyResult<&'static dyn ByteOperator> {
        let result = match &self.0 {
            [Some(input), Some(output)] if input.datatype != output.datatype => Err(format!(
                "the input is {}, but the output is {}",
                input.datatype, output.datatype
            )),
            [Some(buffer), _] | [_, Some(buffer)] => select_operator(name, buffer.datatype),
            [None, None] => Err("a reduction needs a buffer".into()),
        };
        result.map_err(|message| build_invalid_error(py, message))
    }
}

#[pyclass(frozen, module = "trunkline._native")]
pub(crate) struct Group {
    endpoint: EndpointRef,
    group: trunkline::Group,
}

impl Group {
    pub(crate) fn new(endpoint: EndpointRef, group: trunkline::Group) -> Self {
        Self { endpoint, group }
    }

    fn start(
        &self,
        py: Python<'_>,
        collective: Collective<Outcome>,
        timeout: Option<f64>,
    ) -> PyResult<Request> {
        let deadline = compute_deadline(py, timeout)?;
        self.endpoint.start_request(py, |endpoint| {
            endpoint.start_collective(Owners::default(), deadline, collective)
        })
    }

    fn start_with_buffers(
        &self,
        py: Python<'_>,
        BufferPair(buffers): BufferPair,
        timeout: Option<f64>,
        build: impl FnOnce(&trunkline::Group, Input, RawBytes) -> Collective<RawBytes> + Send,
    ) -> PyResult<Request> {
        let deadline = compute_deadline(py, timeout)?;
        let [input, output] = buffers
            .each_ref()
            .map(|buffer| buffer.as_ref().map_or(RawBytes::EMPTY, |buffer| buffer.bytes));
        let owners = buffers.map(|buffer| buffer.map(|buffer| buffer.owner));
        self.endpoint.start_request(py, |endpoint| {
            let input = if input.overlaps(output) {
                Input::Copied(input.to_vec())
            } else {
                Input::Borrowed(input)
            };
            let collective = build(&self.group, input, output).map(|_| Outcome::Nothing);
            endpoint.start_collective(owners, deadline, collective)
        })
    }
}

#[pymethods]
impl Group {
    #[getter]
    fn rank(&self) -> usize {
        self.group.rank()
    }

    #[getter]
    fn size(&self) -> usize {
        self.group.size()
    }

    /// Each member's rank in the job.
    fn list_job_ranks(&self) -> Vec<usize> {
        (0..).map_while(|member| Some(self.group.peer(member)?.index())).collect()
    }

    fn barrier(&self, py: Python<'_>, timeout: Option<f64>) -> PyResult<Request> {
        self.start(py, Collective::barrier(&self.group).map(|()| Outcome::Nothing), timeout)
    }

    fn split(
        &self,
        py: Python<'_>,
        color: usize,
        key: usize,
        timeout: Option<f64>,
    ) -> PyResult<Request> {
        self.start(py, Collective::split(&self.group, color, key).map(Outcome::Group), timeout)
    }

    fn broadcast(
        &self,
        data: Object<'_, '_>,
        root: usize,
        timeout: Option<f64>,
    ) -> PyResult<Request> {
        let py = data.py();
        let buffer = match PythonBuffer::new(data, Access::Write) {
            // The library takes the root's buffer as writable too, so a read-only one is copied.
            Err(_) if root == self.group.rank() => {
                let readable = PythonBuffer::new(data, Access::Read)?;
                PythonBuffer::new(&PyByteArray::new(py, &readable.bytes), Access::Write)?
            }
            buffer => buffer?,
        };
        self.start_with_buffers(py, BufferPair([None, Some(buffer)]), timeout, |group, _, data| {
            Collective::broadcast(group, root, data)
        })
    }

    fn allreduce(&self, data: Object<'_, '_>, op: &str, timeout: Option<f64>) -> PyResult<Request> {
        let buffers = BufferPair([None, Some(PythonBuffer::new(data, Access::Write)?)]);
        let operator = buffers.select_operator(data.py(), op)?;
        self.start_with_buffers(data.py(), buffers, timeout, |group, _, data| {
            Collective::allreduce_bytes(group, data, operator)
        })
    }

    fn reduce(
        &self,
        input: Object<'_, '_>,
        output: Object<'_, '_>,
        root: usize,
        op: &str,
        timeout: Option<f64>,
    ) -> PyResult<Request> {
        let buffers = BufferPair::new(input, output)?;
        let operator = buffers.select_operator(input.py(), op)?;
        self.start_with_buffers(input.py(), buffers, timeout, |group, input, output| {
            Collective::reduce_bytes(group, root, input, output, operator)
        })
    }

    fn reduce_scatter(
        &self,
        input: Object<'_, '_>,
        output: Object<'_, '_>,
        op: &str,
        timeout: Option<f64>,
    ) -> PyResult<Request> {
        let buffers = BufferPair::new(input, output)?;
        let operator = buffers.select_operator(input.py(), op)?;
        self.start_with_buffers(input.py(), buffers, timeout, |group, input, output| {
            Collective::reduce_scatter_bytes(group, input, output, operator)
        })
    }

    fn gather(
        &self,
        input: Object<'_, '_>,
        output: Object<'_, '_>,
        root: usize,
        timeout: Option<f64>,
    ) -> PyResult<Request> {
        self.start_with_buffers(
            input.py(),
            BufferPair::new(input, output)?,
            timeout,
            |group, input, output| Collective::gather(group, root, input, output),
        )
    }

    fn scatter(
        &self,
        input: Object<'_, '_>,
        output: Object<'_, '_>,
        root: usize,
        timeout: Option<f64>,
    ) -> PyResult<Request> {
        self.start_with_buffers(
            input.py(),
            BufferPair::new(input, output)?,
            timeout,
            |group, input, output| Collective::scatter(group, root, input, output),
        )
    }

    fn allgather(
        &self,
        input: Object<'_, '_>,
        output: Object<'_, '_>,
        timeout: Option<f64>,
    ) -> PyResult<Request> {
        self.start_with_buffers(
            input.py(),
            BufferPair::new(input, output)?,
            timeout,
            Collective::allgather,
        )
    }

    fn alltoall(
        &self,
        input: Object<'_, '_>,
        output: Object<'_, '_>,
        timeout: Option<f64>,
    ) -> PyResult<Request> {
        self.start_with_buffers(
            input.py(),
            BufferPair::new(input, output)?,
            timeout,
            Collective::alltoall,
        )
    }

    /// The counts are of each buffer's own elements.
    fn alltoallv(
        &self,
        input: Object<'_, '_>,
        mut input_counts: Vec<usize>,
        output: Object<'_, '_>,
        mut output_counts: Vec<usize>,
        timeout: Option<f64>,
    ) -> PyResult<Request> {
        let buffers = BufferPair::new(input, output)?;
        for (counts, buffer) in [&mut input_counts, &mut output_counts].into_iter().zip(&buffers.0)
        {
            let item_bytes = buffer.as_ref().map_or(1, |buffer| buffer.item_bytes);
            counts.iter_mut().for_each(|count| *count = count.saturating_mul(item_bytes));
        }
        self.start_with_buffers(input.py(), buffers, timeout, |group, input, output| {
            Collective::alltoallv(group, input, input_counts, output, output_counts)
        })
    }
}
