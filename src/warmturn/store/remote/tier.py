"""The remote store as one of the engine's tiers."""

import torch
from torch import Tensor

from warmturn.core.commands import Record
from warmturn.core.layout import Layout
from warmturn.store.remote.catalog import Catalog
from warmturn.store.remote.client import connect
from warmturn.store.remote.objects import Objects


class RemoteTier:
    def __init__(self, url: str, layout: Layout) -> None:
        self.objects = Objects(connect(url))
        self.catalog = Catalog(self.objects, layout)

    def buffer(self, record: Record) -> Tensor:
        return torch.empty(record.nbytes, dtype=torch.uint8)

    def discard(self, record: Record) -> None:
        """A buffer is no part of the tier."""

    def read(self, record: Record) -> Tensor:
        data = self.buffer(record)
        self.objects.read(record, data.numpy())
        return data

    def write(self, record: Record, data: Tensor) -> None:
        self.objects.write(record, data.numpy())

    def delete(self, key: bytes) -> None:
        """Another server may have written it. The store evicts for itself."""

    def close(self) -> None:
        self.objects.client.close()
