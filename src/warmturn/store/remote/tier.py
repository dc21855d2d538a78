"""The remote tier, as the command executor uses it."""

from torch import Tensor

from warmturn.core.commands import Record
from warmturn.core.layout import Layout
from warmturn.settings import is_lmcache
from warmturn.store.extents import empty_bytes
from warmturn.store.packing.codecs import State, from_stored, to_stored
from warmturn.store.parts import WHOLE, Part
from warmturn.store.remote.catalog import Catalog
from warmturn.store.remote.client import connect
from warmturn.store.remote.objects import Objects
from warmturn.store.remote.sparing_catalog import SparingCatalog
from warmturn.store.remote.whole_objects import WholeObjects


class RemoteTier:
    """Implements `store.tier.Tier` with a key-value store that several servers share.

    It owns the connection, but not the objects: any server may write them, and the store evicts
    them. So the cache asks `catalog` which ones are there.
    """

    def __init__(self, url: str, layout: Layout, part: Part = WHOLE) -> None:
        self.can_pack = not is_lmcache(url)
        self.objects: Objects
        self.catalog: Catalog
        if is_lmcache(url):
            self.objects = WholeObjects(connect(url, sized_keys=True), part)
            self.catalog = SparingCatalog(self.objects, layout)
        else:
            self.objects = Objects(connect(url), part=part)
            self.catalog = Catalog(self.objects, layout)

    def buffer(self, record: Record) -> Tensor:
        return empty_bytes(record.nbytes)

    def discard(self, record: Record) -> None:
        """Do nothing, since a buffer is ordinary memory that the tier does not track."""

    def read(self, record: Record) -> State:
        return from_stored(record, self.objects.read_stored(record))

    def write(self, record: Record, data: State) -> None:
        self.objects.write(record, to_stored(data))

    def delete(self, key: bytes) -> None:
        """Do nothing: another server may have written the object, and the store evicts it."""

    def close(self) -> None:
        self.objects.client.close()
