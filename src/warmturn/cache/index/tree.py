"""The prefix tree: one for all classes and tiers, with a root for each salt."""

from collections import OrderedDict
from collections.abc import Iterable, Iterator

import numpy as np

from warmturn.cache.config import CacheConfig
from warmturn.cache.index.nodes import Node, Point, Visit
from warmturn.cache.pages import PagePool, no_pages
from warmturn.core.commands import DEVICE
from warmturn.core.spec import Tokens

_NODE_BYTES = 8192  # about, with its visit


def common_length(a: Tokens, b: Tokens) -> int:
    length = min(len(a), len(b))
    if not length:
        return 0
    differs = a[:length] != b[:length]
    first = int(differs.argmax())
    return first if differs[first] else length


def subtree(node: Node) -> Iterator[Node]:
    stack = [node]
    while stack:
        node = stack.pop()
        yield node
        stack.extend(node.children.values())


class Tree:
    """A split keeps the lower half in the old object, so a node's end only ever moves down."""

    def __init__(self, config: CacheConfig, pool: PagePool) -> None:
        self._layout, self._pool = config.layout, pool
        self._tiers = len(config.tier_names)
        self.roots: dict[bytes, Node] = {}
        # By tier: the nodes that eviction must rank again.
        self.changed: list[dict[Node, None]] = [{} for _ in range(self._tiers)]
        # Leaves without state, oldest first, and the bytes that they cost.
        self._ghosts: OrderedDict[Node, int] = OrderedDict()
        self._ghost_room, self._token_bytes = config.ghost_room, 4 * config.unit_tokens

    def __iter__(self) -> Iterator[Node]:
        for root in list(self.roots.values()):
            yield from subtree(root)

    def root(self, key: bytes) -> Node:
        if key not in self.roots:
            self.roots[key] = self._node(None, key, 0, np.empty(0, np.int32))
        return self.roots[key]

    def match(self, node: Node, position: int, tokens: Tokens) -> tuple[Node, int]:
        """Follow `tokens` from `position` on the way to `node`, as far as the tree has them."""
        node, first = node.holder(position), position
        while position - first < len(tokens):
            if position == node.end:
                child = node.children.get(int(tokens[position - first]))
                if child is None:
                    break
                node = child
            position += common_length(
                node.tokens[position - node.start :], tokens[position - first :]
            )
            if position < node.end:
                break
        return node, position

    def extend(self, node: Node, position: int, tokens: Tokens) -> Node:
        """Add `tokens` where a match stopped. Return the node that ends with them."""
        if position < node.end:
            node = self._split(node, position)
        if not len(tokens):
            return node
        # A stored range that runs past the node's end holds other tokens than these.
        overhang = node.extents and node.extents[-1].record.end > position
        if node.children or node.parent is None or overhang:
            child = self._node(node, node.root, position, tokens.copy())
            node.children[int(tokens[0])] = child
            return child
        node.tokens = np.concatenate((node.tokens, tokens))
        node.end += len(tokens)
        return node

    def point(self, node: Node, position: int) -> Point:
        """Find or make the point at `position` on the way to `node`."""
        node = node.holder(position)
        index = len(node.points)
        while index and node.points[index - 1].position >= position:
            index -= 1
        if index == len(node.points) or node.points[index].position != position:
            node.points.insert(index, Point(node, position))
        return node.points[index]

    def set_reach(self, node: Node, tier: int, reach: int) -> None:
        change = (reach > node.start) - (node.reach[tier] > node.start)
        node.reach[tier] = reach
        if change and node.parent is not None:
            node.parent.branches[tier] += change
            self.changed[tier][node.parent] = None

    def pass_through(self, visit: Visit) -> None:
        """Make `visit` the latest of every node on its path."""
        onward, path = None, visit.node.path()
        for node in reversed(path):
            node.visit, node.onward, onward = visit, onward, node
        self.touch(path)

    def prune(self, node: Node) -> Node:
        """Cut off a leaf's tokens that were never computed. Return the node that then ends it."""
        if node.children or node.leases or node.known == node.end or node.parent is None:
            return node
        if node.known == node.start:
            self._remove(node)
            return node.parent
        node.tokens, node.end = node.tokens[: node.known - node.start], node.known
        return node

    def forget_losses(self, node: Node, position: int) -> None:
        """The path has been computed again up to `position`, so a later miss has a later cause."""
        for step in node.path():
            step.abandoned = step.abandoned and step.start >= position
            if step.losses:
                step.losses = {at: cause for at, cause in step.losses.items() if at > position}

    def touch(self, nodes: Iterable[Node]) -> None:
        ranked = dict.fromkeys(node for node in nodes if node.points)
        for changed in self.changed:
            changed.update(ranked)

    def retire(self, node: Node) -> None:
        """Note that `node` may hold nothing now. Such leaves are kept for a while, as ghosts."""
        self._ghost_room += self._ghosts.pop(node, 0)
        if self._is_ghost(node):
            self._ghosts[node] = len(node.tokens) * self._token_bytes + _NODE_BYTES
            if node.visit and node.visit.transcript:
                self._ghosts[node] += node.visit.transcript.messages.nbytes
            self._ghost_room -= self._ghosts[node]

    def forget_ghosts(self) -> None:
        while self._ghost_room < 0:
            node, cost = self._ghosts.popitem(last=False)
            self._ghost_room += cost
            if self._is_ghost(node):
                self._remove(node)

    def _remove(self, node: Node) -> None:
        self._ghost_room += self._ghosts.pop(node, 0)
        node.ranks.clear()
        node.removed, node.tokens, node.extents = True, node.tokens[:1].copy(), []
        for changed in self.changed:
            changed.pop(node, None)
        if node.parent is None:
            del self.roots[node.root]
            return
        del node.parent.children[int(node.tokens[0])]
        if node.parent.onward is node:
            node.parent.onward = None
        self.retire(node.parent)

    def _is_ghost(self, node: Node) -> bool:
        return not (node.children or node.leases or node.points or node.removed)

    def _node(self, parent: Node | None, root: bytes, start: int, tokens: Tokens) -> Node:
        pages = no_pages(self._layout.full_columns)
        reach, branches = [start] * self._tiers, [0] * self._tiers
        return Node(parent, root, start, start + len(tokens), tokens, pages, reach, branches, start)

    def _split(self, lower: Node, at: int) -> Node:
        assert lower.parent is not None
        start, size = lower.start, self._layout.page_tokens
        upper = self._node(lower.parent, lower.root, start, lower.tokens[: at - start].copy())
        lower.parent.children[int(lower.tokens[0])] = upper
        lower.parent, lower.start, lower.tokens = upper, at, lower.tokens[at - start :].copy()
        upper.children[int(lower.tokens[0])] = lower
        upper.visit, upper.onward = lower.visit, lower
        upper.abandoned = lower.abandoned
        if upper.parent is not None and upper.parent.onward is lower:
            upper.parent.onward = upper
        if lower.chain is not None and lower.chain[0] <= at:
            upper.chain, lower.chain = lower.chain, None

        if lower.reach[DEVICE] > at:
            upper.pages = lower.pages[: self._layout.blocks(at) - start // size]
            lower.pages = lower.pages[at // size - start // size :]
            if at % size:
                self._pool.share(lower.pages[:1])
        else:
            upper.pages, lower.pages = lower.pages, upper.pages
        upper.branches = [int(reach > at) for reach in lower.reach]
        upper.reach = [min(reach, at) for reach in lower.reach]
        lower.reach = [max(reach, at) for reach in lower.reach]
        upper.known, lower.known = min(lower.known, at), max(lower.known, at)

        upper.points = [point for point in lower.points if point.position <= at]
        lower.points = lower.points[len(upper.points) :]
        for point in upper.points:
            point.node = upper
        upper.extents = [blob for blob in lower.extents if blob.first < at]
        lower.extents = [blob for blob in lower.extents if blob.record.end > at]
        for blob in upper.extents:
            if blob.owner is lower:
                blob.owner = upper
        if lower.losses:
            self._split_losses(upper, lower)
        for changed in self.changed:
            changed[upper] = changed[lower] = None
        self.retire(lower)  # all its points may have gone to the upper half
        return upper

    def _split_losses(self, upper: Node, lower: Node) -> None:
        for position in [position for position in lower.losses if position <= upper.end]:
            upper.losses[position] = lower.losses.pop(position)
        if lower.losses and self._layout.replay_tokens is not None:
            # Such a model resumes wherever it has full KV, so the upper half has lost its end too.
            upper.losses.setdefault(upper.end, lower.losses[max(lower.losses)])
