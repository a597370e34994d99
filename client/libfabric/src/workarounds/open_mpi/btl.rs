//! Intercepts the BTL's start, and adapts it if it has opened an endpoint of this provider.

use std::ffi::{c_int, c_void};
use std::mem::transmute;
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::Relaxed;

use super::mca::{self, ATOMIC_FLAGS, AddProcs, BtlComponent, BtlModule, Callback};
use super::{backlog, endpoints, fragments, local_windows, polling, pt2pt};
use crate::abi::*;
use crate::sys::LoadedLibrary;

const FIRST_VERSION_WITH_CORRECT_OSC_RDMA: [c_int; 3] = [4, 1, 5];

static ORIGINAL_ADD_PROCS: AtomicPtr<()> = AtomicPtr::new(std::ptr::null_mut());

/// Call it from `fi_getinfo`. If the process has loaded a supported `ofi` BTL, it intercepts two
/// functions, which behave as before unless the BTL then selects this provider.
pub fn intercept_btl() {
    let Some(template) = mca::find_module_template() else { return };
    // SAFETY: these are Open MPI's static structures. They are written only by the first call,
    // which is in `MPI_Init`, before another thread can read them.
    unsafe {
        let template = template.as_ptr();
        if (*template).add_procs as *const () != add_procs as *const () {
            ORIGINAL_ADD_PROCS.store((*template).add_procs as *mut (), Relaxed);
            (*template).add_procs = add_procs;
            if let Some(library) = LoadedLibrary::find_by_address((*template).component.cast()) {
                fragments::intercept_pool_creation(&library);
            }
        }
    }
}

/// # Safety
/// `endpoint` must be that of `module`, and no other thread may be in Open MPI.
unsafe fn adapt_module(module: *mut BtlModule, endpoint: Fid) {
    // SAFETY: guaranteed by the caller.
    unsafe {
        if fragments::raise_limits(module) {
            backlog::intercept_allocator();
        }
        // Without atomics, windows use `osc/pt2pt`, and large messages still use RMA.
        if has_faulty_osc_rdma(&*(*module).component) {
            (*module).flags &= !ATOMIC_FLAGS;
        }
        local_windows::intercept_selection(module);
        // The BTL requests delivery completion on behalf of RMA, which has it anyway. For a send it
        // costs a round trip.
        let (control, mut flags) = ((*endpoint).ops.control, FI_SEND);
        if control(endpoint, FI_GETOPSFLAG, (&raw mut flags).cast()) == 0 {
            flags = flags & !FI_DELIVERY_COMPLETE | FI_SEND;
            control(endpoint, FI_SETOPSFLAG, (&raw mut flags).cast());
        }
        adapt_component(&mut *(*module).component);
    }
}

fn adapt_component(component: &mut BtlComponent) {
    polling::intercept_progress(component);
    if has_faulty_osc_rdma(component) {
        // SAFETY: no other thread is in Open MPI while its BTL is adapted.
        unsafe { pt2pt::intercept_window_creation() };
    }
    let library = LoadedLibrary::find_by_address(std::ptr::from_ref(component).cast());
    // The component's own function calls this one, and then sleeps for a second on behalf of
    // libfabric's `sockets` provider.
    if let Some(close) = library.and_then(|library| library.find_symbol(c"opal_common_ofi_close")) {
        // SAFETY: `common_ofi.h` declares this signature.
        component.close = Some(unsafe { transmute::<*mut c_void, Callback>(close.as_ptr()) });
    }
}

/// Up to version 4.1.4, `osc/rdma` deadlocks on dynamic windows between nodes, and corrupts the
/// results of `MPI_Get_accumulate`. A user may still request it.
fn has_faulty_osc_rdma(component: &BtlComponent) -> bool {
    // From the environment, as Open MPI registers this parameter only later.
    let is_requested = || {
        std::env::var("OMPI_MCA_osc_rdma_btls")
            .is_ok_and(|btls| btls.split(',').any(|name| name == "ofi"))
    };
    component.version < FIRST_VERSION_WITH_CORRECT_OSC_RDMA && !is_requested()
}

/// Open MPI calls it in `MPI_Init`, before it uses the module's limits and flags, and before the
/// PML can receive a message.
unsafe extern "C" fn add_procs(
    module: *mut BtlModule,
    proc_count: usize,
    procs: *mut c_void,
    endpoints: *mut c_void,
    reachable: *mut c_void,
) -> c_int {
    // SAFETY: `module` is a copy of the template, whose function this one replaces. During this
    // call no other thread is in Open MPI, and later calls go to the original function.
    unsafe {
        let original: AddProcs = transmute(ORIGINAL_ADD_PROCS.load(Relaxed));
        (*module).add_procs = original;
        if let Some(endpoint) = endpoints::find_module_endpoint(module) {
            adapt_module(module, endpoint);
        }
        original(module, proc_count, procs, endpoints, reachable)
    }
}
