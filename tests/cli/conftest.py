import logging
import os
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import MagicMock

import pytest
from typer.testing import CliRunner

# These are imported now, or they might be first imported beside a stand-in, and keep it.
import warmturn.api.llm
import warmturn.server.run  # noqa: F401
from warmturn.cli import app
from warmturn.errors import WarmturnError


@pytest.fixture(autouse=True)
def no_variables(monkeypatch):
    for name in list(os.environ):
        if name.startswith(("WARMTURN_", "DYN_")):
            monkeypatch.delenv(name)


@pytest.fixture
def given(monkeypatch):
    """Return a function that runs a command up to where it would start, and says what it got."""
    got = {}

    def stop(**values):
        got.update(values)
        raise SystemExit(0)

    def listen(host, port):
        got.update(host=host, port=port)
        listener = MagicMock(**{"getsockname.return_value": ("127.0.0.1", port)})
        listener.__enter__.return_value = listener
        listener.__exit__.return_value = False
        return listener

    def service(model, settings):
        got.update(model=model, settings=settings)

    def server(service, name, access, drain_seconds, sites):
        stop(name=name, access=access, drain_seconds=drain_seconds)

    def run_worker(path, settings, membership):
        stop(model=path.name, settings=settings, membership=membership)

    serve, fleet = sys.modules["warmturn.cli.serve"], sys.modules["warmturn.cli.fleet"]
    for module in (serve, fleet):
        monkeypatch.setattr(module, "listen", listen)
    monkeypatch.setattr("warmturn.api.preflight.prepare_machine", lambda *_: None)
    monkeypatch.setattr("warmturn.api.preflight.check_model", lambda *_: None)
    monkeypatch.setattr("warmturn.api.service.Service", lambda *a: service(*a) or MagicMock())
    monkeypatch.setattr("warmturn.server.run.Server", server)
    monkeypatch.setattr("warmturn.server.connections.raise_file_limit", lambda: None)
    monkeypatch.setattr(fleet, "find_spec", lambda name: True)
    monkeypatch.setattr("warmturn.runner.loading.find", lambda name, _: Path(name))
    monkeypatch.setattr(logging.getLogger("warmturn"), "propagate", True)  # a worker changes it
    worker = SimpleNamespace(Membership=lambda *fields: fields, run=run_worker)
    monkeypatch.setitem(sys.modules, "warmturn.integrations.dynamo.worker", worker)
    monkeypatch.setattr(
        "warmturn.integrations.dynamo.fleet.run",
        lambda plan, ready: stop(plan=plan, environ=dict(os.environ)),
    )

    def run(*words, **variables):
        got.clear()
        result = CliRunner().invoke(app, list(map(str, words)), env=variables)
        if isinstance(result.exception, WarmturnError):
            raise result.exception
        assert result.exit_code == 0, (result.output, result.exception)
        return SimpleNamespace(**got, output=result.output)

    return run


@pytest.fixture
def refusal():
    """Return a function that runs a command which must fail, and gives its message on one line."""

    def run(*words, **variables):
        result = CliRunner().invoke(app, list(map(str, words)), env=variables)
        if isinstance(result.exception, WarmturnError):
            return str(result.exception)
        assert result.exit_code == 2, (result.output, result.exception)
        return " ".join(result.output.replace("│", " ").split())

    return run
