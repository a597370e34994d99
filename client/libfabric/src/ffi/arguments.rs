//! Converts the buffers, strings and timeouts that C passes.

use std::ffi::{CStr, c_char, c_int};
use std::time::Duration;

use trunkline::raw::{RecvBuffer, SendBuffer};

use crate::abi::*;
use crate::bounce::LocalBuffer;
use crate::error::{Result, require};
use crate::info::{IOV_LIMIT, MAX_MESSAGE_BYTES};
use crate::name_service::ServiceName;

/// A buffer of the application, which is read-only or writable according to the call.
pub trait UserBuffer: Copy {
    const EMPTY: Self;

    /// One contiguous buffer in place of `parts`.
    fn join_parts(parts: &[Self]) -> LocalBuffer<Self>;

    /// # Safety
    /// As for the type's `new`.
    unsafe fn from_raw_parts(start: *mut u8, len: usize) -> Self;
}

impl UserBuffer for SendBuffer {
    const EMPTY: Self = Self::EMPTY;

    fn join_parts(parts: &[Self]) -> LocalBuffer<Self> {
        LocalBuffer::gather(parts)
    }

    #[inline]
    unsafe fn from_raw_parts(start: *mut u8, len: usize) -> Self {
        // SAFETY: guaranteed by the caller.
        unsafe { Self::new(start, len) }
    }
}

impl UserBuffer for RecvBuffer {
    const EMPTY: Self = Self::EMPTY;

    fn join_parts(parts: &[Self]) -> LocalBuffer<Self> {
        LocalBuffer::prepare_scatter(parts)
    }

    #[inline]
    unsafe fn from_raw_parts(start: *mut u8, len: usize) -> Self {
        // SAFETY: guaranteed by the caller.
        unsafe { Self::new(start, len) }
    }
}

/// `buffer` may be null if `len` is 0.
///
/// # Safety
/// The API contract.
#[inline]
pub unsafe fn make_buffer<B: UserBuffer>(buffer: Pointer, len: usize) -> Result<B> {
    require(len <= MAX_MESSAGE_BYTES, FI_EMSGSIZE)?;
    require(len == 0 || !buffer.is_null(), FI_EFAULT)?;
    // SAFETY: the API contract.
    Ok(unsafe { B::from_raw_parts(buffer.cast(), len) })
}

/// [`make_buffer`] for an operation that could also have several buffers.
///
/// # Safety
/// The API contract.
#[inline(always)]
pub unsafe fn make_local_buffer<B: UserBuffer>(
    buffer: Pointer,
    len: usize,
) -> Result<LocalBuffer<B>> {
    // SAFETY: the API contract.
    unsafe { make_buffer::<B>(buffer, len) }.map(LocalBuffer::from)
}

/// `elements` may be null if `count` is 0. Fails if `count` exceeds the provider's `iov_limit`.
///
/// # Safety
/// The API contract.
#[inline]
pub unsafe fn read_vector<'a, T>(elements: *const T, count: usize) -> Result<&'a [T]> {
    require(count <= IOV_LIMIT, FI_EINVAL)?;
    // SAFETY: the API contract.
    Ok(if count == 0 { &[] } else { unsafe { std::slice::from_raw_parts(elements, count) } })
}

/// # Safety
/// The API contract.
#[inline]
pub unsafe fn read_iov<B: UserBuffer>(iov: Iov, count: usize) -> Result<LocalBuffer<B>> {
    // SAFETY: the API contract.
    unsafe {
        match read_vector(iov, count)? {
            [part] => make_local_buffer(part.iov_base, part.iov_len),
            parts => join_buffers(parts.iter().map(|part| (part.iov_base, part.iov_len))),
        }
    }
}

/// Uses a bounce buffer if several of `ranges`, at most `IOV_LIMIT`, are not empty.
///
/// # Safety
/// The API contract.
#[inline(never)]
pub unsafe fn join_buffers<B: UserBuffer>(
    ranges: impl Iterator<Item = (Pointer, usize)>,
) -> Result<LocalBuffer<B>> {
    let (mut parts, mut part_count, mut total_len) = ([B::EMPTY; IOV_LIMIT], 0, 0);
    for (start, len) in ranges.filter(|&(_, len)| len > 0) {
        // SAFETY: the API contract.
        parts[part_count] = unsafe { make_buffer(start, len)? };
        (part_count, total_len) = (part_count + 1, total_len + len);
    }
    require(total_len <= MAX_MESSAGE_BYTES, FI_EMSGSIZE)?;
    Ok(if part_count <= 1 { parts[0].into() } else { B::join_parts(&parts[..part_count]) })
}

/// Resolves `node` and `service`, of which either may be null. `flags` are those of `fi_getinfo`.
///
/// # Safety
/// The API contract.
pub unsafe fn read_service_name(
    node: CharPointer,
    service: CharPointer,
    flags: u64,
) -> Result<ServiceName> {
    let read_text = |text: CharPointer| {
        // SAFETY: the API contract.
        (!text.is_null()).then(|| unsafe { CStr::from_ptr(text) }.to_string_lossy())
    };
    ServiceName::resolve(read_text(node).as_deref(), read_text(service).as_deref(), flags)
}

/// Copies at most `*len` of `bytes`, and sets `*len` to their full length. Returns whether all fit.
///
/// # Safety
/// `output` must be null or valid for `*len` bytes.
pub unsafe fn copy_bytes(bytes: &[u8], output: Pointer, len: *mut usize) -> bool {
    // SAFETY: guaranteed by the caller.
    unsafe {
        let capacity = if output.is_null() { 0 } else { *len };
        *len = bytes.len();
        RecvBuffer::new(output.cast(), capacity)
            .bytes()
            .write(0, &bytes[..capacity.min(bytes.len())]);
        capacity >= bytes.len()
    }
}

/// Copies `text`, truncated to `capacity` and NUL-terminated. Returns the bytes written.
///
/// # Safety
/// `output` must be valid for `capacity` bytes.
pub unsafe fn copy_text(text: &[u8], output: *mut c_char, capacity: usize) -> usize {
    let Some(max_len) = capacity.checked_sub(1) else { return 0 };
    let terminated_text = [&text[..text.len().min(max_len)], &[0]].concat();
    // SAFETY: guaranteed by the caller.
    unsafe { output.cast::<u8>().copy_from(terminated_text.as_ptr(), terminated_text.len()) };
    terminated_text.len()
}

/// Returns a copy of `text` in `output`, or `text` itself if there is no output buffer.
///
/// # Safety
/// `output` must be null or valid for `capacity` bytes.
pub unsafe fn return_text(text: &CStr, output: *mut c_char, capacity: usize) -> CharPointer {
    // SAFETY: guaranteed by the caller.
    let is_copied =
        !output.is_null() && unsafe { copy_text(text.to_bytes(), output, capacity) } > 0;
    if is_copied { output } else { text.as_ptr() }
}

/// A negative value of `milliseconds` means no timeout.
pub fn convert_timeout(milliseconds: c_int) -> Option<Duration> {
    milliseconds.try_into().ok().map(Duration::from_millis)
}
