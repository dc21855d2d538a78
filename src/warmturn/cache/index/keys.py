"""Names stored objects, by one SHA-256 chain over the model, tenant, salt and tokens so far.

A key does not depend on how the tree happens to be split. Users' cache folders and remote stores
hold these keys, so the way that they are computed must never change.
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
    """Return a root's key. It begins with the tenant's, so objects can be counted by tenant."""
    return tenant_key(fingerprint, tenant) + _digest(fingerprint, tenant, salt)[:16]


def _digest(*texts: str) -> bytes:
    parts = (_VERSION, *(text.encode(errors="surrogatepass") for text in texts))
    return hashlib.sha256(b"".join(hashlib.sha256(part).digest() for part in parts)).digest()


def kv_record(node: Node, start: int, end: int, layout: Layout) -> Record:
    """Describe the full KV of a range inside `node`."""
    tokens = node.tokens[start - node.start : end - node.start].copy()
    return _record(node, _parent_key(node, start), StateClass.FULL, start, end, tokens, layout)


def snapshot_records(node: Node, position: int, layout: Layout) -> list[Record]:
    """Describe the parts of a snapshot at a position in `node`: one for each class that it has."""
    parent = _parent_key(node, position)
    no_tokens = np.empty(0, np.int32)
    starts = {StateClass.WINDOW: layout.window_start(position), StateClass.RECURRENT: position}
    return [
        _record(node, parent, kind, starts[kind], position, no_tokens, layout)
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


def _parent_key(node: Node, position: int) -> bytes:
    """Return the key of the stored KV with the token before `position`; for 0, the root's key."""
    for stored in reversed(node.ancestor_at(position).kv_objects):
        if stored.first < position:
            return stored.record.key
    return node.root


def _prefix_hash(node: Node, position: int) -> "hashlib._Hash":
    """Hash the path up to `position`, starting from the nearest running hash before it."""
    below = []
    while node.parent is not None:
        if node.running_hash is not None and node.running_hash[0] <= position:
            break
        below.append(node)
        node = node.parent
    hashed, chain = node.running_hash or (0, hashlib.sha256(node.root))
    for on_path in (node, *reversed(below)):
        until = min(on_path.end, position)
        tokens = on_path.tokens[hashed - on_path.start : until - on_path.start]
        chain = hash_tokens(chain, tokens)
        on_path.running_hash = (until, chain)
        hashed = until
    return chain
