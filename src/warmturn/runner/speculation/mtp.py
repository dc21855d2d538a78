"""Qwen3.5's multi-token-prediction head, as a draft network.

From the target's hidden state for one token and the embedding of the next, one decoder layer
predicts the token after that. The pair's KV is kept at the later token's position, so that it
depends on that token's prefix alone, and the last hidden state is a part of recurrent state. The
first token is paired with zeros.
"""

import copy
import re
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

import torch
from torch import Tensor
from torch.nn import functional as F

from warmturn.core.spec import Part, StateClass
from warmturn.errors import ModelError
from warmturn.models import layers
from warmturn.models.checkpoint.conversion import as_tensor
from warmturn.models.checkpoint.faults import refuse
from warmturn.models.config import meta_model
from warmturn.models.fingerprint import narrow_fingerprint
from warmturn.models.formats import Checkpoint, open_checkpoint
from warmturn.models.fusing import fuse_layers
from warmturn.models.model import Model
from warmturn.models.shape import spec_of
from warmturn.models.sharding.model import Sharding
from warmturn.models.weights import attach_weights
from warmturn.ops.batch import Batch
from warmturn.ops.weights import Weight

_HEAD = re.compile(r"(model\.)?mtp\.")
_INPUTS = ("mtp.fc.weight", "mtp.pre_fc_norm_embedding.weight", "mtp.pre_fc_norm_hidden.weight")
_HIDDEN = (0, "hidden")


def require_head(path: Path) -> None:
    """Raise if the model has no head. This reads no matrix."""
    _head_weights(open_checkpoint(path))


def _head_weights(checkpoint: Checkpoint) -> dict[str, Weight | Tensor]:
    stored = checkpoint.weights(_HEAD.match)
    weights = {name.removeprefix("model."): value for name, value in stored.items()}
    is_qwen3_5 = checkpoint.config.text.model_type.startswith("qwen3_5")
    if not is_qwen3_5 or not set(_INPUTS) <= set(weights):
        raise ModelError(
            f"{checkpoint.path} has no Qwen3.5 multi-token-prediction head (mtp.* weights): use "
            "--speculate ngram"
        )
    return weights


class PredictionHead:
    """Implements `DraftNetwork`. It owns the head's weights, and shares the target's embedding."""

    disturbs_state = False
    mapped_bytes = 0  # the target counts them, since the two share a back end

    def __init__(self, path: Path, target: Model, kv_cache_dtype: str = "auto") -> None:
        checkpoint = open_checkpoint(path)
        config = checkpoint.config
        weights = _head_weights(checkpoint)
        bytes_before = target.backend.weight_bytes
        width = config.text.hidden_size
        shapes = dict(zip(_INPUTS, [(width, 2 * width), (width,), (width,)], strict=True))
        misshapen = [name for name in _INPUTS if tuple(weights[name].shape) != shapes[name]]
        refuse(path, "not of the shape that the config gives", misshapen)
        mix, *norms = (weights.pop(name) for name in _INPUTS)
        self._mix = target.backend.projection(Weight.of(mix).to(target.dtype), None)
        self._scales = [
            1 + as_tensor(norm, target.dtype).to(target.device).float() for norm in norms
        ]

        # The head is a model of one layer, whose embedding and output are the target's.
        text = copy.deepcopy(config.text)
        text.num_hidden_layers = 1
        text.layer_types = ["full_attention"]
        text.vocab_size = 1
        text.pad_token_id = None
        text.tie_word_embeddings = True
        family = replace(config.family, renames={r"^mtp\.": "model."})
        config = replace(config, family=family, text=text)
        weights["model.embed_tokens.weight"] = torch.zeros(1, width)
        hf_model = meta_model(config, target.dtype)
        attach_weights(hf_model, weights, config, target.device, path)
        sharding = Sharding(hf_model, config.family, target.ranks.tensor, target.backend)
        sharding.cut_layers()
        spec = spec_of(hf_model, config, config.dtype(str(target.dtype).removeprefix("torch.")))
        small_bytes = layers.small_weight_bytes(hf_model)
        fuse_layers(hf_model, target.backend)
        layers.replace_stateless(hf_model, target.backend, target.dtype)
        layers.replace_attention(hf_model)
        sharding.join()
        self.weight_bytes = target.backend.weight_bytes - bytes_before + small_bytes

        hidden = Part(*_HIDDEN, StateClass.RECURRENT, (1, width), "float32")
        self.spec = replace(spec, parts=(*spec.parts, hidden)).narrowed(kv_cache_dtype)
        self.fingerprint = narrow_fingerprint("mtp 1", self.spec)  # stored keys depend on it
        self._layer = hf_model.base_model
        self._backend = target.backend
        self._epsilon = text.rms_norm_eps
        self._target: Any = target.network
        cast(Any, target.network).base_model.register_forward_hook(_keep_hidden, with_kwargs=True)
        if fused_decoder := getattr(target.network, "fused_decoder", None):
            fused_decoder.keeps_hidden = True
        # As a convolution, these taps give each token the hidden state of the one before.
        self._delay = torch.tensor([[1.0], [0.0]], device=target.device).repeat(1, width)

    def follow(self, batch: Batch, hidden: Tensor | None) -> None:
        assert hidden is not None
        self._run(batch, self._delayed(batch, hidden))

    def guess(self, batch: Batch, carried: Tensor | None) -> tuple[Tensor, Tensor | None]:
        if carried is None:
            slots = batch.indices([span.slot for span in batch.spans])
            carried = batch.memory.tensors[_HIDDEN][slots, 0]
        hidden = self._run(batch, carried)
        return self._target.lm_head(hidden), hidden

    def _delayed(self, batch: Batch, hidden: Tensor) -> Tensor:
        """Return each token's predecessor's hidden state, and keep the last one in the slot."""
        if batch.tape is not None:
            kept = hidden.clone()
            batch.tape.append(lambda again, rows: self._delayed(again, kept[rows]))
        return self._backend.conv(batch, batch.memory.tensors[_HIDDEN], hidden, self._delay, None)

    def _run(self, batch: Batch, before: Tensor) -> Tensor:
        embedded = self._target.get_input_embeddings()(batch.tokens)
        pair = [
            F.rms_norm(x.float(), scale.shape, scale, self._epsilon)
            for x, scale in zip((embedded, before), self._scales, strict=True)
        ]
        hidden: Tensor = self._layer(
            inputs_embeds=self._mix(torch.cat(pair, 1).to(embedded.dtype))[None],
            position_ids=batch.positions[None],
            use_cache=False,
            batch=batch,
            backend=self._backend,
        ).last_hidden_state
        return hidden[0]


def _keep_hidden(module: object, args: object, kwargs: dict[str, Any], output: Any) -> None:
    kwargs["batch"].hidden = output.last_hidden_state[0]
