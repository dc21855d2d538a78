"""A vision tower: transformers' multimodal model, without its text model."""

from concurrent.futures import CancelledError
from dataclasses import replace
from pathlib import Path
from threading import Event
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from torch.nn import functional as F
from transformers.utils.generic import ContextManagers

from warmturn.core.images import Features, Image
from warmturn.errors import WarmturnError
from warmturn.models.checkpoint.conversion import as_tensor
from warmturn.models.checkpoint.tensors import Weights
from warmturn.models.config import BUILDING, Config
from warmturn.models.vision.decoding import decode
from warmturn.models.vision.processors import Processor
from warmturn.models.weights import attach_weights

# A generous count of the activations that are alive at once, in units of the widest layer's.
_LIVE_ACTIVATIONS = 4


class Tower:
    """Owns the tower's weights. It runs in plain torch, on one thread at a time."""

    def __init__(
        self, hf_config: Any, processor: Processor, device: torch.device, dtype: torch.dtype
    ) -> None:
        """Build it without weights. `dtype` is the text model's."""
        self.device = device
        self._dtype = dtype
        # Most CPUs multiply 16-bit floats many times more slowly.
        self._compute_dtype = torch.float32 if device.type == "cpu" else dtype
        self._processor = processor
        self._hf_model = _without_text_model(hf_config, self._compute_dtype)
        self._cancelled = Event()  # that of the image which is being encoded
        self.weight_bytes = self._bytes_once_read()

    @property
    def working_bytes(self) -> int:
        """About the most memory that encoding an image takes on the device."""
        linears = [module for module in self._hf_model.modules() if isinstance(module, _Linear)]
        widest = max(len(linear.stored) for linear in linears)
        values = _LIVE_ACTIVATIONS * widest * self._processor.most_patches
        return values * self._compute_dtype.itemsize

    def read(self, weights: Weights, config: Config, path: Path) -> None:
        """Give it exactly these weights. `config` is the text model's, and `path` for messages."""
        hf_model = self._hf_model
        # The family's renames are for a text model that stands alone.
        config = replace(config, family=replace(config.family, renames={}))
        attach_weights(hf_model, weights, config, self.device, path)
        for name, module in list(hf_model.named_modules()):
            if isinstance(module, nn.Linear):
                stored = as_tensor(module.weight, self._dtype).to(self.device)
                linear = _Linear(stored, module.bias, self._compute_dtype)
                linear.register_forward_pre_hook(self._stop_if_cancelled)
                hf_model.set_submodule(name, linear)
            elif isinstance(module, nn.Embedding):
                table = as_tensor(module.weight, self._compute_dtype)
                module.weight = nn.Parameter(table.to(self.device), requires_grad=False)

    @torch.inference_mode()
    def encode(self, image: Image, cancelled: Event | None = None) -> Features:
        """Decode an image and return its features. Raise CancelledError once that event is set."""
        self._cancelled = cancelled or Event()
        inputs = self._processor.preprocess(decode(image))
        on_device = {name: self._to_device(tensor) for name, tensor in inputs.items()}
        features = self._processor.encode(self._hf_model.model, on_device).to(self._dtype)
        expected = self._processor.placeholder(image.width, image.height).features
        if len(features) != expected:
            raise WarmturnError(f"the tower made {len(features)} features, and not {expected}")
        if not features.isfinite().all():
            raise WarmturnError("the tower's output is not finite: try --dtype float32")
        return features.contiguous().view(torch.uint8).cpu().numpy()

    def _bytes_once_read(self) -> int:
        """Call this before `read`, which narrows the matrices to the text model's type."""
        hf_model = self._hf_model
        as_built = sum(tensor.nbytes for tensor in (*hf_model.parameters(), *hf_model.buffers()))
        matrices = [each.weight for each in hf_model.modules() if isinstance(each, nn.Linear)]
        saved = sum(matrix.nbytes - matrix.numel() * self._dtype.itemsize for matrix in matrices)
        return as_built - saved

    def _to_device(self, tensor: Tensor) -> Tensor:
        dtype = self._compute_dtype if tensor.is_floating_point() else tensor.dtype
        return tensor.to(self.device, dtype)

    def _stop_if_cancelled(self, module: nn.Module, inputs: object) -> None:
        if self._cancelled.is_set():
            raise CancelledError


class _Linear(nn.Module):
    """Keeps its matrix in the text model's type, and widens it for each product."""

    def __init__(self, stored: Tensor, bias: Tensor | None, compute_dtype: torch.dtype) -> None:
        super().__init__()
        self.stored = nn.Buffer(stored)
        self.bias = bias
        self._compute_dtype = compute_dtype

    @property
    def weight(self) -> Tensor:
        return self.stored.to(self._compute_dtype)

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x, self.weight, self.bias)


def _without_text_model(hf_config: Any, dtype: torch.dtype) -> Any:
    """Return the model on the meta device. It keeps its names, so that checkpoints' rules apply."""
    hf_class: Any = transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING[type(hf_config)]
    hf_config.dtype = hf_config.vision_config.dtype = dtype
    hf_config._attn_implementation = "sdpa"
    with BUILDING, ContextManagers(hf_class.get_init_context(dtype, False, False, False)):
        hf_model = hf_class(hf_config)
    del hf_model.lm_head
    for name in ("language_model", "text_model"):
        if hasattr(hf_model.model, name):
            delattr(hf_model.model, name)
    return hf_model
