"""The remote tier, as the command executor uses it."""

import torch
from torch import Tensor

from warmturn.core.commands import Record
from warmturn.core.layout import Layout
from warmturn.store.remote.catalog import Catalog
from warmturn.store.remote.client import connect
from warmturn.store.remote.objects import Objects


class RemoteTier:
    """Implements `store.tier.Tier` with a key-value store that several servers share.

    It owns the connection, but not the objects: any server may write them, and the store evicts
    them. So the cache asks `catalog` which ones are there.
    """

    def __init__(self, url: str, layout: Layout) -> None:
        self.objects = Objects(connect(url))
        self.catalog = Catalog(self.objects, layout)

    def buffer(self, record: Record) -> Tensor:
        return torch.empty(record.nbytes, dtype=torch.uint8)

    def discard(self, record: Record) -> None:
        """Do nothing, since a buffer is ordinary memory that the tier does not track."""

    def read(self, record: Record) -> Tensor:
        data = self.buffer(record)
        self.objects.read(record, data.numpy())
        return data

    def write(self, record: Record, data: Tensor) -> None:
        self.objects.write(record, data.numpy())

    def delete(self, key: bytes) -> None:
        """Do nothing: another server may have written the object, and the store evicts it."""

    def close(self) -> None:
        self.objects.client.close()
