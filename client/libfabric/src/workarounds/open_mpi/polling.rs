//! Removes the polls of Open MPI's BTL that can find nothing.
//!
//! In a launch with one node, Open MPI's own shared memory carries every message, and each poll
//! delays that. Rare polls remain, as the program may later spawn or connect to ranks on other
//! nodes. Elsewhere, the BTL repeats an empty poll at once, which on a socket is a system call.

use std::cell::Cell;
use std::ffi::c_int;
use std::mem::transmute;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU32};

use super::mca::{BtlComponent, Callback};
use crate::abi::{FI_EAGAIN, Fid};
use crate::sys::LoadedLibrary;

const CALLS_PER_POLL: u32 = 32;

static ORIGINAL_PROGRESS: AtomicPtr<()> = AtomicPtr::new(std::ptr::null_mut());
static YIELD_FLAG: AtomicPtr<AtomicBool> = AtomicPtr::new(std::ptr::null_mut());
static HAS_ONE_NODE: AtomicBool = AtomicBool::new(false);
static IS_ENDPOINT_IN_USE: AtomicBool = AtomicBool::new(false);
/// Threads may lose each other's increments.
static CALL_COUNT: AtomicU32 = AtomicU32::new(0);

/// Where a thread is, relative to the BTL's progress function.
#[derive(Clone, Copy, PartialEq, Eq)]
enum ProgressState {
    Outside,
    Inside,
    /// Inside, directly after an empty read of this CQ.
    AfterEmptyRead(Fid),
}

thread_local! {
    static PROGRESS_STATE: Cell<ProgressState> = const { Cell::new(ProgressState::Outside) };
}

/// Calls `read`, which is `fi_cq_read` of `cq`, unless the BTL has just found that CQ empty.
#[inline]
pub fn read_unless_repeated(cq: Fid, read: impl FnOnce() -> isize) -> isize {
    const EMPTY: isize = -FI_EAGAIN as isize;
    let state = PROGRESS_STATE.get();
    if state == ProgressState::AfterEmptyRead(cq) {
        PROGRESS_STATE.set(ProgressState::Inside);
        return EMPTY;
    }
    let result = read();
    if state != ProgressState::Outside {
        PROGRESS_STATE.set(if result == EMPTY {
            ProgressState::AfterEmptyRead(cq)
        } else {
            ProgressState::Inside
        });
    }
    result
}

/// Call it before Open MPI registers the component's progress function.
pub fn intercept_progress(component: &mut BtlComponent) {
    let read_variable = std::env::var_os;
    let has_one_node = match read_variable("OMPI_COMM_WORLD_LOCAL_SIZE") {
        Some(local_size) => Some(local_size) == read_variable("OMPI_COMM_WORLD_SIZE"),
        None => read_variable("SLURM_STEP_NUM_NODES").is_some_and(|count| count == "1"),
    };
    HAS_ONE_NODE.store(has_one_node, Relaxed);
    let flag = LoadedLibrary::find_by_address(std::ptr::from_ref(component).cast())
        .and_then(|library| library.find_symbol(c"opal_progress_yield_when_idle"));
    YIELD_FLAG.store(flag.map_or(std::ptr::null_mut(), |flag| flag.as_ptr().cast()), Relaxed);
    if component.progress as *const () != make_progress as *const () {
        ORIGINAL_PROGRESS.store(component.progress as *mut (), Relaxed);
        component.progress = make_progress;
    }
}

/// The calls of Open MPI's progress engine for each poll of the provider.
#[inline]
pub fn get_calls_per_poll() -> u32 {
    if is_throttled() { CALLS_PER_POLL } else { 1 }
}

#[inline]
fn is_throttled() -> bool {
    HAS_ONE_NODE.load(Relaxed) && !IS_ENDPOINT_IN_USE.load(Relaxed)
}

/// Whether this thread is in Open MPI's progress engine, and that yields if it finds no event.
/// Only it knows whether its shared memory has just delivered one.
#[inline]
pub fn is_caller_yielding() -> bool {
    PROGRESS_STATE.get() != ProgressState::Outside
        // SAFETY: the pointer is null, or to a static variable of the library that is calling.
        && unsafe { YIELD_FLAG.load(Relaxed).as_ref() }.is_some_and(|flag| flag.load(Relaxed))
}

/// Ends the throttling. Call it when an endpoint connects to a peer or exposes memory.
pub fn resume_polling() {
    IS_ENDPOINT_IN_USE.store(true, Relaxed);
}

unsafe extern "C" fn make_progress() -> c_int {
    if is_throttled() {
        let call_count = CALL_COUNT.load(Relaxed).wrapping_add(1);
        CALL_COUNT.store(call_count, Relaxed);
        if !call_count.is_multiple_of(CALLS_PER_POLL) {
            return 0;
        }
    }
    PROGRESS_STATE.set(ProgressState::Inside);
    // SAFETY: this function replaces the stored one, which has the same signature.
    let event_count = unsafe { transmute::<*mut (), Callback>(ORIGINAL_PROGRESS.load(Relaxed))() };
    PROGRESS_STATE.set(ProgressState::Outside);
    if event_count > 0 {
        resume_polling();
    }
    event_count
}
