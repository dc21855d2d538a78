"""Writes and changes GGUF files with the gguf package, and runs them in transformers."""

from dataclasses import dataclass, field
from functools import cache

import gguf
import numpy as np
import torch
import transformers

from warmturn.models.gguf import read_gguf_config, read_gguf_weights
from warmturn.ops.weights import Weight

_WRITTEN_BY_THE_PACKAGE = ("GGUF.", "general.architecture")
_EMBEDDINGS = ("model.embed_tokens.weight", "model.embeddings.weight")


@dataclass
class Contents:
    """A whole model in memory. A tensor is a float array, or a type and an array of its bytes."""

    architecture: str
    metadata: dict = field(default_factory=dict)
    tensors: dict = field(default_factory=dict)

    @staticmethod
    def read(path):
        """Read a file with the package's own reader, and dequantise its tensors."""
        reader = gguf.GGUFReader(path)
        metadata = {
            key: entry.contents()
            for key, entry in reader.fields.items()
            if not key.startswith(_WRITTEN_BY_THE_PACKAGE)
        }
        tensors = {t.name: np.array(gguf.dequantize(t.data, t.tensor_type)) for t in reader.tensors}
        return Contents(reader.fields["general.architecture"].contents(), metadata, tensors)

    def write(self, path, **options):
        writer = gguf.GGUFWriter(path, self.architecture, **options)
        for key, value in self.metadata.items():
            kind = gguf.GGUFValueType.get_type(value)
            if kind == gguf.GGUFValueType.INT32:
                kind = gguf.GGUFValueType.UINT32
            writer.add_key_value(key, value, kind)
        for name, tensor in self.tensors.items():
            kind, data = tensor if isinstance(tensor, tuple) else (None, tensor)
            writer.add_tensor(name, data, raw_dtype=kind)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return path

    def quantise(self, kinds, seed=0):
        """Give the matrices these types in turn, where their rows are whole blocks."""
        generator = np.random.default_rng(seed)
        turn = 0
        for name, values in self.tensors.items():
            kind = kinds[turn % len(kinds)]
            is_matrix = name.endswith(".weight") and values.ndim > 1 and "_inp" not in name
            if is_matrix and values.shape[-1] % gguf.GGML_QUANT_SIZES[kind][0] == 0:
                self.tensors[name] = kind, _quantised(values, kind, generator)
                turn += 1
        return self


def _quantised(values, kind, generator):
    try:
        return gguf.quantize(values, kind)
    except NotImplementedError:
        # The package cannot write K-quants or IQ types. Random blocks of a like size will do.
        blocks, sizes = _blocks_with_sizes(kind)
        alike = blocks[np.argsort(np.abs(np.log((sizes + 1e-30) / values.std())))[:64]]
        count = values.size // gguf.GGML_QUANT_SIZES[kind][0]
        return generator.choice(alike, count).reshape(*values.shape[:-1], -1)


@cache
def _blocks_with_sizes(kind):
    blocks = random_blocks(kind, 4096, np.random.default_rng(0))
    return blocks, np.sqrt(np.square(gguf.dequantize(blocks, kind), dtype=np.float64).mean(1))


def random_blocks(kind, count, generator):
    """Return `count` blocks of random bytes, all of whose values are finite."""
    _, block_bytes = gguf.GGML_QUANT_SIZES[kind]
    blocks = generator.integers(0, 256, (2 * count + 16, block_bytes), np.uint8)
    if kind == gguf.GGMLQuantizationType.NVFP4:
        blocks[:, :4] &= 0x7F  # its scales have no sign
    with np.errstate(all="ignore"):
        is_finite = np.isfinite(gguf.dequantize(blocks, kind)).all(1)
    return blocks[is_finite][:count]


def small_llama(width=32, seed=0):
    """A model of one layer, with only the keys that the oldest converters wrote."""
    generator = np.random.default_rng(seed)
    shapes = {
        "token_embd": (128, width),
        "output_norm": (width,),
        "blk.0.attn_norm": (width,),
        "blk.0.ffn_norm": (width,),
        "blk.0.attn_k": (width // 2, width),
        "blk.0.attn_v": (width // 2, width),
    }
    for matrix in ("attn_q", "attn_output", "ffn_gate", "ffn_up", "ffn_down"):
        shapes[f"blk.0.{matrix}"] = (width, width)
    tensors = {}
    for name, shape in shapes.items():
        noise = generator.standard_normal(shape, np.float32)
        tensors[f"{name}.weight"] = 1 + noise / 10 if len(shape) == 1 else noise / width**0.5
    metadata = {
        "llama.block_count": 1,
        "llama.context_length": 4096,
        "llama.embedding_length": width,
        "llama.feed_forward_length": width,
        "llama.attention.head_count": 4,
        "llama.attention.head_count_kv": 2,
        "llama.attention.layer_norm_rms_epsilon": 1e-5,
    }
    return Contents("llama", metadata, tensors)


def text_config(path):
    return transformers.AutoConfig.for_model(**read_gguf_config(path))


def weights_of(path):
    return read_gguf_weights(path, text_config(path))


def in_transformers(path):
    """Return transformers' own float32 model with a file's weights, and no others."""
    model = transformers.AutoModelForCausalLM.from_config(text_config(path), dtype=torch.float32)
    state = {}
    for name, value in weights_of(path).items():
        state[name] = value.floats() if isinstance(value, Weight) else value
        if model.config.model_type == "gpt_oss" and state[name].ndim == 3:
            state[name] = state[name].mT
    if model.config.tie_word_embeddings:
        state["lm_head.weight"] = next(state[name] for name in state if name in _EMBEDDINGS)
    model.load_state_dict({name: state[name] for name in state if not name.startswith("mtp.")})
    return model.eval()
