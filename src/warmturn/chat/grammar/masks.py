"""Turns grammars into token masks for one vocabulary, without ever blocking the engine.

llguidance computes the masks in worker processes. Each reply has a thread that talks to its worker,
and the engine only queues jobs for that thread.
"""

import hashlib
import weakref
from collections import deque
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import CancelledError, Future
from contextlib import suppress
from functools import partial
from queue import SimpleQueue
from threading import Event, Thread
from typing import NamedTuple, TypeVar

from warmturn.chat.grammar.matching.compile_cache import CompileCache
from warmturn.chat.grammar.matching.matcher import GrammarError
from warmturn.chat.grammar.matching.vocabulary import Vocabulary
from warmturn.chat.grammar.matching.workers import CheckWanted, Worker, WorkerLostError, Workers
from warmturn.chat.tokens.tokenizer import Tokenizer
from warmturn.core.request import Constraint
from warmturn.errors import RequestError

_MAX_LOST_WORKERS = 3  # a reply fails once it has lost this many

_Result = TypeVar("_Result")


class Compiler:
    """Owns one model's worker processes and its compiled grammars. Any thread may call it."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        vocab_size: int,
        end_tokens: frozenset[int],
        markers: Collection[int],
    ) -> None:
        """`markers` are the special tokens that a grammar can spell."""
        self._end_tokens = end_tokens
        self._workers = Workers(partial(_vocabulary, tokenizer, vocab_size, end_tokens, markers))
        self._cache = CompileCache(self._workers)

    def compile(
        self, grammar: str, param: str, tenant: str = "", check_wanted: CheckWanted = lambda: None
    ) -> Callable[[], Constraint]:
        """Compile a grammar, and return a function that makes a constraint for one reply.

        If the grammar cannot be enforced, raise a RequestError about the request's field `param`.
        """
        if not self._end_tokens:
            raise RequestError("this model has no end token, so it cannot follow a grammar", param)
        try:
            digest = hashlib.sha256(grammar.encode()).digest()
        except UnicodeEncodeError:
            raise RequestError("a schema or a name has a lone surrogate", param) from None
        # Tenants share no compiled grammars: a quick answer would tell one what another has sent.
        keyed = _Grammar(grammar, param, key=(tenant, digest))
        _RemoteMatcher(self._cache, keyed, check_wanted).compile()
        return partial(_GrammarConstraint, self._cache, keyed)

    def close(self) -> None:
        """End all the worker processes."""
        self._workers.close()
        self._cache.close()


class _Grammar(NamedTuple):
    text: str
    param: str  # the request's field that it came from
    key: tuple[str, bytes]  # the tenant, and the text's digest


class _RemoteMatcher:
    """Follows one reply through a grammar, by blocking calls to the `Matcher` in a worker.

    It owns that worker, and the reply's tokens. If the worker is lost, a new one is given all the
    tokens again.
    """

    def __init__(self, cache: CompileCache, grammar: _Grammar, check_wanted: CheckWanted) -> None:
        self._cache = cache
        self._grammar = grammar
        self._check_wanted = check_wanted
        self._tokens: list[int] = []
        self._worker: Worker | None = None
        self._tokens_sent = 0  # how many of the tokens the worker has
        self._lost_workers = 0
        self._follows_drafts = True

    def compile(self) -> None:
        grammar = self._grammar
        self._retry(lambda: self._cache.compile(grammar.key, grammar.text, self._check_wanted))

    def append(self, token: int) -> None:
        """Add a token to the reply. It is sent to the worker with the next call."""
        self._tokens.append(token)

    def mask(self) -> bytes:
        """Return the mask for the reply's next token."""
        return self._retry(self._next_mask)

    def masks_after(self, drafts: Sequence[int]) -> list[bytes]:
        """Return the mask after each draft token, for as many of them as can be followed."""
        if self._worker and self._follows_drafts:
            try:
                return self._call("prepare_drafts", drafts)
            except (GrammarError, WorkerLostError):
                # A draft may have caused this, so the reply goes on without masks for its drafts.
                self._follows_drafts = False
        return []

    def close(self) -> None:
        if self._worker:
            self._worker.close()
            self._worker = None

    def _retry(self, attempt: Callable[[], _Result]) -> _Result:
        """Return the attempt's result, and try it again if its worker is lost."""
        while True:
            try:
                return attempt()
            except GrammarError as error:
                message = f"the schema cannot be enforced: {error}"
                raise RequestError(message, self._grammar.param) from None
            except WorkerLostError:
                self._lost_workers += 1
                if self._lost_workers >= _MAX_LOST_WORKERS:
                    raise

    def _next_mask(self) -> bytes:
        if self._worker:
            return self._call("advance")[0]
        self._worker = self._cache.fork(self._grammar.key, self._grammar.text, self._check_wanted)
        self._tokens_sent = 0
        return self._call("begin")[0]

    def _call(self, method: str, *arguments: object) -> list[bytes]:
        """Call a method of the worker's `Matcher`, with the tokens that it lacks as well."""
        worker = self._worker
        assert worker
        self._worker = None  # a call that raises has closed the worker, so it must be forgotten
        new_tokens = self._tokens[self._tokens_sent :]
        masks = worker.call(self._check_wanted, method, new_tokens, *arguments)
        self._worker = worker
        self._tokens_sent = len(self._tokens)
        return masks


class _TokenMask(NamedTuple):
    """A token, and the mask for the token after it."""

    token: int
    mask: Future[bytes]


# A job for a reply's thread is a chosen token, or a list of the drafts after the last chosen token.
# None tells the thread to end.
_Jobs = SimpleQueue[_TokenMask | list[_TokenMask] | None]


class _GrammarConstraint:
    """One reply's `Constraint`. It owns the thread that computes the masks, and their futures."""

    def __init__(self, cache: CompileCache, grammar: _Grammar) -> None:
        self._jobs: _Jobs = SimpleQueue()
        self._mask: Future[bytes] = Future()
        self._drafts: deque[_TokenMask] = deque()
        closed = Event()
        # The thread has no reference to this object, so dropping the object closes it too.
        self._close = weakref.finalize(self, _stop_thread, self._jobs, closed)
        matcher = _RemoteMatcher(cache, grammar, partial(_check_open, closed))
        arguments = (matcher, self._mask, self._jobs, closed)
        Thread(target=_run_jobs, args=arguments, name="warmturn-masks", daemon=True).start()

    def ready(self) -> bool:
        return self._mask.done()

    def when_ready(self, call: Callable[[], object]) -> None:
        self._mask.add_done_callback(lambda _: call())

    def mask(self) -> bytes:
        return self._mask.result()

    def accept(self, token: int) -> None:
        if self._drafts and self._drafts[0].token == token:
            chosen = self._drafts.popleft()
        else:
            self._drafts.clear()
            chosen = _TokenMask(token, Future())
        self._mask = chosen.mask
        self._jobs.put(chosen)

    def prepare_drafts(self, drafts: Sequence[int]) -> None:
        self._drafts = deque(_TokenMask(token, Future()) for token in drafts)
        self._jobs.put(list(self._drafts))

    def close(self) -> None:
        self._close()


def _run_jobs(
    matcher: _RemoteMatcher, first_mask: Future[bytes], jobs: _Jobs, closed: Event
) -> None:
    """Compute one reply's masks, on its own thread, until the reply is closed."""
    _compute_mask(matcher, first_mask)
    while (job := jobs.get()) is not None and not closed.is_set():
        if isinstance(job, _TokenMask):
            matcher.append(job.token)
            if not job.mask.done():  # a token that was a draft may have its mask already
                _compute_mask(matcher, job.mask)
        else:
            _compute_draft_masks(matcher, job)
    matcher.close()


def _compute_mask(matcher: _RemoteMatcher, future: Future[bytes]) -> None:
    try:
        mask = matcher.mask()
    except Exception as error:
        future.set_exception(error)
    else:
        future.set_result(mask)


def _compute_draft_masks(matcher: _RemoteMatcher, drafts: list[_TokenMask]) -> None:
    # After an error, each mask is computed when its token is chosen. A real fault shows then.
    with suppress(Exception):
        masks = matcher.masks_after([draft.token for draft in drafts])
        for draft, mask in zip(drafts, masks, strict=False):
            draft.mask.set_result(mask)


def _check_open(closed: Event) -> None:
    if closed.is_set():
        raise CancelledError


def _stop_thread(jobs: _Jobs, closed: Event) -> None:
    closed.set()
    jobs.put(None)


def _vocabulary(
    tokenizer: Tokenizer, size: int, end_tokens: frozenset[int], markers: Collection[int]
) -> Vocabulary:
    """Return the tokenizer's vocabulary, in which the `markers` count as plain text.

    One grammar thus serves whether the model writes a marker as one token or as several.
    """
    added = tokenizer.hf_tokenizer.added_tokens_decoder
    special = {token_id for token_id, token in added.items() if token.special}
    excluded = special.difference(markers) | end_tokens
    token_bytes = {}
    for token_id in range(size):
        if token_id not in excluded and (spelling := tokenizer.token_bytes(token_id)):
            token_bytes[token_id] = spelling
    tokenizer_json = tokenizer.hf_tokenizer.backend_tokenizer.to_str()
    return Vocabulary(size, end_tokens, token_bytes, tokenizer_json)
