"""The Python workloads of `targets`, for Trunkline and its peers. One process runs on each host.

    benchmark.py LIBRARY HOST_INDEX HOST_COUNT RANKS WORKLOAD BYTES

| LIBRARY | WORKLOAD |
| trunkline, gloo | one of `build_collective` on BYTES; ddp, a step with BYTES of gradients |
| trunkline, trunkline-region, mooncake, nixl | read or write, 64 ranges of BYTES on host 0 |

The processes meet through files in the working directory.
"""

import functools
import mmap
import os
import pickle
import statistics
import sys
import time
from pathlib import Path

import numpy as np

BATCH_SECONDS = float(os.environ.get("BENCH_BATCH_SECONDS", "0.1"))
BATCH_COUNT = 9
RANGE_COUNT = 64
DDP_LAYER_WIDTH = 1024
# With this many samples, about half of a step on Gloo is communication. Each run logs the share.
DDP_BATCH_SIZE = 8


def measure_seconds(step, agree=lambda count: count):
    """Returns the median time of `step`. `agree` makes a count equal on all ranks."""

    def time_batch(count):
        start_time = time.perf_counter()
        for _ in range(count):
            step()
        return (time.perf_counter() - start_time) / count

    time_batch(3)
    count = agree(1 + int(BATCH_SECONDS / time_batch(3)))
    count = agree(1 + int(BATCH_SECONDS / time_batch(count)))
    return statistics.median(time_batch(count) for _ in range(BATCH_COUNT))


def build_collective(name, rank, size, nbytes):
    """Returns a call whose largest buffer, or list of tensors, has `nbytes`."""
    import torch
    import torch.distributed as dist

    data, block = torch.zeros(nbytes // 4), torch.zeros(nbytes // 4 // size)
    root_blocks = [block.clone() for _ in range(size)] if rank == 0 else None
    calls = {
        "all_reduce": (dist.all_reduce, data),
        "all_reduce-bfloat16": (dist.all_reduce, data.view(torch.bfloat16)),
        "reduce_scatter": (dist.reduce_scatter_single, block, data),
        "all_gather": (dist.all_gather_single, data, block),
        "all_to_all": (dist.all_to_all_single, data.clone(), data),
        "broadcast": (dist.broadcast, data, 0),
        "reduce": (dist.reduce, data, 0),
        "gather": (dist.gather, block, root_blocks, 0),
        "scatter": (dist.scatter, block, root_blocks, 0),
    }
    return functools.partial(*calls[name])


def run_rank(backend, rank, size, workload, nbytes):
    import torch
    import torch.distributed as dist

    def agree(count):
        counts = torch.tensor([count])
        dist.broadcast(counts, 0)
        return int(counts)

    torch.set_num_threads(1)
    store_url = f"file://{Path.cwd()}/store"
    dist.init_process_group(backend, init_method=store_url, rank=rank, world_size=size)
    if workload != "ddp":
        seconds = measure_seconds(build_collective(workload, rank, size, nbytes), agree)
    else:
        from torch.distributed.algorithms.ddp_comm_hooks.debugging_hooks import noop_hook

        width = DDP_LAYER_WIDTH
        layers = [torch.nn.Linear(width, width) for _ in range(nbytes // (4 * width * width))]
        model = torch.nn.parallel.DistributedDataParallel(
            torch.nn.Sequential(*layers), gradient_as_bucket_view=True
        )
        optimizer = torch.optim.SGD(model.parameters(), lr=1e-6)
        inputs = torch.randn(DDP_BATCH_SIZE, width)

        def step():
            optimizer.zero_grad()
            model(inputs).sum().backward()
            optimizer.step()

        seconds = measure_seconds(step, agree)
        model.register_comm_hook(None, noop_hook)
        local_seconds = measure_seconds(step, agree)
        print(f"{1 - local_seconds / seconds:.0%} of a step is communication", file=sys.stderr)
    if rank == 0:
        print(f"{workload} {nbytes}: {seconds * 1e6:.2f} us", flush=True)
    dist.destroy_process_group()


def run_ranks(backend, host_index, host_count, size, workload, nbytes):
    """Forks this host's ranks, so that torch is imported once."""
    import multiprocessing

    import torch

    if workload == "ddp":
        torch.optim.SGD([torch.zeros(1)])
    ranks = [rank for rank in range(size) if rank * host_count // size == host_index]
    context = multiprocessing.get_context("fork")
    processes = [
        context.Process(target=run_rank, args=(backend, rank, size, workload, nbytes))
        for rank in ranks
    ]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    sys.exit(any(process.exitcode for process in processes))


class TrunklineCache:
    def __init__(self, nbytes, is_region):
        import trunkline

        self._endpoint = trunkline.Endpoint.open("cache")
        self.memory = self._endpoint.alloc(nbytes) if is_region else mmap.mmap(-1, nbytes)

    def export_metadata(self):
        self._window = self._endpoint.expose(self.memory, writable=True)
        return self._window.handle

    def prepare_transfer(self, direction, handle, ranges):
        transfer = self._endpoint.get if direction == "read" else self._endpoint.put
        return lambda: transfer(handle, self.memory, ranges=ranges)


class MooncakeCache:
    def __init__(self, nbytes, host):
        from mooncake.engine import TransferEngine

        self.memory, self._engine = mmap.mmap(-1, nbytes), TransferEngine()
        self._address = np.frombuffer(self.memory, np.uint8).ctypes.data
        assert self._engine.initialize(host, "P2PHANDSHAKE", "tcp", "") == 0
        assert self._engine.register_memory(self._address, nbytes) == 0
        self._name = f"{host}:{self._engine.get_rpc_port()}"

    def export_metadata(self):
        return self._name, self._address

    def prepare_transfer(self, direction, metadata, ranges):
        name, remote_address = metadata
        local, remote, lengths = (
            np.array(ranges) + np.array([self._address, remote_address, 0])
        ).T.tolist()
        transfer = getattr(self._engine, f"batch_transfer_sync_{direction}")
        return lambda: transfer(name, local, remote, lengths)


class NixlCache:
    def __init__(self, nbytes, host):
        os.environ.update(UCX_TLS="tcp", UCX_NET_DEVICES="eth0")
        from nixl_cu12._api import nixl_agent, nixl_agent_config

        self.memory = mmap.mmap(-1, nbytes)
        self._agent = nixl_agent(host, nixl_agent_config(backends=["UCX"]))
        self._address = np.frombuffer(self.memory, np.uint8).ctypes.data
        self._agent.register_memory([(self._address, nbytes, 0, "")], "DRAM")

    def export_metadata(self):
        return self._agent.get_agent_metadata(), self._address

    def prepare_transfer(self, direction, metadata, ranges):
        agent, name = self._agent, self._agent.add_remote_agent(metadata[0])
        local, remote = (
            agent.get_xfer_descs([(base + entry[side], entry[2], 0) for entry in ranges], "DRAM")
            for side, base in enumerate([self._address, metadata[1]])
        )
        transfer = agent.initialize_xfer(direction.upper(), local, remote, name)

        def run_transfer():
            state = agent.transfer(transfer)
            while state == "PROC":
                state = agent.check_xfer_state(transfer)

        return run_transfer


def wait_for_file(path):
    while not path.exists():
        time.sleep(0.05)


def run_cache(library, host_index, direction, range_bytes):
    nbytes, host = 2 * RANGE_COUNT * range_bytes, f"198.18.0.{1 + host_index}"
    if library.startswith("trunkline"):
        cache = TrunklineCache(nbytes, library == "trunkline-region")
    else:
        cache = {"mooncake": MooncakeCache, "nixl": NixlCache}[library](nbytes, host)
    blocks = np.frombuffer(cache.memory, np.uint8).reshape(-1, range_bytes)
    metadata_file, end_file = Path("metadata"), Path("end")
    # No two ranges are adjacent on either side.
    local_indexes = np.arange(0, len(blocks), 2)
    remote_indexes = local_indexes * 37 % len(blocks)
    own_indexes = local_indexes if host_index else remote_indexes
    expected = np.arange(1, 1 + RANGE_COUNT)[:, np.newaxis]
    if (host_index == 0) == (direction == "read"):
        blocks[own_indexes] = expected
    if host_index == 0:
        Path("metadata.new").write_bytes(pickle.dumps(cache.export_metadata()))
        Path("metadata.new").rename(metadata_file)
        wait_for_file(end_file)
        assert (blocks[own_indexes] == expected).all()
        return
    try:
        wait_for_file(metadata_file)
        ranges = [
            (local * range_bytes, remote * range_bytes, range_bytes)
            for local, remote in zip(local_indexes.tolist(), remote_indexes.tolist(), strict=True)
        ]
        metadata = pickle.loads(metadata_file.read_bytes())
        seconds = measure_seconds(cache.prepare_transfer(direction, metadata, ranges))
        assert (blocks[own_indexes] == expected).all()
        bandwidth = RANGE_COUNT * range_bytes / seconds / 1e9
        print(f"{direction} {range_bytes}: {bandwidth:.3f} GB/s", flush=True)
    finally:
        end_file.touch()


if __name__ == "__main__":
    library, host_index, host_count, rank_count, workload, size = sys.argv[1:]
    if workload in ("read", "write"):
        run_cache(library, int(host_index), workload, int(size))
    else:
        run_ranks(library, int(host_index), int(host_count), int(rank_count), workload, int(size))
