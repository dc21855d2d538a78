import pytest
from serving import live_server, save_model


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="session")
def live(model):
    with live_server(model.folder) as server:
        yield server
