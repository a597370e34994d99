//! The calls of `fi_eq(3)`.

use std::ffi::{c_char, c_int};
use std::sync::Arc;
use std::time::Duration;

use trunkline::raw::SendBuffer;

use super::arguments::{convert_timeout, make_buffer, return_text};
use super::object::{FabricObject, build_close_only_ops, guard_call};
use super::wait::WaitObject;
use crate::abi::*;
use crate::eq::{Event, EventQueue};
use crate::error::check_flags;

#[repr(C)]
pub(super) struct EqObject {
    header: fid_eq,
    pub(super) queue: EventQueue,
    wait_object: WaitObject,
    _fabric_reference: Arc<()>,
}

pub(super) unsafe extern "C" fn open_eq(
    fabric: Fid,
    attributes: *mut fi_eq_attr,
    output: *mut Fid,
    context: Pointer,
) -> c_int {
    static OPS: fi_ops = fi_ops { control, ..build_close_only_ops(close) };
    static EQ_OPS: fi_ops_eq =
        fi_ops_eq { size: size_of::<fi_ops_eq>(), read, readerr, write, sread, strerror };
    // SAFETY: the API contract.
    guard_call(|| unsafe {
        let (wait_object, wait_signal) = WaitObject::open((*attributes).wait_obj)?;
        let eq = EqObject {
            header: fid_eq { fid: fid { fclass: FI_CLASS_EQ, context, ops: &OPS }, ops: &EQ_OPS },
            queue: EventQueue::new(wait_signal),
            wait_object,
            _fabric_reference: FabricObject::add_reference(fabric),
        };
        *output = Box::into_raw(Box::new(eq)).cast();
        Ok(0)
    }) as c_int
}

unsafe extern "C" fn close(fid: Fid) -> c_int {
    // SAFETY: it was made from a box of that type, and by the API contract is not used again.
    drop(unsafe { Box::from_raw(fid.cast::<EqObject>()) });
    0
}

unsafe extern "C" fn control(fid: Fid, command: c_int, argument: Pointer) -> c_int {
    // SAFETY: the API contract.
    unsafe { (*fid.cast::<EqObject>()).wait_object.run_command(command, argument) }
}

unsafe extern "C" fn read(
    fid: Fid,
    kind: *mut u32,
    output: Pointer,
    len: usize,
    flags: u64,
) -> isize {
    // SAFETY: the API contract.
    unsafe { sread(fid, kind, output, len, 0, flags) }
}

unsafe extern "C" fn sread(
    fid: Fid,
    kind: *mut u32,
    output: Pointer,
    len: usize,
    milliseconds: c_int,
    flags: u64,
) -> isize {
    // SAFETY: the API contract, and the event is at most `len` bytes long.
    guard_call(|| unsafe {
        check_flags(flags, FI_PEEK)?;
        let timeout = convert_timeout(milliseconds).unwrap_or(Duration::MAX);
        let event = (*fid.cast::<EqObject>()).queue.read_event(len, flags != 0, timeout)?;
        *kind = event.kind;
        output.copy_from(event.bytes.as_ptr().cast(), event.bytes.len());
        Ok(event.bytes.len())
    })
}

extern "C" fn readerr() -> isize {
    -FI_EAGAIN as isize
}

unsafe extern "C" fn write(fid: Fid, kind: u32, input: Pointer, len: usize, flags: u64) -> isize {
    // SAFETY: the API contract.
    guard_call(|| unsafe {
        check_flags(flags, 0)?;
        let bytes = make_buffer::<SendBuffer>(input, len)?.to_vec();
        (*fid.cast::<EqObject>()).queue.write_event(Event { kind, bytes });
        Ok(len)
    })
}

unsafe extern "C" fn strerror(
    _: Fid,
    _: c_int,
    _: CharPointer,
    output: *mut c_char,
    capacity: usize,
) -> CharPointer {
    // SAFETY: the API contract.
    unsafe { return_text(c"no details", output, capacity) }
}
