"""The most that traces may hold. docs/simulate.md lists these beside what real traces bring.

A few bytes of a trace can stand for any amount of text, tokens or time, so each has a limit. Those
on the fields of a recording are in `warmturn.telemetry.trace_format`.
"""

from dataclasses import dataclass

from warmturn.settings import format_size

LAYERS = 4  # of archive and compression around a file
OBJECT_BYTES = 128 * 2**20  # one JSON object
SPACE_BYTES = 8 * 2**20  # the white space between two
HELD_ZIP_BYTES = 256 * 2**20  # a zip that must be read into memory, since it cannot be sought in
TAR_HEADER_BYTES = 2**20  # a member's name and attributes

PROMPT_TOKENS = 2**24
REPLY_TOKENS = 2**20
PREFILL_STEPS = 2**20  # for one recorded prompt, at the recorded server's tokens a step
BLOCK_TOKENS = 2**16
AGENT_DEPTH = 32  # sub-agents inside sub-agents
RECORDED_TOKENS = 2**31 - 1  # different ones in a file, each of which gets an int32
DEVICE_PAGES = 2**25  # of one simulated worker, which takes 24 bytes for each

# For all the files of one command.
UNPACKED_BYTES = 8 * 2**30
MEMBERS = 100_000
REQUESTS = 2_000_000
BLOCKS = 2**30


class LimitError(Exception):
    """Input is past a limit. Whoever knows the file and the line turns it into a ConfigError."""


@dataclass
class Allowance:
    """What is left of one limit."""

    left: int
    refusal: str

    def check(self, amount: int) -> None:
        if amount > self.left:
            raise LimitError(self.refusal)

    def take(self, amount: int) -> None:
        self.check(amount)
        self.left -= amount


class Allowances:
    """The limits that the files of one command share."""

    def __init__(self) -> None:
        def allowance(most: int, what: str) -> Allowance:
            return Allowance(most, f"the traces hold more than {what}: replay a part of them")

        self.unpacked = allowance(UNPACKED_BYTES, f"{format_size(UNPACKED_BYTES)} when unpacked")
        self.members = allowance(MEMBERS, f"{MEMBERS:,} archive members")
        self.requests = allowance(REQUESTS, f"{REQUESTS:,} requests")
        self.blocks = allowance(BLOCKS, f"{BLOCKS:,} block ids")
