"""The server's log. A thread writes it, so that a paused terminal does not pause the engine."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from logging.handlers import QueueHandler, QueueListener
from queue import Queue

_BACKLOG = 10_000  # lines. Past it, new ones are dropped


@contextmanager
def logging_in_background() -> Iterator[None]:
    lines: Queue[logging.LogRecord] = Queue()
    writer, handler = QueueListener(lines, logging.StreamHandler()), QueueHandler(lines)
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s", "%X"))
    handler.addFilter(lambda record: lines.qsize() < _BACKLOG)
    logging.getLogger().addHandler(handler)
    logging.getLogger("warmturn").setLevel(logging.INFO)
    writer.start()
    try:
        yield
    finally:
        logging.getLogger().removeHandler(handler)
        writer.stop()
