"""A worker process: it compiles one grammar, and is then forked for each reply that follows it."""

import os
import resource
import signal
import socket
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection
from pathlib import Path

import psutil
from llguidance import LLMatcher, LLParserLimits, LLTokenizer

MAX_MEMORY = 512 << 20  # bytes, beyond what a worker begins with
_STACK_BYTES = 64 << 20  # for compiling, which recurses once for each reference that it follows

# The limits on CPU time. They grow in proportion for a vocabulary larger than _USUAL_VOCABULARY.
_BASE_SECONDS = 0.75  # for one token or mask, and for compiling a short grammar
_COMPILE_SECONDS_PER_CHARACTER = 15e-6  # a grammar of 200 tools takes a fifth of this
_MAX_COMPILE_SECONDS = 10.0
_USUAL_VOCABULARY = 1 << 16

# Ordinary work has the server's priority, since a reply waits for it. Work that is slower than this
# gets a lower priority, so that it leaves the cores to the model.
_QUICK_COMPILE_SECONDS = 0.05
_QUICK_MASK_SECONDS = 0.005
_MAX_EXCESS_SECONDS = 0.25  # by which recent masks together may exceed the time for quick ones
_SLOW_COMPILE_NICENESS = 5
_SLOW_MASKS_NICENESS = 15

_PARSER_LIMITS = LLParserLimits(
    max_grammar_size=60_000,  # llguidance numbers its symbols in 16 bits
    initial_lexer_fuel=20_000_000,  # the default is too little for 200 tools in XML
    verbose_errors=False,
)
_MAX_ERROR_CHARACTERS = 300
_EXCERPT_MARGIN = 12  # in an error, a line of the grammar has " | " within this many characters

FORK = "fork"  # the one request that is for the process itself, and not a method of its `Matcher`


class GrammarError(Exception):
    """llguidance has refused the grammar, or given up on it. The argument says why."""


def serve(connection: Connection, tokenizer: LLTokenizer) -> None:
    """Answer each call to a method of `Matcher` with its result, or with a GrammarError."""
    _limit_resources()
    matcher = Matcher(tokenizer)
    with suppress(EOFError, OSError):
        while True:
            method, arguments = connection.recv()
            if method == FORK:
                connection = _fork(connection)
                continue
            try:
                answer = getattr(matcher, method)(*arguments)
            except GrammarError as error:
                answer = error
            connection.send(answer)


def _fork(connection: Connection) -> Connection:
    """Copy this process, with its limits. In each of the two, return the connection to serve.

    It forks twice, and the process in the middle exits at once. That leaves the copy an orphan, so
    it becomes a child of the supervisor.
    """
    with socket.socket(fileno=os.dup(connection.fileno())) as channel:
        _, (descriptor,), _, _ = socket.recv_fds(channel, bufsize=1, maxfds=1)
    copy_connection = Connection(descriptor)
    if middle_pid := os.fork():  # this is the original
        copy_connection.close()
        os.waitpid(middle_pid, 0)
        connection.send([])
        return connection
    if os.fork():  # this is the process in the middle
        os._exit(0)
    connection.close()
    copy_connection.send(os.getpid())
    return copy_connection


class Matcher:
    """Owns one compiled grammar, and one reply's position in it.

    Call `compile` once. A reply then calls `begin`, and `advance` or `prepare_drafts` as it goes
    on. Each of these returns a list of masks, so that all the answers to the server have one type.
    """

    def __init__(self, tokenizer: LLTokenizer) -> None:
        self._tokenizer = tokenizer
        self._time_scale = max(1.0, tokenizer.vocab_size / _USUAL_VOCABULARY)
        self._excess_seconds = 0.0
        self._reply_tokens: list[int] = []
        self._follows_drafts = True

    def compile(self, grammar: str) -> list[bytes]:
        """Compile the grammar, and return no masks."""
        seconds = _BASE_SECONDS + _COMPILE_SECONDS_PER_CHARACTER * len(grammar)
        threading.stack_size(_STACK_BYTES)
        # A priority that has been lowered cannot be raised again. On Linux each thread has its
        # own, so compiling gets a thread that is not needed afterwards.
        with self._cpu_limit(min(seconds, _MAX_COMPILE_SECONDS)), ThreadPoolExecutor(1) as executor:
            thread_id = executor.submit(threading.get_native_id).result()
            compiled = executor.submit(self._compile, grammar)
            if wait([compiled], _QUICK_COMPILE_SECONDS).not_done and sys.platform == "linux":
                _lower_priority(thread_id, _SLOW_COMPILE_NICENESS)
            self._initial = compiled.result()
        return []

    def begin(self, tokens: Sequence[int]) -> list[bytes]:
        """Start on a reply that has these tokens already, and return the next mask."""
        self._restart(tokens)
        return [self._mask()]

    def advance(self, tokens: Sequence[int]) -> list[bytes]:
        """Move past the tokens, and return the next mask."""
        self._consume(tokens)
        return [self._mask()]

    def prepare_drafts(self, tokens: Sequence[int], drafts: Sequence[int]) -> list[bytes]:
        """Move past the tokens. Return the mask after each draft, as far as they are allowed."""
        self._consume(tokens)
        if not self._follows_drafts:
            return []
        masks: list[bytes] = []
        try:
            for draft in drafts:
                if draft in self._tokenizer.eos_tokens or not self._try_consume(draft):
                    break
                masks.append(self._mask())
            if masks:
                self._current.rollback(len(masks))
            _raise_if_failed(self._current)
        except GrammarError:
            # Some grammars cannot be rolled back, and a draft may lead to a fault that the reply
            # itself would never reach. So the reply goes on, and its drafts are no longer followed.
            self._follows_drafts = False
            self._restart(self._reply_tokens)
            return []
        return masks

    def _compile(self, grammar: str) -> LLMatcher:
        matcher = LLMatcher(self._tokenizer, grammar, log_level=0, limits=_PARSER_LIMITS)
        matcher.compute_bitmask()  # some faults show only at the first mask
        _raise_if_failed(matcher)
        return matcher

    def _restart(self, tokens: Sequence[int]) -> None:
        self._current = self._initial.deep_copy()
        self._reply_tokens = []
        self._consume(tokens)

    def _consume(self, tokens: Sequence[int]) -> None:
        for token in tokens:
            with self._cpu_limit(_BASE_SECONDS):
                self._current.consume_token(token)
            _raise_if_failed(self._current)
            self._reply_tokens.append(token)

    def _try_consume(self, draft: int) -> bool:
        """Move past a draft token if the grammar allows it, and return whether it does."""
        with self._cpu_limit(_BASE_SECONDS):
            return bool(self._current.try_consume_tokens([draft]))

    def _mask(self) -> bytes:
        started = time.process_time()
        with self._cpu_limit(_BASE_SECONDS):
            mask = self._current.compute_bitmask()
        _raise_if_failed(self._current)
        seconds = time.process_time() - started
        self._excess_seconds = max(0.0, self._excess_seconds + seconds - _QUICK_MASK_SECONDS)
        if self._excess_seconds > _MAX_EXCESS_SECONDS:
            _lower_priority(os.getpid(), _SLOW_MASKS_NICENESS)
        return mask

    @contextmanager
    def _cpu_limit(self, seconds: float) -> Iterator[None]:
        """Limit a block's CPU time. Past it, SIGPROF ends this process, even in native code."""
        signal.setitimer(signal.ITIMER_PROF, seconds * self._time_scale)
        try:
            yield
        finally:
            signal.setitimer(signal.ITIMER_PROF, 0)


def _raise_if_failed(matcher: LLMatcher) -> None:
    if not matcher.is_error():
        return
    # The cause is followed by an excerpt of the grammar. The client never saw that, so it is cut.
    lines = matcher.get_error().partition("<backtrace>")[0].splitlines()
    cause = " ".join(line.strip() for line in lines if " | " not in line[:_EXCERPT_MARGIN])
    raise GrammarError(cause.replace("<non-verbose/>", "").strip()[:_MAX_ERROR_CHARACTERS])


def _limit_resources() -> None:
    """Limit this process's memory, and make sure that the limit on its CPU time can end it."""
    # The server may have blocked or ignored the signal, and a child inherits that.
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGPROF])
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    max_bytes = psutil.Process().memory_info().vms + _STACK_BYTES + MAX_MEMORY
    with suppress(ValueError):  # a lower limit is in force already
        resource.setrlimit(resource.RLIMIT_AS, (max_bytes, max_bytes))
    with suppress(OSError):  # if the machine runs out of memory, Linux then kills a worker first
        Path("/proc/self/oom_score_adj").write_text("1000")


def _lower_priority(process_or_thread_id: int, niceness: int) -> None:
    with suppress(OSError):  # the priority is lower already
        os.setpriority(os.PRIO_PROCESS, process_or_thread_id, niceness)
