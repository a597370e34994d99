//! The calls of `fi_rma(3)`. Each builds an [`RmaRequest`].

use trunkline::raw::{RecvBuffer, SendBuffer};

use super::arguments::{UserBuffer, make_local_buffer, read_iov, read_vector};
use super::object::with_endpoint;
use crate::abi::*;
use crate::bounce::LocalBuffer;
use crate::endpoint::TransmitFlags;
use crate::error::{Result, require};
use crate::rma::{RmaBuffer, RmaRequest, RmaTarget};

pub(super) static OPS: fi_ops_rma = fi_ops_rma {
    size: size_of::<fi_ops_rma>(),
    read: transfer_buffer::<RecvBuffer>,
    readv: transfer_iov::<RecvBuffer>,
    readmsg: transfer_msg::<RecvBuffer>,
    write: transfer_buffer::<SendBuffer>,
    writev: transfer_iov::<SendBuffer>,
    writemsg: transfer_msg::<SendBuffer>,
    inject,
    writedata,
    injectdata,
};

unsafe fn start_rma<B: RmaBuffer>(
    fid: Fid,
    local: Result<LocalBuffer<B>>,
    target: RmaTarget,
    remote_data: u64,
    context: usize,
    flags: TransmitFlags,
) -> isize {
    // SAFETY: the API contract.
    unsafe {
        with_endpoint(fid, |endpoint| {
            B::post(endpoint, RmaRequest { local: local?, target, remote_data, context, flags })
        })
    }
}

unsafe extern "C" fn transfer_buffer<B: RmaBuffer + UserBuffer>(
    fid: Fid,
    buffer: Pointer,
    len: usize,
    _: Pointer,
    fi_addr: u64,
    offset: u64,
    key: u64,
    context: usize,
) -> isize {
    let target = RmaTarget { fi_addr, offset, key };
    // SAFETY: the API contract.
    unsafe {
        start_rma::<B>(
            fid,
            make_local_buffer(buffer, len),
            target,
            0,
            context,
            TransmitFlags::DEFAULT,
        )
    }
}

unsafe extern "C" fn transfer_iov<B: RmaBuffer + UserBuffer>(
    fid: Fid,
    iov: Iov,
    _: Pointer,
    count: usize,
    fi_addr: u64,
    offset: u64,
    key: u64,
    context: usize,
) -> isize {
    let target = RmaTarget { fi_addr, offset, key };
    // SAFETY: the API contract.
    unsafe { start_rma::<B>(fid, read_iov(iov, count), target, 0, context, TransmitFlags::DEFAULT) }
}

unsafe extern "C" fn transfer_msg<B: RmaBuffer + UserBuffer>(
    fid: Fid,
    message: *const fi_msg_rma,
    flags: u64,
) -> isize {
    // SAFETY: the API contract.
    unsafe {
        let fi_msg_rma {
            msg_iov,
            iov_count,
            addr: fi_addr,
            rma_iov,
            rma_iov_count,
            context,
            data,
            ..
        } = *message;
        // A write that has only remote CQ data needs no target.
        let fi_rma_iov { addr: offset, len, key } = match rma_iov_count {
            0 => fi_rma_iov { addr: 0, len: 0, key: FI_KEY_NOTAVAIL },
            1 => *rma_iov,
            _ => return -FI_EINVAL as isize,
        };
        let target = RmaTarget { fi_addr, offset, key };
        let buffer = read_vector(msg_iov, iov_count).and_then(|parts| {
            let total_len = parts.iter().map(|part| part.iov_len).fold(0, usize::saturating_add);
            require(total_len == len, FI_EINVAL)?;
            read_iov(msg_iov, iov_count)
        });
        start_rma::<B>(fid, buffer, target, data, context, TransmitFlags::Explicit(flags))
    }
}

unsafe extern "C" fn inject(
    fid: Fid,
    buffer: Pointer,
    len: usize,
    fi_addr: u64,
    offset: u64,
    key: u64,
) -> isize {
    let target = RmaTarget { fi_addr, offset, key };
    // SAFETY: the API contract.
    unsafe {
        start_rma::<SendBuffer>(
            fid,
            make_local_buffer(buffer, len),
            target,
            0,
            0,
            TransmitFlags::INJECT,
        )
    }
}

unsafe extern "C" fn writedata(
    fid: Fid,
    buffer: Pointer,
    len: usize,
    _: Pointer,
    data: u64,
    fi_addr: u64,
    offset: u64,
    key: u64,
    context: usize,
) -> isize {
    let target = RmaTarget { fi_addr, offset, key };
    // SAFETY: the API contract.
    unsafe {
        start_rma::<SendBuffer>(
            fid,
            make_local_buffer(buffer, len),
            target,
            data,
            context,
            TransmitFlags::WITH_DATA,
        )
    }
}

unsafe extern "C" fn injectdata(
    fid: Fid,
    buffer: Pointer,
    len: usize,
    data: u64,
    fi_addr: u64,
    offset: u64,
    key: u64,
) -> isize {
    let target = RmaTarget { fi_addr, offset, key };
    // SAFETY: the API contract.
    unsafe {
        start_rma::<SendBuffer>(
            fid,
            make_local_buffer(buffer, len),
            target,
            data,
            0,
            TransmitFlags::INJECT_DATA,
        )
    }
}
