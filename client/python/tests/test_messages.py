import array
import asyncio
import mmap
import pickle
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import trunkline
from harness import WAIT_TIMEOUT
from trunkline import errors

LARGE_BYTES = 1 << 20


class DlpackOnly:
    def __init__(self, values):
        self.__dlpack__ = values.__dlpack__


@pytest.mark.parametrize("nbytes", [0, 8, LARGE_BYTES])
def test_messages_move_between_all_kinds_of_buffers(pair, nbytes):
    client, server, peer = pair
    data = np.random.default_rng(1).bytes(nbytes)
    sources = [data, array.array("d", data), DlpackOnly(np.frombuffer(data, np.float32))]
    for source in sources:
        for target in [bytearray(nbytes), server.alloc(nbytes), np.zeros((nbytes // 8, 2), "i4")]:
            request = client.isend(peer, source, 7, immediate=42)
            status = server.recv(target, tag=None)
            assert (status.tag, status.nbytes, status.immediate) == (7, nbytes, 42)
            assert server.address_of(status.source) == client.address
            assert bytes(target) == data
            assert request.result() is None


def test_unsuitable_buffers_are_rejected(pair):
    client, _, peer = pair
    read_only = np.frombuffer(bytes(8), np.uint8)
    for buffer, exception, text in [
        (b"bytes", BufferError, "read-only"),
        (DlpackOnly(read_only), BufferError, "read-only"),
        (np.zeros(8)[::2], BufferError, "not C-contiguous"),
        (DlpackOnly(np.zeros((2, 3)).T), BufferError, "not C-contiguous"),
        (np.array([None]), TypeError, "Python objects"),
        ("text", TypeError, "buffer protocol or DLPack"),
    ]:
        with pytest.raises(exception, match=text):
            client.irecv(buffer, peer)


def test_buffer_in_flight_cannot_be_resized_even_without_its_request(pair):
    client, server, peer = pair
    buffer, mapping, values = bytearray(8), mmap.mmap(-1, 8), np.zeros(1)
    for target in [buffer, memoryview(mapping), values]:
        server.irecv(target)
    del target
    with pytest.raises(BufferError):
        buffer.clear()
    with pytest.raises(BufferError):
        mapping.close()
    with pytest.raises(ValueError):
        values.resize(1000)
    for _ in range(4):
        client.send(peer, b"12345678")
    assert server.recv_bytes()[0] == buffer == mapping[:] == b"12345678"
    buffer.clear()
    mapping.close()


def test_errors_are_specific_and_say_whether_to_retry(pair, tmp_path):
    client, server, peer = pair
    with pytest.raises(errors.ServiceNotRunningError):
        trunkline.Endpoint.open("job", socket=tmp_path / "missing")
    with pytest.raises(errors.NameNotFoundError):
        client.resolve("missing")
    with pytest.raises(ValueError, match="no rank or peer 99"):
        client.send(99, b"")
    with pytest.raises(TimeoutError) as timeout:
        client.recv(bytearray(1), timeout=0.01)
    assert timeout.value.retry is trunkline.Retry.LATER

    client.send(peer, b"12345")
    assert server.probe().nbytes == 5
    with pytest.raises(errors.TruncatedError) as truncation:
        server.recv(bytearray(2))
    assert truncation.value.status.nbytes == 5

    request = client.irecv(bytearray(1), peer)
    server.abort()
    with pytest.raises(errors.PeerDiedError) as death:
        request.result()
    assert (death.value.peer, death.value.retry) == (peer, trunkline.Retry.NEVER)
    assert client.departure().ending == "died"
    with pytest.raises(errors.ClosedError):
        server.send(0, b"")


def test_timeout_of_a_send_releases_its_buffer(pair):
    client, _, peer = pair
    data = bytearray(LARGE_BYTES)
    with pytest.raises(errors.OperationTimeoutError):
        client.send(peer, data, timeout=0.01)
    data.clear()


def test_disconnected_peer_can_be_reconnected(pair):
    client, server, peer = pair
    request = client.irecv(bytearray(1), peer)
    client.disconnect(peer)
    with pytest.raises(errors.PeerUnreachableError) as failure:
        request.result()
    assert failure.value.retry is trunkline.Retry.AFTER_RECONNECT
    client.send(client.reconnect(peer), b"again")
    assert server.recv_bytes()[0] == b"again"


def test_close_ends_although_the_peer_never_receives(pair):
    client, _, peer = pair
    receive, send = client.irecv(bytearray(1)), client.isend(peer, bytes(LARGE_BYTES))
    with pytest.raises(errors.OperationTimeoutError):
        client.close(timeout=0.05)
    for request in [receive, send]:
        with pytest.raises(trunkline.Error):
            request.result()


def test_address_and_handle_convert_to_text_and_bytes(pair):
    _, server, _ = pair
    for value in [server.address, server.expose(b"abc").handle]:
        copies = [type(value)(str(value)), type(value)(bytes(value))]
        assert {*copies, pickle.loads(pickle.dumps(value))} == {value}
        with pytest.raises(errors.InvalidArgumentError):
            type(value)(str(value)[2:])


def test_threads_wait_on_one_endpoint_at_once(pair):
    client, server, peer = pair

    def echo(tag):
        for _ in range(50):
            data, status = server.recv_bytes(tag=tag)
            server.send(status.source, data, tag)

    def request_echoes(tag):
        for index in range(50):
            data = bytes([tag]) * (index * 1000)
            client.send(peer, data, tag)
            assert client.recv_bytes(peer, tag)[0] == data

    with ThreadPoolExecutor(8) as executor:
        futures = [executor.submit(run, tag) for tag in range(4) for run in (echo, request_echoes)]
        for future in futures:
            future.result(WAIT_TIMEOUT)


def test_request_progresses_while_python_makes_no_call(pair):
    client, server, peer = pair
    buffer = bytearray(8 * LARGE_BYTES)
    server.irecv(buffer)
    client.isend(peer, b"\1" * len(buffer))
    deadline = time.monotonic() + WAIT_TIMEOUT
    while 0 in buffer:
        assert time.monotonic() < deadline


def test_tasks_await_requests_and_cancellation_releases_the_buffer(pair):
    client, server, peer = pair

    async def receive(tag):
        return (await server.irecv_bytes(tag=tag))[0]

    async def run():
        buffer = bytearray(1)
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(server.irecv(buffer), 0.01)
        buffer.clear()
        receives = asyncio.gather(*map(receive, range(200)))
        for tag in reversed(range(200)):
            await client.isend(peer, bytes([tag]), tag, synchronous=True)
        assert await receives == [bytes([tag]) for tag in range(200)]

    asyncio.run(run())


def test_cancelled_task_loses_no_message(pair):
    client, server, peer = pair

    async def receive_then_sleep(request, messages):
        messages.append((await request)[0])
        await asyncio.sleep(WAIT_TIMEOUT)

    async def run():
        # The receive completes while the event loop is blocked, and then its task is cancelled.
        request, messages = server.irecv_bytes(), []
        task = asyncio.create_task(receive_then_sleep(request, messages))
        await asyncio.sleep(0)
        client.send(peer, b"first")
        assert request.wait(WAIT_TIMEOUT)
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task
        assert messages == [b"first"]

        # A timeout of zero cancels a task before its first step.
        buffer = bytearray(6)
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(server.irecv(buffer), 0)
        buffer.clear()
        client.send(peer, b"second")
        request = server.irecv_bytes()
        assert request.wait(WAIT_TIMEOUT)
        assert (await asyncio.wait_for(request, 0))[0] == b"second"

        # A timeout that expires after the completion cancels nothing later.
        async with asyncio.timeout(0):
            request = server.irecv_bytes()
            asyncio.get_running_loop().call_soon(client.send, peer, b"third")
            asyncio.get_running_loop().call_soon(request.wait, WAIT_TIMEOUT)
            assert (await request)[0] == b"third"
        await asyncio.sleep(0.01)

    asyncio.run(run())


@pytest.mark.parametrize("nbytes", [0, 8, LARGE_BYTES])
def test_receives_of_any_length_match_in_the_order_of_their_start(pair, nbytes):
    client, server, peer = pair
    messages = [bytes([index]) * nbytes for index in range(3)]
    buffer = bytearray(nbytes)
    receives = [server.irecv_bytes(tag=None), server.irecv(buffer, tag=None)]
    receives.append(server.irecv_bytes(tag=None))
    for tag, message in enumerate(messages):
        client.send(peer, message, tag, timeout=WAIT_TIMEOUT)
    (first, first_status), status, (last, last_status) = (request.result() for request in receives)
    assert [first_status.tag, status.tag, last_status.tag] == [0, 1, 2]
    assert [first, buffer, last] == messages
