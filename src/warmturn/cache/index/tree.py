"""The prefix tree. One tree serves all classes of state and all local tiers."""

from collections import OrderedDict
from collections.abc import Iterable, Iterator

import numpy as np

from warmturn.cache.config import CacheConfig
from warmturn.cache.index.nodes import Node, Point, Visit
from warmturn.cache.pages import PagePool, no_pages
from warmturn.core import image_tags
from warmturn.core.commands import DEVICE
from warmturn.core.spec import Tokens
from warmturn.core.tokens import common_length

_NODE_BYTES = 8192  # about what a node and its visit take in memory, without their tokens


def subtree(node: Node) -> Iterator[Node]:
    stack = [node]
    while stack:
        node = stack.pop()
        yield node
        stack.extend(node.children.values())


class Tree:
    """Owns the nodes' shape and reference counts. There is a root for each tenant and salt.

    A `Node` object never loses tokens that have been computed at its end: a split makes a new
    object for the upper half. So a reference to a node keeps naming the same path.

    A leaf that has lost all its state stays for a while as a ghost. A prompt that matches a ghost
    has missed because of an eviction, and not because it is new.
    """

    def __init__(self, config: CacheConfig, pool: PagePool) -> None:
        self._layout = config.layout
        self._pool = pool
        self._has_image_tags = config.has_image_tags
        self._tier_count = len(config.tier_names)
        self.roots: dict[bytes, Node] = {}
        # By tier: the nodes whose eviction scores are out of date. A dict keeps them in order.
        self.dirty: list[dict[Node, None]] = [{} for _ in range(self._tier_count)]
        # The ghosts, oldest first, with the bytes that each takes.
        self._ghosts: OrderedDict[Node, int] = OrderedDict()
        self._ghost_bytes_left = config.ghost_budget
        self._token_bytes = 4 * config.unit_tokens

    def __iter__(self) -> Iterator[Node]:
        for root in list(self.roots.values()):
            yield from subtree(root)

    def root(self, key: bytes, salt: str | None = None) -> Node:
        """Find or make a root. If a `salt` is given, KV events will report it."""
        if key not in self.roots:
            self.roots[key] = self._new_node(None, key, 0, np.empty(0, np.int32))
        if salt is not None:
            self.roots[key].salt = salt
        return self.roots[key]

    def cut_before(self, tokens: Tokens, position: int) -> int:
        """Return the last place up to `position` where a node, a point or a range may end."""
        return image_tags.cut_before(tokens, position) if self._has_image_tags else position

    def cut_after(self, tokens: Tokens, position: int) -> int:
        """Return the first such place from `position` on."""
        return image_tags.cut_after(tokens, position) if self._has_image_tags else position

    def match(self, node: Node, position: int, tokens: Tokens) -> tuple[Node, int]:
        """Follow `tokens` down from `position` on the path to `node`, as far as the tree has them.

        Return the node and the position at which the match ends.
        """
        first = position
        node = node.ancestor_at(position)
        while position - first < len(tokens):
            if position == node.end:
                child = node.children.get(self._edge(tokens[position - first :]))
                if child is None:
                    break
                node = child
            rest = tokens[position - first :]
            common = common_length(node.tokens[position - node.start :], rest)
            position += self.cut_before(rest, common)
            if position < node.end:
                break
        return node, position

    def extend(self, node: Node, position: int, tokens: Tokens) -> Node:
        """Add `tokens` where a match ended. Return the node that ends with them."""
        if position < node.end:
            node = self._split(node, position)
        if not len(tokens):
            return node
        # If a stored range runs past the node's end, it holds other tokens than these.
        overhangs = bool(node.kv_objects) and node.kv_objects[-1].record.end > position
        if node.children or node.parent is None or overhangs:
            child = self._new_node(node, node.root, position, tokens.copy())
            node.children[self._edge(tokens)] = child
            return child
        node.tokens = np.concatenate((node.tokens, tokens))
        node.end += len(tokens)
        return node

    def split_at(self, node: Node, position: int) -> Node:
        """Return a node that ends exactly at `position` on the path to `node`."""
        node = node.ancestor_at(position)
        return self._split(node, position) if position < node.end else node

    def prune(self, node: Node) -> Node:
        """Cut off a leaf's tokens that were never computed. Return the node that ends its path."""
        if node.children or node.ref_count or node.computed_end == node.end or node.parent is None:
            return node
        if node.computed_end == node.start:
            self._remove(node)
            return node.parent
        node.tokens = node.tokens[: node.computed_end - node.start]
        node.end = node.computed_end
        return node

    def retain(self, node: Node) -> None:
        """Keep a path in the tree for an allocation that ends at `node`."""
        node.ref_count += 1

    def release(self, node: Node, prune: bool = False) -> Node:
        """Undo `retain`. Return the node that ends the path, which only `prune` can change."""
        node.ref_count -= 1
        if prune:
            node = self.prune(node)
        self._update_ghost(node)
        return node

    def point(self, node: Node, position: int) -> Point:
        """Find or make the point at `position` on the path to `node`."""
        node = node.ancestor_at(position)
        index = len(node.points)
        while index and node.points[index - 1].position >= position:
            index -= 1
        if index == len(node.points) or node.points[index].position != position:
            node.points.insert(index, Point(node, position))
        return node.points[index]

    def remove_point(self, point: Point) -> None:
        point.node.points.remove(point)
        self._update_ghost(point.node)

    def record_visit(self, visit: Visit) -> None:
        """Make `visit` the latest visit of every node on its path."""
        path = visit.node.path()
        child = None
        for node in reversed(path):
            node.visit = visit
            node.visited_child = child
            child = node
        self.mark_dirty(path)

    def record_older_visit(self, visit: Visit) -> None:
        """Give `visit` to the nodes at the end of its path that have no visit yet."""
        child = None
        node = visit.node
        while node.parent is not None and node.visit is None:
            node.visit = visit
            node.visited_child = child
            child = node
            node = node.parent

    def mark_dirty(self, nodes: Iterable[Node]) -> None:
        """Have eviction score these nodes again, in every tier."""
        with_points = {node: None for node in nodes if node.points}
        for dirty in self.dirty:
            dirty.update(with_points)

    def forget_ghosts(self) -> None:
        """Remove the oldest ghosts until the others fit their budget."""
        while self._ghost_bytes_left < 0:
            node, size = self._ghosts.popitem(last=False)
            self._ghost_bytes_left += size
            if _is_ghost(node):
                self._remove(node)

    def _edge(self, tokens: Tokens) -> int | bytes:
        """Return the key in `Node.children` of a child that begins with these tokens."""
        length = self.cut_after(tokens, 1)
        return int(tokens[0]) if length == 1 else tokens[:length].astype("<i4").tobytes()

    def _update_ghost(self, node: Node) -> None:
        """Make `node` the newest ghost if nothing uses it, and otherwise no ghost."""
        self._ghost_bytes_left += self._ghosts.pop(node, 0)
        if _is_ghost(node):
            size = len(node.tokens) * self._token_bytes + _NODE_BYTES
            if node.visit and node.visit.transcript:
                size += node.visit.transcript.messages.nbytes
            self._ghosts[node] = size
            self._ghost_bytes_left -= size

    def _remove(self, node: Node) -> None:
        self._ghost_bytes_left += self._ghosts.pop(node, 0)
        # A visit may keep the object alive, so let go of all that is large.
        node.removed = True
        node.tokens = node.tokens[: self.cut_after(node.tokens, 1)].copy()
        node.kv_objects = []
        node.rank_serials.clear()
        for dirty in self.dirty:
            dirty.pop(node, None)
        if node.parent is None:
            del self.roots[node.root]
            return
        del node.parent.children[self._edge(node.tokens)]
        if node.parent.visited_child is node:
            node.parent.visited_child = None
        self._update_ghost(node.parent)

    def _new_node(self, parent: Node | None, root: bytes, start: int, tokens: Tokens) -> Node:
        return Node(
            parent=parent,
            root=root,
            start=start,
            end=start + len(tokens),
            tokens=tokens,
            pages=no_pages(self._layout.full_columns),
            kv_end=[start] * self._tier_count,
            children_with_kv=[0] * self._tier_count,
            computed_end=start,
        )

    def _split(self, lower: Node, position: int) -> Node:
        """Move the tokens before `position` to a new node above `lower`, and return that one."""
        parent = lower.parent
        assert parent is not None
        cut = position - lower.start
        upper = self._new_node(parent, lower.root, lower.start, lower.tokens[:cut].copy())
        parent.children[self._edge(upper.tokens)] = upper
        if parent.visited_child is lower:
            parent.visited_child = upper
        lower.parent = upper
        lower.start = position
        lower.tokens = lower.tokens[cut:].copy()
        upper.children[self._edge(lower.tokens)] = lower
        upper.visit = lower.visit
        upper.visited_child = lower
        if lower.running_hash is not None and lower.running_hash[0] <= position:
            upper.running_hash = lower.running_hash
            lower.running_hash = None

        self._divide_pages(upper, lower)
        self._divide_state(upper, lower)
        if lower.losses:
            self._divide_losses(upper, lower)
        for dirty in self.dirty:
            dirty[upper] = None
            dirty[lower] = None
        self._update_ghost(lower)  # all its points may have gone to the upper half
        return upper

    def _divide_pages(self, upper: Node, lower: Node) -> None:
        position = upper.end
        if lower.kv_end[DEVICE] <= position:
            upper.pages, lower.pages = lower.pages, upper.pages
            return
        page_tokens = self._layout.page_tokens
        first_block = upper.start // page_tokens
        upper.pages = lower.pages[: self._layout.blocks(position) - first_block]
        lower.pages = lower.pages[position // page_tokens - first_block :]
        if position % page_tokens:
            self._pool.retain(lower.pages[:1])  # both halves now refer to the page that was cut

    def _divide_state(self, upper: Node, lower: Node) -> None:
        position = upper.end
        upper.children_with_kv = [1 if end > position else 0 for end in lower.kv_end]
        upper.kv_end = [min(end, position) for end in lower.kv_end]
        lower.kv_end = [max(end, position) for end in lower.kv_end]
        upper.computed_end = min(lower.computed_end, position)
        lower.computed_end = max(lower.computed_end, position)
        upper.abandoned = lower.abandoned

        upper.points = [point for point in lower.points if point.position <= position]
        lower.points = lower.points[len(upper.points) :]
        for point in upper.points:
            point.node = upper
        # A stored range that spans the cut is listed in both halves.
        upper.kv_objects = [stored for stored in lower.kv_objects if stored.first < position]
        lower.kv_objects = [stored for stored in lower.kv_objects if stored.record.end > position]
        for stored in upper.kv_objects:
            if stored.owner is lower:
                stored.owner = upper

    def _divide_losses(self, upper: Node, lower: Node) -> None:
        for position in [position for position in lower.losses if position <= upper.end]:
            upper.losses[position] = lower.losses.pop(position)
        if lower.losses and self._layout.replay_tokens is not None:
            # This model can resume wherever it has full KV, so the upper half's end was lost too.
            upper.losses.setdefault(upper.end, lower.losses[max(lower.losses)])


def _is_ghost(node: Node) -> bool:
    return not (node.children or node.ref_count or node.points or node.removed)
