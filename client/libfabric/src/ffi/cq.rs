//! The calls of `fi_cq(3)`.

use std::ffi::{c_char, c_int};
use std::mem::offset_of;

use super::arguments::{convert_timeout, return_text};
use super::object::{DomainObject, FidObject, build_close_only_ops, guard_call};
use super::wait::WaitObject;
use crate::abi::*;
use crate::cq::{CompletionQueue, CqEntry, CqError};
use crate::domain::{Domain, PollTarget};
use crate::error::{ErrorCode, Result};
use crate::ids::CqId;
use crate::progress::{poll_once, wait_until};
use crate::sys::CallClass;

pub(super) struct CqState {
    pub(super) id: CqId,
    entry_bytes: usize,
    /// Whether the caller's error entries have `err_data_size`, which version 1.5 added.
    has_err_data_size: bool,
    wait_object: WaitObject,
}

pub(super) type CqObject = FidObject<fid_cq, CqState>;

pub(super) unsafe extern "C" fn open_cq(
    domain: Fid,
    attributes: *mut fi_cq_attr,
    output: *mut Fid,
    context: Pointer,
) -> c_int {
    static OPS: fi_ops = fi_ops { control, ..build_close_only_ops(close) };
    static CQ_OPS: fi_ops_cq = fi_ops_cq {
        size: size_of::<fi_ops_cq>(),
        read,
        readfrom,
        readerr,
        sread,
        sreadfrom,
        signal,
        strerror,
    };
    // SAFETY: the API contract.
    guard_call(|| unsafe {
        let has_err_data_size =
            DomainObject::from_fid(domain).state.api_version >= make_version(1, 5);
        let (domain, attributes) =
            (DomainObject::from_fid(domain).domain.clone(), &mut *attributes);
        let (wait_object, wait_signal) = WaitObject::open(attributes.wait_obj)?;
        if attributes.wait_obj != FI_WAIT_NONE {
            // Another thread may signal it.
            domain.disable_bypass()?;
        }
        if attributes.format == FI_CQ_FORMAT_UNSPEC {
            attributes.format = FI_CQ_FORMAT_CONTEXT;
        }
        let entry_bytes = match attributes.format {
            FI_CQ_FORMAT_CONTEXT => offset_of!(CqEntry, flags),
            FI_CQ_FORMAT_MSG => offset_of!(CqEntry, buf),
            FI_CQ_FORMAT_DATA => offset_of!(CqEntry, tag),
            FI_CQ_FORMAT_TAGGED => size_of::<CqEntry>(),
            _ => return Err(ErrorCode(FI_ENOSYS)),
        };
        let cq = CompletionQueue::new(wait_signal);
        let id = domain.run_control_call(|domain| Ok(domain.add_cq(cq)))?;
        let state = CqState { id, entry_bytes, has_err_data_size, wait_object };
        let header = fid_cq { fid: fid { fclass: FI_CLASS_CQ, context, ops: &OPS }, ops: &CQ_OPS };
        CqObject { header, domain, state }.write_fid(output)
    }) as c_int
}

unsafe extern "C" fn close(fid: Fid) -> c_int {
    // SAFETY: the API contract.
    unsafe {
        CqObject::close(fid, |cq| {
            cq.domain.run_control_call(|domain| domain.remove_cq(cq.state.id))
        })
    }
}

unsafe extern "C" fn control(fid: Fid, command: c_int, argument: Pointer) -> c_int {
    // SAFETY: the API contract.
    unsafe { CqObject::from_fid(fid).state.wait_object.run_command(command, argument) }
}

impl CqState {
    /// # Safety
    /// `output` must be valid for `count` entries of the CQ's format.
    #[inline]
    unsafe fn read_entries(
        &self,
        domain: &mut Domain,
        output: Pointer,
        count: usize,
    ) -> Result<usize> {
        // SAFETY: guaranteed by the caller, and no format is longer than a `CqEntry`.
        domain.get_cq(self.id).read_entries(count, |index, entry| unsafe {
            let output = output.byte_add(index * self.entry_bytes);
            if self.entry_bytes == size_of::<CqEntry>() {
                output.cast::<CqEntry>().write_unaligned(*entry);
            } else {
                output.copy_from(std::ptr::from_ref(entry).cast(), self.entry_bytes);
            }
        })
    }
}

unsafe extern "C" fn read(fid: Fid, output: Pointer, count: usize) -> isize {
    // SAFETY: the API contract.
    let poll = || unsafe {
        let CqObject { domain, state, .. } = CqObject::from_fid(fid);
        poll_once(domain, PollTarget::Cq(state.id), |domain| {
            state.read_entries(domain, output, count)
        })
    };
    crate::workarounds::open_mpi::read_unless_repeated(fid, || guard_call(poll))
}

unsafe extern "C" fn sread(
    fid: Fid,
    output: Pointer,
    count: usize,
    _: Pointer,
    milliseconds: c_int,
) -> isize {
    // SAFETY: the API contract.
    guard_call(|| unsafe {
        let CqObject { domain, state, .. } = CqObject::from_fid(fid);
        let read = |domain: &mut Domain| match state.read_entries(domain, output, count) {
            Err(ErrorCode(FI_EAGAIN)) if domain.get_cq(state.id).take_signal() => Ok(None),
            result => result.map(Some),
        };
        wait_until(
            domain,
            CallClass::Data,
            PollTarget::Cq(state.id),
            convert_timeout(milliseconds),
            read,
        )?
        .ok_or(ErrorCode(FI_EAGAIN))
    })
}

/// Source addresses need `FI_SOURCE`, which the provider does not support.
///
/// # Safety
/// `src_addrs` must be valid for `count` elements.
unsafe fn mark_sources_unavailable(count: isize, src_addrs: *mut u64) -> isize {
    // SAFETY: guaranteed by the caller.
    (0..count).for_each(|index| unsafe { *src_addrs.offset(index) = FI_ADDR_NOTAVAIL });
    count
}

unsafe extern "C" fn readfrom(
    fid: Fid,
    output: Pointer,
    count: usize,
    src_addrs: *mut u64,
) -> isize {
    // SAFETY: the API contract.
    unsafe { mark_sources_unavailable(read(fid, output, count), src_addrs) }
}

unsafe extern "C" fn sreadfrom(
    fid: Fid,
    output: Pointer,
    count: usize,
    src_addrs: *mut u64,
    condition: Pointer,
    milliseconds: c_int,
) -> isize {
    // SAFETY: the API contract.
    unsafe {
        mark_sources_unavailable(sread(fid, output, count, condition, milliseconds), src_addrs)
    }
}

/// Like the `tcp` provider, it never writes through `err_data`, which callers leave uninitialized.
unsafe extern "C" fn readerr(fid: Fid, output: *mut fi_cq_err_entry, _: u64) -> isize {
    // SAFETY: the API contract. Only the fields of the caller's version are accessed.
    guard_call(|| unsafe {
        let CqObject { domain, state, .. } = CqObject::from_fid(fid);
        domain.run_data_call(|domain| {
            let cq = domain.get_cq(state.id);
            let (CqError { entry, code, overflow_bytes, .. }, prov_errno) = cq.read_error()?;
            // An error entry starts with the fields of an entry.
            output.cast::<CqEntry>().write(entry);
            ((*output).olen, (*output).err, (*output).prov_errno) =
                (overflow_bytes, code.0, prov_errno);
            if state.has_err_data_size && (*output).err_data_size != 0 {
                (*output).err_data_size = 0;
                return Ok(1);
            }
            let text = cq.get_error_text(prov_errno);
            (*output).err_data = text.as_ptr().cast_mut();
            if state.has_err_data_size {
                (*output).err_data_size = text.count_bytes() + 1;
            }
            Ok(1)
        })
    })
}

unsafe extern "C" fn signal(fid: Fid) -> c_int {
    // SAFETY: the API contract.
    let CqObject { domain, state, .. } = unsafe { CqObject::from_fid(fid) };
    guard_call(|| {
        domain.run_control_call(|domain| {
            domain.get_cq(state.id).set_signal();
            domain.notify_waiters(PollTarget::Cq(state.id));
            Ok(0)
        })
    }) as c_int
}

unsafe extern "C" fn strerror(
    fid: Fid,
    prov_errno: c_int,
    _: CharPointer,
    output: *mut c_char,
    capacity: usize,
) -> CharPointer {
    // SAFETY: the API contract.
    unsafe {
        let CqObject { domain, state, .. } = CqObject::from_fid(fid);
        let text = domain.run_data_call(|domain| {
            Ok(return_text(domain.get_cq(state.id).get_error_text(prov_errno), output, capacity))
        });
        text.unwrap_or_else(|_| {
            return_text(c"the domain is unusable after a panic in the provider", output, capacity)
        })
    }
}
