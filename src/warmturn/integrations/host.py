"""What every plug-in needs of the engine that it runs in."""

import inspect
import logging
import os
from collections.abc import Iterator, Mapping, Sequence
from importlib.metadata import version
from typing import Any

from prometheus_client import CollectorRegistry, start_http_server

from warmturn.boundaries import Boundaries
from warmturn.cache import Ledger
from warmturn.cache.counters import counters
from warmturn.errors import ConfigError

log = logging.getLogger(__name__)

TESTED = {"vllm": ("0.35.0",), "sglang": ("1.0.1",)}


def require_version(engine: str) -> None:
    found = version(engine)
    if found.partition("+")[0] not in TESTED[engine]:
        tested = ", ".join(TESTED[engine])
        raise ConfigError(f"warmturn's plug-ins are tested with {engine} {tested}, not {found}")


def require(owner: Any, members: Mapping[str, str | None]) -> None:
    """Refuse an engine in which `owner` lacks a member, or a method has other parameters."""
    name = getattr(owner, "__name__", type(owner).__name__)
    for member, expected in members.items():
        if not hasattr(owner, member):
            raise ConfigError(f"this engine's interface has changed: {name} has no {member}")
        if expected is not None:
            names = inspect.signature(getattr(owner, member)).parameters
            if (found := " ".join(each for each in names if each != "self")) != expected:
                raise ConfigError(
                    f"this engine's interface has changed: {name}.{member} takes ({found}), "
                    f"where warmturn expects ({expected})"
                )


def load_boundaries(path: str | None, **options: Any) -> Boundaries | None:
    """From the engine's own tokenizer and its chat template."""
    try:
        from transformers import AutoTokenizer

        if path:
            return Boundaries(AutoTokenizer.from_pretrained(path, **options))
    except Exception as error:  # tokenizers raises bare Exceptions
        log.warning("cannot load the tokenizer, so no message boundary is known: %s", error)
    return None


def stop_reason(boundaries: Boundaries | None, reason: str, reply: Sequence[int]) -> str:
    calls = boundaries and reason == "stop" and not boundaries.call_tokens.isdisjoint(reply)
    return "tool_use" if calls else reason


class Exporter:
    """Serves a ledger's counters to Prometheus, if there is a port. Ranks add theirs to it."""

    def __init__(self, ledger: Ledger, tiers: Sequence[str], port: object, rank: int = 0) -> None:
        self._ledger, self._tiers, self._server = ledger, tiers, None
        if port:
            host, registry = os.environ.get("WARMTURN_METRICS_HOST"), CollectorRegistry()
            registry.register(self)
            try:
                number = int(str(port)) + rank
                self._server, _ = start_http_server(number, host or "127.0.0.1", registry)
            except (OSError, OverflowError, ValueError) as error:
                raise ConfigError(f"cannot serve metrics on port {port}: {error}") from None

    def collect(self) -> Iterator[Any]:
        yield from counters(self._ledger, self._tiers)

    def close(self) -> None:
        if server := self._server:
            self._server = None
            server.shutdown()
            server.server_close()


class HitExporter(Exporter):
    """For a scheduler. It counts hits from the storage's tiers, but not their bytes or faults."""

    def __init__(self, ledger: Ledger, port: object, rank: int) -> None:
        super().__init__(ledger, ("device", "host"), port, rank)

    def collect(self) -> Iterator[Any]:
        for family in super().collect():
            if family.name == "warmturn_restored_tokens":
                for tier in ("disk", "remote"):
                    family.add_metric([tier], self._ledger.restored[tier])
            yield family
