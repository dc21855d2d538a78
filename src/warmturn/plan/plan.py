"""A planned model: what its state and its weights take, and what that leaves for the cache."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from warmturn.core.layout import ceil_div
from warmturn.core.spec import StateClass, StateSpec
from warmturn.errors import ConfigError
from warmturn.plan.architecture import Architecture, Weights
from warmturn.plan.gpus import Gpu
from warmturn.plan.kv_types import AUTO
from warmturn.plan.mixer import Storage
from warmturn.plan.split import Placement
from warmturn.settings import format_size
from warmturn.sim.broadcasts import Broadcasts
from warmturn.sim.machine import Shape
from warmturn.sim.setup import Setup

# What each GPU needs for activations, graphs and buffers: this share of its memory, up to a limit.
_ACTIVATION_SHARE = 0.05
_MOST_ACTIVATIONS = 4 * 2**30
_LEAST_CACHE = 2**30  # on each GPU, or the model does not count as fitting
# The turn whose broadcasts a plan gives: so many new tokens, after so many that hit.
_EXAMPLE_TOKENS = 4096
_EXAMPLE_HISTORY = 100_000
# Another division of the same GPUs is mentioned if it holds this many times the history.
_WORTH_MENTIONING = 1.1
_LEAST_PADDING_SHOWN = 0.01


class StateSizes(NamedTuple):
    """Sums over the ranks. The names are those of the JSON."""

    bytes_per_token: int  # of full KV
    window_bytes_per_token: int
    window_tokens: int
    recurrent_bytes: int
    snapshot_bytes: int  # a whole window, and the recurrent state


def state_sizes(spec: StateSpec) -> StateSizes:
    window = spec.nbytes(StateClass.WINDOW)
    recurrent = sum(part.in_snapshot.nbytes for part in spec.of(StateClass.RECURRENT))
    snapshot = window * (spec.window - 1) + recurrent
    return StateSizes(spec.nbytes(StateClass.FULL), window, spec.window, recurrent, snapshot)


@dataclass(frozen=True)
class Plan:
    shape: Shape
    architecture: Architecture
    storage: Storage
    placement: Placement
    weights: Weights | None  # None if the way they are quantised is not known
    gpu: Gpu | None
    utilization: float
    notes: tuple[str, ...] = ()

    @property
    def gpus(self) -> int:
        """How many a worker has."""
        return self.storage.ranks * self.placement.layer_split

    def device_cache(self) -> int | None:
        """Return what the GPUs have left for the cache, or None if no GPU was named."""
        if self.gpu is None:
            return None
        if self.weights is None:
            raise ConfigError(
                f"the size of weights quantised with {self.architecture.quantization.name!r} is "
                "not known, so --gpu cannot subtract it: give --device-cache too"
            )
        if (left := self._left(self.storage.ranks)) is None:
            raise ConfigError(" ".join((*self.notes, self._does_not_fit(self.gpu, self.weights))))
        return left

    def lines(self) -> list[str]:
        """Describe the plan in sentences."""
        lines = [self._describe_weights(), f"In vLLM's types, {_describe(self._in_engine)}."]
        if self._in_warmturn != self._in_engine:
            lines.append(f"In warmturn's, {_describe(self._in_warmturn)}.")
        ranks = self.storage.ranks
        gpus = self.gpus
        if gpus > 1:
            lines.append(self._describe_ranks())
        if self._is_split:
            lines += self._describe_split()
        if self.gpu and (left := self._left(ranks)):
            has_scratch = self.placement.scratch_bytes > 0
            weights = "the weights, the scratch buffers" if has_scratch else "the weights"
            lines.append(
                f"{gpus} x {self.gpu.name} at {self.utilization:.0%} leaves {format_size(left)} "
                f"for the cache, after {weights} and {format_size(self._activations * gpus)} "
                "for activations."
            )
            lines += self._describe_history()
        return [*lines, *self.notes]

    def to_json(self) -> dict[str, Any]:
        ranks = self.storage.ranks
        broadcast = self._broadcasts.token_bytes[StateClass.FULL] if self._is_split else 0
        return {
            "family": self.architecture.config.family_name,
            "served": self.shape.is_served,
            "dtype": self.storage.dtype,
            "kv_cache_dtype": self._kv_name,
            "tensor_parallel_size": ranks,
            "layer_split": self.placement.layer_split,
            "gpus": self.gpus,
            **self._in_engine._asdict(),
            "in_warmturn": self._in_warmturn._asdict(),
            "parameters": self.architecture.parameters,
            "active_parameters": self.shape.parameters,
            "quantization": self.architecture.quantization.name or None,
            "weight_bytes": self._weight_bytes,
            "gpu": self.gpu.name if self.gpu else None,
            "device_cache": self._left(ranks),
            "history_tokens": self._history_tokens,
            "each_gpu": {
                "weight_bytes": self._weight_bytes and self._weight_bytes // self.gpus,
                "bytes_per_token": self.placement.token_bytes // self.gpus,
                "scratch_bytes": self.placement.scratch_bytes // self.gpus,
            },
            "broadcast_bytes_per_token": broadcast,
            "notes": list(self.notes),
        }

    @property
    def _is_split(self) -> bool:
        return self.placement.layer_split > 1

    @property
    def _weight_bytes(self) -> int | None:
        """The sum over the GPUs. Each rank of a layer split has its own copy."""
        if self.weights is None:
            return None
        return self.weights.on(self.storage.ranks) * self.placement.layer_split

    @property
    def _history_tokens(self) -> int | None:
        left = self._left(self.storage.ranks)
        return None if left is None else self.placement.history_tokens(left)

    @property
    def _broadcasts(self) -> Broadcasts:
        return Broadcasts(self.shape, Setup.step_tokens)

    @property
    def _in_engine(self) -> StateSizes:
        return state_sizes(self.shape.engine_spec or self.shape.spec)

    @property
    def _in_warmturn(self) -> StateSizes:
        return state_sizes(self.shape.spec)

    @property
    def _kv_name(self) -> str:
        if self.storage.kv_type != AUTO:
            return self.storage.kv_type.name
        is_compressed = self.architecture.config.family_name in ("deepseek_v4", "deepseek_v41")
        return "fp8_ds_mla" if is_compressed else self.storage.dtype

    @property
    def _activations(self) -> int:
        return min(_MOST_ACTIVATIONS, int(self.gpu.memory * _ACTIVATION_SHARE)) if self.gpu else 0

    def _room(self, gpu: Gpu) -> int:
        """Return what one GPU has for weights and the cache."""
        scratch = self.placement.scratch_bytes // self.gpus
        return int(gpu.memory * self.utilization) - self._activations - scratch

    def _left(self, ranks: int) -> int | None:
        """Return the cache's budget at this tensor-parallel size, or None if it is too small."""
        if self.gpu is None or self.weights is None:
            return None
        left = ranks * self._room(self.gpu) - self.weights.on(ranks)
        return left * self.placement.layer_split if left >= ranks * _LEAST_CACHE else None

    def _does_not_fit(self, gpu: Gpu, weights: Weights) -> str:
        problem = (
            f"{format_size(weights.total)} of weights leave no room for a cache on "
            f"{self.gpus} x {gpu.name}, at {self.utilization:.0%} of "
            f"{format_size(gpu.memory)} each"
        )
        if self._is_split:
            problem += ". --layer-split does not divide the weights"
        if scratch := self.placement.scratch_bytes // self.gpus:
            problem += f", and takes {format_size(scratch)} of scratch buffers on each GPU"
        for ranks in self.architecture.rank_counts():
            if self._left(ranks):
                gpus = ranks * self.placement.layer_split
                return f"{problem}. It needs {gpus} GPUs: give --tensor-parallel-size {ranks}"
        room = self._room(gpu) - _LEAST_CACHE
        if room <= 0:
            return f"{problem}. Give a higher --gpu-memory-utilization"
        return (
            f"{problem}. It needs at least {ceil_div(weights.total, room)} GPUs, and tensor "
            "parallelism alone cannot divide it so far: give a larger --gpu, or --device-cache"
        )

    def _describe_weights(self) -> str:
        total = _count(self.architecture.parameters)
        active = _count(self.shape.parameters)
        text = f"The model has about {total} parameters, and a token uses {active}"
        if self.weights:
            text += f". Its weights take about {format_size(self.weights.on(self.storage.ranks))}"
        if name := self.architecture.quantization.name:
            text += f" in {name}" if self.weights else ""
        return f"{text}, and its KV is in {self._kv_name}."

    def _describe_ranks(self) -> str:
        ranks = self.storage.ranks
        text = f"Sizes and budgets are sums over {self.gpus} GPUs."
        here = state_sizes(self.architecture.state(self.storage))
        alone = state_sizes(self.architecture.state(replace(self.storage, ranks=1)))
        if here.bytes_per_token > alone.bytes_per_token:
            copies = here.bytes_per_token / alone.bytes_per_token
            text += f" Each simulated tier holds {copies:.3g} copies of a token's KV."
        if not self._is_split and all(mixer.is_replicated for mixer in self.architecture.mixers):
            text += (
                " vLLM's offloading keeps only one on NVIDIA's GPUs, as does SGLang's storage, "
                f"so those need 1/{ranks} of the RAM or disk that is simulated."
            )
        return text

    def _describe_split(self) -> list[str]:
        placement = self.placement
        holdings = [f"{placement.token_bytes // self.gpus:,} bytes of a token's full KV"]
        if self._weight_bytes:
            holdings.insert(0, f"{format_size(self._weight_bytes // self.gpus)} of weights")
        scratch = "no scratch buffers"
        if placement.broadcasts_kv:
            size = format_size(placement.scratch_bytes // self.gpus)
            scratch = f"{size} of scratch buffers for a context of {placement.context:,} tokens"
        text = (
            f"With the layers split {placement.layer_split} ways, each GPU has "
            f"{', '.join(holdings)}, and {scratch}."
        )
        if (padding := placement.padding) >= _LEAST_PADDING_SHOWN:
            text += f" The layers do not divide evenly, so {padding:.0%} of the KV is padding."
        if not placement.broadcasts_kv:
            return [text, "A layer's owner attends for all the GPUs, so no KV is broadcast."]
        history = min(_EXAMPLE_HISTORY, placement.context // 2)
        tokens = min(_EXAMPLE_TOKENS, history)
        sent = self._broadcasts.of_prefill(history, history + tokens).total()
        traffic = (
            f"A prefill of {tokens:,} tokens after {history:,} broadcasts {format_size(sent)}."
        )
        return [text, traffic]

    def _describe_history(self) -> list[str]:
        """Say what the cache holds, and whether the same GPUs could be divided better."""
        if self.gpus == 1 or not (self._is_split or self.shape.is_served):
            return []
        held = self._history_tokens
        if not held:
            return []
        text = f"That holds {held:,} tokens of history."
        sizes = [ranks for ranks in self.architecture.rank_counts() if self.gpus % ranks == 0]
        estimates = {ranks: self._estimate_history(ranks) for ranks in sizes}
        best = max(sizes, key=estimates.__getitem__)
        gain = estimates[best] / max(1, estimates[self.storage.ranks])
        if gain >= _WORTH_MENTIONING:
            text += (
                f" The same GPUs hold about {gain:.1f} times as many with "
                f"--tensor-parallel-size {best} --layer-split {self.gpus // best}."
            )
        return [text]

    def _estimate_history(self, ranks: int) -> int:
        """Return what the same GPUs hold at another tensor-parallel size, in vLLM's types."""
        storage = replace(self.storage, ranks=ranks)
        placement = replace(
            self.placement,
            unsplit=self.architecture.state(storage),
            copies=1,
            layer_split=self.gpus // ranks,
            is_served=False,
        )
        return replace(self, storage=storage, placement=placement)._history_tokens or 0


def _describe(sizes: StateSizes) -> str:
    text = f"a token takes {sizes.bytes_per_token:,} bytes of full KV"
    parts = []
    if sizes.window_tokens:
        parts.append(
            f"a window of {sizes.window_tokens:,} tokens "
            f"at {sizes.window_bytes_per_token:,} bytes each"
        )
    if sizes.recurrent_bytes:
        parts.append("the recurrent state")
    if parts:
        text += f", and a snapshot {format_size(sizes.snapshot_bytes)} ({', and '.join(parts)})"
    return text


def _count(parameters: int) -> str:
    for unit, size in (("trillion", 1e12), ("billion", 1e9), ("million", 1e6)):
        if parameters >= size:
            return f"{parameters / size:.3g} {unit}"
    return f"{parameters:,}"
