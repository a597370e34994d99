"""A server of KV-cache blocks in an open job, and clients that come and go.

    python kv_cache.py serve
    python kv_cache.py read [BATCHES [NODE]]

A client finds the server by name, on NODE or else on its own node. It asks which blocks hold a
prompt's cache, and reads them in one batch, in which the server's Python code takes no part. The
batch's notification tells the server that it may evict those blocks again.
"""

import asyncio
import json
import sys
import time

import trunkline

JOB = NAME = "kv-cache"
LOOKUP_TAG, REPLY_TAG, RELEASE_TAG = range(3)
BLOCK_BYTES = 64 << 10
BLOCKS_PER_PROMPT = 16
PROMPT_COUNT = 32
READER_COUNT = 4
TIMEOUT = 30.0


def list_blocks(prompt: int) -> list[int]:
    """Returns the scattered blocks that hold the cache of `prompt`."""
    return [index * PROMPT_COUNT + prompt for index in range(BLOCKS_PER_PROMPT)]


def build_block(block: int) -> bytes:
    return block.to_bytes(4, "little") * (BLOCK_BYTES // 4)


async def serve() -> None:
    endpoint = trunkline.Endpoint.open(JOB)
    # Any existing buffer would do. A region is read with no copy and no thread of this process.
    pool = endpoint.alloc(PROMPT_COUNT * BLOCKS_PER_PROMPT * BLOCK_BYTES)
    for block in range(PROMPT_COUNT * BLOCKS_PER_PROMPT):
        pool[block * BLOCK_BYTES : (block + 1) * BLOCK_BYTES] = build_block(block)
    window = endpoint.expose(pool)
    pinned_batches: dict[int, int] = {}

    async def answer_lookups() -> None:
        while True:
            text, status = await endpoint.irecv_bytes(tag=LOOKUP_TAG)
            pinned_batches[status.source] = pinned_batches.get(status.source, 0) + 1
            reply = {"handle": str(window.handle), "blocks": list_blocks(int(text))}
            # The client's tag for the reply. Nothing waits for the send, so no client can stall it.
            reply_tag = status.immediate or REPLY_TAG
            try:
                endpoint.isend(status.source, json.dumps(reply).encode(), reply_tag)
            except trunkline.Error as error:
                print(f"cannot reply to a client: {error}", flush=True)

    async def count_releases() -> None:
        while True:
            _, status = await endpoint.irecv_bytes(tag=RELEASE_TAG)
            if status.source in pinned_batches:
                pinned_batches[status.source] -= 1

    async def forget_departed_clients() -> None:
        while True:
            departure = await endpoint.ideparture()
            print(f"{departure}, with {pinned_batches.pop(departure.peer, 0)} batches", flush=True)
            endpoint.forget(departure.peer)

    endpoint.publish(NAME)
    print(f"serving {len(pool)} bytes", flush=True)
    await asyncio.gather(answer_lookups(), count_releases(), forget_departed_clients())


async def read_batches(
    endpoint: trunkline.Endpoint, server: int, reader: int, batches: range
) -> None:
    buffer, reply_tag = bytearray(BLOCKS_PER_PROMPT * BLOCK_BYTES), (reader + 1) << 8 | REPLY_TAG
    for batch in batches:
        prompt = str(batch % PROMPT_COUNT).encode()
        await endpoint.isend(server, prompt, LOOKUP_TAG, immediate=reply_tag)
        text, _ = await endpoint.irecv_bytes(server, reply_tag, timeout=TIMEOUT)
        reply = json.loads(text)
        ranges = [
            (index * BLOCK_BYTES, block * BLOCK_BYTES, BLOCK_BYTES)
            for index, block in enumerate(reply["blocks"])
        ]
        handle = trunkline.Handle(reply["handle"])
        await endpoint.iget(handle, buffer, ranges=ranges, notify=RELEASE_TAG, timeout=TIMEOUT)
        if buffer != b"".join(map(build_block, reply["blocks"])):
            raise ValueError(f"batch {batch} has the wrong contents")


async def read(batch_count: int, node: str) -> None:
    with trunkline.Endpoint.open(JOB) as endpoint:
        server = endpoint.connect(endpoint.resolve(NAME, node))
        start_time = time.monotonic()
        async with asyncio.TaskGroup() as tasks:
            for reader in range(READER_COUNT):
                batches = range(reader, batch_count, READER_COUNT)
                tasks.create_task(read_batches(endpoint, server, reader, batches))
        print(f"read and checked {batch_count} batches in {time.monotonic() - start_time:.3f} s")


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["serve"]:
            asyncio.run(serve())
        case ["read", *options] if len(options) <= 2:
            asyncio.run(read(int(options[0]) if options else 1000, "".join(options[1:])))
        case _:
            sys.exit("usage: kv_cache.py serve | kv_cache.py read [BATCHES [NODE]]")
