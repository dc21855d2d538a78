"""Serves a plug-in's counters to Prometheus, on a port of their own."""

import os
from collections.abc import Iterator, Sequence
from typing import Any

from prometheus_client import CollectorRegistry, start_http_server

from warmturn.core.ledger import Ledger
from warmturn.errors import ConfigError
from warmturn.telemetry.prometheus import counters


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
