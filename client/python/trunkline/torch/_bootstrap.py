"""Joins a process group's ranks into one Trunkline job, through PyTorch's store.

Each rank describes the service that it would use. Rank 0 decides whether those suffice; if not,
one rank on each host starts a private service.
"""

from __future__ import annotations

import contextlib
import json
import os
import secrets
import socket
import sys
from dataclasses import asdict, dataclass
from pathlib import Path

import torch.distributed as dist

from .. import _native, _private_service
from .._endpoint import Endpoint
from ..errors import ServiceNotRunningError


@dataclass
class _Service:
    """A service that this process uses. The default is the node's own."""

    socket: Path | None = None
    # The same for all services that have one cluster key.
    cluster: str = "node"


@dataclass
class _Report:
    """What a rank tells rank 0."""

    host: str
    cluster: str
    # None if no service runs.
    node_id: int | None
    has_peer_port: bool


_current_service = _Service()


def _get_host_id() -> str:
    """Returns an id that is equal for processes that can share a private service."""
    namespaces = [os.stat(f"/proc/self/ns/{name}").st_ino for name in ("mnt", "net")]
    boot_id = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return "-".join(map(str, [boot_id, *namespaces, os.geteuid()]))


def _probe_service() -> _native.Address | None:
    """Returns the address of a temporary endpoint, which identifies its service."""
    try:
        with Endpoint.open("torch-bootstrap", socket=_current_service.socket) as endpoint:
            return endpoint.address
    except ServiceNotRunningError:
        return None


def _format_root(address: _native.Address) -> str:
    """Returns the service's `HOST:PORT`, preferably in the network of `MASTER_ADDR`."""
    host, port = address.service_addresses[0]
    with contextlib.suppress(KeyError, OSError):
        family, _, _, _, master = socket.getaddrinfo(os.environ["MASTER_ADDR"], port)[0]
        with socket.socket(family, socket.SOCK_DGRAM) as probe:
            # This selects a route, and sends nothing.
            probe.connect(master)
            if (probe.getsockname()[0], port) in address.service_addresses:
                host = probe.getsockname()[0]
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def _find_missing_service(reports: list[_Report]) -> str | None:
    """Returns why the services in `reports` cannot run the job, or None if they can."""
    is_one_node = len({report.node_id for report in reports}) == 1
    for rank, report in enumerate(reports):
        if report.node_id is None:
            return f"no service is running on the node of rank {rank}"
        if not is_one_node and not report.has_peer_port:
            return f"the service of rank {rank} has no cluster key"
        if report.cluster != reports[0].cluster:
            return f"the services of ranks 0 and {rank} have different cluster keys"
    return None


def _plan_job(reports: list[_Report]) -> dict[str, str | bool | None]:
    prefix = os.environ.get("TRUNKLINE_JOB") or "torch"
    reason = _find_missing_service(reports)
    key = None
    if reason is None:
        node_count = len({report.node_id for report in reports})
    else:
        node_count = len({report.host for report in reports})
        key = _private_service.generate_key() if node_count > 1 else None
        nodes = "this node" if node_count == 1 else f"each of {node_count} nodes"
        print(f"trunkline: {reason}; starting a private service on {nodes}", file=sys.stderr)
    return {
        "job": f"{prefix}-{secrets.token_hex(4)}",
        "is_private": reason is not None,
        "is_one_node": node_count == 1,
        "key": key,
    }


def _share_private_service(store: dist.Store, key: str | None) -> Path:
    """Starts a service on the host's first rank to arrive, and returns its socket."""
    host = _get_host_id()
    if store.add(f"arrivals/{host}", 1) == 1:
        directory = ""
        try:
            directory = str(_private_service.start_service(key))
        finally:
            store.set(f"directory/{host}", directory)
    else:
        directory = store.get(f"directory/{host}").decode()
        if not directory:
            raise ServiceNotRunningError("another rank failed to start this node's private service")
        _private_service.retain_service(Path(directory))
    return _private_service.get_socket(Path(directory))


def join_job(store: dist.Store, rank: int, size: int, timeout: float) -> _native.Endpoint:
    global _current_service
    # A store outlives `destroy_process_group` and restarts by torchrun, and group names repeat.
    restart_count = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
    generation = store.add(f"trunkline/{restart_count}/generation/{rank}", 1)
    store = dist.PrefixStore(f"trunkline/{restart_count}/{generation}", store)

    address = _probe_service()
    node_id, has_peer_port = None, False
    if address is not None:
        node_id, has_peer_port = address.node_id, bool(address.service_addresses)
    report = _Report(_get_host_id(), _current_service.cluster, node_id, has_peer_port)
    store.set(f"report/{rank}", json.dumps(asdict(report)))
    if rank == 0:
        texts = [store.get(f"report/{member}") for member in range(size)]
        store.set("plan", json.dumps(_plan_job([_Report(**json.loads(text)) for text in texts])))
    plan = json.loads(store.get("plan"))

    if plan["is_private"]:
        _current_service = _Service(_share_private_service(store, plan["key"]), plan["job"])
    root = ""
    if not plan["is_one_node"]:
        if rank == 0:
            address = _probe_service()
            if address is None or not address.service_addresses:
                raise ServiceNotRunningError("the service of rank 0 has no address for other nodes")
            store.set("root", _format_root(address))
        root = store.get("root").decode()
    placement = (plan["job"], rank, size, root)
    endpoint = _native.Endpoint.join(placement, _current_service.socket, timeout)
    if rank == 0 and plan["key"] is not None:
        # Every rank has read the key, and anyone who reaches the store could.
        store.set("plan", "{}")
    return endpoint
