"""Checks a trained drafter's tensors against its config, and hands them to a back end."""

from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

from warmturn.models.advice import damaged
from warmturn.models.checkpoint import shards
from warmturn.models.checkpoint.faults import refuse
from warmturn.models.checkpoint.tensors import FileTensor
from warmturn.models.drafters.config import DrafterConfig, DSparkOptions, EagleOptions
from warmturn.ops.backend import Backend
from warmturn.ops.reference.linear import EmbeddingTable, Projection
from warmturn.ops.weights import Weight

_Shapes = dict[str, tuple[int, ...]]

EMBEDDING = "embed_tokens.weight"
HEAD = "lm_head.weight"
_OFFSETS = "d2t"  # for each token that it drafts: the target's id, less its own
# Only training reads these.
_UNUSED = frozenset({"t2d", "verifier_lm_head.weight", "verifier_norm.weight"})


def checked_tensors(folder: Path, config: DrafterConfig, taps: int) -> dict[str, FileTensor]:
    """Return the tensors that the drafter uses, or raise if they do not suit its config.

    The embedding and the output head are among them only if they are not the target's.
    """
    tensors = shards.read_tensors(shards.weight_files(folder), lambda name: name not in _UNUSED)
    for name in _replaced_by_target(config):
        tensors.pop(name, None)
    shapes = shapes_of(config, taps)
    refuse(folder, "not a part of the drafter that its config describes", tensors.keys() - shapes)
    misshapen = [name for name, tensor in tensors.items() if tensor.shape != shapes[name]]
    refuse(folder, "not of the shape that the config gives", misshapen)
    shards.refuse_quantised(folder, {n: t for n, t in tensors.items() if n != _OFFSETS})
    for name in tensors.keys() & {EMBEDDING, HEAD}:
        # The format leaves these two filled with NaN if it was given no values for them.
        if tensors[name].read_rows(0, torch.tensor([0])).isnan().any():
            del tensors[name]
    optional = {EMBEDDING, *_replaced_by_target(config)}
    refuse(folder, "missing", shapes.keys() - tensors.keys() - optional)
    if _OFFSETS in tensors:
        ids = _target_ids(tensors[_OFFSETS])
        if min(ids) < 0 or max(ids) >= config.layer.vocab_size:
            raise damaged(f"in {folder}, {_OFFSETS} names a token that is not in the vocabulary")
    return tensors


class DrafterWeights:
    """Reads checked tensors onto a back end. It counts the bytes that the back end does not."""

    def __init__(
        self, tensors: dict[str, FileTensor], backend: Backend, dtype: torch.dtype
    ) -> None:
        self.backend = backend
        self._tensors = tensors
        self._dtype = dtype
        self._small_bytes = 0

    @property
    def nbytes(self) -> int:
        """The size of all that has been read."""
        return self.backend.weight_bytes + self._small_bytes

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    def small(self, name: str, dtype: torch.dtype = torch.float32) -> Tensor:
        tensor = self._tensors[name].read().to(self.backend.device, dtype)
        self._small_bytes += tensor.nbytes
        return tensor

    def projection(self, *modules: str, least_bits: int = 0) -> Projection:
        """Return one projection that gives the outputs of all these linear layers."""
        weight = self._matrix([f"{module}.weight" for module in modules])
        bias = None
        if f"{modules[0]}.bias" in self:
            bias = torch.cat([self.small(f"{module}.bias", self._dtype) for module in modules])
        return self.backend.projection(weight, bias, least_bits=least_bits)

    def table(self, name: str) -> EmbeddingTable:
        return self.backend.embedding(self._matrix([name]))

    def target_ids(self) -> list[int]:
        """Return the target's id for each token of the drafter's own vocabulary."""
        return _target_ids(self._tensors[_OFFSETS])

    def _matrix(self, names: Sequence[str]) -> Weight:
        matrices = [Weight.of(self._tensors[name].as_source()) for name in names]
        return Weight.concatenate(matrices).to(self._dtype)


def _target_ids(offsets: FileTensor) -> list[int]:
    return [own + offset for own, offset in enumerate(offsets.read().long().tolist())]


def _replaced_by_target(config: DrafterConfig) -> list[str]:
    """Return the tensors that the format ignores if a checkpoint has them."""
    is_eagle = isinstance(config.options, EagleOptions)
    names = [] if is_eagle else [EMBEDDING]
    if not config.has_own_vocabulary:
        names += [_OFFSETS] if is_eagle else [_OFFSETS, HEAD]
    return names


def shapes_of(config: DrafterConfig, taps: int) -> _Shapes:
    """Return the shape of each tensor, for a drafter that reads so many layers."""
    options, width = config.options, config.width
    shapes: _Shapes = {
        EMBEDDING: (config.layer.vocab_size, width),
        HEAD: (options.draft_vocab_size, width),
        "fc.weight": (width, taps * width),
        "norm.weight": (width,),
    }
    if config.has_own_vocabulary:
        shapes[_OFFSETS] = (options.draft_vocab_size,)
    for layer in range(config.layer.num_hidden_layers):
        shapes |= {f"layers.{layer}.{name}": at for name, at in _layer(config, layer).items()}
    if not isinstance(options, EagleOptions):
        shapes["hidden_norm.weight"] = (width,)
    elif options.norm_before_fc:
        shapes["input_norm.weight"] = (taps * width,)
    elif options.fc_norm:
        shapes |= {f"fc_norm.{tap}.weight": (width,) for tap in range(taps)}
    if isinstance(options, DSparkOptions):
        shapes |= _dspark_heads(config, options)
    return shapes


def _layer(config: DrafterConfig, index: int) -> _Shapes:
    layer, width = config.layer, config.width
    is_eagle = isinstance(config.options, EagleOptions)
    shapes: _Shapes = dict.fromkeys(
        ("input_layernorm.weight", "post_attention_layernorm.weight"), (width,)
    )
    inputs = width
    if is_eagle and index == 0:
        shapes["hidden_norm.weight"] = (width,)
        inputs = 2 * width
    is_qwen3 = layer.model_type == "qwen3" or not is_eagle  # whatever DFlash's config says
    if is_qwen3:
        shapes["self_attn.q_norm.weight"] = shapes["self_attn.k_norm.weight"] = (layer.head_dim,)
    queries = layer.num_attention_heads * layer.head_dim
    keys = layer.num_key_value_heads * layer.head_dim
    shapes |= _linear("self_attn.q_proj", queries, inputs, layer.attention_bias)
    shapes |= _linear("self_attn.k_proj", keys, inputs, layer.attention_bias)
    shapes |= _linear("self_attn.v_proj", keys, inputs, layer.attention_bias)
    shapes |= _linear("self_attn.o_proj", width, queries, layer.attention_bias)
    mlp_bias = not is_qwen3 and layer.mlp_bias
    shapes |= _linear("mlp.gate_proj", layer.intermediate_size, width, mlp_bias)
    shapes |= _linear("mlp.up_proj", layer.intermediate_size, width, mlp_bias)
    shapes |= _linear("mlp.down_proj", width, layer.intermediate_size, mlp_bias)
    return shapes


def _dspark_heads(config: DrafterConfig, options: DSparkOptions) -> _Shapes:
    rank, width = options.markov_rank, config.width
    shapes: _Shapes = {}
    if rank:
        shapes["markov_head.markov_w1.weight"] = (config.layer.vocab_size, rank)
        shapes["markov_head.markov_w2.weight"] = (options.draft_vocab_size, rank)
    if rank and options.markov_head_type == "gated":
        shapes |= _linear("markov_head.gate_proj", rank, width + rank, has_bias=True)
    if rank and options.markov_head_type == "rnn":
        shapes |= _linear("markov_head.joint_proj", 3 * rank, width + 2 * rank, has_bias=True)
    if options.enable_confidence_head:
        inputs = width + rank if options.confidence_head_with_markov else width
        shapes |= _linear("confidence_head.proj", 1, inputs, has_bias=True)
    return shapes


def _linear(name: str, outputs: int, inputs: int, has_bias: bool) -> _Shapes:
    shapes: _Shapes = {f"{name}.weight": (outputs, inputs)}
    if has_bias:
        shapes[f"{name}.bias"] = (outputs,)
    return shapes
