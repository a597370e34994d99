"""Disconnecting and reconnecting while the endpoint's own service is stopped."""

import os
import signal
import threading

import pytest
import trunkline
from harness import WAIT_TIMEOUT
from trunkline import errors


@pytest.fixture
def client_and_peer(services):
    with (
        trunkline.Endpoint.open("stopped", socket=services[0].socket) as server,
        trunkline.Endpoint.open("stopped", socket=services[1].socket) as client,
    ):
        yield client, client.connect(server.address)


def test_interrupted_reconnect_can_be_retried(services, client_and_peer):
    client, peer = client_and_peer
    client.disconnect(peer)
    previous_handler = signal.signal(signal.SIGUSR1, signal.default_int_handler)
    with services[1].suspend():
        with pytest.raises(KeyboardInterrupt):
            threading.Timer(0.2, os.kill, [os.getpid(), signal.SIGUSR1]).start()
            client.reconnect(peer, timeout=None)
        signal.signal(signal.SIGUSR1, previous_handler)
        with pytest.raises(errors.OperationTimeoutError):
            client.reconnect(peer, timeout=0.02)
    client.send(client.reconnect(peer, timeout=WAIT_TIMEOUT), b"again")


def test_disconnect_times_out_and_leaves_operations_pending(services, client_and_peer):
    client, peer = client_and_peer
    request = client.irecv(bytearray(1), peer)
    with services[1].suspend():
        with pytest.raises(errors.OperationTimeoutError):
            client.disconnect(peer, timeout=0.02)
        assert not request.done()
    client.idisconnect(peer, timeout=WAIT_TIMEOUT).result()
    assert request.wait(WAIT_TIMEOUT)
