//! Opens and closes domains.

use std::ffi::c_int;
use std::sync::Arc;

use super::info::negotiate_info;
use super::object::{
    DomainObject, DomainState, FabricObject, build_close_only_ops, check_unreferenced, guard_call,
    return_enosys,
};
use super::{atomic, av, counter, cq, endpoint, mr};
use crate::abi::*;
use crate::domain::Domain;
use crate::sys::DomainLock;

pub(super) unsafe extern "C" fn open_domain(
    fabric: Fid,
    info: *mut fi_info,
    output: *mut Fid,
    context: Pointer,
) -> c_int {
    static OPS: fi_ops = build_close_only_ops(close);
    static DOMAIN_OPS: fi_ops_domain = fi_ops_domain {
        size: size_of::<fi_ops_domain>(),
        av_open: av::open,
        cq_open: cq::open_cq,
        endpoint: endpoint::open,
        scalable_ep: return_enosys,
        cntr_open: counter::open_counter,
        poll_open: return_enosys,
        stx_ctx: return_enosys,
        srx_ctx: return_enosys,
        query_atomic: atomic::query_atomic,
        query_collective: return_enosys,
    };
    // SAFETY: the API contract. Under `FI_THREAD_DOMAIN` it also serializes the data calls.
    guard_call(|| unsafe {
        let attributes = negotiate_info(info)?.domain;
        let is_serialized = attributes.threading == FI_THREAD_DOMAIN;
        let domain = Arc::new(DomainLock::new(Domain::default(), is_serialized));
        let fid = fid { fclass: FI_CLASS_DOMAIN, context, ops: &OPS };
        let header = fid_domain { fid, ops: &DOMAIN_OPS, mr: &mr::MR_OPS };
        let has_mode = |mode| attributes.mr_mode & (mode | FI_MR_BASIC) != 0;
        let state = DomainState {
            api_version: (*fabric.cast::<fid_fabric>()).api_version,
            has_provider_keys: has_mode(FI_MR_PROV_KEY),
            has_virtual_addresses: has_mode(FI_MR_VIRT_ADDR),
            _fabric_reference: FabricObject::add_reference(fabric),
        };
        DomainObject { header, domain, state }.write_fid(output)
    }) as c_int
}

unsafe extern "C" fn close(fid: Fid) -> c_int {
    // SAFETY: the API contract. Each open object of the domain holds a reference to its state.
    unsafe { DomainObject::close(fid, |object| check_unreferenced(&object.domain)) }
}
