//! The objects behind the application's `fid` pointers, and the wrappers of calls on them.

use std::ffi::c_int;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use crate::abi::*;
use crate::domain::Domain;
use crate::endpoint::EndpointRef;
use crate::error::{ErrorCode, Result, require};
use crate::ids::EndpointId;
use crate::sys::{CallClass, DomainLock};
use crate::workarounds::mpich::may_close_busy_objects;

/// The header that C sees, followed by the object's domain and the provider's data for its class.
#[repr(C)]
pub struct FidObject<Header, State> {
    pub header: Header,
    pub domain: Arc<DomainLock<Domain>>,
    pub state: State,
}

#[repr(C)]
pub struct FabricObject {
    pub header: fid_fabric,
    /// Each open domain and EQ holds a clone.
    pub reference_count: Arc<()>,
}

impl FabricObject {
    /// The fabric is busy while the result exists.
    ///
    /// # Safety
    /// `fid` must be an open fabric.
    pub unsafe fn add_reference(fid: Fid) -> Arc<()> {
        // SAFETY: guaranteed by the caller.
        unsafe { (*fid.cast::<Self>()).reference_count.clone() }
    }
}

/// Fails with `FI_EBUSY` if another object holds a clone of `reference`.
pub fn check_unreferenced<T>(reference: &Arc<T>) -> Result<()> {
    require(Arc::strong_count(reference) == 1 || may_close_busy_objects(), FI_EBUSY)
}

pub struct DomainState {
    /// The libfabric API version with which the application opened the fabric.
    pub api_version: u32,
    /// `FI_MR_PROV_KEY`: the provider chooses the keys of MRs.
    pub has_provider_keys: bool,
    /// `FI_MR_VIRT_ADDR`: peers address an MR by virtual address, not by offset.
    pub has_virtual_addresses: bool,
    pub _fabric_reference: Arc<()>,
}

pub type DomainObject = FidObject<fid_domain, DomainState>;
pub type EndpointObject = FidObject<fid_ep, EndpointId>;

impl<Header, State> FidObject<Header, State> {
    /// Moves the object to the heap, and stores its address in `output`.
    ///
    /// # Safety
    /// `output` must be writable.
    pub unsafe fn write_fid(self, output: *mut Fid) -> Result<usize> {
        // SAFETY: guaranteed by the caller.
        unsafe { output.write(Box::into_raw(Box::new(self)).cast()) };
        Ok(0)
    }

    /// # Safety
    /// `fid` must come from [`write_fid`](Self::write_fid) of this type, and must not be closed.
    #[inline]
    pub unsafe fn from_fid<'a>(fid: Fid) -> &'a Self {
        // SAFETY: guaranteed by the caller.
        unsafe { &*fid.cast() }
    }

    /// Frees the object if `release` succeeds.
    ///
    /// # Safety
    /// As for [`from_fid`](Self::from_fid), and no other thread may use the object.
    pub unsafe fn close(fid: Fid, release: impl FnOnce(&Self) -> Result<()>) -> c_int {
        guard_call(|| {
            // SAFETY: guaranteed by the caller.
            release(unsafe { Self::from_fid(fid) })?;
            // SAFETY: `write_fid` created the pointer from a box.
            drop(unsafe { Box::from_raw(fid.cast::<Self>()) });
            Ok(0)
        }) as c_int
    }
}

/// Converts the result of `body` to a count or a negative error code. A panic is `FI_EOTHER`.
#[inline(always)]
pub fn guard_call(body: impl FnOnce() -> Result<usize>) -> isize {
    match catch_unwind(AssertUnwindSafe(body)).unwrap_or(Err(ErrorCode(FI_EOTHER))) {
        Ok(count) => count as isize,
        Err(ErrorCode(code)) => -code as isize,
    }
}

/// Runs `body` on an endpoint, under its domain's lock.
///
/// # Safety
/// `fid` must be an open endpoint.
#[inline(always)]
pub unsafe fn call_endpoint(
    fid: Fid,
    class: CallClass,
    body: impl FnOnce(&mut EndpointRef<'_>) -> Result<()>,
) -> isize {
    // SAFETY: guaranteed by the caller.
    let EndpointObject { domain, state: id, .. } = unsafe { EndpointObject::from_fid(fid) };
    guard_call(|| domain.run_call(class, |domain| body(&mut domain.get_endpoint(*id)).map(|()| 0)))
}

/// [`call_endpoint`] for a data transfer call.
///
/// # Safety
/// `fid` must be an open endpoint.
#[inline(always)]
pub unsafe fn with_endpoint(
    fid: Fid,
    body: impl FnOnce(&mut EndpointRef<'_>) -> Result<()>,
) -> isize {
    // SAFETY: guaranteed by the caller.
    unsafe { call_endpoint(fid, CallClass::Data, body) }
}

pub extern "C" fn return_enosys() -> isize {
    -FI_ENOSYS as isize
}

/// The `fi_ops` table of an object that supports only `fi_close`.
pub const fn build_close_only_ops(close_fn: unsafe extern "C" fn(Fid) -> c_int) -> fi_ops {
    extern "C" fn bind(_: Fid, _: Fid, _: u64) -> c_int {
        -FI_ENOSYS
    }
    extern "C" fn control(_: Fid, _: c_int, _: Pointer) -> c_int {
        -FI_ENOSYS
    }
    fi_ops { size: size_of::<fi_ops>(), close: close_fn, bind, control, ops_open: return_enosys }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn panic_fails_the_call_and_poisons_the_lock() {
        // SAFETY: only this thread uses the lock.
        let lock = unsafe { DomainLock::new(7, true) };
        let expected = -FI_EOTHER as isize;
        assert_eq!(guard_call(|| lock.run_data_call(|value| Ok(*value))), 7);
        assert_eq!(guard_call(|| lock.run_data_call(|_| panic!("injected panic"))), expected);
        assert_eq!(guard_call(|| lock.run_data_call(|value| Ok(*value))), expected);
        assert_eq!(guard_call(|| lock.run_control_call(|value| Ok(*value))), expected);
    }
}
