//! Finds the memory of an object, and the reference that keeps it from being freed or resized.

use std::ffi::CStr;
use std::mem::MaybeUninit;
use std::ops::{Deref, DerefMut};
use std::ptr::NonNull;

use pyo3::exceptions::{PyBufferError, PyTypeError};
use pyo3::prelude::*;
use pyo3::types::PyMemoryView;
use pyo3::{ffi, intern};
use trunkline::raw::{RecvBuffer, SendBuffer};

use super::datatype::Datatype;
use super::dlpack;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Access {
    Read,
    Write,
}

/// Bytes that are valid while their [`PythonBuffer`]'s owner is held. They are written only if that
/// was requested with [`Access::Write`].
#[derive(Clone, Copy)]
pub(crate) struct RawBytes {
    start: NonNull<u8>,
    len: usize,
}

// SAFETY: the memory belongs to no thread.
unsafe impl Send for RawBytes {}
// SAFETY: as for `Send`.
unsafe impl Sync for RawBytes {}

impl RawBytes {
    pub(crate) const EMPTY: Self = Self { start: NonNull::dangling(), len: 0 };

    /// # Safety
    /// The bytes must stay valid for as long as the value or a copy is used.
    pub(crate) unsafe fn new(start: *mut u8, len: usize) -> Self {
        NonNull::new(start).filter(|_| len > 0).map_or(Self::EMPTY, |start| Self { start, len })
    }

    pub(crate) fn overlaps(self, other: Self) -> bool {
        let (start, other_start) = (self.start.addr().get(), other.start.addr().get());
        start < other_start + other.len && other_start < start + self.len
    }

    pub(crate) fn to_send_buffer(self) -> SendBuffer {
        // SAFETY: the operation's entry holds the owner until the operation has ended.
        unsafe { SendBuffer::new(self.start.as_ptr(), self.len) }
    }

    pub(crate) fn to_recv_buffer(self) -> RecvBuffer {
        // SAFETY: as in `to_send_buffer`.
        unsafe { RecvBuffer::new(self.start.as_ptr(), self.len) }
    }
}

impl Deref for RawBytes {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        // SAFETY: `new`'s caller keeps the bytes valid, and a program must not change them in flight.
        unsafe { std::slice::from_raw_parts(self.start.as_ptr(), self.len) }
    }
}

impl DerefMut for RawBytes {
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as in `deref`. A collective copies an input that overlaps its output.
        unsafe { std::slice::from_raw_parts_mut(self.start.as_ptr(), self.len) }
    }
}

/// What an exporter says about its memory.
pub(super) struct MemoryLayout {
    pub(super) bytes: RawBytes,
    pub(super) datatype: Datatype,
    pub(super) item_bytes: usize,
    pub(super) is_contiguous: bool,
    pub(super) is_read_only: bool,
}

/// Memory that the caller vouches for, which is faster to pass than a tensor through DLPack.
#[pyclass(frozen, module = "trunkline._native")]
pub(crate) struct Pointer {
    _owner: Py<PyAny>,
    bytes: RawBytes,
    datatype: Datatype,
    item_bytes: usize,
}

#[pymethods]
impl Pointer {
    /// `owner` must keep `nbytes` at `address` writable. `dtype` is a `DLDataTypeCode` and a size.
    #[new]
    fn new(owner: Py<PyAny>, address: usize, nbytes: usize, dtype: (u8, usize)) -> PyResult<Self> {
        if address == 0 && nbytes > 0 {
            return Err(PyBufferError::new_err(format!(
                "the tensor of {nbytes} bytes has no memory of its own"
            )));
        }
        // SAFETY: the caller's guarantee. The class is private to the package.
        let bytes =
            unsafe { RawBytes::new(std::ptr::with_exposed_provenance_mut(address), nbytes) };
        let (code, item_bytes) = dtype;
        Ok(Self {
            _owner: owner,
            bytes,
            datatype: Datatype::from_dlpack_code(code, item_bytes),
            item_bytes,
        })
    }
}

pub(crate) struct PythonBuffer {
    /// It may be dropped without the GIL, which defers the release.
    pub(crate) owner: Py<PyAny>,
    pub(crate) bytes: RawBytes,
    pub(crate) datatype: Datatype,
    pub(crate) item_bytes: usize,
}

impl PythonBuffer {
    pub(crate) fn new(object: &Bound<'_, PyAny>, access: Access) -> PyResult<Self> {
        if let Ok(pointer) = object.cast_exact::<Pointer>() {
            let Pointer { bytes, datatype, item_bytes, .. } = *pointer.get();
            return Ok(Self { owner: object.clone().unbind(), bytes, datatype, item_bytes });
        }
        let get_type_name = || object.get_type().name();
        // SAFETY: the object is alive.
        let (owner, layout) = if unsafe { ffi::PyObject_CheckBuffer(object.as_ptr()) } != 0 {
            export_buffer(object)?
        } else if object.hasattr(intern!(object.py(), "__dlpack__"))? {
            dlpack::export_tensor(object)?
        } else {
            return Err(PyTypeError::new_err(format!(
                "a buffer must support the buffer protocol or DLPack, which {} does not",
                get_type_name()?
            )));
        };
        let MemoryLayout { bytes, datatype, item_bytes, is_contiguous, is_read_only } = layout;
        let problem = match access {
            _ if !is_contiguous => "is not C-contiguous",
            Access::Write if is_read_only => "is read-only",
            _ => return Ok(Self { owner: owner.unbind(), bytes, datatype, item_bytes }),
        };
        Err(PyBufferError::new_err(format!("the {} {problem}", get_type_name()?)))
    }
}

/// Returns a `memoryview` that nobody else can release, and so locks `object`'s memory.
fn export_buffer<'py>(object: &Bound<'py, PyAny>) -> PyResult<(Bound<'py, PyAny>, MemoryLayout)> {
    let (owner, mut view) = (PyMemoryView::from(object)?, MaybeUninit::uninit());
    // SAFETY: the view is read only after it has been filled, and before it is released. The memory
    // stays exported through `owner`.
    let layout = unsafe {
        if ffi::PyObject_GetBuffer(owner.as_ptr(), view.as_mut_ptr(), ffi::PyBUF_FULL_RO) != 0 {
            return Err(PyErr::fetch(object.py()));
        }
        let view = view.assume_init_mut();
        let (format, item_bytes) = (CStr::from_ptr(view.format), view.itemsize as usize);
        let layout = MemoryLayout {
            bytes: RawBytes::new(view.buf.cast(), view.len as usize),
            datatype: Datatype::from_format(format, item_bytes),
            item_bytes,
            is_contiguous: ffi::PyBuffer_IsContiguous(view, b'C' as _) != 0,
            is_read_only: view.readonly != 0,
        };
        let has_objects = format
            .to_bytes()
            .split(|&byte| byte == b':')
            .step_by(2)
            .any(|codes| codes.contains(&b'O'));
        ffi::PyBuffer_Release(view);
        if has_objects {
            return Err(PyTypeError::new_err("a buffer must not hold Python objects"));
        }
        layout
    };
    Ok((owner.into_any(), layout))
}
