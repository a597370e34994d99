import numpy as np
import pytest
from trunkline import errors


@pytest.fixture(params=["heap", "region"])
def allocate(request):
    def allocate_words(endpoint, count):
        memory = endpoint.alloc(8 * count) if request.param == "region" else bytearray(8 * count)
        return np.frombuffer(memory, np.int64)

    return allocate_words


def test_batch_of_100000_ranges_is_moved_and_notified(pair, allocate):
    client, server, _ = pair
    count = 100_000
    words, values = allocate(server, count), allocate(client, count)
    window = server.expose(words, writable=True)
    values[:] = np.arange(count)
    order = np.random.default_rng(1).permutation(count)
    ranges = np.stack([8 * np.arange(count), 8 * order, np.full(count, 8)], axis=1)

    request = client.iput(window.handle, values, ranges=ranges, notify=9)
    server.recv(bytearray(), tag=9)
    assert (words[order] == values).all()
    request.result()
    values[:] = 0
    client.get(window.handle, values, ranges=ranges.tolist())
    assert (values == np.arange(count)).all()


def test_atomics_return_the_previous_value(pair, allocate):
    client, server, _ = pair
    words = allocate(server, 2)
    window = server.expose(words, writable=True)
    assert client.fetch_add(window.handle, 8, 5) == 0
    assert client.ifetch_add(window.handle, 8, -1).result() == 5
    assert client.compare_swap(window.handle, 8, 4, 7) == 4
    assert client.swap(window.handle, 0, 3, width=4) == 0
    assert words.tolist() == [3, 7]


def test_invalid_accesses_fail_and_change_nothing(pair, allocate):
    client, server, _ = pair
    words = allocate(server, 1)
    window, read_only = server.expose(words, writable=True), server.expose(words)
    with pytest.raises(errors.AccessError, match="read-only"):
        client.put(read_only.handle, b"1")
    with pytest.raises(errors.AccessError, match="size of the window"):
        client.put(window.handle, b"1", ranges=[(0, 0, 1), (0, 8, 1)])
    with pytest.raises(errors.InvalidArgumentError, match="range 1: local offset 1"):
        client.put(window.handle, b"1", ranges=[(0, 0, 1), (1, 1, 1)])
    with pytest.raises(TypeError, match="64-bit integers"):
        client.put(window.handle, b"1", ranges=np.zeros((2, 3), np.int32))
    window.revoke()
    with pytest.raises(errors.AccessError, match="revoked"):
        client.put(window.handle, b"1")
    assert words[0] == 0


def test_window_locks_its_buffer_until_it_is_revoked(pair):
    _, server, _ = pair
    buffer = bytearray(8)
    window = server.expose(buffer)
    with pytest.raises(BufferError):
        buffer.clear()
    window.revoke()
    buffer.clear()
