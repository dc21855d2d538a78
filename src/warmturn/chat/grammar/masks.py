"""Turns grammars into token masks for one vocabulary. llguidance runs in worker processes."""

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

from warmturn.chat.grammar.matching.matcher import GrammarError
from warmturn.chat.grammar.matching.templates import Templates
from warmturn.chat.grammar.matching.vocabulary import Vocabulary
from warmturn.chat.grammar.matching.workers import CheckWanted, Worker, WorkerLostError, Workers
from warmturn.chat.tokens.tokenizer import Tokenizer
from warmturn.core.request import Constraint
from warmturn.errors import RequestError

_MOST_LOSSES = 3  # of one reply's workers, after which it fails

_Result = TypeVar("_Result")


class Compiler:
    """Any thread may call this. `markers` are the special tokens that a grammar can spell."""

    def __init__(
        self, tokenizer: Tokenizer, size: int, ends: frozenset[int], markers: Collection[int]
    ) -> None:
        self._ends = ends
        self._workers = Workers(partial(_vocabulary, tokenizer, size, ends, markers))
        self._templates = Templates(self._workers)

    def compile(
        self, grammar: str, param: str, tenant: str = "", check_wanted: CheckWanted = lambda: None
    ) -> Callable[[], Constraint]:
        """Raise RequestError, or return what makes a constraint for each reply."""
        if not self._ends:
            raise RequestError("this model has no end token, so it cannot follow a grammar", param)
        try:
            digest = hashlib.sha256(grammar.encode()).digest()
        except UnicodeEncodeError:
            raise RequestError("a schema or a name has a lone surrogate", param) from None
        # Tenants share no workers: a quick answer would tell one what another has sent.
        source = _Grammar(grammar, param, key=(tenant, digest))
        _Session(self._templates, source, check_wanted).compile()
        return partial(_Masks, self._templates, source)

    def close(self) -> None:
        self._workers.close()
        self._templates.close()


class _Grammar(NamedTuple):
    text: str
    param: str  # the request's field that it came from
    key: tuple[str, bytes]


class _Session:
    """One reply's use of a worker. If that is lost, a new one is brought to the same place."""

    def __init__(self, templates: Templates, grammar: _Grammar, check_wanted: CheckWanted) -> None:
        self._templates, self._grammar, self._check_wanted = templates, grammar, check_wanted
        self.tokens: list[int] = []  # the reply so far
        self._worker: Worker | None = None
        self._told = 0  # how many of the tokens the worker has
        self._losses = 0
        self._foresees = True

    def compile(self) -> None:
        key, text = self._grammar.key, self._grammar.text
        self._retry(lambda: self._templates.compile(key, text, self._check_wanted))

    def mask(self) -> bytes:
        """The mask after `tokens`."""
        return self._retry(lambda: self._call("advance") if self._worker else self._begin())[0]

    def foresee(self, drafts: Sequence[int]) -> list[bytes]:
        """The mask after each of the first few drafts."""
        if self._worker and self._foresees:
            try:
                return self._call("foresee", drafts)
            except (GrammarError, WorkerLostError):
                self._foresees = False  # a draft may be to blame, so the reply goes on
        return []

    def close(self) -> None:
        if self._worker:
            self._worker.close()
            self._worker = None

    def _retry(self, attempt: Callable[[], _Result]) -> _Result:
        while True:
            try:
                return attempt()
            except GrammarError as error:
                message = f"the schema cannot be enforced: {error}"
                raise RequestError(message, self._grammar.param) from None
            except WorkerLostError:
                self._losses += 1
                if self._losses >= _MOST_LOSSES:
                    raise

    def _begin(self) -> list[bytes]:
        key, text = self._grammar.key, self._grammar.text
        self._worker = self._templates.fork(key, text, self._check_wanted)
        self._told = 0
        return self._call("begin")

    def _call(self, method: str, *arguments: object) -> list[bytes]:
        assert self._worker
        worker, self._worker = self._worker, None  # a call that raises has closed it
        masks = worker.call(self._check_wanted, method, self.tokens[self._told :], *arguments)
        self._worker, self._told = worker, len(self.tokens)
        return masks


class _Next(NamedTuple):
    """A token, and the mask after it."""

    token: int
    mask: Future[bytes]


# For a reply's thread: a chosen token, or the drafts after the last one, or None at the end.
_Jobs = SimpleQueue[_Next | list[_Next] | None]


class _Masks:
    """A `Constraint`. It only queues jobs, for a thread of its own that talks to the worker."""

    def __init__(self, templates: Templates, grammar: _Grammar) -> None:
        self._jobs: _Jobs = SimpleQueue()
        self._mask: Future[bytes] = Future()
        self._drafts: deque[_Next] = deque()
        closed = Event()
        # The thread has no reference to this object, so dropping it is as good as closing it.
        self._close = weakref.finalize(self, _stop, self._jobs, closed)
        session = _Session(templates, grammar, partial(_check_open, closed))
        arguments = (session, self._mask, self._jobs, closed)
        Thread(target=_follow, args=arguments, name="warmturn-masks", daemon=True).start()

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
            chosen = _Next(token, Future())
        self._mask = chosen.mask
        self._jobs.put(chosen)

    def foresee(self, drafts: Sequence[int]) -> None:
        self._drafts = deque(_Next(token, Future()) for token in drafts)
        self._jobs.put(list(self._drafts))

    def close(self) -> None:
        self._close()


def _follow(session: _Session, first: Future[bytes], jobs: _Jobs, closed: Event) -> None:
    """A reply's thread."""
    _fill(first, session)
    while (job := jobs.get()) is not None and not closed.is_set():
        if isinstance(job, _Next):
            session.tokens.append(job.token)
            if not job.mask.done():  # it is, if the token was a draft
                _fill(job.mask, session)
            continue
        with suppress(Exception):  # the masks are then computed one by one, which shows the error
            for draft, mask in zip(job, session.foresee([d.token for d in job]), strict=False):
                draft.mask.set_result(mask)
    session.close()


def _fill(future: Future[bytes], session: _Session) -> None:
    try:
        mask = session.mask()
    except Exception as error:
        future.set_exception(error)
    else:
        future.set_result(mask)


def _check_open(closed: Event) -> None:
    if closed.is_set():
        raise CancelledError


def _stop(jobs: _Jobs, closed: Event) -> None:
    closed.set()
    jobs.put(None)


def _vocabulary(
    tokenizer: Tokenizer, size: int, ends: frozenset[int], markers: Collection[int]
) -> Vocabulary:
    """Markers count as plain text, so one grammar serves whether a marker is one token or more."""
    added = tokenizer.stock.added_tokens_decoder.items()
    hidden = {i for i, token in added if token.special and i not in markers} | ends
    spelled = {i: tokenizer.token_bytes(i) for i in range(size) if i not in hidden}
    plain = {i: text for i, text in spelled.items() if text}
    return Vocabulary(size, ends, plain, tokenizer.stock.backend_tokenizer.to_str())
