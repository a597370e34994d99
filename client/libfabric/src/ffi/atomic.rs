//! The calls of `fi_atomic(3)`. Each builds an [`AtomicRequest`].

use std::ffi::c_int;

use trunkline::raw::{ArrayAtomic, SendBuffer};

use super::arguments::{join_buffers, make_buffer, read_vector};
use super::object::with_endpoint;
use crate::abi::*;
use crate::atomic::{AtomicClass, AtomicRequest, post_atomic};
use crate::endpoint::TransmitFlags;
use crate::error::{Result, require};
use crate::info::IOV_LIMIT;
use crate::rma::RmaTarget;

pub(super) static OPS: fi_ops_atomic = fi_ops_atomic {
    size: size_of::<fi_ops_atomic>(),
    write,
    writev,
    writemsg,
    inject,
    readwrite,
    readwritev,
    readwritemsg,
    compwrite,
    compwritev,
    compwritemsg,
    writevalid: check_validity::<0>,
    readwritevalid: check_validity::<FI_FETCH_ATOMIC>,
    compwritevalid: check_validity::<FI_COMPARE_ATOMIC>,
};

/// The buffers of one array of an atomic.
type IocList<'a> = Result<&'a [fi_ioc]>;
/// The operands and, if the atomic's class has them, the compare values and the results.
type LocalArrays<'a> = (IocList<'a>, Option<IocList<'a>>, Option<IocList<'a>>);

fn count_elements(parts: &[fi_ioc]) -> usize {
    parts.iter().map(|part| part.count).fold(0, usize::saturating_add)
}

/// `target_count` is the number of elements at the target, if the call states it.
unsafe fn start_atomic(
    fid: Fid,
    (operands, compare_values, results): LocalArrays<'_>,
    (target, target_count): (RmaTarget, Option<usize>),
    (datatype, operation): (c_int, c_int),
    context: usize,
    flags: TransmitFlags,
) -> isize {
    let class = match (compare_values, results) {
        (Some(_), _) => AtomicClass::Compare,
        (None, Some(_)) => AtomicClass::Fetch,
        (None, None) => AtomicClass::Base,
    };
    // SAFETY: the API contract, by which each element is as long as the datatype.
    unsafe {
        with_endpoint(fid, |endpoint| {
            let (operator, datatype) = class.translate_operation(datatype, operation)?;
            let operands = (operation != FI_ATOMIC_READ).then_some(operands).transpose()?;
            let (compare_values, results) = (compare_values.transpose()?, results.transpose()?);
            let counts = [operands, compare_values, results].map(|parts| parts.map(count_elements));
            let count = counts.into_iter().flatten().next().unwrap_or(0);
            let mut all_counts = counts.into_iter().flatten().chain(target_count);
            require(all_counts.all(|other_count| other_count == count), FI_EINVAL)?;
            let size = datatype.size();
            require(count <= ArrayAtomic::MAX_BYTES / size, FI_EMSGSIZE)?;
            let mut inputs = [SendBuffer::EMPTY; 2 * IOV_LIMIT];
            let mut input_count = 0;
            for part in [operands, compare_values].into_iter().flatten().flatten() {
                inputs[input_count] = make_buffer(part.addr, part.count * size)?;
                input_count += 1;
            }
            let result = results
                .map(|parts| join_buffers(parts.iter().map(|part| (part.addr, part.count * size))))
                .transpose()?;
            let atomic = ArrayAtomic { operator, datatype, count: count as u16 };
            let inputs = &inputs[..input_count];
            post_atomic(endpoint, AtomicRequest { atomic, inputs, result, target, context, flags })
        })
    }
}

unsafe fn start_atomic_msg(
    fid: Fid,
    message: *const fi_msg_atomic,
    compare_values: Option<IocList<'_>>,
    results: Option<IocList<'_>>,
    flags: u64,
) -> isize {
    // SAFETY: the API contract.
    unsafe {
        let fi_msg_atomic {
            msg_iov,
            iov_count,
            addr: fi_addr,
            rma_iov,
            rma_iov_count,
            datatype,
            op,
            context,
            ..
        } = *message;
        if rma_iov_count != 1 || flags & FI_REMOTE_CQ_DATA != 0 {
            return -FI_EINVAL as isize;
        }
        let fi_rma_ioc { addr: offset, count, key } = *rma_iov;
        let operands =
            if op == FI_ATOMIC_READ { Ok(&[][..]) } else { read_vector(msg_iov, iov_count) };
        start_atomic(
            fid,
            (operands, compare_values, results),
            (RmaTarget { fi_addr, offset, key }, Some(count)),
            (datatype, op),
            context,
            TransmitFlags::Explicit(flags),
        )
    }
}

unsafe extern "C" fn write(
    fid: Fid,
    operand: Pointer,
    count: usize,
    _: Pointer,
    fi_addr: u64,
    offset: u64,
    key: u64,
    datatype: c_int,
    operation: c_int,
    context: usize,
) -> isize {
    let target = (RmaTarget { fi_addr, offset, key }, None);
    // SAFETY: the API contract.
    unsafe {
        let operands = [fi_ioc { addr: operand, count }];
        let arrays = (Ok(&operands[..]), None, None);
        start_atomic(fid, arrays, target, (datatype, operation), context, TransmitFlags::DEFAULT)
    }
}

unsafe extern "C" fn writev(
    fid: Fid,
    operands: Ioc,
    _: Pointer,
    count: usize,
    fi_addr: u64,
    offset: u64,
    key: u64,
    datatype: c_int,
    operation: c_int,
    context: usize,
) -> isize {
    let target = (RmaTarget { fi_addr, offset, key }, None);
    // SAFETY: the API contract.
    unsafe {
        let arrays = (read_vector(operands, count), None, None);
        start_atomic(fid, arrays, target, (datatype, operation), context, TransmitFlags::DEFAULT)
    }
}

unsafe extern "C" fn writemsg(fid: Fid, message: *const fi_msg_atomic, flags: u64) -> isize {
    // SAFETY: the API contract.
    unsafe { start_atomic_msg(fid, message, None, None, flags) }
}

unsafe extern "C" fn inject(
    fid: Fid,
    operand: Pointer,
    count: usize,
    fi_addr: u64,
    offset: u64,
    key: u64,
    datatype: c_int,
    operation: c_int,
) -> isize {
    let target = (RmaTarget { fi_addr, offset, key }, None);
    // SAFETY: the API contract.
    unsafe {
        let operands = [fi_ioc { addr: operand, count }];
        let arrays = (Ok(&operands[..]), None, None);
        start_atomic(fid, arrays, target, (datatype, operation), 0, TransmitFlags::INJECT)
    }
}

unsafe extern "C" fn readwrite(
    fid: Fid,
    operand: Pointer,
    count: usize,
    _: Pointer,
    result: Pointer,
    _: Pointer,
    fi_addr: u64,
    offset: u64,
    key: u64,
    datatype: c_int,
    operation: c_int,
    context: usize,
) -> isize {
    let target = (RmaTarget { fi_addr, offset, key }, None);
    // SAFETY: the API contract.
    unsafe {
        let [operands, results] = [operand, result].map(|addr| [fi_ioc { addr, count }]);
        let arrays = (Ok(&operands[..]), None, Some(Ok(&results[..])));
        start_atomic(fid, arrays, target, (datatype, operation), context, TransmitFlags::DEFAULT)
    }
}

unsafe extern "C" fn readwritev(
    fid: Fid,
    operands: Ioc,
    _: Pointer,
    count: usize,
    results: Ioc,
    _: Pointer,
    result_count: usize,
    fi_addr: u64,
    offset: u64,
    key: u64,
    datatype: c_int,
    operation: c_int,
    context: usize,
) -> isize {
    let target = (RmaTarget { fi_addr, offset, key }, None);
    // SAFETY: the API contract.
    unsafe {
        let count = if operation == FI_ATOMIC_READ { 0 } else { count };
        let arrays = (read_vector(operands, count), None, Some(read_vector(results, result_count)));
        start_atomic(fid, arrays, target, (datatype, operation), context, TransmitFlags::DEFAULT)
    }
}

unsafe extern "C" fn readwritemsg(
    fid: Fid,
    message: *const fi_msg_atomic,
    results: Ioc,
    _: Pointer,
    result_count: usize,
    flags: u64,
) -> isize {
    // SAFETY: the API contract.
    unsafe { start_atomic_msg(fid, message, None, Some(read_vector(results, result_count)), flags) }
}

unsafe extern "C" fn compwrite(
    fid: Fid,
    operand: Pointer,
    count: usize,
    _: Pointer,
    expected: Pointer,
    _: Pointer,
    result: Pointer,
    _: Pointer,
    fi_addr: u64,
    offset: u64,
    key: u64,
    datatype: c_int,
    operation: c_int,
    context: usize,
) -> isize {
    let target = (RmaTarget { fi_addr, offset, key }, None);
    // SAFETY: the API contract.
    unsafe {
        let [operands, expected, results] =
            [operand, expected, result].map(|addr| [fi_ioc { addr, count }]);
        let arrays = (Ok(&operands[..]), Some(Ok(&expected[..])), Some(Ok(&results[..])));
        start_atomic(fid, arrays, target, (datatype, operation), context, TransmitFlags::DEFAULT)
    }
}

unsafe extern "C" fn compwritev(
    fid: Fid,
    operands: Ioc,
    _: Pointer,
    count: usize,
    expected: Ioc,
    _: Pointer,
    expected_count: usize,
    results: Ioc,
    _: Pointer,
    result_count: usize,
    fi_addr: u64,
    offset: u64,
    key: u64,
    datatype: c_int,
    operation: c_int,
    context: usize,
) -> isize {
    let target = (RmaTarget { fi_addr, offset, key }, None);
    // SAFETY: the API contract.
    unsafe {
        let arrays = (
            read_vector(operands, count),
            Some(read_vector(expected, expected_count)),
            Some(read_vector(results, result_count)),
        );
        start_atomic(fid, arrays, target, (datatype, operation), context, TransmitFlags::DEFAULT)
    }
}

unsafe extern "C" fn compwritemsg(
    fid: Fid,
    message: *const fi_msg_atomic,
    expected: Ioc,
    _: Pointer,
    expected_count: usize,
    results: Ioc,
    _: Pointer,
    result_count: usize,
    flags: u64,
) -> isize {
    // SAFETY: the API contract.
    unsafe {
        start_atomic_msg(
            fid,
            message,
            Some(read_vector(expected, expected_count)),
            Some(read_vector(results, result_count)),
            flags,
        )
    }
}

pub(super) unsafe extern "C" fn query_atomic(
    _: Fid,
    datatype: c_int,
    operation: c_int,
    target: *mut fi_atomic_attr,
    flags: u64,
) -> c_int {
    let class = match flags {
        0 => AtomicClass::Base,
        FI_FETCH_ATOMIC => AtomicClass::Fetch,
        FI_COMPARE_ATOMIC => AtomicClass::Compare,
        _ => return -FI_EOPNOTSUPP,
    };
    let Ok((_, datatype)) = class.translate_operation(datatype, operation) else {
        return -FI_EOPNOTSUPP;
    };
    let size = datatype.size();
    // SAFETY: the API contract.
    unsafe { *target = fi_atomic_attr { count: ArrayAtomic::MAX_BYTES / size, size } };
    0
}

unsafe extern "C" fn check_validity<const CLASS_FLAG: u64>(
    fid: Fid,
    datatype: c_int,
    operation: c_int,
    count: *mut usize,
) -> c_int {
    let mut limits = fi_atomic_attr { count: 0, size: 0 };
    // SAFETY: the API contract.
    unsafe {
        let code = query_atomic(fid, datatype, operation, &mut limits, CLASS_FLAG);
        *count = limits.count;
        code
    }
}
