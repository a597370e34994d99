//! Gives a forked child its own copy of the converted pages, as they were at the fork.

use std::cell::Cell;
use std::io;

use super::allocations::{ShardGuard, lock_all_shards};
use super::arena::{ArenaGuard, lock_arena};
use super::next;
use super::pages::PrivateCopy;
use crate::report::print_line;

// glibc's recursive lock on its list of `FILE` streams.
unsafe extern "C" {
    fn _IO_list_lock();
    fn _IO_list_unlock();
    fn _IO_list_resetlock();
}

/// What the forking thread holds from before the fork until after it.
struct ForkState {
    copies: io::Result<Vec<PrivateCopy>>,
    _shards: Vec<ShardGuard>,
    arena: ArenaGuard,
}

thread_local! {
    /// A pointer has no destructor, so a thread can fork while it exits.
    static FORK_STATE: Cell<*mut ForkState> = const { Cell::new(std::ptr::null_mut()) };
}

/// Must precede every other registration. These handlers then run directly around the fork, and no
/// other handler runs while they hold the locks.
pub fn register_handlers() -> bool {
    let (prepare, parent, child) = (prepare_fork, resume_parent, start_child);
    // SAFETY: the library is never unloaded, so the functions stay valid.
    unsafe {
        next::register_atfork(Some(prepare), Some(parent), Some(child), std::ptr::null_mut()) == 0
    }
}

unsafe extern "C" fn prepare_fork() {
    // `fork` takes this lock next. Its holder may wait for a stream whose holder calls `malloc`, so
    // it must precede the allocator's locks.
    // SAFETY: `resume_parent` and `start_child` release it.
    unsafe { _IO_list_lock() };
    let arena = lock_arena();
    let copies = arena.copy_pages(&(0..usize::MAX));
    let state = ForkState { copies, _shards: lock_all_shards().into(), arena };
    FORK_STATE.set(Box::into_raw(Box::new(state)));
}

/// # Safety
/// It must be called once after each `prepare_fork`.
unsafe fn take_state() -> Box<ForkState> {
    // SAFETY: `prepare_fork` has stored the pointer on this thread.
    unsafe { Box::from_raw(FORK_STATE.get()) }
}

unsafe extern "C" fn resume_parent() {
    // SAFETY: `fork` has called `prepare_fork`.
    drop(unsafe { take_state() });
    // SAFETY: `prepare_fork` has taken the lock on this thread.
    unsafe { _IO_list_unlock() };
}

unsafe extern "C" fn start_child() {
    // SAFETY: the child has no other thread. `fork` resets the lock only if the parent had some.
    unsafe { _IO_list_resetlock() };
    // SAFETY: `fork` has called `prepare_fork`.
    let ForkState { copies, _shards: shards, mut arena } = *unsafe { take_state() };
    // Dropping `arena` unblocks signals, whose handlers may need these locks.
    drop(shards);
    // SAFETY: the child has no other thread, and has not run the program's code yet.
    let replace_original = |copy: PrivateCopy| unsafe { copy.replace_original() };
    if let Err(error) = copies.and_then(|copies| copies.into_iter().try_for_each(replace_original))
    {
        print_line(format_args!(
            "cannot copy MPI buffers for a forked child: {error}; set TRUNKLINE_ALLOCATOR=0"
        ));
        std::process::abort();
    }
    arena.reset_in_child();
}
