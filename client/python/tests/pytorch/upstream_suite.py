"""Runs PyTorch's own distributed tests on Gloo and on Trunkline, and compares the outcomes.

    upstream_suite.py [PATTERN [BACKEND...]]

It fails if a test whose name matches PATTERN passes on Gloo and not on Trunkline, except for those
that call `dist.monitored_barrier`, which PyTorch refuses for any backend but Gloo. The tests are
selected as for Gloo, so those that PyTorch marks as only for Gloo run too. Ranks are forked.
"""

import collections
import multiprocessing
import os
import re
import sys
import tempfile
import unittest
from pathlib import Path

from harness import Service

os.environ.update(
    BACKEND="gloo", INIT_METHOD="file://", GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1"
)
os.environ.setdefault("WORLD_SIZE", "3")

import torch
from torch.testing._internal.common_distributed import DistTestCases
from torch.testing._internal.distributed import distributed_test

GLOO_ONLY_MESSAGE = "monitored_barrier is only implemented for GLOO backend"
# The first optimizer imports much of torch, which every forked rank would repeat.
torch.optim.SGD([torch.zeros(1)])


class UpstreamTest(
    distributed_test.TestDistBackend, distributed_test.DistributedTest._DistTestBase
):
    def setUp(self):
        super().setUp()
        distributed_test.INIT_METHOD = f"file://{os.environ['TEMP_DIR']}/second_store"
        self._start_processes(multiprocessing.get_context("fork").Process)


class GlooAlias(str):
    """A backend's name that also selects the branches of the tests that are meant for Gloo."""

    __hash__ = str.__hash__

    def __eq__(self, other):
        return other in (str(self), "gloo")


def run_test(name, backend):
    """Returns the outcome, and the text of a failure."""
    distributed_test.BACKEND, os.environ["BACKEND"] = GlooAlias(backend), backend
    result = unittest.TestResult()
    UpstreamTest(name).run(result)
    text = "".join(text for _, text in result.errors + result.failures)
    if text:
        return "refused" if GLOO_ONLY_MESSAGE in text else "failed", text
    return "skipped" if result.skipped else "passed", ""


def run_suite(pattern, backends):
    for feature in ["ddp", "subgroup", "plugin"]:
        DistTestCases.backend_feature[feature].add("trunkline")
    counts = collections.Counter()
    for name in filter(
        re.compile(pattern).search, unittest.TestLoader().getTestCaseNames(UpstreamTest)
    ):
        outcomes = {}
        for backend in backends:
            outcomes[backend], text = run_test(name, backend)
            if outcomes[backend] == "failed":
                print(text, file=sys.stderr)
            if outcomes[backend] == "skipped":
                break
        print(name, *(f"{backend}:{outcome}" for backend, outcome in outcomes.items()), flush=True)
        counts[tuple(outcomes.items())] += 1
    for outcomes, count in counts.most_common():
        print(count, *(f"{outcome} on {backend}" for backend, outcome in outcomes), sep=", ")
    return not any(
        dict(outcomes).get("gloo", "passed") == "passed"
        and dict(outcomes).get("trunkline") == "failed"
        for outcomes in counts
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        service = Service(Path(directory, "socket"))
        os.environ["TRUNKLINE_SOCKET"] = str(service.socket)
        is_success = run_suite("".join(sys.argv[1:2]), sys.argv[2:] or ["gloo", "trunkline"])
        service.kill()
    sys.exit(not is_success)
