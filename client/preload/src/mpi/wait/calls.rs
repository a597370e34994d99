//! The kind of MPI call that each thread is in, and the process's unfinished requests.

use std::cell::Cell;
use std::sync::OnceLock;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicUsize};

use super::doorbell::Doorbell;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum CallKind {
    /// No interposed function.
    Unknown,
    Nonblocking,
    Blocking,
    /// A blocking call that only waits for a message.
    Receive,
}

/// A thread's current call.
#[derive(Clone, Copy)]
pub struct CurrentCall {
    pub kind: CallKind,
    /// Counts the thread's calls. It is 0 only before the first.
    pub number: u64,
}

thread_local! {
    // Each field is a cell of its own. Reading a whole struct after writing a part of it would wait
    // for all earlier stores, including those of a send to another CPU's cache.
    static CURRENT_CALL: (Cell<CallKind>, Cell<u64>) = const { (Cell::new(CallKind::Unknown), Cell::new(0)) };
}

/// Set only if every rank of the launch rings it.
static DOORBELL: OnceLock<&'static Doorbell> = OnceLock::new();
static IS_THREAD_MULTIPLE: AtomicBool = AtomicBool::new(false);
/// The threads that have made a call.
static THREAD_COUNT: AtomicU32 = AtomicU32::new(0);
/// An upper bound of the unfinished requests. Concurrent calls may lose updates of this and of
/// `HAS_SENDS`, but a process that can make those is never passive.
static REQUEST_COUNT: AtomicUsize = AtomicUsize::new(0);
/// Whether a request other than a receive has started since `REQUEST_COUNT` was 0.
static HAS_SENDS: AtomicBool = AtomicBool::new(false);
static HAS_UNTRACKED_OPERATIONS: AtomicBool = AtomicBool::new(false);

/// Enables long sleeps.
pub fn configure(doorbell: &'static Doorbell, is_thread_multiple: bool) {
    IS_THREAD_MULTIPLE.store(is_thread_multiple, Relaxed);
    let _ = DOORBELL.set(doorbell);
}

/// Runs `call`, which calls the MPI library, and then rings the doorbell.
pub fn run_call<T>(kind: CallKind, call: impl FnOnce() -> T) -> T {
    let outer_kind = enter_call(kind);
    let result = call();
    leave_call(outer_kind);
    result
}

pub fn run_without_ringing(kind: CallKind, call: impl FnOnce()) {
    let outer_kind = enter_call(kind);
    call();
    CURRENT_CALL.with(|(current, _)| current.set(outer_kind));
}

/// The first half of [`run_call`]. Returns the argument for [`leave_call`].
#[inline(always)]
pub fn enter_call(kind: CallKind) -> CallKind {
    let (outer_kind, call_count) = CURRENT_CALL
        .with(|(current, count)| (current.replace(kind), count.replace(count.get() + 1)));
    if call_count == 0 {
        register_thread();
    }
    outer_kind
}

#[inline(always)]
pub fn leave_call(outer_kind: CallKind) {
    CURRENT_CALL.with(|(current, _)| current.set(outer_kind));
    ring_doorbell();
}

#[cold]
fn register_thread() {
    THREAD_COUNT.fetch_add(1, Relaxed);
    // Another thread may sleep while it holds a lock of the MPI library.
    ring_doorbell();
}

#[inline]
pub fn get_current_call() -> CurrentCall {
    CURRENT_CALL.with(|(kind, count)| CurrentCall { kind: kind.get(), number: count.get() })
}

#[inline(always)]
pub fn ring_doorbell() {
    if let Some(doorbell) = DOORBELL.get() {
        doorbell.ring();
    }
}

/// Returns the doorbell if a thread that only waits to receive is passive.
#[inline]
pub fn get_doorbell_if_passive() -> Option<&'static Doorbell> {
    let is_concurrent = IS_THREAD_MULTIPLE.load(Relaxed) && THREAD_COUNT.load(Relaxed) > 1;
    let may_send = HAS_SENDS.load(Relaxed) || HAS_UNTRACKED_OPERATIONS.load(Relaxed);
    DOORBELL.get().copied().filter(|_| !may_send && !is_concurrent)
}

/// Whether a wait for `request_count` requests may be a wait for receives only.
#[inline]
pub fn is_passive_wait(request_count: usize) -> bool {
    // Any further request is from a function that is not interposed.
    request_count <= REQUEST_COUNT.load(Relaxed)
}

/// Records the start of an operation whose end is never recorded.
#[inline(always)]
pub fn record_untracked_start() {
    HAS_UNTRACKED_OPERATIONS.store(true, Relaxed);
}

/// Records the start of an operation that has a request.
#[inline(always)]
pub fn record_start(is_receive: bool) {
    REQUEST_COUNT.store(REQUEST_COUNT.load(Relaxed) + 1, Relaxed);
    if !is_receive {
        HAS_SENDS.store(true, Relaxed);
    }
}

#[inline(always)]
pub fn record_completions(count: usize) {
    let remaining_count = REQUEST_COUNT.load(Relaxed).saturating_sub(count);
    REQUEST_COUNT.store(remaining_count, Relaxed);
    if remaining_count == 0 {
        HAS_SENDS.store(false, Relaxed);
    }
}
