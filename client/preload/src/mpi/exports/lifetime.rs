//! `MPI_Init`, `MPI_Init_thread` and `MPI_Finalize`.

use std::ffi::c_int;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use super::call::{Call, interpose};
use super::collectives::COUNTERS;
use crate::mpi::collectives::Collectives;
use crate::mpi::library::Library;
use crate::mpi::library::abi::SUCCESS;
use crate::mpi::start::{Presence, start};
use crate::mpi::wait::{CallKind, get_long_sleep_count, run_call};
use crate::report::print_stats;

/// One of the two functions may call the other, and a second call is an error.
static HAS_STARTED: AtomicBool = AtomicBool::new(false);
static HAS_FINISHED: AtomicBool = AtomicBool::new(false);

interpose! {
    initialize => Init(2), Init_thread(4);
    finalize => Finalize(0);
}

fn initialize(call: Call<6>) -> c_int {
    if HAS_STARTED.swap(true, Relaxed) {
        return call.forward();
    }
    let presence = Presence::publish();
    run_call(CallKind::Blocking, || {
        let code = call.forward();
        if code == SUCCESS {
            start(&presence);
        }
        code
    })
}

fn finalize(call: Call<6>) -> c_int {
    let Some(library) = Library::get().filter(|_| !HAS_FINISHED.swap(true, Relaxed)) else {
        return call.forward();
    };
    let rank = library.get_world_rank();
    let group_count = Collectives::get().map_or(0, Collectives::count_groups);
    // Callbacks of attributes run in this call, and may call collectives.
    let code = call.forward_as(CallKind::Blocking);
    Collectives::get().inspect(|collectives| collectives.close());
    crate::allocator::print_stats(rank);
    print_stats(rank, "collectives", format_args!("{COUNTERS}; {group_count} groups"));
    print_stats(rank, "waits", format_args!("{} long sleeps", get_long_sleep_count()));
    code
}
