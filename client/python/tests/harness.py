"""Real services on loopback, for tests."""

import contextlib
import json
import os
import signal
import subprocess
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import trunkline

# The timeout of every wait. Only a failing test reaches it.
WAIT_TIMEOUT = 90
EXAMPLE_DIRECTORY = Path(__file__).parents[1] / "examples"


def wait_until(condition):
    deadline = time.monotonic() + WAIT_TIMEOUT
    while not condition():
        assert time.monotonic() < deadline, "the condition is still false"
        time.sleep(0.01)


class Service:
    """A service with the cluster key beside `socket`. `prefix` is a wrapper command."""

    def __init__(self, socket, prefix=(), host="127.0.0.1"):
        self.socket, self.peer_address, self._prefix = socket, f"{host}:0", prefix
        self._key_file = socket.with_name("cluster.key")
        if not self._key_file.exists():
            subprocess.run(["trunkline", "keygen", self._key_file], check=True, capture_output=True)
        self.start()

    def start(self):
        command = [*self._prefix, "trunkline", "serve", "--config", "/dev/null", "--announce"]
        command += ["--until-stdin-closes", "--socket", self.socket]
        for setting in [
            f"key_file={self._key_file}",
            f"peer_listen={self.peer_address}",
            "metrics_listen=off",
            "transport=tcp",
            "log_level=error",
        ]:
            command += ["--set", setting]
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self.peer_address = json.loads(self._process.stdout.readline())["peer_address"]

    @contextlib.contextmanager
    def suspend(self):
        """Keeps the service stopped by SIGSTOP for the duration of a `with` block."""
        self._process.send_signal(signal.SIGSTOP)
        os.waitid(os.P_PID, self._process.pid, os.WSTOPPED)
        try:
            yield
        finally:
            self._process.send_signal(signal.SIGCONT)

    def kill(self):
        with self._process:
            self._process.kill()


def run_ranks(services, function):
    """Runs `function(job)` on a thread for each of `services`, and returns the results."""
    name, root = uuid.uuid4().hex, services[0].peer_address

    def run_rank(rank):
        socket = services[rank].socket
        with trunkline.Job.join_as(name, rank, len(services), root=root, socket=socket) as job:
            return function(job)

    with ThreadPoolExecutor(len(services)) as executor:
        return list(executor.map(run_rank, range(len(services)), timeout=WAIT_TIMEOUT))
