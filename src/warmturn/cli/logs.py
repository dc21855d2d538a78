"""The server's log. A thread writes it, so that a paused terminal does not pause the engine."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from logging.handlers import QueueHandler, QueueListener
from queue import Queue

_MAX_QUEUED_LINES = 10_000  # while this many wait to be written, new ones are dropped


@contextmanager
def logging_in_background(
    logger: str = "", line_format: str = "%(asctime)s %(levelname)s %(message)s"
) -> Iterator[None]:
    """Send a logger's records to stderr through a queue and a thread, until the block ends."""
    lines: Queue[logging.LogRecord] = Queue()
    writer = QueueListener(lines, logging.StreamHandler())
    handler = QueueHandler(lines)
    handler.setFormatter(logging.Formatter(line_format, "%X"))
    handler.addFilter(lambda record: lines.qsize() < _MAX_QUEUED_LINES)
    logging.getLogger(logger).addHandler(handler)
    logging.getLogger("warmturn").setLevel(logging.INFO)
    writer.start()
    try:
        yield
    finally:
        logging.getLogger(logger).removeHandler(handler)
        writer.stop()
