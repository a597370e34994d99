"""Two hosts in network namespaces, and ranks that are forked so that torch is imported once.

The tests run in a network namespace of their own, which is the first host.
"""

import multiprocessing
import os
import subprocess
import tempfile
import traceback
from datetime import timedelta

import torch
import torch.distributed as dist
from harness import WAIT_TIMEOUT

ADDRESSES = ["10.7.0.1", "10.7.0.2"]
context = multiprocessing.get_context("fork")


class Network:
    def __init__(self):
        links = subprocess.check_output(["ip", "-brief", "link"], text=True)
        assert " UP " not in links, "run these tests with `make test-pytorch`"
        command = ["unshare", "--net", "sh", "-c", "echo && exec cat"]
        self._holder = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self._holder.stdout.readline()
        self._namespace = f"/proc/{self._holder.pid}/ns/net"
        self.prefixes = [[], ["nsenter", f"--net={self._namespace}"]]
        self.run_ip(0, f"link add eth0 type veth peer eth0 netns {self._holder.pid}")
        for host, address in enumerate(ADDRESSES):
            for line in [
                f"address add {address}/24 dev eth0",
                "link set eth0 up",
                "link set lo up",
            ]:
                self.run_ip(host, line)

    def run_ip(self, host, line):
        subprocess.run([*self.prefixes[host], "ip", *line.split()], check=True)

    def enter_host(self, host):
        if host == 1:
            os.setns(os.open(self._namespace, os.O_RDONLY), os.CLONE_NEWNET)

    def close(self):
        with self._holder:
            self._holder.kill()


class Ranks:
    """Runs `function(rank)` in a process group, with one rank on each entry of `hosts`."""

    def __init__(self, network, sockets, hosts, function, backend="trunkline"):
        self._directory = tempfile.TemporaryDirectory()
        self._pipes, self.processes = [], []

        def run_rank(rank, pipe):
            try:
                network.enter_host(hosts[rank])
                os.environ.update(
                    TRUNKLINE_SOCKET=str(sockets[hosts[rank]]), GLOO_SOCKET_IFNAME="eth0"
                )
                torch.set_num_threads(1)
                dist.init_process_group(
                    backend,
                    init_method=f"file://{self._directory.name}/store",
                    rank=rank,
                    world_size=len(hosts),
                    timeout=timedelta(seconds=WAIT_TIMEOUT),
                )
                result = function(rank)
                dist.destroy_process_group()
                pipe.send((result, None))
            except BaseException:
                pipe.send((None, traceback.format_exc()))

        for rank in range(len(hosts)):
            reader, writer = context.Pipe(duplex=False)
            self.processes.append(context.Process(target=run_rank, args=(rank, writer)))
            self.processes[-1].start()
            self._pipes.append(reader)
            writer.close()

    def collect_results(self):
        """Returns each rank's result, or None for one that was killed."""
        try:
            outcomes = [self._receive_outcome(pipe) for pipe in self._pipes]
        finally:
            for process in self.processes:
                process.kill()
                process.join()
            self._directory.cleanup()
        failures = [failure for _, failure in outcomes if failure]
        assert not failures, "\n".join(failures)
        return [result for result, _ in outcomes]

    @staticmethod
    def _receive_outcome(pipe):
        if not pipe.poll(WAIT_TIMEOUT):
            return None, "a rank timed out"
        try:
            return pipe.recv()
        except EOFError:
            return None, None
