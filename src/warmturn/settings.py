"""The engine's settings, as the command line and the Python API give them."""

import re
from dataclasses import dataclass, field
from pathlib import Path

from warmturn.errors import ConfigError

POLICIES = ("default", "lru")
QUANTIZATIONS = ("int8", "int4")
KERNELS = ("auto", "torch", "native", "triton")
SIZES = ("device_cache", "host_cache", "disk_cache")  # the settings that are in bytes
_MOST_BYTES = 2**60
_MOST_RUNNING = 2**20  # each has its place in a list that is made at the start
_SIZE = re.compile(r"\s*(\d+\.?\d*|\.\d+)\s*(?:([kmgt])(i?))?b?\s*", re.IGNORECASE)


def parse_size(size: int | str) -> int:
    """Return the bytes in a size such as `4GiB`, `500MB` or `0`."""
    found = _SIZE.fullmatch(str(size))
    if not found:
        raise ConfigError(f"{size!r} is not a size: write one such as 4GiB, 500MB or 0")
    number, prefix, binary = found.groups()
    power = "kmgt".index(prefix.lower()) + 1 if prefix else 0
    count = float(number) * (1024 if binary else 1000) ** power
    if count > _MOST_BYTES:
        raise ConfigError(f"a size must be at most {_MOST_BYTES} bytes, not {size}")
    return int(count)


def format_size(size: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if size < 1024:
            return f"{size:.4g} {unit}"
        size /= 1024
    return f"{size:.4g} TiB"


def _check_path(name: str, path: Path | None) -> None:
    """The file system's calls raise something other than OSError for these two mistakes."""
    if path is None:
        return
    if "\0" in str(path):
        raise ConfigError(f"{name} has a NUL character in it")
    try:
        Path(path).expanduser()
    except RuntimeError:
        raise ConfigError(f"{name} is {path}, but there is no such home folder") from None


@dataclass(frozen=True, kw_only=True)
class Settings:
    """Budgets are in bytes. None takes a default that suits the machine and the model."""

    device: str = "auto"
    dtype: str = "auto"
    quantization: str | None = None
    kernels: str = "auto"
    device_cache: int | None = None
    host_cache: int = 0
    disk_cache: int | None = None
    cache_dir: Path | None = None
    remote_cache: str | None = field(default=None, repr=False)  # a URL, which may hold a password
    kv_events: str | None = None  # a ZMQ endpoint to bind
    # The most tokens in a prompt and its reply.
    max_context: int | None = None
    # The token budget of one step.
    step_tokens: int | None = None
    # Decode-only steps between two prefill steps, while any request is decoding.
    decode_interval: int = 4
    # "ngram" or "mtp". A draft model is the third kind of drafter.
    speculate: str | None = None
    draft_model: str | Path | None = None
    draft_tokens: int = 15  # at most, in one step
    max_running: int = 32
    max_queue: int = 1024
    # Seconds that a request may wait for its first step.
    queue_timeout: float = 600.0
    # Seconds after which a step counts as hung, and the engine stops.
    step_timeout: float = 600.0
    policy: str = "default"
    record_trace: Path | None = None
    # Leave out the line with which Claude Code begins its system prompt, since it varies.
    drop_attribution: bool = True
    # Keep a system message in mid-conversation where it is, whatever the template would do.
    system_in_place: bool = True
    # Tokenise the template's markers as plain text where a client's own text spells them.
    markers_as_text: bool = True
    # While idle, compute the history that the template will write at the next user message.
    idle_prefill: bool = True

    def __post_init__(self) -> None:
        least = {
            "device_cache": 1,
            "host_cache": 0,
            "disk_cache": 0,
            "max_context": 2,
            "step_tokens": 1,
            "decode_interval": 0,
            "draft_tokens": 1,
            "max_running": 1,
            "max_queue": 1,
        }
        for name, bound in least.items():
            value = getattr(self, name)
            if value is not None and value < bound:
                raise ConfigError(f"{name} must be at least {bound}, not {value}")
        most = dict.fromkeys(SIZES, _MOST_BYTES) | {"max_running": _MOST_RUNNING}
        for name, bound in most.items():
            value = getattr(self, name)
            if value is not None and value > bound:
                raise ConfigError(f"{name} must be at most {bound}, not {value}")
        _check_path("cache_dir", self.cache_dir)
        _check_path("record_trace", self.record_trace)
        if not self.queue_timeout > 0:
            raise ConfigError(f"queue_timeout must be above 0, not {self.queue_timeout}")
        if not self.step_timeout > 0:
            raise ConfigError(f"step_timeout must be above 0, not {self.step_timeout}")
        if self.speculate not in (None, "ngram", "mtp"):
            raise ConfigError(f"speculate must be ngram or mtp, not {self.speculate!r}")
        if self.speculate and self.draft_model:
            raise ConfigError("give speculate or draft_model, not both")
        if self.quantization not in (None, *QUANTIZATIONS):
            choices = " or ".join(QUANTIZATIONS)
            raise ConfigError(f"quantization must be {choices}, not {self.quantization!r}")
        if self.kernels not in KERNELS:
            raise ConfigError(f"kernels must be one of {', '.join(KERNELS)}, not {self.kernels!r}")
        if self.policy not in POLICIES:
            raise ConfigError(f"policy must be {' or '.join(POLICIES)}, not {self.policy!r}")
