//! The provider's one exported function, and its fabric.

use std::cell::UnsafeCell;
use std::ffi::c_int;
use std::sync::Arc;

use super::counter::CounterObject;
use super::cq::CqObject;
use super::eq::{EqObject, open_eq};
use super::object::{
    FabricObject, build_close_only_ops, check_unreferenced, guard_call, return_enosys,
};
use super::{domain, info};
use crate::abi::*;
use crate::error::{ErrorCode, Result};
use crate::info::PROVIDER_NAME;
use crate::workarounds::verbs_provider;

/// libfabric keeps its own state in this structure.
struct Provider(UnsafeCell<fi_provider>);

// SAFETY: only libfabric accesses it, under its own lock.
unsafe impl Sync for Provider {}

static PROVIDER: Provider = Provider(UnsafeCell::new(fi_provider {
    version: make_version(
        parse_number(env!("CARGO_PKG_VERSION_MAJOR")),
        parse_number(env!("CARGO_PKG_VERSION_MINOR")),
    ),
    // libfabric skips a provider that is older than its caller, and all of 2.x is compatible.
    fi_version: make_version(2, 0xffff),
    context: [0; 4],
    name: PROVIDER_NAME.as_ptr(),
    getinfo: info::getinfo,
    fabric: open_fabric,
    cleanup: None,
}));

const fn parse_number(text: &str) -> u32 {
    let Ok(number) = u32::from_str_radix(text, 10) else { panic!("Cargo's versions are numbers") };
    number
}

/// The entry point that libfabric calls after loading the library.
#[unsafe(no_mangle)]
pub extern "C" fn fi_prov_ini() -> *mut fi_provider {
    verbs_provider::hide_kernel_symbols();
    PROVIDER.0.get()
}

unsafe extern "C" fn open_fabric(_: Pointer, output: *mut Fid, context: Pointer) -> c_int {
    static OPS: fi_ops = build_close_only_ops(close);
    static FABRIC_OPS: fi_ops_fabric = fi_ops_fabric {
        size: size_of::<fi_ops_fabric>(),
        domain: domain::open_domain,
        passive_ep: return_enosys,
        eq_open: open_eq,
        wait_open: return_enosys,
        trywait,
    };
    let fid = fid { fclass: FI_CLASS_FABRIC, context, ops: &OPS };
    let header = fid_fabric { fid, ops: &FABRIC_OPS, api_version: 0 };
    let fabric = Box::new(FabricObject { header, reference_count: Arc::new(()) });
    // SAFETY: the API contract.
    unsafe { *output = Box::into_raw(fabric).cast() };
    0
}

unsafe extern "C" fn close(fid: Fid) -> c_int {
    let fabric = fid.cast::<FabricObject>();
    // SAFETY: it was made from a box of that type, and by the API contract is not used again.
    guard_call(|| unsafe {
        check_unreferenced(&(*fabric).reference_count)?;
        drop(Box::from_raw(fabric));
        Ok(0)
    }) as c_int
}

unsafe extern "C" fn trywait(_: Fid, fids: *const Fid, count: c_int) -> c_int {
    // SAFETY: the API contract.
    guard_call(|| unsafe {
        (0..count as isize).try_for_each(|index| prepare_wait(*fids.offset(index))).map(|()| 0)
    }) as c_int
}

/// # Safety
/// The API contract.
unsafe fn prepare_wait(fid: Fid) -> Result<()> {
    // SAFETY: the API contract, and `fclass` gives the object's type.
    unsafe {
        match (*fid).fclass {
            FI_CLASS_CQ => {
                let CqObject { domain, state, .. } = CqObject::from_fid(fid);
                domain.run_data_call(|domain| domain.prepare_cq_wait(state.id))
            }
            FI_CLASS_CNTR => {
                let CounterObject { domain, state, .. } = CounterObject::from_fid(fid);
                domain.run_data_call(|domain| domain.prepare_counter_wait(state.id))
            }
            FI_CLASS_EQ => (*fid.cast::<EqObject>()).queue.prepare_wait(),
            _ => Err(ErrorCode(FI_EINVAL)),
        }
    }
}
