//! Reads a tensor's memory through DLPack.
//!
//! The capsule is never marked as consumed, so its own destructor releases the tensor.

use std::ffi::c_void;

use pyo3::exceptions::PyBufferError;
use pyo3::ffi;
use pyo3::prelude::*;

use super::buffer::{MemoryLayout, RawBytes};
use super::datatype::Datatype;

/// `kDLCPU`, and `kDLCUDAHost` and `kDLROCMHost`, which are pinned host memory.
const HOST_DEVICE_TYPES: [i32; 3] = [1, 3, 11];
const READ_ONLY_FLAG: u64 = 1;
const IS_COPIED_FLAG: u64 = 2;

/// `DLTensor`, with which `DLManagedTensor` starts too.
#[repr(C)]
struct Tensor {
    data: *mut u8,
    device_type: i32,
    device_id: i32,
    dimension_count: i32,
    type_code: u8,
    type_bits: u8,
    type_lanes: u16,
    shape: *const i64,
    /// In elements. Null means contiguous.
    strides: *const i64,
    byte_offset: u64,
}

/// `DLManagedTensorVersioned`.
#[repr(C)]
struct VersionedTensor {
    major_version: u32,
    minor_version: u32,
    manager_context: *mut c_void,
    deleter: *mut c_void,
    flags: u64,
    tensor: Tensor,
}

/// Returns the object that keeps the memory of `object` alive, and that memory.
pub(super) fn export_tensor<'py>(
    object: &Bound<'py, PyAny>,
) -> PyResult<(Bound<'py, PyAny>, MemoryLayout)> {
    let py = object.py();
    let owner = py.import("trunkline._dlpack")?.call_method1("export_capsule", (object,))?;
    let capsule = owner.get_item(0)?;
    // SAFETY: a capsule's name says which structure it holds, and that lives as long as the capsule.
    let layout = unsafe {
        let find_structure = |name: &std::ffi::CStr| {
            (ffi::PyCapsule_IsValid(capsule.as_ptr(), name.as_ptr()) != 0)
                .then(|| ffi::PyCapsule_GetPointer(capsule.as_ptr(), name.as_ptr()))
        };
        if let Some(structure) = find_structure(c"dltensor_versioned")
            && structure.cast::<u32>().read() == 1
        {
            let VersionedTensor { flags, tensor, .. } = &*structure.cast();
            read_layout(tensor, flags & (READ_ONLY_FLAG | IS_COPIED_FLAG) != 0)?
        } else if let Some(structure) = find_structure(c"dltensor") {
            read_layout(&*structure.cast(), false)?
        } else {
            return Err(PyBufferError::new_err("__dlpack__ returned no capsule of DLPack 0 or 1"));
        }
    };
    Ok((owner, layout))
}

/// # Safety
/// `tensor` must be valid, and outlive the use of the layout.
unsafe fn read_layout(tensor: &Tensor, is_read_only: bool) -> PyResult<MemoryLayout> {
    if !HOST_DEVICE_TYPES.contains(&tensor.device_type) {
        return Err(PyBufferError::new_err(format!(
            "the tensor is on DLPack device type {}, but Trunkline supports only host memory",
            tensor.device_type
        )));
    }
    let item_bits = usize::from(tensor.type_bits) * usize::from(tensor.type_lanes);
    if !item_bits.is_multiple_of(8) {
        return Err(PyBufferError::new_err(format!(
            "elements of {item_bits} bits are not whole bytes"
        )));
    }
    let (mut element_count, mut is_contiguous, item_bytes) = (1, true, item_bits / 8);
    for dimension in (0..tensor.dimension_count as usize).rev() {
        // SAFETY: each array has `dimension_count` entries.
        let (extent, stride) = unsafe {
            let stride = (!tensor.strides.is_null()).then(|| *tensor.strides.add(dimension));
            (*tensor.shape.add(dimension), stride)
        };
        is_contiguous &= extent == 1 || stride.is_none_or(|stride| stride == element_count);
        element_count *= extent;
    }
    let start = tensor.data.wrapping_add(tensor.byte_offset as usize);
    Ok(MemoryLayout {
        // SAFETY: the caller's guarantee. The bytes are used only if they are contiguous.
        bytes: unsafe { RawBytes::new(start, element_count as usize * item_bytes) },
        datatype: match tensor.type_lanes {
            1 => Datatype::from_dlpack_code(tensor.type_code, item_bytes),
            _ => Datatype::Opaque,
        },
        item_bytes,
        is_contiguous: is_contiguous || element_count == 0,
        is_read_only,
    })
}
