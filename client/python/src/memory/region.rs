//! A region as an exporter of the buffer protocol.

use std::ffi::c_int;

use pyo3::ffi;
use pyo3::prelude::*;
use trunkline::Buffer;

#[pyclass(frozen, module = "trunkline._native")]
pub(crate) struct Region {
    /// Never dereferenced, as Python and peers write its bytes.
    _buffer: Buffer<u8>,
    address: usize,
    len: usize,
}

impl Region {
    pub(crate) fn new(mut buffer: Buffer<u8>) -> Self {
        Self {
            address: buffer.as_mut_ptr().expose_provenance(),
            len: buffer.len(),
            _buffer: buffer,
        }
    }
}

#[pymethods]
impl Region {
    unsafe fn __getbuffer__(
        this: Bound<'_, Self>,
        view: *mut ffi::Py_buffer,
        flags: c_int,
    ) -> PyResult<()> {
        let Self { address, len, .. } = *this.get();
        let start = std::ptr::with_exposed_provenance_mut(address);
        // SAFETY: the view takes a reference to the region, whose memory never moves.
        match unsafe { ffi::PyBuffer_FillInfo(view, this.as_ptr(), start, len as isize, 0, flags) }
        {
            0 => Ok(()),
            _ => Err(PyErr::fetch(this.py())),
        }
    }
}
