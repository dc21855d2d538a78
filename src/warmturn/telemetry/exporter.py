"""Serves a plug-in's counters to Prometheus, on a port of their own."""

import os
from collections.abc import Iterator, Sequence
from typing import Any

from prometheus_client import CollectorRegistry, start_http_server

from warmturn.core.ledger import Ledger
from warmturn.errors import ConfigError
from warmturn.telemetry.prometheus import counters


class Exporter:
    """Owns an HTTP server for a ledger's counters at `port + rank`, if there is a port."""

    def __init__(self, ledger: Ledger, tiers: Sequence[str], port: object, rank: int = 0) -> None:
        self._ledger = ledger
        self._tiers = tiers
        self._server = None
        if port:
            address = os.environ.get("WARMTURN_METRICS_HOST") or "127.0.0.1"
            registry = CollectorRegistry()
            registry.register(self)
            try:
                number = int(str(port)) + rank
                self._server, _ = start_http_server(number, address, registry)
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
    """For a scheduler plug-in, which sees hits from disk and remote, but not bytes or faults."""

    def __init__(self, ledger: Ledger, port: object, rank: int) -> None:
        super().__init__(ledger, ("device", "host"), port, rank)

    def collect(self) -> Iterator[Any]:
        for family in super().collect():
            if family.name == "warmturn_restored_tokens":
                for tier in ("disk", "remote"):
                    family.add_metric([tier], self._ledger.restored[tier])
            yield family
