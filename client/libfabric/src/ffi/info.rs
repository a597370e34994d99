//! `fi_getinfo`: reads the application's hints, and allocates an `fi_info` that libfabric can free.

use std::ffi::{CStr, c_int};

use super::arguments::read_service_name;
use super::object::guard_call;
use crate::abi::*;
use crate::error::{Result, require};
use crate::info::{Attributes, PROVIDER_NAME, check_service, negotiate_attributes};
use crate::name_service::ServiceName;
use crate::workarounds::open_mpi;

/// A copy of the structure at `source`, or else one of zeros.
///
/// # Safety
/// `source` must be null or valid, and `T` one of libfabric's attribute structures.
unsafe fn read_or_zero<T>(source: *const T) -> T {
    // SAFETY: guaranteed by the caller; those hold only numbers and raw pointers.
    unsafe { if source.is_null() { std::mem::zeroed() } else { source.read() } }
}

/// Returns the attributes for `info`, of which any part may be null.
///
/// # Safety
/// The API contract.
pub(super) unsafe fn negotiate_info(info: *const fi_info) -> Result<Attributes> {
    // SAFETY: the API contract.
    let hints = unsafe {
        let info = read_or_zero(info);
        Attributes {
            caps: info.caps,
            addr_format: info.addr_format,
            transmit: read_or_zero(info.tx_attr),
            receive: read_or_zero(info.rx_attr),
            endpoint: read_or_zero(info.ep_attr),
            domain: read_or_zero(info.domain_attr),
        }
    };
    negotiate_attributes(&hints)
}

/// Returns the bytes of an address in an `fi_info`, if it has one.
///
/// # Safety
/// The API contract.
pub(super) unsafe fn read_info_address(address: Pointer, len: usize) -> Option<Vec<u8>> {
    // SAFETY: the API contract.
    (!address.is_null())
        .then(|| unsafe { std::slice::from_raw_parts(address.cast(), len) }.to_vec())
}

pub(super) unsafe extern "C" fn getinfo(
    api_version: u32,
    node: CharPointer,
    service: CharPointer,
    flags: u64,
    hints: *const fi_info,
    output: *mut *mut fi_info,
) -> c_int {
    // SAFETY: the API contract.
    guard_call(|| unsafe {
        open_mpi::record_getinfo();
        let mut attributes = negotiate_info(hints)?;
        let hints = read_or_zero(hints);
        attributes.select_default_mr_mode(read_or_zero(hints.domain_attr).mr_mode, api_version);
        let fabric = read_or_zero(hints.fabric_attr);
        let matches_provider =
            |name: CharPointer| name.is_null() || CStr::from_ptr(name) == PROVIDER_NAME;
        require(
            matches_provider(fabric.name) && matches_provider(read_or_zero(hints.domain_attr).name),
            FI_ENODATA,
        )?;
        check_service(!fabric.prov_name.is_null())?;
        let mut source = read_info_address(hints.src_addr, hints.src_addrlen);
        let mut destination = read_info_address(hints.dest_addr, hints.dest_addrlen);
        if !(node.is_null() && service.is_null()) {
            let address = if flags & FI_SOURCE != 0 { &mut source } else { &mut destination };
            *address = Some(read_service_name(node, service, flags)?.to_bytes().into());
        }
        let source = source.unwrap_or(ServiceName::UNSPECIFIED.to_bytes().into());
        open_mpi::intercept_btl();
        let copy_name = || allocate_copy(PROVIDER_NAME.to_bytes()).cast();
        *output = allocate_copy(&[fi_info {
            caps: attributes.caps,
            addr_format: attributes.addr_format,
            src_addr: allocate_copy(&source).cast(),
            src_addrlen: source.len(),
            dest_addr: destination.as_deref().map(allocate_copy).unwrap_or_default().cast(),
            dest_addrlen: destination.map_or(0, |address| address.len()),
            tx_attr: allocate_copy(&[attributes.transmit]),
            rx_attr: allocate_copy(&[attributes.receive]),
            ep_attr: allocate_copy(&[attributes.endpoint]),
            domain_attr: allocate_copy(&[fi_domain_attr {
                name: copy_name(),
                ..attributes.domain
            }]),
            fabric_attr: allocate_copy(&[fi_fabric_attr {
                name: copy_name(),
                prov_name: std::ptr::null_mut(),
                ..fabric
            }]),
            ..std::mem::zeroed()
        }]);
        Ok(0)
    }) as c_int
}

/// Copies `values` to C's heap, followed by `MAX_STRUCT_BYTES` zeros.
fn allocate_copy<T: Copy>(values: &[T]) -> *mut T {
    // SAFETY: the block is new, aligned for any C type, and longer than `values`.
    unsafe {
        let block = libc::calloc(1, size_of_val(values) + MAX_STRUCT_BYTES).cast::<T>();
        assert!(
            !block.is_null(),
            "calloc failed for an fi_info member of {} bytes",
            size_of_val(values)
        );
        block.copy_from(values.as_ptr(), values.len());
        block
    }
}
