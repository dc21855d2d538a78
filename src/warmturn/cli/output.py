"""Tables and progress, as every command shows them."""

import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager

import rich.box
from rich.console import Console
from rich.markup import escape
from rich.progress import Progress
from rich.table import Table

_LOG_EVERY = 10.0  # seconds between lines of progress, where there is no terminal for a bar


def plain_console() -> Console:
    return Console(markup=False, highlight=False, emoji=False)


def table(head: Sequence[str], rows: Iterable[Sequence[str]]) -> Table:
    made = Table(box=rich.box.SIMPLE_HEAD, show_edge=False, collapse_padding=True)
    for number, name in enumerate(head):
        made.add_column(name, justify="right" if number else "left", overflow="fold")
    for row in rows:
        made.add_row(*row)
    return made


@contextmanager
def progress(title: str, total: int | None) -> Iterator[Callable[[], None]]:
    """Yields what to call for each piece of work."""
    console = Console(stderr=True, highlight=False)
    if console.is_terminal:
        with Progress(console=console, transient=True) as bar:
            task = bar.add_task(escape(title), total=total)
            yield lambda: bar.advance(task)
        return
    done, shown = 0, time.monotonic()

    def advance() -> None:
        nonlocal done, shown
        done += 1
        if time.monotonic() - shown > _LOG_EVERY:
            shown = time.monotonic()
            console.out(f"{title}: {done:,}" + (f" of {total:,}" if total else " files"))

    yield advance
