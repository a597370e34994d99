//! The calls of `fi_av(3)`.

use std::ffi::{c_char, c_int};

use trunkline::Address;

use super::arguments::{copy_bytes, copy_text, read_service_name};
use super::object::{DomainObject, FidObject, build_close_only_ops, guard_call, return_enosys};
use crate::abi::*;
use crate::av::AddressVector;
use crate::error::{ErrorCode, Result, check_flags, require};
use crate::ids::AvId;
use crate::name_service::{AddressBytes, ServiceName};

pub(super) type AvObject = FidObject<fid_av, AvId>;

pub(super) unsafe extern "C" fn open(
    domain: Fid,
    attributes: *mut fi_av_attr,
    output: *mut Fid,
    context: Pointer,
) -> c_int {
    static OPS: fi_ops = build_close_only_ops(close);
    static AV_OPS: fi_ops_av = fi_ops_av {
        size: size_of::<fi_ops_av>(),
        insert,
        insertsvc,
        insertsym: return_enosys,
        remove,
        lookup,
        straddr,
    };
    // SAFETY: the API contract.
    guard_call(|| unsafe {
        let (domain, attributes) =
            (DomainObject::from_fid(domain).domain.clone(), &mut *attributes);
        require(attributes.name.is_null(), FI_ENOSYS)?;
        check_flags(attributes.flags, FI_SYMMETRIC)?;
        if attributes.r#type != FI_AV_MAP {
            attributes.r#type = FI_AV_TABLE;
        }
        let av = AddressVector::new(attributes.r#type == FI_AV_MAP);
        let state = domain.run_control_call(|domain| Ok(domain.add_av(av)))?;
        let header = fid_av { fid: fid { fclass: FI_CLASS_AV, context, ops: &OPS }, ops: &AV_OPS };
        AvObject { header, domain, state }.write_fid(output)
    }) as c_int
}

unsafe extern "C" fn close(fid: Fid) -> c_int {
    // SAFETY: the API contract.
    unsafe {
        AvObject::close(fid, |av| av.domain.run_control_call(|domain| domain.remove_av(av.state)))
    }
}

/// If `bytes` are a host and a port, this waits for the endpoint that listens there.
fn resolve_address(bytes: &AddressBytes) -> Result<Address> {
    match ServiceName::from_bytes(bytes) {
        Some(name) => name.query_address(),
        None => Address::from_bytes(bytes).or(Err(ErrorCode(FI_EINVAL))),
    }
}

unsafe extern "C" fn insert(
    fid: Fid,
    addresses: Pointer,
    count: usize,
    fi_addrs: *mut u64,
    flags: u64,
    error_codes: *mut c_int,
) -> c_int {
    // SAFETY: the API contract. With `FI_SYNC_ERR` the context is an array of codes.
    guard_call(|| unsafe {
        check_flags(flags, FI_MORE | FI_SYNC_ERR)?;
        let av = AvObject::from_fid(fid);
        // Outside the lock, as it may block.
        let addresses: Vec<_> = (0..count)
            .map(|index| resolve_address(&*addresses.cast::<AddressBytes>().add(index)))
            .collect();
        av.domain.run_control_call(|domain| {
            let mut inserted_count = 0;
            for (index, address) in addresses.into_iter().enumerate() {
                let fi_addr = address.map(|address| domain.get_av(av.state).insert(address));
                inserted_count += usize::from(fi_addr.is_ok());
                if !fi_addrs.is_null() {
                    *fi_addrs.add(index) = fi_addr.unwrap_or(FI_ADDR_NOTAVAIL);
                }
                if flags & FI_SYNC_ERR != 0 {
                    *error_codes.add(index) = fi_addr.err().map_or(0, |code| code.0);
                }
            }
            Ok(inserted_count)
        })
    }) as c_int
}

unsafe extern "C" fn insertsvc(
    fid: Fid,
    node: CharPointer,
    service: CharPointer,
    fi_addr: *mut u64,
    flags: u64,
    error_code: *mut c_int,
) -> c_int {
    // SAFETY: the API contract.
    unsafe {
        let Ok(name) = read_service_name(node, service, 0) else { return -FI_EINVAL };
        insert(fid, name.to_bytes().as_mut_ptr().cast(), 1, fi_addr, flags, error_code)
    }
}

unsafe extern "C" fn remove(fid: Fid, fi_addrs: *const u64, count: usize, flags: u64) -> c_int {
    // SAFETY: the API contract.
    guard_call(|| unsafe {
        check_flags(flags, 0)?;
        let av = AvObject::from_fid(fid);
        av.domain.run_control_call(|domain| {
            (0..count).try_for_each(|index| domain.remove_address(av.state, *fi_addrs.add(index)))
        })?;
        Ok(0)
    }) as c_int
}

unsafe extern "C" fn lookup(fid: Fid, fi_addr: u64, output: Pointer, len: *mut usize) -> c_int {
    // SAFETY: the API contract.
    guard_call(|| unsafe {
        let av = AvObject::from_fid(fid);
        let address = av.domain.run_control_call(|domain| domain.get_av(av.state).get(fi_addr))?;
        copy_bytes(&address.to_bytes(), output, len);
        Ok(0)
    }) as c_int
}

unsafe extern "C" fn straddr(
    _: Fid,
    address: Pointer,
    output: *mut c_char,
    len: *mut usize,
) -> CharPointer {
    // SAFETY: the API contract.
    guard_call(|| unsafe {
        let bytes = &*address.cast::<AddressBytes>();
        let text = match (ServiceName::from_bytes(bytes), Address::from_bytes(bytes)) {
            (Some(name), _) => name.to_string(),
            (None, Ok(address)) => address.to_string(),
            (None, Err(_)) => "invalid address".into(),
        };
        copy_text(text.as_bytes(), output, len.replace(text.len() + 1));
        Ok(0)
    });
    output
}
