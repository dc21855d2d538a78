"""Loads a checkpoint through transformers, and moves it onto warmturn's operators."""

import copy
from pathlib import Path
from typing import Any

import torch

from warmturn.errors import ConfigError, ModelError
from warmturn.models import layers
from warmturn.models.config import Config, read_config
from warmturn.models.files import weight_files
from warmturn.models.fingerprint import fingerprint
from warmturn.models.fused import Trunk
from warmturn.models.model import Model
from warmturn.models.shape import cost_of, spec_of
from warmturn.models.weights import Weights, check_loaded, is_text_weight, open_weights
from warmturn.ops.backend import Arithmetic
from warmturn.ops.libc import release_workers
from warmturn.ops.reference.quantized import BITS
from warmturn.ops.select import choose_backend
from warmturn.store.digests import stamp

_GATES = ["A_log", "dt_bias", "mixer.D", "mamba.D"]


def load_model(
    folder: Path,
    device: str = "auto",
    dtype: str = "auto",
    digests: Path | None = None,
    *,
    arithmetic: Arithmetic | None = None,
    kernels: str = "auto",
    quantization: str | None = None,
) -> Model:
    """`digests` is a folder in which to remember the hashes of weight files.

    `arithmetic` overrides how a CPU multiplies 16-bit weights.
    """
    config = read_config(folder / "config.json")
    config.require_loadable()
    place, dtype_name = _device(device), config.dtype(dtype)
    torch_dtype = getattr(torch, dtype_name)
    backend = choose_backend(place, torch_dtype, arithmetic, kernels)
    backend.bits = BITS[quantization] if quantization else None
    rounding = f"{backend.name}-{quantization}" if quantization else backend.name
    files = weight_files(folder)
    try:
        stamps = [stamp(file) for file in files]
        with open_weights(files, config, lambda name: is_text_weight(name, config)) as weights:
            stock = (
                load_transformers_model(folder, weights, config, torch_dtype)
                .requires_grad_(False)
                .to(place)
            )
        identity = fingerprint(config, files, dtype_name, rounding, digests)
        if stamps != [stamp(file) for file in files]:
            raise ModelError(f"the weights in {folder} changed while they were loading")
    except OSError as error:
        raise ModelError(f"cannot read the weights in {folder}: {error}") from error

    weight_bytes = sum(weight.nbytes for weight in stock.parameters())
    layers.replace_mixers(stock, config.family, backend)
    spec, offset = spec_of(stock, config, dtype_name), config.family.norm_offset
    if backend.fuses and offset is not None and config.text.hidden_act == "silu":
        stock.trunk = Trunk(stock, backend, offset)
    layers.replace_stateless(stock, backend)
    layers.replace_attention(stock)
    release_workers()
    return Model(
        spec=spec,
        device=place,
        dtype=torch_dtype,
        vocab_size=config.text.vocab_size,
        context_length=config.context_length,
        fingerprint=identity,
        weight_bytes=weight_bytes - backend.bytes_saved,
        cost=cost_of(config),
        backend=backend,
        network=stock,
    )


def _device(name: str) -> torch.device:
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    try:
        device = (accelerator or torch.device("cpu")) if name == "auto" else torch.device(name)
    except RuntimeError as error:
        raise ConfigError(f"{name!r} is not a device: try auto, cpu, cuda or cuda:1") from error
    if device.type == "cpu":
        return torch.device("cpu")
    present = accelerator is not None and accelerator.type == device.type
    if not present or (device.index or 0) >= torch.accelerator.device_count():
        raise ConfigError(f"the device {name!r} is not available on this machine")
    return torch.device(device.type, device.index or 0)


def load_transformers_model(
    folder: Path, weights: Weights, config: Config, dtype: torch.dtype
) -> Any:
    """transformers' model, with exactly these weights. `folder` is named in errors."""
    base = config.stock_class
    # transformers reads these from the class, and finds a layout's conversions by the class's name.
    settings = {
        "__module__": base.__module__,
        "_keep_in_fp32_modules_strict": [*(base._keep_in_fp32_modules_strict or ()), *_GATES],
        "_keep_in_fp32_modules": None,
    }
    loader: Any = type(base.__name__, (base,), settings)
    text = copy.deepcopy(config.text)
    if config.quantization:
        text.quantization_config = {"quant_method": config.quantization, "dequantize": True}
    try:
        stock, report = loader.from_pretrained(
            None,
            state_dict=dict(weights),
            config=text,
            dtype=dtype,
            key_mapping=dict(config.family.renames) or None,
            attn_implementation="eager",
            experts_implementation="eager",
            ignore_mismatched_sizes=True,
            output_loading_info=True,
        )
    except Exception as error:  # from transformers, safetensors or torch
        raise ModelError(f"cannot load the weights in {folder}: {error}") from error
    check_loaded(folder, weights, stock, report)
    return stock.eval()
