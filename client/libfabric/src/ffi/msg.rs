//! The calls of `fi_msg(3)` and `fi_tagged(3)`. Each builds a [`SendRequest`] or a [`RecvRequest`].

use trunkline::raw::{RecvBuffer, SendBuffer};
use trunkline::{RecvTag, SendTag};

use super::arguments::{make_buffer, make_local_buffer, read_iov};
use super::object::with_endpoint;
use crate::abi::*;
use crate::bounce::LocalBuffer;
use crate::channel::get_channel;
use crate::endpoint::TransmitFlags;
use crate::error::Result;
use crate::msg::{RecvRequest, SendRequest, inject_message, post_recv, post_send};
use crate::workarounds::open_mpi::FRAGMENT_GROWTH_BYTES;

const UNTAGGED_TAG: SendTag = SendTag::new(0).channel(get_channel(FI_MSG));

pub(super) static UNTAGGED_OPS: fi_ops_msg = fi_ops_msg {
    size: size_of::<fi_ops_msg>(),
    recv,
    recvv,
    recvmsg,
    send,
    sendv,
    sendmsg,
    inject,
    senddata,
    injectdata,
};

/// For Open MPI's `ofi` BTL, once its buffers have been enlarged.
pub(super) static ENLARGED_FRAGMENT_OPS: fi_ops_msg =
    fi_ops_msg { recv: recv_enlarged_fragment, ..UNTAGGED_OPS };

pub(super) static TAGGED_OPS: fi_ops_tagged = fi_ops_tagged {
    size: size_of::<fi_ops_tagged>(),
    recv: trecv,
    recvv: trecvv,
    recvmsg: trecvmsg,
    send: tsend,
    sendv: tsendv,
    sendmsg: tsendmsg,
    inject: tinject,
    senddata: tsenddata,
    injectdata: tinjectdata,
};

/// A message without a `tag` is untagged.
#[inline(always)]
unsafe fn start_send(
    fid: Fid,
    local: Result<LocalBuffer<SendBuffer>>,
    dest_addr: u64,
    tag: Option<u64>,
    remote_data: u64,
    context: usize,
    flags: TransmitFlags,
) -> isize {
    let (kind, tag) = tag.map_or((FI_MSG, 0), |tag| (FI_TAGGED, tag));
    // SAFETY: the API contract.
    unsafe {
        with_endpoint(fid, |endpoint| {
            post_send(
                endpoint,
                SendRequest { kind, local: local?, dest_addr, tag, remote_data, context, flags },
            )
        })
    }
}

#[inline(always)]
unsafe fn start_receive(
    fid: Fid,
    local: Result<LocalBuffer<RecvBuffer>>,
    src_addr: u64,
    tag: Option<(u64, u64)>,
    context: usize,
    flags: Option<u64>,
) -> isize {
    let (kind, tag) = tag.map_or((FI_MSG, RecvTag::new(0)), |(tag, ignore)| {
        (FI_TAGGED, RecvTag::new(tag).ignoring(ignore))
    });
    // SAFETY: the API contract.
    unsafe {
        with_endpoint(fid, |endpoint| {
            post_recv(endpoint, RecvRequest { kind, local: local?, src_addr, tag, context, flags })
        })
    }
}

unsafe extern "C" fn recv(
    fid: Fid,
    buffer: Pointer,
    len: usize,
    _: Pointer,
    src_addr: u64,
    context: usize,
) -> isize {
    // SAFETY: the API contract.
    unsafe { start_receive(fid, make_local_buffer(buffer, len), src_addr, None, context, None) }
}

unsafe extern "C" fn recv_enlarged_fragment(
    fid: Fid,
    buffer: Pointer,
    len: usize,
    descriptor: Pointer,
    src_addr: u64,
    context: usize,
) -> isize {
    // SAFETY: the API contract, and the BTL posts only buffers of its enlarged pool.
    unsafe { recv(fid, buffer, len + FRAGMENT_GROWTH_BYTES, descriptor, src_addr, context) }
}

unsafe extern "C" fn recvv(
    fid: Fid,
    iov: Iov,
    _: Pointer,
    count: usize,
    src_addr: u64,
    context: usize,
) -> isize {
    // SAFETY: the API contract.
    unsafe { start_receive(fid, read_iov(iov, count), src_addr, None, context, None) }
}

unsafe extern "C" fn recvmsg(fid: Fid, message: *const fi_msg, flags: u64) -> isize {
    // SAFETY: the API contract.
    unsafe {
        let fi_msg { msg_iov, iov_count, addr, context, .. } = *message;
        start_receive(fid, read_iov(msg_iov, iov_count), addr, None, context, Some(flags))
    }
}

unsafe extern "C" fn send(
    fid: Fid,
    buffer: Pointer,
    len: usize,
    _: Pointer,
    dest_addr: u64,
    context: usize,
) -> isize {
    // SAFETY: the API contract.
    unsafe {
        start_send(
            fid,
            make_local_buffer(buffer, len),
            dest_addr,
            None,
            0,
            context,
            TransmitFlags::DEFAULT,
        )
    }
}

unsafe extern "C" fn sendv(
    fid: Fid,
    iov: Iov,
    _: Pointer,
    count: usize,
    dest_addr: u64,
    context: usize,
) -> isize {
    // SAFETY: the API contract.
    unsafe {
        start_send(fid, read_iov(iov, count), dest_addr, None, 0, context, TransmitFlags::DEFAULT)
    }
}

unsafe extern "C" fn sendmsg(fid: Fid, message: *const fi_msg, flags: u64) -> isize {
    // SAFETY: the API contract.
    unsafe {
        let fi_msg { msg_iov, iov_count, addr, context, data, .. } = *message;
        start_send(
            fid,
            read_iov(msg_iov, iov_count),
            addr,
            None,
            data,
            context,
            TransmitFlags::Explicit(flags),
        )
    }
}

unsafe extern "C" fn inject(fid: Fid, buffer: Pointer, len: usize, dest_addr: u64) -> isize {
    // SAFETY: the API contract.
    unsafe {
        with_endpoint(fid, |endpoint| {
            inject_message(endpoint, dest_addr, UNTAGGED_TAG, make_buffer(buffer, len)?)
        })
    }
}

unsafe extern "C" fn senddata(
    fid: Fid,
    buffer: Pointer,
    len: usize,
    _: Pointer,
    data: u64,
    dest_addr: u64,
    context: usize,
) -> isize {
    // SAFETY: the API contract.
    unsafe {
        start_send(
            fid,
            make_local_buffer(buffer, len),
            dest_addr,
            None,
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
    dest_addr: u64,
) -> isize {
    // SAFETY: the API contract.
    unsafe {
        with_endpoint(fid, |endpoint| {
            inject_message(
                endpoint,
                dest_addr,
                UNTAGGED_TAG.immediate(data),
                make_buffer(buffer, len)?,
            )
        })
    }
}

unsafe extern "C" fn trecv(
    fid: Fid,
    buffer: Pointer,
    len: usize,
    _: Pointer,
    src_addr: u64,
    tag: u64,
    ignore: u64,
    context: usize,
) -> isize {
    // SAFETY: the API contract.
    unsafe {
        start_receive(
            fid,
            make_local_buffer(buffer, len),
            src_addr,
            Some((tag, ignore)),
            context,
            None,
        )
    }
}

unsafe extern "C" fn trecvv(
    fid: Fid,
    iov: Iov,
    _: Pointer,
    count: usize,
    src_addr: u64,
    tag: u64,
    ignore: u64,
    context: usize,
) -> isize {
    // SAFETY: the API contract.
    unsafe {
        start_receive(fid, read_iov(iov, count), src_addr, Some((tag, ignore)), context, None)
    }
}

unsafe extern "C" fn trecvmsg(fid: Fid, message: *const fi_msg_tagged, flags: u64) -> isize {
    // SAFETY: the API contract.
    unsafe {
        let fi_msg_tagged { msg_iov, iov_count, addr, tag, ignore, context, .. } = *message;
        start_receive(
            fid,
            read_iov(msg_iov, iov_count),
            addr,
            Some((tag, ignore)),
            context,
            Some(flags),
        )
    }
}

unsafe extern "C" fn tsend(
    fid: Fid,
    buffer: Pointer,
    len: usize,
    _: Pointer,
    dest_addr: u64,
    tag: u64,
    context: usize,
) -> isize {
    // SAFETY: the API contract.
    unsafe {
        start_send(
            fid,
            make_local_buffer(buffer, len),
            dest_addr,
            Some(tag),
            0,
            context,
            TransmitFlags::DEFAULT,
        )
    }
}

unsafe extern "C" fn tsendv(
    fid: Fid,
    iov: Iov,
    _: Pointer,
    count: usize,
    dest_addr: u64,
    tag: u64,
    context: usize,
) -> isize {
    // SAFETY: the API contract.
    unsafe {
        start_send(
            fid,
            read_iov(iov, count),
            dest_addr,
            Some(tag),
            0,
            context,
            TransmitFlags::DEFAULT,
        )
    }
}

unsafe extern "C" fn tsendmsg(fid: Fid, message: *const fi_msg_tagged, flags: u64) -> isize {
    // SAFETY: the API contract.
    unsafe {
        let fi_msg_tagged { msg_iov, iov_count, addr, tag, context, data, .. } = *message;
        start_send(
            fid,
            read_iov(msg_iov, iov_count),
            addr,
            Some(tag),
            data,
            context,
            TransmitFlags::Explicit(flags),
        )
    }
}

unsafe extern "C" fn tinject(
    fid: Fid,
    buffer: Pointer,
    len: usize,
    dest_addr: u64,
    tag: u64,
) -> isize {
    // SAFETY: the API contract.
    unsafe {
        with_endpoint(fid, |endpoint| {
            inject_message(endpoint, dest_addr, SendTag::new(tag), make_buffer(buffer, len)?)
        })
    }
}

unsafe extern "C" fn tsenddata(
    fid: Fid,
    buffer: Pointer,
    len: usize,
    _: Pointer,
    data: u64,
    dest_addr: u64,
    tag: u64,
    context: usize,
) -> isize {
    // SAFETY: the API contract.
    unsafe {
        start_send(
            fid,
            make_local_buffer(buffer, len),
            dest_addr,
            Some(tag),
            data,
            context,
            TransmitFlags::WITH_DATA,
        )
    }
}

unsafe extern "C" fn tinjectdata(
    fid: Fid,
    buffer: Pointer,
    len: usize,
    data: u64,
    dest_addr: u64,
    tag: u64,
) -> isize {
    // SAFETY: the API contract.
    unsafe {
        with_endpoint(fid, |endpoint| {
            inject_message(
                endpoint,
                dest_addr,
                SendTag::new(tag).immediate(data),
                make_buffer(buffer, len)?,
            )
        })
    }
}
