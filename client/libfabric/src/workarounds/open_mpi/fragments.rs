//! Raises the BTL's eager limit from 4 KiB to the 64 KiB of Open MPI's own TCP transport.
//!
//! The BTL's fragment size is a compile-time constant. It determines the size of the buffers in
//! its pool, the length of the receives that it posts, and its module's limits. This module
//! enlarges the buffers as the pool is created. Only if that succeeds do the endpoint lengthen
//! the receives and the module get higher limits.

use std::ffi::{CStr, c_int, c_void};
use std::mem::transmute;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicPtr};

use super::endpoints;
use super::mca::{BtlModule, Class};
use crate::error::print_diagnostic;
use crate::sys::LoadedLibrary;

/// `MCA_BTL_OFI_FRAG_SIZE`
const ORIGINAL_FRAGMENT_BYTES: usize = 4096;
/// `MCA_BTL_OFI_RECV_SIZE`, which includes the BTL's header.
pub const ORIGINAL_RECEIVE_BYTES: usize = ORIGINAL_FRAGMENT_BYTES + 16;
/// 64 KiB of payload, and the PML's header.
const FRAGMENT_BYTES: usize = (64 << 10) + 256;
pub const FRAGMENT_GROWTH_BYTES: usize = FRAGMENT_BYTES - ORIGINAL_FRAGMENT_BYTES;
/// The pool grows by this many fragments at a time, instead of by 1,024.
const FRAGMENTS_PER_ALLOCATION: c_int = 16;
const FRAGMENT_CLASS: &CStr = c"mca_btl_ofi_base_frag_t";
const INIT_FREE_LIST: &CStr = c"opal_free_list_init";

static ORIGINAL_INIT_FREE_LIST: AtomicPtr<c_void> = AtomicPtr::new(std::ptr::null_mut());
static IS_POOL_ENLARGED: AtomicBool = AtomicBool::new(false);
/// The module that uses the enlarged pool.
static MODULE: AtomicPtr<BtlModule> = AtomicPtr::new(std::ptr::null_mut());
/// Whether the BTL uses this provider with a pool that could not be enlarged.
static HAS_ENLARGEMENT_FAILED: AtomicBool = AtomicBool::new(false);

type InitFreeList = unsafe extern "C" fn(
    *mut c_void,
    usize,
    usize,
    *const Class,
    usize,
    usize,
    c_int,
    c_int,
    c_int,
    *mut c_void,
    c_int,
    *mut c_void,
    *mut c_void,
    *mut c_void,
) -> c_int;

/// # Safety
/// `library` must contain the BTL, and no other thread may be in Open MPI.
pub unsafe fn intercept_pool_creation(library: &LoadedLibrary) {
    let Some(original) = library.find_symbol(INIT_FREE_LIST) else { return };
    ORIGINAL_INIT_FREE_LIST.store(original.as_ptr(), Relaxed);
    // SAFETY: the signatures are equal, and the provider is never unloaded.
    unsafe { library.replace_import(INIT_FREE_LIST, init_free_list as InitFreeList as usize) };
}

/// Raises the limits of `module` if its pool was enlarged, and returns whether it was.
///
/// # Safety
/// `module` must stay valid while the BTL's endpoint is open.
pub unsafe fn raise_limits(module: *mut BtlModule) -> bool {
    let is_enlarged = IS_POOL_ENLARGED.load(Relaxed);
    HAS_ENLARGEMENT_FAILED.store(!is_enlarged, Relaxed);
    if is_enlarged {
        MODULE.store(module, Relaxed);
        // SAFETY: guaranteed by the caller.
        unsafe { (*module).max_send_size = FRAGMENT_BYTES };
        select_eager_limit(true);
    }
    is_enlarged
}

/// Call it only on behalf of the BTL's open endpoint.
pub fn select_eager_limit(is_enlarged: bool) {
    let module = MODULE.load(Relaxed);
    let limit = if is_enlarged { FRAGMENT_BYTES } else { ORIGINAL_FRAGMENT_BYTES };
    if !module.is_null() {
        // SAFETY: the BTL frees its module after it has closed its endpoint. The PML reads each of
        // these words when it starts a send, and any combination of their values is valid.
        unsafe {
            (&raw mut (*module).eager_limit).write_volatile(limit);
            (&raw mut (*module).rndv_eager_limit).write_volatile(limit);
        }
    }
}

/// Prints the cause if a peer's enlarged fragment of `len` bytes has overflowed one of the BTL's
/// receives. Open MPI then aborts, and reports only an error code.
pub fn explain_truncation(len: usize, capacity: usize) {
    if capacity == ORIGINAL_RECEIVE_BYTES && HAS_ENLARGEMENT_FAILED.load(Relaxed) {
        print_diagnostic(format_args!(
            "a peer sent an Open MPI fragment of {len} bytes, but this rank's buffers hold \
             {capacity}, because the provider could not enlarge them here; use the same build of \
             Open MPI on every node, with /proc mounted and mprotect permitted"
        ));
    }
}

unsafe extern "C" fn init_free_list(
    list: *mut c_void,
    mut item_bytes: usize,
    item_alignment: usize,
    class: *const Class,
    payload_bytes: usize,
    payload_alignment: usize,
    mut initial_count: c_int,
    max_count: c_int,
    mut growth_count: c_int,
    memory_pool: *mut c_void,
    registration_flags: c_int,
    registration_cache: *mut c_void,
    init_item: *mut c_void,
    context: *mut c_void,
) -> c_int {
    // SAFETY: `class` is null or a class with a name, and `intercept_pool_creation` has stored the
    // original function.
    unsafe {
        if !class.is_null() && CStr::from_ptr((*class).name) == FRAGMENT_CLASS {
            let is_own_endpoint = endpoints::record_pool_creation();
            MODULE.store(std::ptr::null_mut(), Relaxed);
            IS_POOL_ENLARGED.store(is_own_endpoint, Relaxed);
            if is_own_endpoint {
                item_bytes += FRAGMENT_GROWTH_BYTES;
                (initial_count, growth_count) =
                    (FRAGMENTS_PER_ALLOCATION, FRAGMENTS_PER_ALLOCATION);
            }
        }
        let original: InitFreeList = transmute(ORIGINAL_INIT_FREE_LIST.load(Relaxed));
        original(
            list,
            item_bytes,
            item_alignment,
            class,
            payload_bytes,
            payload_alignment,
            initial_count,
            max_count,
            growth_count,
            memory_pool,
            registration_flags,
            registration_cache,
            init_item,
            context,
        )
    }
}
