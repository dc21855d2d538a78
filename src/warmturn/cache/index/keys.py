"""Names stored objects, by one SHA-256 chain over the model, tenant, salt and tokens so far.

A key does not depend on how the tree happens to be split.
"""

import hashlib

import numpy as np

from warmturn.cache.index.nodes import Node
from warmturn.core.ancestry import hash_tokens, object_key
from warmturn.core.commands import Record
from warmturn.core.layout import Layout
from warmturn.core.spec import StateClass, Tokens

_VERSION = b"warmturn keys 1"


def tenant_key(fingerprint: str, tenant: str) -> bytes:
    return _digest(fingerprint, tenant)[:16]


def root_key(fingerprint: str, salt: str, tenant: str = "") -> bytes:
    """It begins with the tenant's key, so that what is stored can be counted by tenant."""
    return tenant_key(fingerprint, tenant) + _digest(fingerprint, tenant, salt)[:16]


def _digest(*texts: str) -> bytes:
    parts = (_VERSION, *(text.encode(errors="surrogatepass") for text in texts))
    return hashlib.sha256(b"".join(hashlib.sha256(part).digest() for part in parts)).digest()


def extent_record(node: Node, start: int, end: int, layout: Layout) -> Record:
    """Describe the full KV of a range inside `node`."""
    tokens = node.tokens[start - node.start : end - node.start].copy()
    return _record(node, _extent_key(node, start), StateClass.FULL, start, end, tokens, layout)


def snapshot_records(node: Node, position: int, layout: Layout) -> list[Record]:
    """Describe the parts of a snapshot at a position in `node`."""
    parent, tokens = _extent_key(node, position), np.empty(0, np.int32)
    starts = {StateClass.WINDOW: layout.window_start(position), StateClass.RECURRENT: position}
    return [
        _record(node, parent, kind, starts[kind], position, tokens, layout)
        for kind in layout.snapshot_kinds
    ]


def _record(
    node: Node,
    parent: bytes,
    kind: StateClass,
    start: int,
    end: int,
    tokens: Tokens,
    layout: Layout,
) -> Record:
    key = object_key(_prefix_hash(node, end), kind, start)
    nbytes = layout.object_bytes(kind, end - start)
    return Record(key, node.root, parent, kind, start, end, tokens, nbytes)


def _extent_key(node: Node, position: int) -> bytes:
    """The key of the stored KV that holds the token before `position`; for 0, the root's."""
    extents = node.holder(position).extents
    keys = (blob.record.key for blob in reversed(extents) if blob.first < position)
    return next(keys, node.root)


def _prefix_hash(node: Node, position: int) -> "hashlib._Hash":
    """Hash the path up to `position`, going on from the nearest running hash that is kept."""
    below = []
    while node.parent is not None and (node.chain is None or node.chain[0] > position):
        below.append(node)
        node = node.parent
    at, chain = node.chain or (0, hashlib.sha256(node.root))
    for step in (node, *reversed(below)):
        until = min(step.end, position)
        chain = hash_tokens(chain, step.tokens[at - step.start : until - step.start])
        step.chain, at = (until, chain), until
    return chain
