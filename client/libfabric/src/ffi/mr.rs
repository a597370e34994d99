//! The calls of `fi_mr(3)`.

use std::ffi::c_int;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use trunkline::raw::WindowBuffer;

use super::arguments::UserBuffer;
use super::counter::CounterObject;
use super::object::{DomainObject, FidObject, build_close_only_ops, guard_call};
use crate::abi::*;
use crate::close::close_region;
use crate::error::{Result, check_flags, require};
use crate::info::REMOTE_ACCESS;
use crate::mr::Region;
use crate::progress::start_progress_threads;

/// Its state is the key, if the MR allows remote access.
type MrObject = FidObject<fid_mr, Option<u64>>;

/// No process has memory outside this range. An MR is cut to it, so one may cover the whole address space.
const MAPPABLE_ADDRESSES: std::ops::Range<usize> = 1..isize::MAX as usize;

/// The next key for a domain with `FI_MR_PROV_KEY`.
static NEXT_PROVIDER_KEY: AtomicU64 = AtomicU64::new(1);

pub(super) static MR_OPS: fi_ops_mr =
    fi_ops_mr { size: size_of::<fi_ops_mr>(), reg, regv, regattr };

unsafe extern "C" fn reg(
    domain: Fid,
    buffer: Pointer,
    len: usize,
    access: u64,
    offset: u64,
    key: u64,
    flags: u64,
    output: *mut Fid,
    context: Pointer,
) -> c_int {
    let iov = libc::iovec { iov_base: buffer, iov_len: len };
    // SAFETY: the API contract.
    unsafe { regv(domain, &iov, 1, access, offset, key, flags, output, context) }
}

unsafe extern "C" fn regattr(
    domain: Fid,
    attributes: *const fi_mr_attr,
    flags: u64,
    output: *mut Fid,
) -> c_int {
    // SAFETY: the API contract. Only the fields of the caller's version are accessed.
    unsafe {
        let api_version = DomainObject::from_fid(domain).state.api_version;
        if api_version >= make_version(1, 10) && (*attributes).iface != FI_HMEM_SYSTEM {
            return -FI_ENOSYS;
        }
        if api_version >= make_version(1, 5) && (*attributes).auth_key_size != 0 {
            return -FI_EINVAL;
        }
        let fi_mr_attr { mr_iov, iov_count, access, offset, requested_key, context, .. } =
            *attributes;
        regv(domain, mr_iov, iov_count, access, offset, requested_key, flags, output, context)
    }
}

unsafe extern "C" fn regv(
    domain: Fid,
    iov: Iov,
    count: usize,
    access: u64,
    offset: u64,
    key: u64,
    flags: u64,
    output: *mut Fid,
    context: Pointer,
) -> c_int {
    static OPS: fi_ops = fi_ops { bind, control, ..build_close_only_ops(close) };
    // SAFETY: the API contract, by which the memory stays valid until the MR is closed.
    guard_call(|| unsafe {
        check_flags(flags, FI_RMA_EVENT)?;
        require(offset == 0 && count <= 1, FI_EINVAL)?;
        let DomainObject { domain, state, .. } = DomainObject::from_fid(domain);
        let key =
            if state.has_provider_keys { NEXT_PROVIDER_KEY.fetch_add(1, Relaxed) } else { key };
        let (start, len) =
            if count == 0 { Default::default() } else { ((*iov).iov_base, (*iov).iov_len) };
        let (domain, region) =
            (domain.clone(), make_region(start, len, access, state.has_virtual_addresses));
        let state = (access & REMOTE_ACCESS != 0).then_some(key);
        if state.is_some() {
            domain.run_control_call(|domain| domain.register_region(key, region))?;
            start_progress_threads(&domain)
                .or_else(|code| close_region(&domain, key).and(Err(code)))?;
        }
        let fid = fid { fclass: FI_CLASS_MR, context, ops: &OPS };
        let header = fid_mr { fid, mem_desc: std::ptr::null_mut(), key };
        MrObject { header, domain, state }.write_fid(output)
    }) as c_int
}

/// # Safety
/// The API contract, by which peers access only the mapped parts of the range.
unsafe fn make_region(
    start: Pointer,
    len: usize,
    access: u64,
    has_virtual_addresses: bool,
) -> Region {
    let clamp = |address: usize| address.clamp(MAPPABLE_ADDRESSES.start, MAPPABLE_ADDRESSES.end);
    let (first, end) = (clamp(start.addr()), clamp(start.addr().saturating_add(len)));
    let pointer = std::ptr::with_exposed_provenance_mut(first);
    // SAFETY: guaranteed by the caller.
    let buffer = unsafe {
        match access & FI_REMOTE_WRITE {
            0 => WindowBuffer::ReadOnly(UserBuffer::from_raw_parts(pointer, end - first)),
            _ => WindowBuffer::Writable(UserBuffer::from_raw_parts(pointer, end - first)),
        }
    };
    let origin = if has_virtual_addresses { 0 } else { start.addr() };
    Region { buffer, base_address: first.wrapping_sub(origin) as u64 }
}

/// Every endpoint of the domain exposes an MR, so binding one has no effect.
unsafe extern "C" fn bind(fid: Fid, bound_fid: Fid, flags: u64) -> c_int {
    // SAFETY: the API contract, and `fclass` gives the object's type.
    guard_call(|| unsafe {
        match (*bound_fid).fclass {
            FI_CLASS_CNTR => {
                bind_counter(MrObject::from_fid(fid), CounterObject::from_fid(bound_fid), flags)?
            }
            class => require(class == FI_CLASS_EP, FI_EINVAL)?,
        }
        Ok(0)
    }) as c_int
}

fn bind_counter(mr: &MrObject, counter: &CounterObject, flags: u64) -> Result<()> {
    check_flags(flags, REMOTE_ACCESS)?;
    require(Arc::ptr_eq(&mr.domain, &counter.domain), FI_EDOMAIN)?;
    let Some(key) = mr.state else { return Ok(()) };
    mr.domain.run_control_call(|domain| {
        domain.bind_region_counter(key, counter.state.id, flags);
        Ok(())
    })
}

/// An MR is enabled from the start, and pins no pages that could need a refresh.
extern "C" fn control(_: Fid, command: c_int, _: Pointer) -> c_int {
    if matches!(command, FI_ENABLE | FI_REFRESH) { 0 } else { -FI_ENOSYS }
}

unsafe extern "C" fn close(fid: Fid) -> c_int {
    // SAFETY: the API contract.
    unsafe {
        MrObject::close(fid, |mr| mr.state.map_or(Ok(()), |key| close_region(&mr.domain, key)))
    }
}
