"""Checkpoints that quantisation tools wrote, and the values that those tools read back."""

import json
import re
from pathlib import Path
from types import SimpleNamespace

import torch
import transformers
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from serving import save_model

from warmturn.models.formats import open_checkpoint

FIXTURES = Path(__file__).parents[1] / "models/prequantized/fixtures"
_WEIGHTS = "model.safetensors"
_ONE_LAYER = {"num_hidden_layers": 1, "intermediate_size": 96}
FIXTURE_SIZES = {"llama": _ONE_LAYER, "qwen3_moe": _ONE_LAYER}


def sketch(matrix):
    """Return a number for each row, which changes if any of the row's weights does."""
    mix = 1 + torch.arange(matrix.shape[1], dtype=torch.float64).square().cos() / 2
    return (matrix.double() @ mix).float()


class Checkpoint:
    """A folder of float weights, whose matrices are replaced one by one with quantised ones."""

    def __init__(self, folder):
        self.folder = folder
        self.tensors = {name: t.clone() for name, t in load_file(folder / _WEIGHTS).items()}
        # The same checkpoint in floats, with the values that the tools read back.
        self.values = dict(self.tensors)
        self.quantised = []
        self._float_config = (folder / "config.json").read_text()

    def replace(self, name, tensors, values):
        del self.tensors[name]
        self.tensors |= tensors
        self.values[name] = values.float().contiguous()
        self.quantised.append(name)

    def declare(self, settings):
        config = json.loads(self._float_config) | {"quantization_config": settings}
        (self.folder / "config.json").write_text(json.dumps(config))

    def settings(self):
        return json.loads((self.folder / "config.json").read_text())["quantization_config"]

    def save(self):
        tensors = {name: tensor.contiguous() for name, tensor in self.tensors.items()}
        save_file(tensors, self.folder / _WEIGHTS, {"format": "pt"})
        return self

    def read(self):
        """Return the saved checkpoint's weights, as warmturn reads them."""
        return open_checkpoint(self.folder).weights(lambda name: True)

    def oracle(self, auto_class=transformers.AutoModelForCausalLM):
        """Return transformers' model, on the dequantised values."""
        folder = self.folder / "floats"
        folder.mkdir(exist_ok=True)
        (folder / "config.json").write_text(self._float_config)
        save_file(self.values, folder / _WEIGHTS, {"format": "pt"})
        return auto_class.from_pretrained(folder, dtype=torch.float32)


def from_fixture(name, folder):
    """Return a checkpoint with a fixture's modules, once their values are known to be right."""
    path = FIXTURES / f"{name}.safetensors"
    with safe_open(path, "pt") as file:
        about = json.loads(file.metadata()["about"])
    save_model(folder, about["family"], **FIXTURE_SIZES[about["family"]])
    checkpoint = Checkpoint(folder)
    for file_name, settings in about["files"].items():
        if file_name == "config.json":
            checkpoint.declare(settings["quantization_config"])
        else:
            (folder / file_name).write_text(json.dumps(settings))
    stored = {key: tensor.clone() for key, tensor in load_file(path).items()}
    sketches = {
        f"{key.removeprefix('sketch/')}.weight": stored.pop(key)
        for key in list(stored)
        if key.startswith("sketch/")
    }
    for key in sketches:
        del checkpoint.tensors[key]
    checkpoint.tensors |= stored
    weights = checkpoint.save().read()
    for key, expected in sketches.items():
        checkpoint.values[key] = weights[key].floats()
        torch.testing.assert_close(sketch(checkpoint.values[key]), expected, atol=2e-6, rtol=0)
        checkpoint.quantised.append(key)
    return checkpoint


def by_transformers(checkpoint, pattern, **settings):
    """Quantise the matching tensors to FP8 with transformers' own converter."""
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

    config = transformers.FineGrainedFP8Config(**settings)
    quantizer = SimpleNamespace(quantization_config=config)
    for name in [name for name in checkpoint.tensors if re.search(pattern, name)]:
        tensors = Fp8Quantize(quantizer).convert({name: checkpoint.tensors[name]})
        values = Fp8Dequantize(quantizer)._dequantize_one(*tensors.values(), torch.float32)
        checkpoint.replace(name, tensors, values)
    checkpoint.declare(config.to_dict())
    return checkpoint.save()


def by_compressed_tensors(checkpoint, groups):
    """Quantise with compressed-tensors. `groups` maps patterns to presets or arguments."""
    from compressed_tensors import ModelCompressor, quantization

    schemes = {}
    for pattern, group in groups.items():
        targets = [f"re:{pattern}"]
        if isinstance(group, str):
            schemes[pattern] = quantization.preset_name_to_scheme(group, targets)
        else:
            schemes[pattern] = quantization.QuantizationScheme(targets=targets, weights=group)
    layers = _as_linear_layers(checkpoint.tensors)
    config = quantization.QuantizationConfig(config_groups=schemes)
    quantization.apply_quantization_config(layers, config)
    chosen = {n: m for n, m in layers.named_modules() if hasattr(m, "quantization_scheme")}
    values = {name: _calibrate(layer) for name, layer in chosen.items()}
    compressor = ModelCompressor.from_pretrained_model(layers)
    compressor.compress_model(layers)
    compressor.update_config(checkpoint.folder)
    for name, layer in chosen.items():
        checkpoint.replace(f"{name}.weight", layer.state_dict(prefix=f"{name}."), values[name])
    return checkpoint.save()


def _as_linear_layers(tensors):
    """Return a module with a layer for each matrix. Tools see each expert as such a layer."""
    root = torch.nn.Module()
    for name, tensor in tensors.items():
        if name.endswith(".weight") and tensor.ndim == 2:
            *path, last = name.removesuffix(".weight").split(".")
            parent = root
            for step in path:
                if not hasattr(parent, step):
                    parent.add_module(step, torch.nn.Module())
                parent = getattr(parent, step)
            layer = torch.nn.Linear(*reversed(tensor.shape), bias=False)
            layer.weight.data = tensor.clone()
            parent.add_module(last, layer)
    return root


@torch.no_grad()
def _calibrate(layer):
    """Set a layer's scales from its extremes, and return the values that it will then stand for."""
    from compressed_tensors.quantization import fake_quantize
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    args = layer.quantization_scheme.weights
    weight = layer.weight.data
    outputs, inputs = weight.shape
    height, width = args.block_structure or (1, args.group_size or inputs)
    if args.strategy == "tensor":
        height = outputs
    padded = torch.nn.functional.pad(weight, (0, -inputs % width, 0, -outputs % height))
    blocks = padded.unflatten(1, (-1, width)).unflatten(0, (-1, height))
    global_scale = None
    if args.strategy == "tensor_group":
        global_scale = generate_gparam(weight.min(), weight.max())
        layer.weight_global_scale.copy_(global_scale)
    scale, zero = calculate_qparams(blocks.amin((1, 3)), blocks.amax((1, 3)), args, global_scale)
    layer.weight_scale.copy_(scale.float().view_as(layer.weight_scale))
    layer.weight_zero_point.copy_(zero.view_as(layer.weight_zero_point))
    return fake_quantize(weight, layer.weight_scale, layer.weight_zero_point, args, global_scale)
