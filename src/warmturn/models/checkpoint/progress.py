"""Shows how far a load has come, if warmturn's log is on: as a bar, or else as occasional lines."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from threading import Event, Thread

from rich.console import Console
from rich.progress import BarColumn, DownloadColumn, Progress, TextColumn, TimeElapsedColumn

from warmturn.settings import format_size

log = logging.getLogger(__name__)

# The seconds between two updates. Work that takes less than that shows nothing.
_BAR_INTERVAL = 0.2
_LINE_INTERVAL = 10.0


@contextmanager
def progress(title: str, total: int, done: Callable[[], int]) -> Iterator[None]:
    """Show work on `total` bytes until the block ends. Another thread asks how many are `done`."""
    ended = Event()

    def show() -> None:
        console = Console(stderr=True)
        if not (console.is_terminal and log.isEnabledFor(logging.INFO)):
            while not ended.wait(_LINE_INTERVAL):
                sizes = format_size(min(done(), total)), format_size(total)
                log.info("%s: %s of %s", title.lower(), *sizes)
        elif not ended.wait(_BAR_INTERVAL):
            columns = TextColumn(title), BarColumn(), DownloadColumn(True), TimeElapsedColumn()
            with Progress(*columns, console=console, transient=True, redirect_stdout=False) as bar:
                task = bar.add_task(title, total=total, completed=min(done(), total))
                while not ended.wait(_BAR_INTERVAL):
                    bar.update(task, completed=min(done(), total))

    thread = Thread(target=show, name="warmturn-progress", daemon=True)
    thread.start()
    try:
        yield
    finally:
        ended.set()
        thread.join()
