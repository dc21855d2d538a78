import pytest
from dialects import DIALECTS
from scripted import qwen_reply, scripted
from serving import Writer, live_server, save_model


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="session")
def live(model):
    with live_server(model.folder) as server:
        yield server


@pytest.fixture(params=DIALECTS)
def api(request, live):
    return request.param(live)


@pytest.fixture
def script(model):
    with scripted(model, qwen_reply("Hmm", "Done")) as script:
        yield script


@pytest.fixture
def write(request):
    """Messages that no other test sends."""
    return Writer(request.node.nodeid)
