"""A worker process: compiles one grammar, and is then forked for each reply that follows it."""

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
_STACK = 64 << 20  # bytes for compiling, which recurses once for each reference that it follows

# Limits on CPU seconds. They grow in proportion for a vocabulary above _USUAL_VOCABULARY.
_SECONDS = 0.75  # for one mask, and for compiling a short grammar
_SECONDS_PER_CHARACTER = 15e-6  # more for compiling: 200 tools take a fifth of this
_MOST_SECONDS = 10.0
_USUAL_VOCABULARY = 1 << 16

# Ordinary work has the server's priority, since a reply waits for it. Costly work must leave the
# cores to the model.
_QUICK_COMPILE = 0.05  # seconds
_QUICK_MASK = 0.005
_MOST_EXCESS = 0.25  # seconds by which the latest masks may exceed _QUICK_MASK between them
_NICE_COMPILE = 5
_NICE_MASKS = 15

_LIMITS = LLParserLimits(
    max_grammar_size=60_000,  # llguidance numbers its symbols in 16 bits
    initial_lexer_fuel=20_000_000,  # the default is too little for 200 tools in XML
    verbose_errors=False,
)
_LONGEST_ERROR = 300

FORK = "fork"  # a call to the process itself, and not to its `Matcher`


class GrammarError(Exception):
    """llguidance has refused the grammar, or given up on it. The argument says why."""


def serve(connection: Connection, table: LLTokenizer) -> None:
    """Answer each call to a method of `Matcher` with its result, or with a GrammarError."""
    _confine()
    matcher = Matcher(table)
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
    """Copy this process, caps and all. Return the connection that each of the two is to serve.

    The copy's parent exits at once, which makes the copy a child of the supervisor.
    """
    with socket.socket(fileno=os.dup(connection.fileno())) as channel:
        _, (descriptor,), _, _ = socket.recv_fds(channel, 1, 1)
    copy = Connection(descriptor)
    if parent := os.fork():
        copy.close()
        os.waitpid(parent, 0)
        connection.send([])
        return connection
    if os.fork():
        os._exit(0)
    connection.close()
    copy.send(os.getpid())
    return copy


class Matcher:
    """Call `compile` once. A reply then calls `begin`, and the others as it goes on."""

    def __init__(self, table: LLTokenizer) -> None:
        self._table = table
        self._time_scale = max(1.0, table.vocab_size / _USUAL_VOCABULARY)
        self._excess = 0.0
        self._history: list[int] = []
        self._foresees = True

    def compile(self, grammar: str) -> list[bytes]:
        seconds = min(_MOST_SECONDS, _SECONDS + _SECONDS_PER_CHARACTER * len(grammar))
        threading.stack_size(_STACK)
        # A priority that has been lowered cannot be raised again. On Linux each thread has its
        # own, so compiling gets a thread that is not needed afterwards.
        with self._cpu_limit(seconds), ThreadPoolExecutor(1) as executor:
            thread_id = executor.submit(threading.get_native_id).result()
            compiled = executor.submit(self._compile, grammar)
            if wait([compiled], _QUICK_COMPILE).not_done and sys.platform == "linux":
                _lower_priority(thread_id, _NICE_COMPILE)
            self._unused = compiled.result()
        return []

    def begin(self, tokens: Sequence[int]) -> list[bytes]:
        """Follow a new reply, which has these tokens already. Return the next mask."""
        self._restart(tokens)
        return [self._mask()]

    def advance(self, tokens: Sequence[int]) -> list[bytes]:
        """Move past the tokens, and return the next mask."""
        self._consume(tokens)
        return [self._mask()]

    def foresee(self, tokens: Sequence[int], drafts: Sequence[int]) -> list[bytes]:
        """Move past the tokens. Return the mask after each draft, as far as they are allowed."""
        self._consume(tokens)
        masks: list[bytes] = []
        try:
            for draft in drafts if self._foresees else ():
                with self._cpu_limit(_SECONDS):
                    if draft in self._table.eos_tokens:
                        break
                    if not self._current.try_consume_tokens([draft]):
                        break
                masks.append(self._mask())
            if masks:
                self._current.rollback(len(masks))
            _check(self._current)
        except GrammarError:
            # Some grammars cannot be rolled back, and a draft may lead where the reply never goes.
            self._foresees = False
            self._restart(self._history)
            return []
        return masks

    def _compile(self, grammar: str) -> LLMatcher:
        matcher = LLMatcher(self._table, grammar, log_level=0, limits=_LIMITS)
        matcher.compute_bitmask()  # some faults show only now
        _check(matcher)
        return matcher

    def _restart(self, tokens: Sequence[int]) -> None:
        self._current = self._unused.deep_copy()
        self._history = []
        self._consume(tokens)

    def _consume(self, tokens: Sequence[int]) -> None:
        for token in tokens:
            with self._cpu_limit(_SECONDS):
                self._current.consume_token(token)
            _check(self._current)
            self._history.append(token)

    def _mask(self) -> bytes:
        started = time.process_time()
        with self._cpu_limit(_SECONDS):
            mask = self._current.compute_bitmask()
        _check(self._current)
        self._excess = max(0.0, self._excess + time.process_time() - started - _QUICK_MASK)
        if self._excess > _MOST_EXCESS:
            _lower_priority(os.getpid(), _NICE_MASKS)
        return mask

    @contextmanager
    def _cpu_limit(self, seconds: float) -> Iterator[None]:
        """Past the limit, the kernel ends this process with SIGPROF, whatever code it is in."""
        signal.setitimer(signal.ITIMER_PROF, seconds * self._time_scale)
        try:
            yield
        finally:
            signal.setitimer(signal.ITIMER_PROF, 0)


def _check(matcher: LLMatcher) -> None:
    if matcher.is_error():
        # After the cause comes an excerpt of the grammar, which the client never saw.
        lines = matcher.get_error().partition("<backtrace>")[0].splitlines()
        cause = " ".join(line.strip() for line in lines if " | " not in line[:12])
        raise GrammarError(cause.replace("<non-verbose/>", "").strip()[:_LONGEST_ERROR])


def _confine() -> None:
    # The server may have blocked or ignored the signal, and a child inherits that.
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGPROF])
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    most = psutil.Process().memory_info().vms + _STACK + MAX_MEMORY
    with suppress(ValueError):  # a lower limit is in force already
        resource.setrlimit(resource.RLIMIT_AS, (most, most))
    with suppress(OSError):  # if the machine runs out of memory, Linux then takes a worker first
        Path("/proc/self/oom_score_adj").write_text("1000")


def _lower_priority(task: int, niceness: int) -> None:
    with suppress(OSError):  # it is lower already
        os.setpriority(os.PRIO_PROCESS, task, niceness)
