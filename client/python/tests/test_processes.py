"""Signals, forks, exits and the example."""

import inspect
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import trunkline
from harness import EXAMPLE_DIRECTORY, WAIT_TIMEOUT
from trunkline import _native, errors


def start_python(service, *arguments):
    environment = {**os.environ, "TRUNKLINE_SOCKET": str(service.socket)}
    return subprocess.Popen(
        [sys.executable, *arguments], env=environment, stdout=subprocess.PIPE, text=True
    )


@pytest.mark.parametrize(
    "call",
    ["trunkline.Endpoint.open('j').recv(bytearray(1))", "trunkline.Job.join_as('j', 0, 2)"],
)
def test_wait_releases_the_gil_and_answers_ctrl_c(services, call):
    # The thread runs only if the wait has released the GIL.
    script = f"""
import os, signal, threading, trunkline
signal.signal(signal.SIGINT, signal.default_int_handler)
try:
    threading.Timer(0.1, os.kill, [os.getpid(), signal.SIGINT]).start()
    {call}
except KeyboardInterrupt:
    print("interrupted")
"""
    process = start_python(services[0], "-c", script)
    assert (process.communicate(timeout=WAIT_TIMEOUT)[0], process.returncode) == (
        "interrupted\n",
        0,
    )


@pytest.mark.parametrize(("statement", "ending"), [("pass", "left"), ("1 / 0", "died")])
def test_exit_closes_the_endpoint_or_aborts_it_after_an_exception(services, statement, ending):
    with trunkline.Endpoint.open("j", socket=services[0].socket) as server:
        script = f"""
import trunkline
client = trunkline.Endpoint.open("j")
client.send(client.connect(trunkline.Address("{server.address}")), b"hello", synchronous=True)
{statement}
"""
        with start_python(services[1], "-c", script):
            assert server.recv_bytes(timeout=WAIT_TIMEOUT)[0] == b"hello"
            assert server.departure(timeout=WAIT_TIMEOUT).ending == ending


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_forked_child_cannot_use_or_close_the_endpoint(pair):
    client, server, peer = pair
    request = server.irecv(bytearray(5))
    pid = os.fork()
    if pid == 0:
        error_count = 0
        try:
            for call in [request.result, lambda: client.send(peer, b"child")]:
                with pytest.raises(errors.ForkedError):
                    call()
                error_count += 1
            server.close()
        finally:
            os._exit(error_count)
    assert os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == 2
    client.send(peer, b"hello")
    assert request.result().nbytes == 5


def test_launcher_starts_a_python_job():
    script = (
        "import trunkline; job = trunkline.Job.join(); job.barrier(); print(job.rank, job.size)"
    )
    command = ["trunkline", "run", "-n", "2", "--nodes", "2", "--", sys.executable, "-c", script]
    output = subprocess.check_output(command, text=True, timeout=WAIT_TIMEOUT)
    assert sorted(output.splitlines()) == ["0 2", "1 2"]


def test_kv_cache_example_serves_another_node(services):
    example = EXAMPLE_DIRECTORY / "kv_cache.py"
    with start_python(services[0], example, "serve") as server:
        try:
            assert server.stdout.readline().startswith("serving")
            client = start_python(services[1], example, "read", "20", services[0].peer_address)
            assert "checked 20 batches" in client.communicate(timeout=WAIT_TIMEOUT)[0]
            assert "has left" in server.stdout.readline()
        finally:
            server.send_signal(signal.SIGKILL)


def test_type_stubs_list_the_extension_modules_members():
    stubs = Path(trunkline.__file__).with_name("_native.pyi").read_text()
    classes = dict(re.findall(r"^class (\w+).*:\n((?:(?:    .*)\n)+)", stubs, re.MULTILINE))
    assert classes.keys() == dict(inspect.getmembers(_native, inspect.isclass)).keys()
    for name, body in classes.items():
        members = {member for member in dir(getattr(_native, name)) if not member.startswith("_")}
        assert members == set(re.findall(r"def ([a-z]\w*)", body)), name


def test_interrupted_call_releases_its_buffer_before_it_raises(services):
    with trunkline.Endpoint.open("j", socket=services[0].socket) as server:
        script = f"""
import os, signal, threading, trunkline
signal.signal(signal.SIGINT, signal.default_int_handler)
client, buffer = trunkline.Endpoint.open("j"), bytearray(1 << 20)
peer = client.connect(trunkline.Address("{server.address}"))
try:
    threading.Timer(0.1, os.kill, [os.getpid(), signal.SIGINT]).start()
    client.send(peer, buffer, synchronous=True)
except KeyboardInterrupt:
    buffer.clear()
    print("released")
"""
        process = start_python(services[1], "-c", script)
        assert process.communicate(timeout=WAIT_TIMEOUT)[0] == "released\n"
