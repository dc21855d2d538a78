"""Gets the KV of a blended prompt's chunks ready, and plans the spans that use it.

To the cache, a chunk is a prompt of its own, so it is kept, evicted and loaded like any other. It
has a `Sequence`, which takes no slot and is never in the queue: its owner's turn in a step is spent
on it. It holds pages only from just before its owner needs it until its owner has passed it.
"""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from warmturn.cache import AdmitResult, CacheManager, Hit, Phase
from warmturn.core.blend import Blend, Piece
from warmturn.core.request import Prompt
from warmturn.core.step import ReusedPiece
from warmturn.core.tokens import TokenBuffer
from warmturn.scheduler.sequence import Sequence

# Gives the chunks of each salt a root of their own, where they look like no conversation's edits.
_CHUNK_SALT = "\0chunks"
# For this many tokens of a piece, copying their KV and choosing among them costs about one token.
_TOKENS_FOR_ONE = 7
# The pages that a prompt and a chunk may need beyond their tokens: for the partly filled last page
# of each, a copy of it, and the next page that admission keeps free.
_SPARE_PAGES = 6


class BlendPlan(NamedTuple):
    """What a blended sequence does in a step. If `end` is its position, it cannot go on yet."""

    end: int
    pieces: tuple[ReusedPiece, ...] = ()
    missing: Sequence | None = None  # a chunk to compute first
    lacks_pages: bool = False  # for the chunk that it needs next


def work_of(tokens: int, pieces: Iterable[Piece]) -> int:
    """Return how much of a step's budget goes to so many tokens, which include these pieces."""
    for piece in pieces:
        length = piece.end - piece.start
        tokens -= length - piece.recomputed - length // _TOKENS_FOR_ONE - 1
    return tokens


def longest_sequence(blend: Blend, cache: CacheManager) -> int:
    """Return how many tokens fit on the device beside the longest of these chunks."""
    layout = cache.config.layout
    chunk_pages = layout.blocks(max(map(len, blend.chunks)))
    return (cache.config.pages - chunk_pages - _SPARE_PAGES) * layout.page_tokens


def announce_chunks(owner: Sequence, cache: CacheManager, now: float) -> None:
    """Tell the cache which chunks a new sequence will need, so that it evicts them last."""
    blend = owner.prompt.blend
    if blend is not None and not owner.prompt.repeat:
        hit = cache.lookup(owner.allocation, now)
        for piece in blend.pieces_after(hit.compute_from):
            _chunk_of(owner, piece.chunk, cache, now)


def release_chunks(owner: Sequence, cache: CacheManager, now: float, before: int) -> None:
    """Let go of a sequence's chunks that end at or before this position."""
    for index, chunk in list(owner.chunks.items()):
        assert owner.prompt.blend is not None
        if owner.prompt.blend.chunks[index].stop <= before:
            del owner.chunks[index]
            cache.release(chunk.allocation, "stop" if _is_whole(chunk) else "cancelled", now)


class Blender:
    """Owns the set of sequences whose chunks may hold pages."""

    def __init__(self, cache: CacheManager, step_tokens: int) -> None:
        self._cache = cache
        self._step_tokens = step_tokens
        self._owners: dict[Sequence, None] = {}

    def free_pages(self, now: float) -> None:
        """Take the pages from the chunks that have been used, or whose owners were preempted."""
        for owner in list(self._owners):
            release_chunks(owner, self._cache, now, before=owner.allocation.position)
            if not owner.is_ready:
                self._suspend_chunks(owner, now)
            if not owner.is_ready or not owner.chunks:
                del self._owners[owner]

    def plan(self, owner: Sequence, budget: int, now: float) -> BlendPlan:
        """Plan a blended sequence's next span. One piece is taken whole even if it is too dear."""
        position = owner.allocation.position
        end, pieces = _reach(owner, budget)
        if not pieces:
            return BlendPlan(end)
        self._owners[owner] = None
        chunks = {piece.chunk: _chunk_of(owner, piece.chunk, self._cache, now) for piece in pieces}
        if pieces[0].start == position:
            needed = chunks[pieces[0].chunk]
            if not self._admit_needed(needed, now):
                return BlendPlan(position, lacks_pages=True)
            if needed.allocation.phase is Phase.QUEUED:
                return BlendPlan(position)
            if needed.is_ready and not _is_whole(needed):
                return BlendPlan(position, missing=needed)
        for chunk in chunks.values():
            self._admit_if_cached(chunk, now)

        assert owner.prompt.blend is not None
        reused = []
        for piece in pieces:
            chunk = chunks[piece.chunk]
            if not _is_whole(chunk):
                end = piece.start
                break
            owner.allocation.use_chunk(piece.chunk, chunk.allocation)
            table, _ = chunk.allocation.tables.page_ids()
            offset = piece.start - owner.prompt.blend.chunks[piece.chunk].start
            reused.append(ReusedPiece(piece, table, offset))
        return BlendPlan(end, tuple(reused))

    def _admit_needed(self, chunk: Sequence, now: float) -> bool:
        """Try to give pages to a chunk at which its owner stands. Return False for lack of room."""
        if not _awaits_pages(chunk) or self._is_being_computed(chunk):
            return True
        assert chunk.owner is not None
        if self._admit(chunk, now) is not AdmitResult.NO_ROOM:
            return True
        self._suspend_chunks(chunk.owner, now)  # those that were taken ahead of need
        result = self._admit(chunk, now)
        if result is AdmitResult.NO_ROOM and self._cache.admitted_count == 1:
            # Only its owner holds pages, so none will come free. Unpacking a chunk on the device
            # takes more room than computing it again, which is all that `longest_sequence` leaves.
            result = self._admit(chunk, now, use_hit=False)
        return result is not AdmitResult.NO_ROOM

    def _admit_if_cached(self, chunk: Sequence, now: float) -> None:
        """Take a chunk ahead of need, so that its load overlaps others and it joins their span."""
        if _awaits_pages(chunk):
            hit = self._cache.lookup(chunk.allocation, now)
            if hit.kv_reused == chunk.length - 1:
                self._admit(chunk, now)

    def _admit(self, chunk: Sequence, now: float, use_hit: bool = True) -> AdmitResult:
        assert chunk.owner is not None and chunk.owner.slot is not None
        chunk.slot = chunk.owner.slot  # no model that blends keeps any state in it
        hit = self._cache.lookup(chunk.allocation, now)
        if not use_hit:
            hit = Hit.miss(instead_of=hit)
        return self._cache.admit(chunk.allocation, hit, chunk.slot, self._step_tokens, now)

    def _is_being_computed(self, chunk: Sequence) -> bool:
        """Whether another sequence is computing the same chunk, so that waiting makes it a hit."""
        return any(
            other.is_ready
            and other.prompt.cacheable
            and not _is_whole(other)
            and other.allocation.node is chunk.allocation.node
            for owner in self._owners
            for other in owner.chunks.values()
        )

    def _suspend_chunks(self, owner: Sequence, now: float) -> None:
        for chunk in owner.chunks.values():
            self._cache.suspend(chunk.allocation, now)


def _reach(owner: Sequence, budget: int) -> tuple[int, list[Piece]]:
    """Return how far a budget takes a sequence, and the pieces on the way."""
    assert owner.prompt.blend is not None
    position = owner.allocation.position
    end = position
    pieces: list[Piece] = []
    for piece in owner.prompt.blend.pieces_after(position):
        work = work_of(piece.end - end, [piece])
        if work > budget and piece.start > position:
            return min(piece.start, end + max(0, budget)), pieces
        pieces.append(piece)
        budget -= work
        end = piece.end
    return min(owner.length, end + max(0, budget)), pieces


def _chunk_of(owner: Sequence, index: int, cache: CacheManager, now: float) -> Sequence:
    """Return the sequence for one of a prompt's chunks, which is made at the first call."""
    if index not in owner.chunks:
        assert owner.prompt.blend is not None
        positions = owner.prompt.blend.chunks[index]
        # The cache never restores a prompt's last token, so add one that is never computed.
        ids = np.append(owner.model_tokens(positions.start, positions.stop), np.int32(0))
        prompt = Prompt(
            ids,
            salt=owner.prompt.salt + _CHUNK_SALT,
            tenant=owner.prompt.tenant,
            cacheable=owner.prompt.cacheable,
            is_chunk=True,
        )
        tokens = TokenBuffer(ids)
        owner.chunks[index] = Sequence(
            id=owner.id,
            prompt=prompt,
            tokens=tokens,
            allocation=cache.arrive(prompt, tokens, now),
            max_length=len(ids),
            is_idle_work=False,
            arrived_at=now,
            queue_time=now,
            owner=owner,
        )
    return owner.chunks[index]


def _is_whole(chunk: Sequence) -> bool:
    """Whether all of a chunk's KV is on the device."""
    return chunk.is_ready and chunk.uncomputed == 1


def _awaits_pages(chunk: Sequence) -> bool:
    allocation = chunk.allocation
    return allocation.phase is Phase.QUEUED and not allocation.awaits_remote_lookup
