"""The command lines and the printed tables of the benchmarks."""

import argparse
from collections.abc import Iterable, Sequence


def argument_parser(docstring: str | None) -> argparse.ArgumentParser:
    """Return a parser whose help is a module's docstring, with its line breaks kept."""
    return argparse.ArgumentParser(
        description=docstring, formatter_class=argparse.RawDescriptionHelpFormatter
    )


def count(text: str) -> int:
    """Parse the value of a flag that counts something."""
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a whole number from 1, not {text!r}")
    return int(text)


def table_row(cells: Iterable[object]) -> str:
    return "| " + " | ".join(map(str, cells)) + " |"


def table_head(titles: Sequence[object]) -> str:
    """Return the first two lines of a Markdown table."""
    return table_row(titles) + "\n" + "|---" * len(titles) + "|"
