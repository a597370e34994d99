//! Determines which of the provider's endpoints, if any, is the BTL's.
//!
//! The BTL may select another provider, and other code in the process may open endpoints of this one.

use std::cell::Cell;
use std::ffi::c_void;
use std::sync::{Mutex, MutexGuard, PoisonError};

use super::mca::BtlModule;
use crate::abi::Fid;

/// The addresses of all open endpoints.
static OPEN_ENDPOINTS: Mutex<Vec<usize>> = Mutex::new(Vec::new());

/// An endpoint that is not yet enabled, and that this thread has opened since its last `fi_getinfo`.
#[derive(Clone, Copy)]
struct NewEndpoint {
    fid: Fid,
    has_enlarged_pool: bool,
}

thread_local! {
    static NEW_ENDPOINT: Cell<Option<NewEndpoint>> = const { Cell::new(None) };
}

fn lock_endpoints() -> MutexGuard<'static, Vec<usize>> {
    OPEN_ENDPOINTS.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Call it from every `fi_getinfo`.
pub fn record_getinfo() {
    NEW_ENDPOINT.set(None);
}

pub fn record_open(fid: Fid) {
    lock_endpoints().push(fid.addr());
    NEW_ENDPOINT.set(Some(NewEndpoint { fid, has_enlarged_pool: false }));
}

/// Returns whether each buffer of the endpoint's `fi_recv` calls is longer than the call says.
pub fn record_enable(fid: Fid) -> bool {
    NEW_ENDPOINT.take().is_some_and(|endpoint| endpoint.fid == fid && endpoint.has_enlarged_pool)
}

pub fn record_close(fid: Fid) {
    lock_endpoints().retain(|&address| address != fid.addr());
    NEW_ENDPOINT.set(NEW_ENDPOINT.get().filter(|endpoint| endpoint.fid != fid));
}

/// Call it when the BTL creates its pool. Returns whether its endpoint is one of this provider.
///
/// The BTL calls `fi_getinfo`, opens its endpoint and creates the pool, with no other code in
/// between. So an endpoint that is new at this point is its own.
pub fn record_pool_creation() -> bool {
    let endpoint = NEW_ENDPOINT.get();
    NEW_ENDPOINT.set(endpoint.map(|endpoint| NewEndpoint { has_enlarged_pool: true, ..endpoint }));
    endpoint.is_some()
}

/// Returns the module's endpoint, if it is one of this provider.
///
/// # Safety
/// `module` must be a module of the BTL, which allocates it with `calloc`.
pub unsafe fn find_module_endpoint(module: *mut BtlModule) -> Option<Fid> {
    let endpoints = lock_endpoints();
    // SAFETY: guaranteed by the caller. The field's offset depends on how Open MPI was built, so
    // every word of the block is compared.
    unsafe {
        let word_count = libc::malloc_usable_size(module.cast::<c_void>()) / size_of::<Fid>();
        let mut words =
            (0..word_count).map(|index| module.cast::<Fid>().add(index).read_volatile());
        words.find(|word| endpoints.contains(&word.addr()))
    }
}
