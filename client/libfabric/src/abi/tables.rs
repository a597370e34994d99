//! The headers of libfabric's objects, and their operation tables.
//!
//! An operation's context is declared as `usize`: the provider never dereferences it.

use std::ffi::{c_char, c_int};

use super::structures::*;

/// Any object: each starts with a [`fid`].
pub type Fid = *mut fid;
pub type Iov = *const libc::iovec;
pub type Ioc = *const fi_ioc;
pub type CharPointer = *const c_char;
/// A function that ignores its arguments, whatever they are, as C's calling conventions allow.
pub type UnsupportedFn = extern "C" fn() -> isize;
type OpenFn<Attributes> = unsafe extern "C" fn(Fid, *mut Attributes, *mut Fid, Pointer) -> c_int;
type StrerrorFn = unsafe extern "C" fn(Fid, c_int, CharPointer, *mut c_char, usize) -> CharPointer;

macro_rules! data_fn {
    ($($argument:ty),*) => { unsafe extern "C" fn($($argument),*) -> isize };
}

macro_rules! control_fn {
    ($($argument:ty),*) => { unsafe extern "C" fn($($argument),*) -> c_int };
}

structures! {
    fi_provider {
        version: u32,
        fi_version: u32,
        context: [usize; 4],
        name: *const c_char,
        getinfo: control_fn!(u32, CharPointer, CharPointer, u64, *const fi_info, *mut *mut fi_info),
        fabric: control_fn!(Pointer, *mut Fid, Pointer),
        cleanup: Option<extern "C" fn()>,
    }
    fid {
        fclass: usize,
        context: Pointer,
        ops: &'static fi_ops,
    }
    fid_fabric {
        fid: fid,
        ops: &'static fi_ops_fabric,
        api_version: u32,
    }
    fid_domain {
        fid: fid,
        ops: &'static fi_ops_domain,
        mr: &'static fi_ops_mr,
    }
    fid_av {
        fid: fid,
        ops: &'static fi_ops_av,
    }
    fid_mr {
        fid: fid,
        mem_desc: Pointer,
        key: u64,
    }
    fid_eq {
        fid: fid,
        ops: &'static fi_ops_eq,
    }
    fid_cq {
        fid: fid,
        ops: &'static fi_ops_cq,
    }
    fid_cntr {
        fid: fid,
        ops: &'static fi_ops_cntr,
    }
    fid_ep {
        fid: fid,
        ops: &'static fi_ops_ep,
        cm: &'static fi_ops_cm,
        msg: &'static fi_ops_msg,
        rma: &'static fi_ops_rma,
        tagged: &'static fi_ops_tagged,
        atomic: &'static fi_ops_atomic,
        collective: Pointer,
    }
    fi_ops {
        size: usize,
        close: control_fn!(Fid),
        bind: control_fn!(Fid, Fid, u64),
        control: control_fn!(Fid, c_int, Pointer),
        ops_open: UnsupportedFn,
    }
    fi_ops_fabric {
        size: usize,
        domain: OpenFn<fi_info>,
        passive_ep: UnsupportedFn,
        eq_open: OpenFn<fi_eq_attr>,
        wait_open: UnsupportedFn,
        trywait: control_fn!(Fid, *const Fid, c_int),
    }
    fi_ops_domain {
        size: usize,
        av_open: OpenFn<fi_av_attr>,
        cq_open: OpenFn<fi_cq_attr>,
        endpoint: OpenFn<fi_info>,
        scalable_ep: UnsupportedFn,
        cntr_open: OpenFn<fi_cntr_attr>,
        poll_open: UnsupportedFn,
        stx_ctx: UnsupportedFn,
        srx_ctx: UnsupportedFn,
        query_atomic: control_fn!(Fid, c_int, c_int, *mut fi_atomic_attr, u64),
        query_collective: UnsupportedFn,
    }
    fi_ops_mr {
        size: usize,
        reg: control_fn!(Fid, Pointer, usize, u64, u64, u64, u64, *mut Fid, Pointer),
        regv: control_fn!(Fid, Iov, usize, u64, u64, u64, u64, *mut Fid, Pointer),
        regattr: control_fn!(Fid, *const fi_mr_attr, u64, *mut Fid),
    }
    fi_ops_av {
        size: usize,
        insert: control_fn!(Fid, Pointer, usize, *mut u64, u64, *mut c_int),
        insertsvc: control_fn!(Fid, CharPointer, CharPointer, *mut u64, u64, *mut c_int),
        insertsym: UnsupportedFn,
        remove: control_fn!(Fid, *const u64, usize, u64),
        lookup: control_fn!(Fid, u64, Pointer, *mut usize),
        straddr: unsafe extern "C" fn(Fid, Pointer, *mut c_char, *mut usize) -> CharPointer,
    }
    fi_ops_eq {
        size: usize,
        read: data_fn!(Fid, *mut u32, Pointer, usize, u64),
        readerr: extern "C" fn() -> isize,
        write: data_fn!(Fid, u32, Pointer, usize, u64),
        sread: data_fn!(Fid, *mut u32, Pointer, usize, c_int, u64),
        strerror: StrerrorFn,
    }
    fi_ops_cq {
        size: usize,
        read: data_fn!(Fid, Pointer, usize),
        readfrom: data_fn!(Fid, Pointer, usize, *mut u64),
        readerr: data_fn!(Fid, *mut fi_cq_err_entry, u64),
        sread: data_fn!(Fid, Pointer, usize, Pointer, c_int),
        sreadfrom: data_fn!(Fid, Pointer, usize, *mut u64, Pointer, c_int),
        signal: control_fn!(Fid),
        strerror: StrerrorFn,
    }
    fi_ops_cntr {
        size: usize,
        read: unsafe extern "C" fn(Fid) -> u64,
        readerr: unsafe extern "C" fn(Fid) -> u64,
        add: control_fn!(Fid, u64),
        set: control_fn!(Fid, u64),
        wait: control_fn!(Fid, u64, c_int),
        adderr: control_fn!(Fid, u64),
        seterr: control_fn!(Fid, u64),
    }
    fi_ops_ep {
        size: usize,
        cancel: data_fn!(Fid, usize),
        getopt: control_fn!(Fid, c_int, c_int, *mut usize, *mut usize),
        setopt: control_fn!(Fid, c_int, c_int, *const usize, usize),
        tx_ctx: UnsupportedFn,
        rx_ctx: UnsupportedFn,
        rx_size_left: UnsupportedFn,
        tx_size_left: UnsupportedFn,
    }
    fi_ops_cm {
        size: usize,
        setname: UnsupportedFn,
        getname: control_fn!(Fid, Pointer, *mut usize),
        getpeer: UnsupportedFn,
        connect: UnsupportedFn,
        listen: UnsupportedFn,
        accept: UnsupportedFn,
        reject: UnsupportedFn,
        shutdown: UnsupportedFn,
        join: UnsupportedFn,
    }
    fi_ops_msg {
        size: usize,
        recv: data_fn!(Fid, Pointer, usize, Pointer, u64, usize),
        recvv: data_fn!(Fid, Iov, Pointer, usize, u64, usize),
        recvmsg: data_fn!(Fid, *const fi_msg, u64),
        send: data_fn!(Fid, Pointer, usize, Pointer, u64, usize),
        sendv: data_fn!(Fid, Iov, Pointer, usize, u64, usize),
        sendmsg: data_fn!(Fid, *const fi_msg, u64),
        inject: data_fn!(Fid, Pointer, usize, u64),
        senddata: data_fn!(Fid, Pointer, usize, Pointer, u64, u64, usize),
        injectdata: data_fn!(Fid, Pointer, usize, u64, u64),
    }
    fi_ops_tagged {
        size: usize,
        recv: data_fn!(Fid, Pointer, usize, Pointer, u64, u64, u64, usize),
        recvv: data_fn!(Fid, Iov, Pointer, usize, u64, u64, u64, usize),
        recvmsg: data_fn!(Fid, *const fi_msg_tagged, u64),
        send: data_fn!(Fid, Pointer, usize, Pointer, u64, u64, usize),
        sendv: data_fn!(Fid, Iov, Pointer, usize, u64, u64, usize),
        sendmsg: data_fn!(Fid, *const fi_msg_tagged, u64),
        inject: data_fn!(Fid, Pointer, usize, u64, u64),
        senddata: data_fn!(Fid, Pointer, usize, Pointer, u64, u64, u64, usize),
        injectdata: data_fn!(Fid, Pointer, usize, u64, u64, u64),
    }
    fi_ops_rma {
        size: usize,
        read: data_fn!(Fid, Pointer, usize, Pointer, u64, u64, u64, usize),
        readv: data_fn!(Fid, Iov, Pointer, usize, u64, u64, u64, usize),
        readmsg: data_fn!(Fid, *const fi_msg_rma, u64),
        write: data_fn!(Fid, Pointer, usize, Pointer, u64, u64, u64, usize),
        writev: data_fn!(Fid, Iov, Pointer, usize, u64, u64, u64, usize),
        writemsg: data_fn!(Fid, *const fi_msg_rma, u64),
        inject: data_fn!(Fid, Pointer, usize, u64, u64, u64),
        writedata: data_fn!(Fid, Pointer, usize, Pointer, u64, u64, u64, u64, usize),
        injectdata: data_fn!(Fid, Pointer, usize, u64, u64, u64, u64),
    }
    fi_ops_atomic {
        size: usize,
        write: data_fn!(Fid, Pointer, usize, Pointer, u64, u64, u64, c_int, c_int, usize),
        writev: data_fn!(Fid, Ioc, Pointer, usize, u64, u64, u64, c_int, c_int, usize),
        writemsg: data_fn!(Fid, *const fi_msg_atomic, u64),
        inject: data_fn!(Fid, Pointer, usize, u64, u64, u64, c_int, c_int),
        readwrite: data_fn!(Fid, Pointer, usize, Pointer, Pointer, Pointer, u64, u64, u64, c_int, c_int, usize),
        readwritev: data_fn!(Fid, Ioc, Pointer, usize, Ioc, Pointer, usize, u64, u64, u64, c_int, c_int, usize),
        readwritemsg: data_fn!(Fid, *const fi_msg_atomic, Ioc, Pointer, usize, u64),
        compwrite: data_fn!(Fid, Pointer, usize, Pointer, Pointer, Pointer, Pointer, Pointer, u64, u64, u64, c_int, c_int, usize),
        compwritev: data_fn!(Fid, Ioc, Pointer, usize, Ioc, Pointer, usize, Ioc, Pointer, usize, u64, u64, u64, c_int, c_int, usize),
        compwritemsg: data_fn!(Fid, *const fi_msg_atomic, Ioc, Pointer, usize, Ioc, Pointer, usize, u64),
        writevalid: control_fn!(Fid, c_int, c_int, *mut usize),
        readwritevalid: control_fn!(Fid, c_int, c_int, *mut usize),
        compwritevalid: control_fn!(Fid, c_int, c_int, *mut usize),
    }
}
