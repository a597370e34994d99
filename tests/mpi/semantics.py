"""Checks MPI's semantics through mpi4py. Run it with an even number of ranks.

Usage: semantics.py [[--except] CHECK...]
"""

import sys
import threading
import time
from array import array
from itertools import chain

from mpi4py import MPI

world = MPI.COMM_WORLD
rank, rank_count = world.rank, world.size
right, left, partner = (rank + 1) % rank_count, (rank - 1) % rank_count, rank_count - 1 - rank
# In elements: empty, injected, eager, and rendezvous.
COUNTS = (0, 1, 500, 3000, 70000)
CHECKS = []


def register_check(function):
    CHECKS.append(function)
    return function


def make_sequence(count, seed):
    return array("q", range(seed * 1000, seed * 1000 + count))


def make_zeros(count):
    return array("q", bytes(8 * count))


def as_message(buffer):
    return [buffer, MPI.INT64_T]


@register_check
def check_send_modes():
    MPI.Attach_buffer(bytearray(8 * sum(COUNTS) + 4096))
    for count in COUNTS:
        for send in (world.Isend, world.Issend, world.Ibsend, world.Irsend):
            received, status = make_zeros(count), MPI.Status()
            receive = world.Irecv(as_message(received), MPI.ANY_SOURCE, MPI.ANY_TAG)
            world.Barrier()
            sent = make_sequence(count, rank)
            send(as_message(sent), right, count).Wait()
            receive.Wait(status)
            assert received == make_sequence(count, left)
            assert (status.source, status.tag, status.Get_count(MPI.INT64_T)) == (left, count, count)
            world.Barrier()
    MPI.Detach_buffer()


@register_check
def check_synchronous_send():
    request, received = world.Issend(b"early", partner), bytearray(5)
    world.Barrier()
    assert not request.Test()
    world.Barrier()
    world.Recv(received, partner)
    request.Wait()
    assert received == b"early"


@register_check
def check_message_order():
    sent = [make_sequence(count, index) for index, count in enumerate(COUNTS[::-1] * 4)]
    requests = [world.Isend(as_message(data), right, 5) for data in sent]
    for data in sent:
        received = make_zeros(len(data))
        world.Recv(as_message(received), left, MPI.ANY_TAG)
        assert received == data
    MPI.Request.Waitall(requests)


@register_check
def check_probes():
    for count in COUNTS:
        assert not world.Iprobe(MPI.ANY_SOURCE, 9) and not world.Improbe(left, 9)
        sent = [make_sequence(count, seed) for seed in (1, 2)]
        requests = [world.Isend(as_message(data), right, 8) for data in sent]
        status = MPI.Status()
        world.Probe(MPI.ANY_SOURCE, 8, status)
        assert (status.source, status.Get_count(MPI.INT64_T)) == (left, count)
        claimed = world.Mprobe(left, 8)
        first, second = make_zeros(count), make_zeros(count)
        world.Recv(as_message(second), left, 8)
        claimed.Recv(as_message(first))
        assert [first, second] == sent
        MPI.Request.Waitall(requests)
        world.Barrier()


@register_check
def check_cancel():
    status = MPI.Status()
    for source in (left, MPI.ANY_SOURCE):
        request = world.Irecv(bytearray(8), source, 11)
        request.Cancel()
        request.Wait(status)
        assert status.Is_cancelled()
    world.Barrier()
    assert world.sendrecv(rank, right, 11, None, left, 11) == left


@register_check
def check_truncation():
    for count in COUNTS[1:]:
        sent = make_sequence(count + 1, rank)
        request = world.Isend(as_message(sent), right)
        try:
            world.Recv(as_message(make_zeros(count)), left)
            raise AssertionError("the receive of an oversized message did not fail")
        except MPI.Exception as error:
            assert error.Get_error_class() == MPI.ERR_TRUNCATE
        request.Wait()


@register_check
def check_persistent_requests():
    sent, received = make_zeros(1), make_zeros(1)
    requests = [world.Recv_init(as_message(received), left), world.Send_init(as_message(sent), right)]
    for step in range(20):
        sent[0] = step
        MPI.Prequest.Startall(requests)
        MPI.Request.Waitall(requests)
        assert received[0] == step
    for request in requests:
        request.Free()


@register_check
def check_datatypes():
    for count in COUNTS[1:]:
        strided = MPI.INT64_T.Create_vector(count, 1, 2).Commit()
        shifted = MPI.Datatype.Create_struct([1], [8], [strided]).Commit()
        received = make_zeros(2 * count)
        world.Sendrecv([make_sequence(2 * count, rank), 1, strided], right, 0, [received, 1, shifted], left)
        assert received[1::2] == make_sequence(2 * count, left)[::2] and not any(received[::2])
        strided.Free()
        shifted.Free()


@register_check
def check_communicators():
    duplicate, half = world.Dup(), world.Split(rank % 2, -rank)
    requests = [comm.isend(name, right) for comm, name in ((duplicate, "duplicate"), (world, "world"))]
    assert (world.recv(source=left), duplicate.recv(source=left)) == ("world", "duplicate")
    MPI.Request.waitall(requests)
    assert half.allgather(rank) == list(range(rank % 2, rank_count, 2))[::-1]
    intercomm = half.Create_intercomm(0, world, rank_count - 1 - rank % 2)
    assert intercomm.allreduce(1) == rank_count // 2
    merged = intercomm.Merge(rank % 2)
    assert sorted(merged.allgather(rank)) == list(range(rank_count))
    ring = world.Create_cart([rank_count], [True])
    assert ring.neighbor_allgather(rank) == [left, right]
    for comm in (duplicate, half, intercomm, merged, ring):
        comm.Free()


@register_check
def check_collectives():
    def check_collective(name, *arguments, expected, fill=None):
        """Runs a collective and its non-blocking form. `None` stands for the result's buffer."""
        for method_name in (name, "I" + name.lower()):
            received = array("q", fill) if fill else make_zeros(len(expected))
            call_arguments = [as_message(received) if argument is None else argument for argument in arguments]
            call_arguments = [
                [received, *argument[1:]] if is_vector_placeholder(argument) else argument
                for argument in call_arguments
            ]
            request = getattr(world, method_name)(*call_arguments)
            if request is not None:
                request.Wait()
            is_undefined = name in rooted if rank else name == "Exscan"
            assert received == expected or is_undefined, method_name

    def is_vector_placeholder(argument):
        return isinstance(argument, list) and argument[0] is None

    def concatenate_parts(parts):
        return array("q", [number for part in parts for number in part])

    rooted = ("Gather", "Gatherv", "Reduce")
    world.Ibarrier().Wait()
    for count in (1, 9000):
        local_block, counts = make_sequence(count, rank), [count] * rank_count
        blocks = [make_sequence(count, other) for other in range(rank_count)]
        all_blocks, repeated = concatenate_parts(blocks), concatenate_parts([local_block] * rank_count)
        vector_placeholder, int64 = [None, counts, MPI.INT64_T], MPI.INT64_T
        layout = (counts, [8 * count * other for other in range(rank_count)]), [int64] * rank_count

        def sum_elements(parts):
            return array("q", map(sum, zip(*parts)))

        check_collective("Bcast", None, expected=blocks[0], fill=local_block)
        check_collective("Gather", as_message(local_block), None, expected=all_blocks)
        check_collective("Gatherv", as_message(local_block), vector_placeholder, expected=all_blocks)
        check_collective("Scatter", as_message(all_blocks), None, expected=local_block)
        check_collective("Scatterv", [all_blocks, counts, int64], None, expected=local_block)
        check_collective("Allgather", as_message(local_block), None, expected=all_blocks)
        check_collective("Allgatherv", as_message(local_block), vector_placeholder, expected=all_blocks)
        check_collective("Alltoall", as_message(repeated), None, expected=all_blocks)
        check_collective("Alltoallv", [repeated, counts, int64], vector_placeholder, expected=all_blocks)
        check_collective("Alltoallw", [repeated, *layout], [None, *layout], expected=all_blocks)
        check_collective("Reduce", as_message(local_block), None, expected=sum_elements(blocks))
        check_collective("Allreduce", as_message(local_block), None, expected=sum_elements(blocks))
        check_collective(
            "Reduce_scatter_block", as_message(all_blocks), None, expected=sum_elements([local_block] * rank_count)
        )
        check_collective(
            "Reduce_scatter", as_message(all_blocks), None, counts, expected=sum_elements([local_block] * rank_count)
        )
        check_collective("Scan", as_message(local_block), None, expected=sum_elements(blocks[: rank + 1]))
        check_collective(
            "Exscan",
            as_message(local_block),
            None,
            expected=sum_elements(blocks[:rank]) or local_block,
            fill=local_block,
        )


@register_check
def check_threads():
    assert MPI.Query_thread() == MPI.THREAD_MULTIPLE
    finished = []

    def exchange_messages(tag):
        for count in COUNTS * 5:
            received = make_zeros(count)
            world.Sendrecv(as_message(make_sequence(count, tag)), right, tag, as_message(received), left, tag)
            assert received == make_sequence(count, tag)
        finished.append(tag)

    workers = [threading.Thread(target=exchange_messages, args=(tag,)) for tag in range(4)]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()
    assert len(finished) == len(workers)


def check_window_access(window, memory, base, unit):
    """`base` is where each rank's memory starts in the window, and `unit` one element there."""
    count, received = COUNTS[-1], make_zeros(COUNTS[-1])
    sent, one, previous = make_sequence(count, rank), array("q", [1]), make_zeros(1)

    def make_target(target, index, count=1):
        return (base[target] + index * unit, count, MPI.INT64_T)

    window.Fence()
    window.Put(as_message(sent), right, make_target(right, 2, count))
    window.Fence()
    assert memory[2:].tolist() == make_sequence(count, left).tolist()
    window.Fence()
    window.Accumulate(as_message(sent), right, make_target(right, 2, count))
    window.Fence(MPI.MODE_NOSUCCEED)

    group = window.Get_group()
    window.Post(group.Incl([left]))
    window.Start(group.Incl([right]))
    window.Get(as_message(received), right, make_target(right, 2, count))
    window.Complete()
    window.Wait()
    assert received == array("q", [2 * number for number in sent])

    world.Barrier()
    for _ in range(10):
        window.Lock(0)
        window.Get(as_message(previous), 0, make_target(0, 0))
        window.Flush(0)
        previous[0] += 1
        window.Put(as_message(previous), 0, make_target(0, 0))
        window.Unlock(0)
    world.Barrier()
    window.Lock_all()
    window.Rget(as_message(previous), 0, make_target(0, 0)).Wait()
    assert previous[0] == 10 * rank_count
    fetched_values = []
    for _ in range(10):
        window.Fetch_and_op(as_message(one), as_message(previous), 0, base[0] + unit)
        window.Flush(0)
        fetched_values.append(previous[0])
    assert sorted(chain(*world.allgather(fetched_values))) == list(range(10 * rank_count))
    window.Compare_and_swap(
        as_message(one), as_message(array("q", [10 * rank_count])), as_message(previous), 0, base[0] + unit
    )
    window.Unlock_all()
    assert world.allreduce(int(previous[0] == 10 * rank_count)) == 1


@register_check
def check_window_flavors():
    count, zero_bases = COUNTS[-1] + 2, [0] * rank_count
    node = world.Split_type(MPI.COMM_TYPE_SHARED)
    local_memory = make_zeros(count)
    window = MPI.Win.Create(local_memory, 8, comm=world)
    check_window_access(window, memoryview(local_memory), zero_bases, 1)
    window.Free()

    window = MPI.Win.Allocate(8 * count, 8, comm=world)
    memory = memoryview(window.tomemory()).cast("q")
    memory[:] = make_zeros(count)
    check_window_access(window, memory, zero_bases, 1)
    window.Free()

    local_memory, window = make_zeros(count), MPI.Win.Create_dynamic(comm=world)
    window.Attach(local_memory)
    check_window_access(window, memoryview(local_memory), world.allgather(MPI.Get_address(local_memory)), 8)
    window.Detach(local_memory)
    window.Free()

    window = MPI.Win.Allocate_shared(8, 8, comm=node)
    window.Fence()
    memoryview(window.tomemory()).cast("q")[0] = rank
    window.Fence()
    assert memoryview(window.Shared_query(0)[0]).cast("q")[0] == node.bcast(rank)
    window.Free()
    node.Free()


@register_check
def check_passive_target_progress():
    flag = make_zeros(1)
    window = MPI.Win.Create(flag, 8, comm=world)
    if rank == rank_count - 1:
        window.Lock(0, MPI.LOCK_SHARED, MPI.MODE_NOCHECK)
        window.Put(as_message(array("q", [1])), 0)
        window.Unlock(0)
    deadline = time.monotonic() + 30
    while rank == 0 and not flag[0]:
        assert time.monotonic() < deadline
        time.sleep(0.001)
    window.Free()


names = sys.argv[1:]
is_exclusion = not names or names[0] == "--except"
selected = [function for function in CHECKS if (function.__name__ in names) != is_exclusion]
for function in selected:
    function()
    world.Barrier()
    if rank == 0:
        print(function.__name__, flush=True)
if rank == 0:
    print(len(selected), "checks passed")
