import socket
from pathlib import Path

import pytest
from clients.programs import CONTEXT
from serving import save_model


@pytest.fixture(scope="session", autouse=True)
def only_loopback():
    names = [name for _, name in socket.if_nameindex()]
    routes = Path("/proc/net/route").read_text().splitlines()[1:]
    assert "lo" in names and not routes, (
        "run these with `make test-clients`, which cuts the network"
    )


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("model"), max_position_embeddings=CONTEXT)


@pytest.fixture
def work(tmp_path):
    """The folder that an agent works in. Its home is `tmp_path`."""
    (tmp_path / "work").mkdir()
    return tmp_path / "work"
