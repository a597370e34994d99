//! The functions that are always passed on, after recording whether they block.

use std::ffi::c_int;

use super::call::{Call, interpose};
use crate::mpi::library::Library;
use crate::mpi::send_buffers::{MIN_ELEMENT_COUNT, share_send_buffer};
use crate::mpi::wait::{
    CallKind, is_passive_wait, record_completions, record_start, record_untracked_start,
};

interpose! {
    run_receive => Recv(7)[1], Mrecv(5)[1], Probe(4), Mprobe(5);
    run_blocking_send => Send(6)[1], Ssend(6)[1], Rsend(6)[1], Sendrecv(12)[1, 6];
    run_blocking => Sendrecv_replace(9)[1], Buffer_detach(2);
    run_nonblocking => Iprobe(5), Improbe(6), Request_get_status(3), Cancel(1), Win_test(2), Win_sync(1);

    start_receive => Irecv(7)[1], Imrecv(5)[1];
    start_plain_send => Isend(7)[1], Issend(7)[1], Irsend(7)[1];
    start_untracked => Start(1), Startall(2), Bsend(6)[1], Ibsend(7)[1];
    wait_for_one => Wait(2);
    wait_for_several => Waitall(3), Waitany(4), Waitsome(5);
    test_one => Test(3);
    test_several => Testall(4), Testany(5), Testsome(5);

    run_blocking => Gather(8)[1, 4], Gatherv(9), Scatter(8)[1, 4], Scatterv(9), Allgatherv(8);
    run_blocking => Alltoallv(9), Alltoallw(9), Reduce_scatter(6), Reduce_scatter_block(6)[2];
    run_blocking => Scan(6)[2], Exscan(6)[2];
    start_send => Ibarrier(2), Ibcast(6)[1], Ireduce(8)[2], Iallreduce(7)[2], Iscan(7)[2], Iexscan(7)[2];
    start_send => Igather(9)[1, 4], Igatherv(10), Iscatter(9)[1, 4], Iscatterv(10);
    start_send => Iallgather(8)[1, 4], Iallgatherv(9), Ialltoall(8)[1, 4], Ialltoallv(10), Ialltoallw(10);
    start_send => Ireduce_scatter(7), Ireduce_scatter_block(7)[2], Comm_idup(3);
    start_send => Ineighbor_allgather(8)[1, 4], Ineighbor_allgatherv(9);
    start_send => Ineighbor_alltoall(8)[1, 4], Ineighbor_alltoallv(10), Ineighbor_alltoallw(10);

    run_blocking => Win_fence(2), Win_start(3), Win_complete(1), Win_wait(1);
    run_blocking => Win_lock(4), Win_unlock(2), Win_lock_all(2), Win_unlock_all(1);
    run_blocking => Win_flush(2), Win_flush_all(1), Win_flush_local(2), Win_flush_local_all(1);
    run_nonblocking => Win_post(3);
    start_send => Rput(9)[1, 5], Rget(9)[1, 5], Raccumulate(10)[1, 5], Rget_accumulate(13)[1, 4, 8];

    start_send => Grequest_start(5), File_iread(5)[2], File_iwrite(5)[2], File_iread_at(6)[3], File_iwrite_at(6)[3];
    start_send => File_iread_shared(5)[2], File_iwrite_shared(5)[2], File_iread_all(5)[2], File_iwrite_all(5)[2];
    start_send => File_iread_at_all(6)[3], File_iwrite_at_all(6)[3];
}

/// For a call whose first three arguments are a send buffer.
#[inline(always)]
fn share_buffer<const N: usize>(call: Call<N>) -> Call<N> {
    if call.get_count(1) >= MIN_ELEMENT_COUNT {
        share_send_buffer(call.get_word(0), call.get_count(1), call.get_word(2));
    }
    call
}

#[inline(always)]
fn run_receive<const N: usize>(call: Call<N>) -> c_int {
    call.forward_as(CallKind::Receive)
}

#[inline(always)]
fn run_blocking<const N: usize>(call: Call<N>) -> c_int {
    call.forward_as(CallKind::Blocking)
}

#[inline(always)]
fn run_nonblocking<const N: usize>(call: Call<N>) -> c_int {
    call.forward_as(CallKind::Nonblocking)
}

#[inline(always)]
fn start_receive<const N: usize>(call: Call<N>) -> c_int {
    record_start(true);
    run_nonblocking(call)
}

#[inline(always)]
fn start_send<const N: usize>(call: Call<N>) -> c_int {
    record_start(false);
    run_nonblocking(call)
}

#[inline(always)]
fn run_blocking_send<const N: usize>(call: Call<N>) -> c_int {
    run_blocking(share_buffer(call))
}

#[inline(always)]
fn start_plain_send(call: Call<7>) -> c_int {
    start_send(share_buffer(call))
}

/// No call shows when a buffered send or a persistent request ends.
#[inline(always)]
fn start_untracked<const N: usize>(call: Call<N>) -> c_int {
    record_untracked_start();
    run_nonblocking(call)
}

#[inline(always)]
fn wait_for_one(call: Call<6>) -> c_int {
    complete_requests(call, call.get_word(0), 1, true)
}

#[inline(always)]
fn wait_for_several(call: Call<6>) -> c_int {
    complete_requests(call, call.get_word(1), call.get_int(0), true)
}

#[inline(always)]
fn test_one(call: Call<6>) -> c_int {
    complete_requests(call, call.get_word(0), 1, false)
}

#[inline(always)]
fn test_several(call: Call<6>) -> c_int {
    complete_requests(call, call.get_word(1), call.get_int(0), false)
}

/// The library sets each request that it completes to `MPI_REQUEST_NULL`, unless that is persistent.
#[inline(always)]
fn complete_requests(call: Call<6>, requests: usize, count: c_int, is_blocking: bool) -> c_int {
    let count_requests = || {
        // SAFETY: the program has passed an array of that length.
        Library::get()
            .map_or(0, |library| unsafe { library.count_requests(requests, count.max(0) as usize) })
    };
    let initial_count = count_requests();
    let kind = match is_blocking {
        true if is_passive_wait(initial_count) => CallKind::Receive,
        true => CallKind::Blocking,
        false => CallKind::Nonblocking,
    };
    let code = call.forward_as(kind);
    record_completions(initial_count.saturating_sub(count_requests()));
    code
}
