import functools
import threading
import time
from datetime import timedelta
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
import trunkline
from harness import WAIT_TIMEOUT
from hosts import context
from torch.distributed import ReduceOp
from trunkline import errors

HOSTS = [0, 0, 1]
SIZE = len(HOSTS)
FLOAT_TYPES = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
INTEGER_TYPES = [torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64]
ARITHMETIC = {
    ReduceOp.SUM: torch.add,
    ReduceOp.PRODUCT: torch.mul,
    ReduceOp.MIN: torch.minimum,
    ReduceOp.MAX: torch.maximum,
}
BITWISE = {
    ReduceOp.BAND: torch.bitwise_and,
    ReduceOp.BOR: torch.bitwise_or,
    ReduceOp.BXOR: torch.bitwise_xor,
}


@pytest.mark.parametrize("count", [2, 3000])
def test_reductions_are_exact_for_every_type_and_operation(run_ranks, count):
    def check(rank):
        for dtype in [*FLOAT_TYPES, *INTEGER_TYPES, torch.bool]:
            inputs = [((torch.arange(SIZE * count) + r) % 5).to(dtype) for r in range(SIZE)]
            operators = ARITHMETIC if dtype in FLOAT_TYPES else ARITHMETIC | BITWISE
            cases = [(op, functools.reduce(combine, inputs)) for op, combine in operators.items()]
            if dtype != torch.bool:
                cases.append((ReduceOp.AVG, (sum(inputs) / SIZE).to(dtype)))
                cases.append((dist._make_nccl_premul_sum(2.0), 2 * sum(inputs)))
            for op, expected in cases:
                values, block = inputs[rank].clone(), torch.empty(count, dtype=dtype)
                dist.reduce_scatter_single(block, values, op)
                assert torch.equal(block, expected.chunk(SIZE)[rank]), (dtype, op)
                dist.reduce(values, 1, op)
                assert torch.equal(values, expected if rank == 1 else inputs[rank]), (dtype, op)
                values = inputs[rank].clone()
                dist.all_reduce(values, op)
                assert torch.equal(values, expected), (dtype, op)

    run_ranks(HOSTS, check)


def test_strided_uneven_and_overlapping_tensors_are_supported(run_ranks):
    def check(rank):
        matrix = torch.ones(4, 4)
        dist.all_reduce(matrix[:, 1], async_op=True).wait()
        assert matrix[0].tolist() == [1, SIZE, 1, 1]

        output = torch.full((SIZE, 5000), rank)
        dist.all_gather_single(output.view(-1), output[rank])
        assert output[:, -1].tolist() == [0, 1, 2]

        blocks = [torch.empty(r) for r in range(SIZE)]
        dist.all_gather(blocks, torch.full((rank,), float(rank)))
        assert torch.cat(blocks).tolist() == [1, 2, 2]
        block = torch.empty(rank)
        dist.reduce_scatter(block, blocks)
        assert block.tolist() == [SIZE * rank] * rank

        objects = [None] * SIZE
        dist.all_gather_object(objects, "x" * rank)
        assert objects == ["", "x", "xx"]
        assert functional.all_reduce(torch.ones(1), "sum", dist.group.WORLD).item() == SIZE

    run_ranks(HOSTS, check)


def test_asynchronous_work_progresses_while_python_computes(run_ranks):
    def check(rank):
        values = torch.ones(1 << 20)
        work = dist.all_reduce(values, async_op=True)
        deadline = time.monotonic() + WAIT_TIMEOUT
        while values.min() < SIZE:
            assert time.monotonic() < deadline
        assert work.get_future().wait()[0] is values
        assert work.is_completed()

    run_ranks(HOSTS, check)


def test_groups_are_independent_and_need_only_their_members(run_ranks):
    def check(rank):
        groups = [dist.new_group(), dist.new_group()]
        values = [torch.ones(100_000), torch.full((3,), 2.0)]
        order = [0, 1] if rank == 0 else [1, 0]
        works = [dist.all_reduce(values[i], group=groups[i], async_op=True) for i in order]
        for work in works:
            work.wait()
        assert [tensor[0] for tensor in values] == [SIZE, 2 * SIZE]
        if rank > 0:
            pair = dist.new_group([1, 2], use_local_synchronization=True)
            dist.all_reduce(values[1], group=pair)
            assert values[1][0] == 4 * SIZE

    run_ranks(HOSTS, check)


def test_timeout_fails_only_its_group(run_ranks):
    def check(rank):
        group = dist.new_group()
        group.set_timeout(timedelta(seconds=0.1))
        if rank == 0:
            with pytest.raises(errors.OperationTimeoutError):
                dist.recv(torch.empty(1), 1, group)
            with pytest.raises(errors.OperationTimeoutError):
                dist.all_reduce(torch.ones(1), group=group)
        work = dist.barrier(async_op=True)
        work.wait(timedelta(seconds=WAIT_TIMEOUT))

    run_ranks(HOSTS, check)


def test_wait_with_a_timeout_leaves_the_work_running(run_ranks):
    has_timed_out = context.Event()

    def check(rank):
        assert rank == 0 or has_timed_out.wait(WAIT_TIMEOUT)
        work = dist.barrier(async_op=True)
        if rank == 0:
            with pytest.raises(errors.OperationTimeoutError):
                work.wait(timedelta(milliseconds=10))
            has_timed_out.set()
        work.wait()

    run_ranks(HOSTS, check)


def test_monitored_barrier_names_the_missing_rank(run_ranks):
    def check(rank):
        group = dist.new_group([0, 2])
        dist.group.WORLD.monitored_barrier()
        if rank == 0:
            with pytest.raises(errors.OperationTimeoutError, match=r"ranks \[2\] have not"):
                group.monitored_barrier(timedelta(milliseconds=10))
        dist.barrier()

    run_ranks(HOSTS, check)


def test_tensor_on_another_device_gets_a_clear_error(run_ranks):
    def check(rank):
        with pytest.raises(ValueError, match="only CPU tensors, but this one is on meta"):
            dist.all_reduce(torch.empty(1, device="meta"))

    run_ranks([0], check)


def test_tensor_in_flight_through_an_endpoint_cannot_be_resized(run_ranks):
    def check(rank):
        with trunkline.Job.join_as("resize", 0, 1) as job:
            values = torch.zeros(4, dtype=torch.bfloat16)
            request = job.irecv(values)
            with pytest.raises(RuntimeError, match="not resizable"):
                values.untyped_storage().resize_(0)
            job.send(0, torch.ones_like(values))
            request.result()
            assert values.tolist() == [1] * 4

    run_ranks([0], check)


def test_barrier_completes_the_outputs_of_earlier_collectives(run_ranks):
    def check(rank):
        # This occupies the thread that would otherwise copy the outputs.
        is_checked, outputs = threading.Event(), [torch.zeros(2) for _ in range(SIZE)]
        dist.group.WORLD._context.completion_threads.submit_work(
            SimpleNamespace(finish=is_checked.wait, resolve_future=lambda: None)
        )
        dist.all_gather(outputs, torch.ones(2), async_op=True)
        dist.barrier()
        total = sum(outputs).tolist()
        is_checked.set()
        assert total == [SIZE, SIZE]

    run_ranks(HOSTS, check)


@pytest.mark.parametrize("strategy", ["file_descriptor", "file_system"])
def test_tensor_in_flight_through_an_endpoint_cannot_be_moved_to_shared_memory(run_ranks, strategy):
    def check(rank):
        torch.multiprocessing.set_sharing_strategy(strategy)
        with trunkline.Job.join_as("share", 0, 1) as job:
            values = torch.zeros(1 << 20)
            request = job.irecv(values[1:])
            with pytest.raises(BufferError, match="in use by Trunkline"):
                values.share_memory_()
            job.send(0, torch.ones(len(values) - 1))
            request.result()
            assert values.share_memory_().sum() == len(values) - 1

    run_ranks([0], check)


def test_callback_can_wait_for_the_future_of_a_later_collective(run_ranks):
    has_callback = context.Barrier(SIZE)

    def check(rank):
        def start_collectives():
            works = [dist.all_reduce(torch.ones(1), async_op=True) for _ in range(4)]
            return [work.get_future() for work in works]

        # No future completes before rank 0 has added its callbacks.
        if rank > 0:
            has_callback.wait(WAIT_TIMEOUT)
        *futures, last = start_collectives()
        sums = [future.then(lambda own: own.value()[0] + last.wait()[0]) for future in futures]
        if rank == 0:
            has_callback.wait(WAIT_TIMEOUT)
        assert [total.wait().item() for total in sums] == [2 * SIZE] * 3

    run_ranks(HOSTS, check)


def test_collectives_of_callbacks_keep_their_order_when_a_rank_is_late(run_ranks):
    def check(rank):
        values = [torch.full((1,), 10.0**power) for power in range(3)]

        def reduce_two(_):
            time.sleep(0.5 if rank == 1 else 0)
            dist.all_reduce(values[0])
            dist.all_reduce(values[1])

        # No future completes before the callbacks have been added.
        has_callbacks = threading.Event()
        dist.group.WORLD._context.completion_threads.submit_work(
            SimpleNamespace(finish=has_callbacks.wait, resolve_future=lambda: None)
        )
        first, second = (dist.barrier(async_op=True).get_future() for _ in range(2))
        futures = [first.then(reduce_two), second.then(lambda _: dist.all_reduce(values[2]))]
        has_callbacks.set()
        torch.futures.wait_all(futures)
        assert torch.cat(values).tolist() == [SIZE, 10 * SIZE, 100 * SIZE]

    run_ranks(HOSTS, check)


@pytest.mark.parametrize("count", [5, 300_000])
def test_lists_of_tensors_are_gathered_and_scattered(run_ranks, count):
    def check(rank):
        blocks = [torch.arange(count) + member for member in range(SIZE)]
        outputs = [torch.zeros(count, 2, dtype=torch.int64)[:, 0] for _ in range(SIZE)]
        dist.gather(blocks[rank], outputs if rank == 1 else None, 1)
        assert rank != 1 or all(map(torch.equal, outputs, blocks))
        dist.scatter(outputs[0], blocks if rank == 2 else None, 2, async_op=True).wait()
        assert torch.equal(outputs[0], blocks[rank])
        outputs = [torch.zeros_like(block) for block in blocks]
        dist.all_gather(outputs, blocks[rank])
        assert all(map(torch.equal, outputs, blocks))

    run_ranks(HOSTS, check)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_sums_of_16_bit_floats_round_as_in_pytorch(run_ranks, dtype):
    def check(rank):
        every_value = torch.arange(1 << 16).to(torch.int16).view(dtype)
        inputs = [every_value, every_value.roll(517)]
        total = inputs[rank].clone()
        dist.all_reduce(total)
        torch.testing.assert_close(total, inputs[0] + inputs[1], rtol=0, atol=0, equal_nan=True)

    run_ranks([0, 0], check)


def test_large_input_may_be_one_of_the_tensors_of_a_list(run_ranks):
    def check(rank):
        def build_blocks():
            return [torch.full((300_000,), float(member)) for member in range(SIZE)]

        blocks = build_blocks()
        dist.scatter(blocks[-1], blocks if rank == 0 else None, 0)
        assert blocks[-1].unique().tolist() == [rank]
        blocks = build_blocks()
        dist.gather(blocks[0].fill_(10 + rank), blocks if rank == 2 else None, 2)
        assert rank != 2 or [block[-1] for block in blocks] == [10, 11, 12]
        blocks = build_blocks()
        dist.all_gather([blocks[0]] * SIZE if rank == 2 else blocks, build_blocks()[rank] + 10)
        assert rank == 2 or [block[-1] for block in blocks] == [10, 11, 12]

    run_ranks(HOSTS, check)


def test_mismatch_among_several_collectives_of_one_call_fails_later_ones(run_ranks):
    has_failed = context.Barrier(SIZE)

    def check(rank):
        count = 5 if rank == 0 else 300_000
        with pytest.raises(errors.Error):
            dist.all_gather([torch.empty(count) for _ in range(SIZE)], torch.ones(count))
        has_failed.wait(WAIT_TIMEOUT)
        if rank == 0:
            with pytest.raises(errors.Error):
                dist.broadcast(torch.empty(300_000), 1)
        has_failed.wait(WAIT_TIMEOUT)

    run_ranks(HOSTS, check)


@pytest.mark.parametrize("name", ["all_reduce", "reduce_scatter"])
def test_callback_that_an_earlier_one_waits_for_times_out_in_an_operation(run_ranks, name):
    def check(rank):
        def start_operation(_):
            if name == "all_reduce":
                dist.all_reduce(torch.ones(1))
            else:
                dist.reduce_scatter(torch.ones(rank + 1), [torch.ones(1), torch.ones(2)])

        has_callbacks = threading.Event()
        dist.group.WORLD._context.completion_threads.submit_work(
            SimpleNamespace(finish=has_callbacks.wait, resolve_future=lambda: None)
        )
        first, second = (dist.barrier(async_op=True).get_future() for _ in range(2))
        later = second.then(start_operation)
        earlier = first.then(lambda _: later.wait())
        dist.group.WORLD.set_timeout(timedelta(seconds=0.2))
        has_callbacks.set()
        with pytest.raises(RuntimeError, match="callbacks of earlier futures"):
            earlier.wait()

    run_ranks([0, 0], check)


def test_profiler_records_each_call_once(run_ranks):
    def check(rank):
        block = torch.ones(2)
        with torch.autograd.profiler.profile() as profile:
            dist.all_reduce(block)
            dist.reduce_scatter(block, [torch.ones(2) for _ in range(SIZE)])
        names = [event.name for event in profile.function_events if "trunkline" in event.name]
        assert names == ["trunkline:all_reduce", "trunkline:reduce_scatter"]

    run_ranks(HOSTS, check)
