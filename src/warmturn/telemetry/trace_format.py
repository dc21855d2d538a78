"""The lines of a trace that `serve` records and `simulate` reads. See docs/simulate.md.

This is a stored format: a change to `Header` or `Entry` needs a new `VERSION`, unless it only adds
a field that has a default.
"""

from typing import Annotated

from msgspec import Meta, Struct, field

VERSION = 1
# In seconds. Unix times fit, and a float this large still tells one millisecond from the next.
LATEST = 1e10

Count = Annotated[int, Meta(ge=0, lt=2**31)]
Positive = Annotated[int, Meta(ge=1, lt=2**31)]
Bytes = Annotated[int, Meta(ge=0, le=2**60)]
Seconds = Annotated[float, Meta(ge=0, le=LATEST)]


class Header(Struct, frozen=True):
    """Written each time that a server starts."""

    warmturn_trace: int  # the version
    started: Seconds  # Unix time
    device_cache: Bytes
    host_cache: Bytes
    disk_cache: Bytes
    # The device's memory is the host's, so the two budgets are one pool.
    unified: bool
    policy: str
    dtype: str
    page_tokens: Annotated[int, Meta(ge=1, le=2**16)]
    step_tokens: Positive
    decode_interval: Count
    max_running: Annotated[int, Meta(ge=1, le=2**20)]
    scheduling: str = "sessions"
    pack: str = "none"
    kv_cache_dtype: Annotated[str, Meta(pattern=r"^(auto|fp8|int8)\Z")] = "auto"
    snapshot_dtype: Annotated[str, Meta(pattern=r"^(auto|int8)\Z")] = "auto"


class Entry(Struct, omit_defaults=True):
    """Written when a request ends. Times count from the header's."""

    arrived: Seconds
    ended: Seconds
    # The prompt and the reply, as runs of tokens: each run's name, and how many of its tokens.
    runs: Annotated[list[tuple[str, Positive]], Meta(min_length=1)]
    prompt: Positive
    stop: str
    cached: Count | None  # None if it never ran
    reached: Count  # how far its state had come
    kept: bool = True
    marks: Annotated[list[tuple[Count, bool]], Meta(max_length=2**17)] = field(default_factory=list)
    session: str = ""
    subagent: bool = False
