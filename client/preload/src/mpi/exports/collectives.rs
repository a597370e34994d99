//! The collectives that Trunkline may run.

use std::ffi::c_int;

use super::call::{Call, interpose};
use crate::mpi::collectives::{CallCounters, CollectiveKind, Collectives, run_free};
use crate::mpi::library::abi::SUCCESS;
use crate::mpi::library::{Abi, Library, TypedBuffer};
use crate::mpi::wait::CallKind;

pub static COUNTERS: CallCounters = CallCounters::new();

interpose! {
    run_barrier => Barrier(1);
    run_bcast => Bcast(5)[1];
    run_allreduce => Allreduce(6)[2];
    run_reduce => Reduce(7)[2];
    run_allgather => Allgather(7)[1, 4];
    run_alltoall => Alltoall(7)[1, 4];
    free_communicator => Comm_free(1), Comm_disconnect(1);
}

fn free_communicator(call: Call<6>) -> c_int {
    let forward = || call.forward_as(CallKind::Blocking);
    match Library::get().filter(|_| call.get_word(0) != 0) {
        // SAFETY: the argument is the address of a handle.
        Some(library) => run_free(unsafe { library.read_handle(call.get_word(0), 0) }, forward),
        None => forward(),
    }
}

/// Passes `call` on unless `take_over` returns its result. The last two are the indexes of the buffer
/// that has the size of a block, and of the communicator.
#[inline(always)]
fn dispatch_call<const N: usize>(
    kind: CollectiveKind,
    call: Call<N>,
    take_over: impl FnOnce(&Collectives, Abi, Call<N>) -> Option<c_int>,
    (block_index, communicator_index): (Option<usize>, usize),
) -> c_int {
    let mut code = None;
    if let Some(collectives) = Collectives::get() {
        let abi = collectives.library().abi();
        let block = block_index.map(|index| get_buffer(&call, abi, index));
        if !collectives.is_passed_on(kind, block, abi.to_handle(call.get_word(communicator_index)))
        {
            code = take_over(collectives, abi, call.copy_by_word());
        }
    }
    COUNTERS.record_call(kind, code.is_some());
    match code {
        Some(code) => code,
        None => call.forward_as(CallKind::Blocking),
    }
}

/// Reads the three arguments from index `first`.
#[inline(always)]
fn get_buffer<const N: usize>(call: &Call<N>, abi: Abi, first: usize) -> TypedBuffer {
    let (address, datatype) = (call.get_word(first), abi.to_handle(call.get_word(first + 2)));
    TypedBuffer { address, count: call.get_count(first + 1), datatype }
}

/// MPI forbids overlapping buffers, but libraries accept some. If the send buffer is at `own_output`,
/// this asks the library, by making the call on a communicator with only this rank.
#[cold]
fn is_alias_rejected<const N: usize>(
    call: Call<N>,
    (output_index, own_output): (usize, usize),
    root_index: Option<usize>,
) -> bool {
    let Some(library) = Library::get().filter(|_| call.get_word(0) == own_output) else {
        return false;
    };
    // SAFETY: the call accesses one block of each buffer, and copies that onto itself at most.
    let call = unsafe {
        let call = root_index.map_or(call, |index| call.with_argument(index, 0));
        call.with_argument(output_index, own_output)
            .with_argument(N - 1, library.private_communicator().0)
    };
    library.run_without_error_handler(|| call.forward()) != SUCCESS
}

#[inline(always)]
fn run_barrier(call: Call<6>) -> c_int {
    let take_over = |collectives: &Collectives, abi: Abi, call: Call<6>| {
        collectives.barrier(abi.to_handle(call.get_word(0)))
    };
    dispatch_call(CollectiveKind::Barrier, call, take_over, (None, 0))
}

#[inline(always)]
fn run_bcast(call: Call<6>) -> c_int {
    let take_over = |collectives: &Collectives, abi: Abi, call: Call<6>| {
        collectives.bcast(
            get_buffer(&call, abi, 0),
            call.get_int(3),
            abi.to_handle(call.get_word(4)),
        )
    };
    dispatch_call(CollectiveKind::Bcast, call, take_over, (Some(0), 4))
}

/// `root_index` is `None` for an allreduce.
#[inline(always)]
fn run_reduction<const N: usize>(
    kind: CollectiveKind,
    call: Call<N>,
    root_index: Option<usize>,
) -> c_int {
    let take_over = |collectives: &Collectives, abi: Abi, call: Call<N>| {
        collectives.reduce(
            (call.get_word(0), get_buffer(&call, abi, 1)),
            abi.to_handle(call.get_word(4)),
            root_index.map(|index| call.get_int(index)),
            abi.to_handle(call.get_word(N - 1)),
            &|own_output| is_alias_rejected(call, (1, own_output), root_index),
        )
    };
    dispatch_call(kind, call, take_over, (Some(1), N - 1))
}

#[inline(always)]
fn run_allreduce(call: Call<6>) -> c_int {
    run_reduction(CollectiveKind::Allreduce, call, None)
}

#[inline(always)]
fn run_reduce(call: Call<7>) -> c_int {
    run_reduction(CollectiveKind::Reduce, call, Some(5))
}

#[inline(always)]
fn run_exchange(kind: CollectiveKind, call: Call<7>) -> c_int {
    let take_over = |collectives: &Collectives, abi: Abi, call: Call<7>| {
        collectives.exchange(
            kind,
            (get_buffer(&call, abi, 0), get_buffer(&call, abi, 3)),
            abi.to_handle(call.get_word(6)),
            &|own_output| is_alias_rejected(call, (3, own_output), None),
        )
    };
    dispatch_call(kind, call, take_over, (Some(3), 6))
}

#[inline(always)]
fn run_allgather(call: Call<7>) -> c_int {
    run_exchange(CollectiveKind::Allgather, call)
}

#[inline(always)]
fn run_alltoall(call: Call<7>) -> c_int {
    run_exchange(CollectiveKind::Alltoall, call)
}
