import asyncio
import functools
import threading

import numpy as np
import pytest
from harness import WAIT_TIMEOUT, run_ranks
from trunkline import errors

OPERATORS = {
    "sum": np.add,
    "product": np.multiply,
    "min": np.minimum,
    "max": np.maximum,
    "band": np.bitwise_and,
    "bor": np.bitwise_or,
    "bxor": np.bitwise_xor,
}
# The number of operators that are defined for each kind of element.
OPERATOR_COUNTS = {"b": 7, "i": 7, "u": 7, "f": 4, "c": 1}
DTYPES = ["?", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f2", "f4", "f8", "c8", "c16"]


@pytest.fixture
def three_ranks(services):
    return [services[0], services[0], services[1]]


@pytest.mark.parametrize("count", [3, 5000])
def test_allreduce_matches_numpy_for_every_type_and_operator(three_ranks, count):
    def check(job):
        for dtype in map(np.dtype, DTYPES):
            inputs = [((np.arange(count) + rank) % 5).astype(dtype) for rank in range(job.size)]
            for index, (name, combine) in enumerate(OPERATORS.items()):
                values = inputs[job.rank].copy()
                if index < OPERATOR_COUNTS[dtype.kind]:
                    job.allreduce(values, name)
                    assert (values == functools.reduce(combine, inputs)).all(), (dtype, name)
                else:
                    with pytest.raises(errors.InvalidArgumentError, match="not defined"):
                        job.allreduce(values, name)

    run_ranks(three_ranks, check)


@pytest.mark.parametrize("count", [2, 5000])
def test_collectives_move_each_block(three_ranks, count):
    def check(job):
        rank, size = job.rank, job.size
        matrix = np.arange(size * size * count).reshape(size, size, count)
        row, output, block = matrix[rank], np.zeros((size, count), int), np.zeros(count, int)
        job.broadcast(matrix[1, 1].tobytes() if rank == 1 else block, root=1)
        assert rank == 1 or (block == matrix[1, 1]).all()
        job.scatter(row if rank == 2 else None, block, root=2)
        assert (block == matrix[2, rank]).all()
        job.gather(row[0], output if rank == 0 else None)
        assert rank != 0 or (output == matrix[:, 0]).all()
        job.reduce(row, output if rank == 1 else None, root=1)
        assert rank != 1 or (output == matrix.sum(0)).all()
        job.reduce_scatter(row, block, "max")
        assert (block == matrix[-1, rank]).all()
        job.alltoall(row, output)
        assert (output == matrix[:, rank]).all()
        output[rank] = rank
        job.allgather(output[rank], output)
        assert (range(size) == output.T).all()
        received = np.zeros(size * rank, int)
        job.alltoallv(np.full(sum(range(size)), rank), range(size), received, [rank] * size)
        assert (received == np.repeat(range(size), rank)).all()

    run_ranks(three_ranks, check)


def test_groups_run_collectives_under_asyncio(three_ranks):
    async def check(job):
        group = await job.isplit(job.rank % 2)
        values = np.array([job.rank])
        await asyncio.gather(group.iallreduce(values), job.ibarrier())
        return group.list_job_ranks(), values[0]

    results = run_ranks(three_ranks, lambda job: asyncio.run(check(job)))
    assert results == [([0, 2], 2), ([1], 1), ([0, 2], 2)]


def test_mismatch_fails_all_ranks_and_leaves_the_job_usable(three_ranks):
    def check(job):
        with pytest.raises(errors.MismatchError):
            job.allreduce(np.zeros(1 + job.rank))
        job.barrier()

    run_ranks(three_ranks, check)


def test_timeout_of_a_collective_aborts_the_rank(services):
    has_timed_out = threading.Event()

    def check(job):
        if job.rank == 0:
            with pytest.raises(errors.OperationTimeoutError):
                job.barrier(timeout=0.05)
            has_timed_out.set()
            with pytest.raises(errors.ClosedError, match="a collective timed out"):
                job.barrier()
        else:
            assert has_timed_out.wait(WAIT_TIMEOUT)
            with pytest.raises(errors.PeerDiedError, match="rank 0"):
                job.recv(bytearray(1), 0)

    run_ranks(services, check)
