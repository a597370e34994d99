import pytest
import trunkline
from harness import Service


@pytest.fixture(scope="session")
def services(tmp_path_factory):
    directory = tmp_path_factory.mktemp("cluster")
    services = [Service(directory / f"node{index}.sock") for index in range(2)]
    yield services
    for service in services:
        service.kill()


@pytest.fixture(params=["one node", "two nodes"])
def pair(request, services):
    """A client, a server, and the server as the client's peer."""
    client_socket = services[request.param == "two nodes"].socket
    with (
        trunkline.Endpoint.open("pair", socket=services[0].socket) as server,
        trunkline.Endpoint.open("pair", socket=client_socket) as client,
    ):
        yield client, server, client.connect(server.address)
