//! Works around a deadlock in Open MPI 4's `osc/pt2pt`.
//!
//! It answers a compare-and-swap with a blocking send while it holds a lock. If that send has to
//! wait, it serves the next request, which deadlocks on the lock. So the BTL must collect a send's
//! completion as soon as it has posted it. That poll prevents the batching of small messages, and
//! is therefore enabled only when the component creates its first window.

use std::ffi::{CStr, c_int, c_void};
use std::mem::transmute;
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::Relaxed;

use super::mca;
use crate::sys::LoadedLibrary;

const LIBRARY: &CStr = c"mca_osc_pt2pt.so";
/// The component calls it once for each window, before that can be accessed.
const DUPLICATE_COMMUNICATOR: &CStr = c"ompi_comm_dup";

type DuplicateCommunicator = unsafe extern "C" fn(*mut c_void, *mut c_void) -> c_int;

static ORIGINAL_DUPLICATE: AtomicPtr<c_void> = AtomicPtr::new(std::ptr::null_mut());

/// Where the component is not a library of its own, the workaround applies from the start.
///
/// # Safety
/// No other thread may be in Open MPI.
pub unsafe fn intercept_window_creation() {
    let is_intercepted = LoadedLibrary::find_by_name(LIBRARY).is_some_and(|library| {
        let Some(original) = library.find_symbol(DUPLICATE_COMMUNICATOR) else { return false };
        ORIGINAL_DUPLICATE.store(original.as_ptr(), Relaxed);
        let replacement = duplicate_communicator as DuplicateCommunicator as usize;
        // SAFETY: the signatures are equal, and the provider is never unloaded.
        unsafe { library.replace_import(DUPLICATE_COMMUNICATOR, replacement) }
    });
    if !is_intercepted {
        poll_after_each_send();
    }
}

fn poll_after_each_send() {
    if let Some(threshold) = mca::find_parameter::<c_int>(c"btl_ofi_progress_threshold") {
        // SAFETY: the parameter is an `int`. The component refuses `MPI_THREAD_MULTIPLE`.
        unsafe { threshold.write(0) };
    }
}

unsafe extern "C" fn duplicate_communicator(communicator: *mut c_void, copy: *mut c_void) -> c_int {
    poll_after_each_send();
    // SAFETY: this function replaces the stored one, which has the same signature.
    unsafe {
        let original: DuplicateCommunicator = transmute(ORIGINAL_DUPLICATE.load(Relaxed));
        original(communicator, copy)
    }
}
