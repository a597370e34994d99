//! Opens, binds and closes endpoints.

use std::ffi::c_int;
use std::sync::Arc;

use super::arguments::copy_bytes;
use super::av::AvObject;
use super::counter::CounterObject;
use super::cq::CqObject;
use super::info::{negotiate_info, read_info_address};
use super::object::{
    DomainObject, EndpointObject, FidObject, call_endpoint, guard_call, return_enosys,
    with_endpoint,
};
use super::{atomic, msg, rma};
use crate::abi::*;
use crate::close::close_endpoint;
use crate::endpoint::Endpoint;
use crate::error::{ErrorCode, Result, require};
use crate::name_service::ServiceName;
use crate::progress::start_progress_threads;
use crate::sys::CallClass;
use crate::workarounds::open_mpi;

pub(super) unsafe extern "C" fn open(
    domain: Fid,
    info: *mut fi_info,
    output: *mut Fid,
    context: Pointer,
) -> c_int {
    static OPS: fi_ops =
        fi_ops { size: size_of::<fi_ops>(), close, bind, control, ops_open: return_enosys };
    static ENDPOINT_OPS: fi_ops_ep = fi_ops_ep {
        size: size_of::<fi_ops_ep>(),
        cancel,
        getopt,
        setopt,
        tx_ctx: return_enosys,
        rx_ctx: return_enosys,
        rx_size_left: return_enosys,
        tx_size_left: return_enosys,
    };
    static CM_OPS: fi_ops_cm = fi_ops_cm {
        size: size_of::<fi_ops_cm>(),
        setname: return_enosys,
        getname,
        getpeer: return_enosys,
        connect: return_enosys,
        listen: return_enosys,
        accept: return_enosys,
        reject: return_enosys,
        shutdown: return_enosys,
        join: return_enosys,
    };
    // SAFETY: the API contract.
    guard_call(|| unsafe {
        let domain = DomainObject::from_fid(domain).domain.clone();
        let attributes = negotiate_info(info).or(Err(ErrorCode(FI_EINVAL)))?;
        let source =
            info.as_ref().and_then(|info| read_info_address(info.src_addr, info.src_addrlen));
        let name = source.and_then(|bytes| ServiceName::from_bytes(&bytes));
        let endpoint = Endpoint::open(&attributes, name.unwrap_or(ServiceName::UNSPECIFIED))?;
        let state = domain.run_control_call(|domain| Ok(domain.add_endpoint(endpoint)))?;
        let header = fid_ep {
            fid: fid { fclass: FI_CLASS_EP, context, ops: &OPS },
            ops: &ENDPOINT_OPS,
            cm: &CM_OPS,
            msg: &msg::UNTAGGED_OPS,
            rma: &rma::OPS,
            tagged: &msg::TAGGED_OPS,
            atomic: &atomic::OPS,
            collective: std::ptr::null_mut(),
        };
        EndpointObject { header, domain, state }
            .write_fid(output)
            .inspect(|_| open_mpi::record_open(*output))
    }) as c_int
}

unsafe extern "C" fn close(fid: Fid) -> c_int {
    open_mpi::record_close(fid);
    // SAFETY: the API contract.
    unsafe {
        EndpointObject::close(fid, |FidObject { domain, state, .. }| close_endpoint(domain, *state))
    }
}

unsafe extern "C" fn bind(fid: Fid, bound_fid: Fid, flags: u64) -> c_int {
    // SAFETY: the API contract, and `fclass` gives each object's type.
    guard_call(|| unsafe {
        let EndpointObject { domain: lock, state: id, .. } = EndpointObject::from_fid(fid);
        let check_domain = |domain| require(Arc::ptr_eq(lock, domain), FI_EDOMAIN);
        lock.run_control_call(|domain| {
            require(!domain.get_endpoint(*id).is_enabled(), FI_EOPBADSTATE)?;
            match (*bound_fid).fclass {
                FI_CLASS_AV => {
                    let av = AvObject::from_fid(bound_fid);
                    check_domain(&av.domain).and_then(|()| domain.bind_av(*id, av.state))
                }
                FI_CLASS_CQ => {
                    let cq = CqObject::from_fid(bound_fid);
                    check_domain(&cq.domain).and_then(|()| domain.bind_cq(*id, cq.state.id, flags))
                }
                FI_CLASS_CNTR => {
                    let counter = CounterObject::from_fid(bound_fid);
                    check_domain(&counter.domain)
                        .and_then(|()| domain.bind_counter(*id, counter.state.id, flags))
                }
                class => require(class == FI_CLASS_EQ, FI_EINVAL),
            }
        })?;
        Ok(0)
    }) as c_int
}

unsafe extern "C" fn control(fid: Fid, command: c_int, argument: Pointer) -> c_int {
    // SAFETY: the API contract. The argument of `FI_GETOPSFLAG` and `FI_SETOPSFLAG` is a `uint64_t`.
    unsafe {
        match command {
            FI_ENABLE => guard_call(|| {
                let has_enlarged_fragments = open_mpi::record_enable(fid);
                if has_enlarged_fragments {
                    (*fid.cast::<fid_ep>()).msg = &msg::ENLARGED_FRAGMENT_OPS;
                }
                let EndpointObject { domain, state, .. } = EndpointObject::from_fid(fid);
                domain.run_control_call(|domain| {
                    if has_enlarged_fragments {
                        domain.get_endpoint(*state).start_backlog_control();
                    }
                    domain.enable_endpoint(*state)
                })?;
                start_progress_threads(domain).map(|()| 0)
            }),
            FI_GETOPSFLAG | FI_SETOPSFLAG => call_endpoint(fid, CallClass::Control, |endpoint| {
                let flags = &mut *argument.cast::<u64>();
                if command == FI_GETOPSFLAG {
                    *flags = endpoint.bindings().get_default_flags(*flags)?;
                } else {
                    endpoint.bindings().set_default_flags(*flags)?;
                }
                Ok(())
            }),
            _ => return_enosys(),
        }
    }
    .try_into()
    .unwrap_or(-FI_EOTHER)
}

unsafe extern "C" fn cancel(fid: Fid, context: usize) -> isize {
    // SAFETY: the API contract.
    unsafe { with_endpoint(fid, |endpoint| endpoint.cancel_operation(context)) }
}

fn check_option(level: c_int, option: c_int) -> Result<()> {
    require((level, option) == (FI_OPT_ENDPOINT, FI_OPT_MIN_MULTI_RECV), FI_ENOPROTOOPT)
}

unsafe extern "C" fn getopt(
    fid: Fid,
    level: c_int,
    option: c_int,
    value: *mut usize,
    len: *mut usize,
) -> c_int {
    // SAFETY: the API contract.
    unsafe {
        call_endpoint(fid, CallClass::Control, |endpoint| {
            check_option(level, option)?;
            let bytes = endpoint.untagged_queue().min_multi_recv_bytes().to_ne_bytes();
            require(copy_bytes(&bytes, value.cast(), len), FI_ETOOSMALL)
        }) as c_int
    }
}

unsafe extern "C" fn setopt(
    fid: Fid,
    level: c_int,
    option: c_int,
    value: *const usize,
    len: usize,
) -> c_int {
    // SAFETY: the API contract.
    unsafe {
        call_endpoint(fid, CallClass::Control, |endpoint| {
            check_option(level, option)?;
            require(len == size_of::<usize>(), FI_EINVAL)?;
            endpoint.untagged_queue().set_min_multi_recv_bytes(*value);
            Ok(())
        }) as c_int
    }
}

unsafe extern "C" fn getname(fid: Fid, output: Pointer, len: *mut usize) -> c_int {
    // SAFETY: the API contract.
    unsafe {
        call_endpoint(fid, CallClass::Control, |endpoint| {
            require(copy_bytes(&endpoint.client().address().to_bytes(), output, len), FI_ETOOSMALL)
        }) as c_int
    }
}
