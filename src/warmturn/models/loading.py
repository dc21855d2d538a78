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
from warmturn.models.fused import FusedDecoder
from warmturn.models.model import Model
from warmturn.models.shape import cost_of, spec_of
from warmturn.models.weights import Weights, check_loaded, is_text_weight, open_weights
from warmturn.ops.backend import Arithmetic
from warmturn.ops.libc import release_workers
from warmturn.ops.rounding import BITS
from warmturn.ops.select import choose_backend
from warmturn.store.digests import stamp

# Parameters of recurrent layers and routers that stay in float32, whatever the model's type.
_FLOAT32_PARAMETERS = [
    "A_log",
    "dt_bias",
    "mixer.D",
    "mamba.D",
    "e_score_correction_bias",
    "expert_bias",
]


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
    """Return the model in `folder`, ready to run.

    `digests` is a folder in which to cache the hashes of weight files. `arithmetic` overrides how a
    CPU multiplies 16-bit weights. The other arguments are those of `Settings`.
    """
    config = read_config(folder / "config.json")
    config.require_loadable()
    torch_device = _resolve_device(device)
    dtype_name = config.dtype(dtype)
    torch_dtype = getattr(torch, dtype_name)
    backend = choose_backend(torch_device, torch_dtype, arithmetic, kernels)
    backend.bits = BITS[quantization] if quantization else None
    arithmetic_name = f"{backend.name}-{quantization}" if quantization else backend.name
    files = weight_files(folder)
    try:
        # The files are read twice, to load and to hash. Their stamps show a change in between.
        stamps = [stamp(file) for file in files]
        with open_weights(files, config, lambda name: is_text_weight(name, config)) as weights:
            hf_model = load_transformers_model(folder, weights, config, torch_dtype)
            hf_model.requires_grad_(False).to(torch_device)
        model_fingerprint = fingerprint(config, files, dtype_name, arithmetic_name, digests)
        if stamps != [stamp(file) for file in files]:
            raise ModelError(f"the weights in {folder} changed while they were loading")
    except OSError as error:
        raise ModelError(f"cannot read the weights in {folder}: {error}") from error

    small_bytes = layers.small_weight_bytes(hf_model)
    layers.replace_mixers(hf_model, config.family, backend)
    spec = spec_of(hf_model, config, dtype_name)
    norm_offset = config.family.norm_offset
    if backend.fuses and norm_offset is not None and config.text.hidden_act == "silu":
        hf_model.fused_decoder = FusedDecoder(hf_model, backend, norm_offset)
    layers.replace_stateless(hf_model, backend, torch_dtype)
    layers.replace_attention(hf_model)
    release_workers()  # the model will run on another thread
    return Model(
        spec=spec,
        device=torch_device,
        dtype=torch_dtype,
        vocab_size=config.text.vocab_size,
        context_length=config.context_length,
        fingerprint=model_fingerprint,
        weight_bytes=backend.weight_bytes + small_bytes,
        cost=cost_of(config),
        backend=backend,
        network=hf_model,
    )


def _resolve_device(name: str) -> torch.device:
    """Return the device with this name. "auto" is the accelerator if there is one, else the CPU."""
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    default = accelerator or torch.device("cpu")
    try:
        device = default if name == "auto" else torch.device(name)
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
    """Return transformers' model with exactly these weights. `folder` is only for messages."""
    base = config.hf_class
    # transformers reads which parameters stay in float32 from the class, so this needs a subclass.
    # It keeps the class's name, by which transformers finds the checkpoint's weight conversions.
    float32_parameters = [*(base._keep_in_fp32_modules_strict or ()), *_FLOAT32_PARAMETERS]
    attributes = {
        "__module__": base.__module__,
        "_keep_in_fp32_modules_strict": float32_parameters,
        "_keep_in_fp32_modules": None,
    }
    subclass: Any = type(base.__name__, (base,), attributes)
    text = copy.deepcopy(config.text)
    if config.quantization:
        text.quantization_config = {"quant_method": config.quantization, "dequantize": True}
    try:
        hf_model, report = subclass.from_pretrained(
            None,
            state_dict=dict(weights),
            config=text,
            dtype=dtype,
            key_mapping=dict(config.family.renames) or None,
            attn_implementation="eager",
            experts_implementation="eager",
            ignore_mismatched_sizes=True,  # `check_loaded` refuses them, and names them
            output_loading_info=True,
        )
    except Exception as error:  # from transformers, safetensors or torch
        raise ModelError(f"cannot load the weights in {folder}: {error}") from error
    check_loaded(folder, weights, hf_model, report)
    return hf_model.eval()
