"""One prediction head: a projection that mixes two inputs, and a decoder layer."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from warmturn.models import layers
from warmturn.models.checkpoint.conversion import as_tensor
from warmturn.models.checkpoint.faults import refuse
from warmturn.models.checkpoint.tensors import Weights
from warmturn.models.config import Config, meta_model
from warmturn.models.fusing import fuse_layers
from warmturn.models.model import Model
from warmturn.models.shape import spec_of
from warmturn.models.sharding.model import Sharding
from warmturn.models.weights import attach_weights
from warmturn.ops.batch import Batch
from warmturn.ops.weights import Weight


class InputNames(NamedTuple):
    """The names of the weights that make a head's input."""

    mix: str
    embedding_norm: str
    hidden_norm: str


@dataclass(frozen=True)
class StoredHead:
    """A head in a checkpoint, described as a model of one layer without an embedding."""

    # Its `renames` give the weights that model's names. If the embeddings are tied, the head has no
    # output matrix of its own, and uses the target's.
    config: Config
    weights: Weights
    inputs: InputNames
    # Whether the hidden states that it takes and hands on have been through their final norm.
    takes_normed: bool


class Head:
    """Owns a head's weights. Its KV is that of layer `index` in a batch's memory."""

    def __init__(self, stored: StoredHead, index: int, target: Model, path: Path) -> None:
        config = stored.config
        backend = target.backend
        bytes_before = backend.weight_bytes
        width = config.text.hidden_size
        _check_inputs(stored, width, path)
        mix, *norms = (stored.weights[name] for name in stored.inputs)
        self._mix = backend.projection(Weight.of(mix).to(target.dtype), None)
        self._scales = [
            1 + as_tensor(norm, target.dtype).to(target.device).float() for norm in norms
        ]

        has_output = not config.text.tie_word_embeddings
        hf_model = _attached(stored, index, target, path)
        sharding = Sharding(hf_model, config.family, target.ranks.tensor, backend)
        sharding.cut_layers()
        if has_output:
            sharding.cut_vocabulary()
        dtype = config.dtype(str(target.dtype).removeprefix("torch."))
        self.spec = spec_of(hf_model, config, dtype)
        small_bytes = layers.small_weight_bytes(hf_model)
        fuse_layers(hf_model, backend)
        layers.replace_stateless(hf_model, backend, target.dtype)
        layers.replace_attention(hf_model)
        sharding.join()
        self.weight_bytes = backend.weight_bytes - bytes_before + small_bytes

        self.width = width
        self._decoder = hf_model.base_model
        self._output_norm: nn.Module = nn.Identity()
        if not stored.takes_normed:
            self._output_norm = self._decoder.norm
            self._decoder.norm = nn.Identity()
        self._output: Any = (hf_model if has_output else target.network).lm_head
        self._backend = backend
        self._epsilon = config.text.rms_norm_eps

    def run(self, batch: Batch, embedded: Tensor, before: Tensor) -> Tensor:
        """Return the tokens' hidden states, from their embeddings and the states one token back."""
        pair = [
            F.rms_norm(x.float(), scale.shape, scale, self._epsilon)
            for x, scale in zip((embedded, before), self._scales, strict=True)
        ]
        hidden: Tensor = self._decoder(
            inputs_embeds=self._mix(torch.cat(pair, 1).to(embedded.dtype))[None],
            position_ids=batch.positions[None],
            use_cache=False,
            batch=batch,
            backend=self._backend,
        ).last_hidden_state
        return hidden[0]

    def logits(self, hidden: Tensor) -> Tensor:
        logits: Tensor = self._output(self._output_norm(hidden))
        return logits


def _check_inputs(stored: StoredHead, width: int, path: Path) -> None:
    shapes = dict(zip(stored.inputs, [(width, 2 * width), (width,), (width,)], strict=True))
    refuse(path, "missing", shapes.keys() - stored.weights.keys())
    misshapen = [name for name in shapes if tuple(stored.weights[name].shape) != shapes[name]]
    refuse(path, "not of the shape that the config gives", misshapen)


def _attached(stored: StoredHead, index: int, target: Model, path: Path) -> Any:
    """Return transformers' model of the head, with its weights, which have not been read yet."""
    width = stored.config.text.hidden_size
    hf_model = meta_model(stored.config, target.dtype)
    hf_model.base_model.layers[0].self_attn.layer_idx = index
    # The target embeds the tokens, so one row stands in for the head's own embedding.
    hf_model.set_input_embeddings(nn.Embedding(1, width, device="meta", dtype=target.dtype))
    weights = {name: value for name, value in stored.weights.items() if name not in stored.inputs}
    weights["model.embed_tokens.weight"] = torch.zeros(1, width)
    attach_weights(hf_model, weights, stored.config, target.device, path)
    return hf_model
