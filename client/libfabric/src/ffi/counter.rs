//! The calls of `fi_cntr(3)`.

use std::ffi::c_int;

use super::arguments::convert_timeout;
use super::object::{DomainObject, FidObject, build_close_only_ops, guard_call};
use super::wait::WaitObject;
use crate::abi::*;
use crate::counter::Counter;
use crate::domain::{Domain, PollTarget};
use crate::error::{ErrorCode, require};
use crate::ids::CounterId;
use crate::progress::wait_until;
use crate::sys::CallClass;

pub(super) struct CounterState {
    pub(super) id: CounterId,
    wait_object: WaitObject,
}

pub(super) type CounterObject = FidObject<fid_cntr, CounterState>;

pub(super) unsafe extern "C" fn open_counter(
    domain: Fid,
    attributes: *mut fi_cntr_attr,
    output: *mut Fid,
    context: Pointer,
) -> c_int {
    static OPS: fi_ops = fi_ops { control, ..build_close_only_ops(close) };
    static COUNTER_OPS: fi_ops_cntr = fi_ops_cntr {
        size: size_of::<fi_ops_cntr>(),
        read: read_count::<false>,
        readerr: read_count::<true>,
        add: change_count::<false, true>,
        set: change_count::<false, false>,
        wait,
        adderr: change_count::<true, true>,
        seterr: change_count::<true, false>,
    };
    // SAFETY: the API contract.
    guard_call(|| unsafe {
        let domain = DomainObject::from_fid(domain).domain.clone();
        require((*attributes).events == FI_CNTR_EVENTS_COMP, FI_ENOSYS)?;
        let (wait_object, wait_signal) = WaitObject::open((*attributes).wait_obj)?;
        let counter = Counter::new(wait_signal);
        let id = domain.run_control_call(|domain| Ok(domain.add_counter(counter)))?;
        let state = CounterState { id, wait_object };
        let header =
            fid_cntr { fid: fid { fclass: FI_CLASS_CNTR, context, ops: &OPS }, ops: &COUNTER_OPS };
        CounterObject { header, domain, state }.write_fid(output)
    }) as c_int
}

unsafe extern "C" fn close(fid: Fid) -> c_int {
    // SAFETY: the API contract.
    unsafe {
        CounterObject::close(fid, |counter| {
            counter.domain.run_control_call(|domain| domain.remove_counter(counter.state.id))
        })
    }
}

unsafe extern "C" fn control(fid: Fid, command: c_int, argument: Pointer) -> c_int {
    // SAFETY: the API contract.
    unsafe { CounterObject::from_fid(fid).state.wait_object.run_command(command, argument) }
}

unsafe extern "C" fn read_count<const IS_ERROR: bool>(fid: Fid) -> u64 {
    // SAFETY: the API contract.
    let CounterObject { domain, state, .. } = unsafe { CounterObject::from_fid(fid) };
    let mut count = 0;
    guard_call(|| {
        domain.run_data_call(|domain| {
            domain.make_progress(PollTarget::Counter(state.id));
            count = domain.get_counter(state.id).get_count(IS_ERROR);
            Ok(0)
        })
    });
    count
}

unsafe extern "C" fn change_count<const IS_ERROR: bool, const IS_INCREMENT: bool>(
    fid: Fid,
    value: u64,
) -> c_int {
    // SAFETY: the API contract.
    let CounterObject { domain, state, .. } = unsafe { CounterObject::from_fid(fid) };
    guard_call(|| {
        domain.run_data_call(|domain| {
            let change = if IS_INCREMENT { Counter::add_count } else { Counter::set_count };
            change(domain.get_counter(state.id), IS_ERROR, value);
            domain.notify_waiters(PollTarget::Counter(state.id));
            Ok(0)
        })
    }) as c_int
}

unsafe extern "C" fn wait(fid: Fid, threshold: u64, milliseconds: c_int) -> c_int {
    // SAFETY: the API contract.
    let CounterObject { domain, state, .. } = unsafe { CounterObject::from_fid(fid) };
    guard_call(|| {
        let initial_error_count =
            domain.run_data_call(|domain| Ok(domain.get_counter(state.id).get_count(true)))?;
        let check_threshold = |domain: &mut Domain| {
            let counter = domain.get_counter(state.id);
            let code =
                if counter.get_count(true) == initial_error_count { FI_EAGAIN } else { FI_EAVAIL };
            require(counter.get_count(false) >= threshold, code).map(|()| 0)
        };
        match wait_until(
            domain,
            CallClass::Data,
            PollTarget::Counter(state.id),
            convert_timeout(milliseconds),
            check_threshold,
        ) {
            Err(ErrorCode(FI_EAGAIN)) => Err(ErrorCode(FI_ETIMEDOUT)),
            result => result,
        }
    }) as c_int
}
