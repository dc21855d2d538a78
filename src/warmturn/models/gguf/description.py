"""What a GGUF file says of its model's architecture, with a record of what has been read.

A key that nothing reads may change the model's arithmetic, so it makes the file unsupported.
"""

from typing import Any

import numpy as np

from warmturn.errors import ModelError
from warmturn.models.advice import damaged, unsupported
from warmturn.models.gguf.file import GgufModel

# These only repeat what the tensors show, or do not bear on text.
_REDUNDANT_KEYS = {
    "attention.layer_norm_epsilon",
    "attention.recurrent_layers",
    "expert_feed_forward_length",
    "expert_shared_count",
    "expert_shared_feed_forward_length",
    "feed_forward_length",
    "full_attention_interval",
    "leading_dense_block_count",
    "rope.dimension_sections",  # in text, the positions of all sections are equal
    "rope.scaling.finetuned",
    "rope.scaling.original_context_length",
    "tensor_data_layout",
    "vocab_size",
}
# With one of these values, a key is as good as absent.
_NEUTRAL_VALUES: dict[str, tuple[object, ...]] = {
    "attention.causal": (True,),
    "attention.sliding_window": (0,),
    "expert_count": (0,),
    "expert_group_count": (0, 1),
    "expert_group_used_count": (0, 1),
    "expert_used_count": (0,),
    "expert_weights_scale": (0, 1),
    "pooling_type": (0,),
    "rope.scaling.attn_factor": (1,),
    "rope.scaling.yarn_ext_factor": (1,),
}
# Keys outside the architecture's own, which say that the weights were rotated.
_HADAMARD_KEYS = "prism.hadamard."
_MAX_LAYERS = 1024


class Keys:
    """The keys under one prefix, which are named without it. One without a default is required."""

    def __init__(self, model: GgufModel, prefix: str) -> None:
        self.model = model
        self._prefix = f"{prefix}."
        self._read: set[str] = set()

    def __contains__(self, key: str) -> bool:
        return self._prefix + key in self.model.metadata

    def value(self, key: str, default: Any = None) -> Any:
        self._read.add(key)
        value = self.model.metadata.get(self._prefix + key, default)
        if value is None:
            raise damaged(f"{self.model.path} lacks the key {self._prefix}{key}")
        return value

    def integer(self, key: str, default: int | None = None) -> int:
        """Return a count. It may be listed by layer, with 0 for layers that it is not about."""
        value = self.value(key, default)
        if isinstance(value, list):
            distinct = set(value) - {0} or {0}
            if len(distinct) > 1:
                raise self.unsupported(f"its {self._prefix}{key} differs between layers")
            value = distinct.pop()
        if not isinstance(value, int) or value < 0:
            raise self._wrong_value(key)
        return value

    def real(self, key: str, default: float | None = None) -> float:
        """Return the shortest decimal that rounds to the stored float32, as a config has it."""
        return self._as_real(key, self.value(key, default))

    def reals(self, key: str, count: int) -> list[float]:
        """Return a list of `count` numbers, each as `real` would."""
        values = self.value(key)
        if not isinstance(values, list) or len(values) != count:
            raise self._wrong_value(key)
        return [self._as_real(key, value) for value in values]

    def require(self, key: str, expected: object) -> None:
        """Raise if the key is there with another value."""
        if self.value(key, expected) != expected:
            raise self._wrong_value(key)

    def ignore(self, start: str) -> None:
        """Accept any value of the keys that start like this."""
        self._read.update(key for key in self._own_keys() if key.startswith(start))

    def refuse_unread(self) -> None:
        for key in self._own_keys():
            if key in self._read or key in _REDUNDANT_KEYS:
                continue
            if self.value(key) not in _NEUTRAL_VALUES.get(key, ()):
                raise self._wrong_value(key)
        if any(key.startswith(_HADAMARD_KEYS) for key in self.model.metadata):
            raise self.unsupported(f"its weights are rotated ({_HADAMARD_KEYS}*)")

    def unsupported(self, reason: str) -> ModelError:
        return unsupported(f"{self.model.path} is not supported: {reason}")

    def _as_real(self, key: str, value: object) -> float:
        if not isinstance(value, int | float) or not np.isfinite(value):
            raise self._wrong_value(key)
        return float(str(np.float32(value)))

    def _own_keys(self) -> list[str]:
        own = [key for key in self.model.metadata if key.startswith(self._prefix)]
        return [key.removeprefix(self._prefix) for key in own]

    def _wrong_value(self, key: str) -> ModelError:
        return self.unsupported(f"its {self._prefix}{key} is {self.value(key)!r:.80}")


class Description(Keys):
    """A text model's keys, whose prefix is its architecture, and the tensors of its layers."""

    def __init__(self, model: GgufModel, architecture: str) -> None:
        super().__init__(model, architecture)
        # Prediction heads are stored as further layers.
        self.layer_count = self.integer("block_count") - self.integer("nextn_predict_layers", 0)
        if not 0 < self.layer_count <= _MAX_LAYERS:
            raise self.unsupported(f"it has {self.layer_count} layers")

    def layers_with(self, name: str) -> list[bool]:
        """Return whether each layer has a tensor, such as "attn_q.bias"."""
        return [f"blk.{layer}.{name}" in self.model.tensors for layer in range(self.layer_count)]

    def has(self, name: str) -> bool:
        return any(self.layers_with(name))

    def shape(self, name: str) -> tuple[int, ...]:
        """Return a tensor's shape in the first layer that has it."""
        if not self.has(name):
            raise damaged(f"{self.model.path} lacks the tensor {name} in every layer")
        layer = self.layers_with(name).index(True)
        return self.model.tensors[f"blk.{layer}.{name}"].shape

    def inputs_of(self, matrix: str) -> int:
        """Return the number of inputs of a matrix, such as "ffn_down", or 0 if no layer has it."""
        name = f"{matrix}.weight"
        return self.shape(name)[-1] if self.has(name) else 0
