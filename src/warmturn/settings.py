"""The engine's settings, as the command line and the Python API give them."""

import logging
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from ipaddress import ip_address
from pathlib import Path
from typing import Any

from warmturn.errors import ConfigError

log = logging.getLogger(__name__)

DTYPES = ("auto", "bfloat16", "float16", "float32")
# vLLM's and llama.cpp's names for those types.
_DTYPE_ALIASES = {
    "bf16": "bfloat16",
    **dict.fromkeys(("half", "f16", "fp16"), "float16"),
    **dict.fromkeys(("float", "f32", "fp32"), "float32"),
}
POLICIES = ("default", "lru")
QUANTIZATIONS = ("int8", "int4")
WEIGHT_OFFLOADS = ("auto", "uva", "prefetch")
SCHEDULINGS = ("sessions", "fcfs")
KV_CACHE_DTYPES = ("auto", "fp8", "int8")
SNAPSHOT_DTYPES = ("auto", "int8")
PACKING_TIERS = ("device", "host", "disk", "remote")
KERNELS = ("auto", "torch", "native", "triton")
OFFLOADING_BACKENDS = ("native", "lmcache")
_LMCACHE_URL = "lmcache://localhost:5555"  # where vLLM looks for LMCache's server
# The settings that are sizes in bytes.
SIZE_SETTINGS = (
    *("device_cache", "host_cache", "disk_cache", "packed_cache", "weight_offload_size"),
    *("max_image_bytes", "max_total_image_bytes"),
)
_MAX_BYTES = 2**60
_MAX_RUNNING = 2**20  # the engine lists a slot for each running request when it starts
_MAX_THREADS = 1024
_MAX_PIXELS = 178_956_970  # Pillow opens no larger image
_HOST = re.compile(r"(?:[\w-]{1,63}(?:\.[\w-]{1,63})*|\[[\da-f:.]+\])(?::(\d{1,5}))?", re.I | re.A)
_MAX_RANKS = 64  # they are all processes on one machine
_SIZE = re.compile(r"\s*(\d+\.?\d*|\.\d+)\s*(?:([kmgt])(i?))?b?\s*", re.IGNORECASE)


@contextmanager
def naming(setting: str) -> Iterator[None]:
    """Begin the message of a ConfigError from the block with the setting that is at fault."""
    try:
        yield
    except ConfigError as error:
        raise ConfigError(f"{setting}: {error}") from None


def parse_dtype(name: str) -> str:
    """Return warmturn's name for a type such as `half`. An unknown name comes back as it is."""
    return _DTYPE_ALIASES.get(name.lower(), name)


def parse_kv_cache_dtype(name: str) -> str:
    """Return `fp8` for vLLM's and torch's names of that type. Any other comes back as it is."""
    return "fp8" if name in ("fp8_e4m3", "float8_e4m3fn") else name


def parse_size(size: int | str) -> int:
    """Return the bytes in a size such as `4GiB`, `500MB` or `0`."""
    found = _SIZE.fullmatch(str(size))
    if not found:
        raise ConfigError(f"{size!r} is not a size: write one such as 4GiB, 500MB or 0")
    number, prefix, binary = found.groups()
    base = 1024 if binary else 1000
    power = "kmgt".index(prefix.lower()) + 1 if prefix else 0
    count = float(number) * base**power
    if count > _MAX_BYTES:
        raise ConfigError(f"a size must be at most {_MAX_BYTES} bytes, not {size}")
    return int(count)


def parse_pack(pack: str) -> frozenset[str] | None:
    """Return the tiers that a `pack` setting names, or None if measurement is to choose them."""
    names = frozenset(name.strip().lower() for name in pack.split(","))
    if names == {"auto"}:
        return None
    if names == {"none"}:
        return frozenset()
    if names == {"all"}:
        return frozenset(PACKING_TIERS)
    if not names <= set(PACKING_TIERS):
        raise ConfigError(
            f"pack must be auto, all, none, or some of {','.join(PACKING_TIERS)}, not {pack!r}"
        )
    return names


def is_lmcache(url: str | None) -> bool:
    """Return whether a remote cache's URL is that of an LMCache server."""
    return url is not None and url.strip().lower().startswith("lmcache:")


def offloads_to_lmcache(backend: str | None) -> bool:
    """Return whether vLLM's `kv_offloading_backend` asks for LMCache, and not for the host tier."""
    if backend is not None:
        _check_choice("kv_offloading_backend", backend, OFFLOADING_BACKENDS)
    return backend == "lmcache"


def lmcache_url(remote_cache: str | None, kv_offloading_size: object) -> str:
    """Return the remote cache's URL for an engine whose `kv_offloading_backend` is LMCache."""
    if remote_cache and not is_lmcache(remote_cache):
        raise ConfigError(
            "kv_offloading_backend is lmcache, which takes the place of the store in remote_cache: "
            "leave one out. To say where LMCache's server is, give lmcache://HOST:PORT"
        )
    if kv_offloading_size is not None:
        log.warning(
            "LMCache's budget is its server's --l1-size-gb. As in vLLM, kv_offloading_size does "
            "not change it"
        )
    return remote_cache or _LMCACHE_URL


def format_size(size: float) -> str:
    """Return a number of bytes in binary units, such as `1.5 GiB`."""
    for unit in ("B", "KiB", "MiB", "GiB"):
        if size < 1024:
            return f"{size:.4g} {unit}"
        size /= 1024
    return f"{size:.4g} TiB"


def _check_choice(name: str, value: str, choices: tuple[str, ...]) -> None:
    if value not in choices:
        listed = f"{', '.join(choices[:-1])} or {choices[-1]}"
        raise ConfigError(f"{name} must be {listed}, not {value!r}")


def _check_host(name: str, entry: str) -> None:
    found = _HOST.fullmatch(entry)
    if not found or int(found[1] or 0) > 65535:
        raise ConfigError(
            f"{name} has {entry!r}: give each host in full, such as images.example.com or "
            "127.0.0.1:9000, with no scheme, path or wildcard"
        )


def _check_path(name: str, path: Path | None) -> None:
    """Raise ConfigError for the two mistakes in a path that would not raise OSError when used."""
    if path is None:
        return
    if "\0" in str(path):
        raise ConfigError(f"{name} has a NUL character in it")
    try:
        Path(path).expanduser()
    except RuntimeError:
        raise ConfigError(
            f"{name} is {path}, but there is no such home folder: write it out"
        ) from None


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The settings of one engine. Creating it checks them, and raises ConfigError.

    Cache budgets are in bytes. A limit of None takes a default that suits the machine and model.
    """

    # The branch, tag or commit of a model on the hub.
    revision: str | None = None
    device: str = "auto"
    dtype: str = "auto"
    quantization: str | None = None
    kernels: str = "auto"
    # The CPU threads of torch and of the native kernels. They are set for the whole process.
    threads: int | None = None
    # The bytes of a GPU's memory to save by keeping weights in host memory, and how the GPU gets
    # them: one of `WEIGHT_OFFLOADS`. A size alone means "auto".
    weight_offload: str | None = None
    weight_offload_size: int = 0
    # Keep the experts in host memory, and run them on the CPU.
    cpu_experts: bool = False
    # Each layer's weights and state are shared out among this many ranks.
    tensor_parallel_size: int = 1
    # This many ranks divide a prefill's tokens, and each keeps the state of its own layers.
    layer_split: int = 1
    # The address of this machine at which the ranks listen for each other.
    rank_address: str = "127.0.0.1"
    # In plain decode, keep a scan's recent inputs, and write its state only when they are flushed.
    use_replayssm: bool = False
    # Capture no CUDA graphs.
    enforce_eager: bool = False
    # Load no vision tower, so that a request's images become placeholders.
    language_model_only: bool = False
    # A GGUF model's projector file, which has its vision tower. By default, the one beside it.
    mmproj: Path | None = None
    # Settings of the model's image processor that replace the checkpoint's, such as `max_pixels`.
    mm_processor_kwargs: Mapping[str, Any] | None = None
    # The budgets of three tiers, and the disk tier's folder.
    device_cache: int | None = None
    host_cache: int = 0
    disk_cache: int | None = None
    cache_dir: Path | None = None
    # The quota for packed weights in that folder.
    packed_cache: int | None = None
    # The tiers that keep state packed: see `parse_pack`.
    pack: str = "auto"
    # Narrower types for KV, and for snapshots of recurrent state. Both are approximate.
    kv_cache_dtype: str = "auto"
    snapshot_dtype: str = "auto"
    # The remote tier's URL. It may hold a password, so the repr leaves it out.
    remote_cache: str | None = field(default=None, repr=False)
    # The ZMQ endpoint at which to publish KV events.
    kv_events: str | None = None
    # The most tokens in a prompt and its reply together.
    max_context: int | None = None
    # The token budget of one step.
    step_tokens: int | None = None
    # Decode-only steps between two prefill steps, while any request is decoding.
    decode_interval: int = 4
    # Schedule each step while the one before it runs. None means on a GPU, and not on a CPU.
    async_scheduling: bool | None = None
    # The drafter for speculative decoding: "ngram" or "mtp". Or give `draft_model` instead.
    speculate: str | None = None
    draft_model: str | Path | None = None
    # The most draft tokens verified in one step.
    draft_tokens: int = 15
    # The order in which requests start, one of `SCHEDULINGS`.
    scheduling: str = "sessions"
    max_running: int = 32
    max_queue: int = 1024
    # Seconds that a request may wait for its first step.
    queue_timeout: float = 600.0
    # Seconds after which a step counts as hung, and the engine stops.
    step_timeout: float = 600.0
    # The eviction policy, one of `POLICIES`.
    policy: str = "default"
    # A file to which each request's hashes and timing are added, for the simulator.
    record_trace: Path | None = None
    # Drop the first line of Claude Code's system prompt. It varies, which would prevent a hit.
    drop_attribution: bool = True
    # Keep a mid-conversation system message where it is, even if the chat template would move it.
    system_in_place: bool = True
    # If a client's text contains one of the chat template's markers, tokenise it as plain text.
    markers_as_text: bool = True
    # While idle, prefill the history as the template will rewrite it at the next user message.
    idle_prefill: bool = True
    # A file with a Jinja chat template to use in place of the model's own.
    chat_template: Path | None = None
    # Show tools in the order of their names, and give a template a date that does not change.
    stable_prompts: bool = False
    # The limits on a request's images: their count, each one's bytes and pixels, and all bytes.
    max_images: int = 512
    max_image_bytes: int = 20 << 20
    max_image_pixels: int = 64_000_000
    max_total_image_bytes: int = 64 << 20
    # The hosts from which an image's URL may be fetched, each as HOST or HOST:PORT.
    allowed_media_domains: tuple[str, ...] = ()

    @property
    def world_size(self) -> int:
        """How many ranks run the model."""
        return self.tensor_parallel_size * self.layer_split

    def __post_init__(self) -> None:
        minimums = {
            "device_cache": 1,
            "host_cache": 0,
            "disk_cache": 0,
            "packed_cache": 0,
            "weight_offload_size": 0,
            "threads": 1,
            "tensor_parallel_size": 1,
            "layer_split": 1,
            "max_context": 2,
            "step_tokens": 1,
            "decode_interval": 0,
            "draft_tokens": 1,
            "max_running": 1,
            "max_queue": 1,
            "max_images": 0,
            "max_image_bytes": 1,
            "max_image_pixels": 1,
            "max_total_image_bytes": 1,
        }
        for name, bound in minimums.items():
            value = getattr(self, name)
            if value is not None and value < bound:
                raise ConfigError(f"{name} must be at least {bound}, not {value}")
        maximums = dict.fromkeys(SIZE_SETTINGS, _MAX_BYTES)
        maximums |= {"max_running": _MAX_RUNNING, "threads": _MAX_THREADS}
        maximums |= {"max_image_pixels": _MAX_PIXELS}
        for name, bound in maximums.items():
            value = getattr(self, name)
            if value is not None and value > bound:
                raise ConfigError(f"{name} must be at most {bound}, not {value}")
        if self.world_size > _MAX_RANKS:
            raise ConfigError(
                f"tensor_parallel_size times layer_split must be at most {_MAX_RANKS}, not "
                f"{self.world_size}"
            )
        try:
            ip_address(self.rank_address)
        except ValueError:
            raise ConfigError(
                f"rank_address must be an IP address such as 127.0.0.1, not {self.rank_address!r}"
            ) from None
        for entry in self.allowed_media_domains:
            _check_host("allowed_media_domains", entry)
        _check_path("cache_dir", self.cache_dir)
        _check_path("record_trace", self.record_trace)
        _check_path("chat_template", self.chat_template)
        _check_path("mmproj", self.mmproj)
        # Written with `not`, so that NaN is refused too.
        if not self.queue_timeout > 0:
            raise ConfigError(f"queue_timeout must be above 0, not {self.queue_timeout}")
        if not self.step_timeout > 0:
            raise ConfigError(f"step_timeout must be above 0, not {self.step_timeout}")
        if self.revision == "":
            raise ConfigError("revision is empty: give a branch, a tag or a commit")
        if self.dtype not in DTYPES:
            raise ConfigError(f"dtype must be one of {', '.join(DTYPES)}, not {self.dtype!r}")
        if self.speculate not in (None, "ngram", "mtp"):
            raise ConfigError(f"speculate must be ngram or mtp, not {self.speculate!r}")
        if not isinstance(self.mm_processor_kwargs, Mapping | None):
            raise ConfigError(
                'mm_processor_kwargs must be an object such as {"max_pixels": 1000000}'
            )
        if self.speculate and self.draft_model:
            raise ConfigError("give speculate or draft_model, not both")
        if self.quantization not in (None, *QUANTIZATIONS):
            choices = " or ".join(QUANTIZATIONS)
            raise ConfigError(
                f"quantization must be {choices}, not {self.quantization!r}. A checkpoint that is "
                "already quantised needs none"
            )
        if self.kernels not in KERNELS:
            raise ConfigError(f"kernels must be one of {', '.join(KERNELS)}, not {self.kernels!r}")
        if self.weight_offload not in (None, *WEIGHT_OFFLOADS):
            choices = ", ".join(WEIGHT_OFFLOADS)
            raise ConfigError(
                f"weight_offload must be one of {choices}, not {self.weight_offload!r}"
            )
        if self.weight_offload and not self.weight_offload_size:
            raise ConfigError("weight_offload needs a weight_offload_size, such as 8GiB")
        _check_choice("policy", self.policy, POLICIES)
        _check_choice("scheduling", self.scheduling, SCHEDULINGS)
        _check_choice("kv_cache_dtype", self.kv_cache_dtype, KV_CACHE_DTYPES)
        _check_choice("snapshot_dtype", self.snapshot_dtype, SNAPSHOT_DTYPES)
        packing_tiers = parse_pack(self.pack) or ()
        if is_lmcache(self.remote_cache) and "remote" in packing_tiers:
            raise ConfigError(
                f"pack is {self.pack}, but LMCache keeps state raw: give auto, or list other "
                "tiers, as in device,host,disk"
            )
