import functools

import pytest
from harness import Service
from hosts import ADDRESSES, Network, Ranks


@pytest.fixture(scope="session")
def network():
    network = Network()
    yield network
    network.close()


@pytest.fixture(scope="session")
def services(network, tmp_path_factory):
    directory = tmp_path_factory.mktemp("cluster")
    services = [
        Service(directory / f"node{host}.sock", network.prefixes[host], address)
        for host, address in enumerate(ADDRESSES)
    ]
    yield services
    for service in services:
        service.kill()


@pytest.fixture
def start_ranks(network, services):
    return functools.partial(Ranks, network, [service.socket for service in services])


@pytest.fixture
def run_ranks(start_ranks):
    return lambda *arguments: start_ranks(*arguments).collect_results()
