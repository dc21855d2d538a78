"""Tiny models with vision towers, and a `rig.py` that holds them against transformers."""

import io
import json
import re
import tempfile
from dataclasses import replace
from functools import cache
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace

import drafting
import numpy as np
import PIL.Image
import pytest
import rig
import tiny
import torch
import transformers
from safetensors.torch import load_file, save_file

from warmturn.core.images import Image
from warmturn.runner.image_encoder import vision_of
from warmturn.runner.loading import load
from warmturn.settings import Settings

IMAGE_TOKEN = 127
_IMAGE_TOKENS = ("<|image_pad|>", "<image_soft_token>", "<|image|>", "<image>")
_BORDER = 126  # every other special token of a placeholder
_NEWLINE = 125
_VIDEO_TOKEN = 124

_VIT = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1, "patch_size": 4}
_QWEN_TOWER = {
    "depth": 2,
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_heads": 2,
    "patch_size": 4,
    "out_hidden_size": 64,
    "num_position_embeddings": 16,
}
_QWEN_PROCESSOR = {"patch_size": 4, "size": {"shortest_edge": 64, "longest_edge": 64 * 64}}
_GEMMA4_PROCESSOR = {"patch_size": 2, "pooling_kernel_size": 2, "max_soft_tokens": 70}


def _qwen(text, sections, changes=(), **tower):
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": sections}
    fields = {"vision_config": _QWEN_TOWER | tower, "video_token_id": _VIDEO_TOKEN}
    changes = {"rope_parameters": rope, "partial_rotary_factor": 1.0} | dict(changes)
    return text, changes, fields, _QWEN_PROCESSOR


def _smolvlm():
    fields = {
        "vision_config": _VIT | {"num_attention_heads": 2, "image_size": 16},
        "scale_factor": 2,
    }
    processor = {"size": {"longest_edge": 48}, "max_image_size": {"longest_edge": 16}}
    return "llama", {}, fields | {"pad_token_id": 0}, processor


# By `model_type`: the text model in `tiny`, changes to it, the other fields, and the processor's.
_MODELS = {
    "qwen3_5": _qwen("qwen3_5", [3, 3, 2]),
    "qwen3_5_moe": _qwen("qwen3_5_moe", [3, 3, 2]),
    "qwen3_vl": _qwen("qwen3_vl", [3, 3, 2], deepstack_visual_indexes=[0, 1]),
    "qwen3_vl_moe": _qwen("qwen3_vl_moe", [3, 3, 2], deepstack_visual_indexes=[1]),
    "qwen4_exp": _qwen("qwen4_exp", [3, 3, 2], {"indexer_head_dim": 16}),
    "gemma3": (
        "gemma3",
        {},
        {
            "vision_config": _VIT
            | {"num_attention_heads": 2, "image_size": 40, "vision_use_head": False},
            "mm_tokens_per_image": 25,  # more than the window
            "image_token_index": IMAGE_TOKEN,
        },
        {"size": {"height": 40, "width": 40}},
    ),
    "gemma4": (
        "gemma4",
        {"use_bidirectional_attention": "vision"},
        {
            "vision_config": _VIT
            | {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 8}
            | {"patch_size": 2, "pooling_kernel_size": 2, "position_embedding_size": 160}
            | {"use_clipped_linears": True, "standardize": True}
        },
        _GEMMA4_PROCESSOR,
    ),
    "gemma4_unified": (
        "gemma4_unified",
        {"use_bidirectional_attention": "vision", "sliding_window": 72},
        {
            "vision_config": {"patch_size": 2, "pooling_kernel_size": 2, "mm_posemb_size": 80}
            | {"mm_embed_dim": 16, "output_proj_dims": 16}
        },
        _GEMMA4_PROCESSOR,
    ),
    "idefics3": _smolvlm(),
    "smolvlm": _smolvlm(),
}
FAMILIES = tuple(_MODELS)
# The folder of each one's processor in transformers, and the start of that class's name.
_PROCESSORS = {
    "qwen": ("qwen2_vl", "Qwen2VL"),
    "gemma3": ("gemma3", "Gemma3"),
    "gemma4": ("gemma4", "Gemma4"),
    "idefics3": ("idefics3", "Idefics3"),
    "smolvlm": ("smolvlm", "SmolVLM"),
}


def families(quick=("qwen3_5", "gemma3")):
    return [
        pytest.param(each, marks=() if each in quick else pytest.mark.slow) for each in FAMILIES
    ]


def save(family, folder, seed=0, **text_changes):
    """Write a checkpoint with its processor's settings, and return transformers' model."""
    text, changes, fields, processor = _MODELS[family]
    text_config = tiny.config(text, **changes | text_changes)
    token = {} if family == "gemma3" else {"image_token_id": IMAGE_TOKEN}
    fields = json.loads(json.dumps(fields)) | token
    config = transformers.AutoConfig.for_model(family, text_config=text_config, **fields)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        model = transformers.AutoModelForImageTextToText.from_config(config, dtype=torch.float32)
    tiny.sensitise(model.eval(), seed)
    for name, buffer in model.named_buffers():  # Gemma 4's tower clips, and shifts its output
        if name.endswith(("put_max", "std_bias")):
            buffer.fill_(0.8)
    model.save_pretrained(folder)
    (Path(folder) / "preprocessor_config.json").write_text(json.dumps(processor))
    return model


def settings(**fields):
    return Settings(**{"disk_cache": 0, "device_cache": 2**25} | fields)


def pair(family, kernels="auto"):
    """transformers' multimodal model, and the same checkpoint as warmturn loads it."""
    return _pair(family, kernels)


@cache
def _pair(family, kernels):
    with tempfile.TemporaryDirectory() as folder:
        return save(family, folder), load(Path(folder), settings(kernels=kernels))


def rig_of(hf_model, model, **options):
    """A rig for a model that the test has loaded itself."""
    made = Rig(model=model, **options)
    made.hf_model = hf_model
    return made


def with_head(folder):
    """`pair("qwen3_5")`, with the prediction head of `drafting.py`."""
    drafting.save_with_head(folder / "text")
    save("qwen3_5", folder)
    text, weights = (load_file(path / "model.safetensors") for path in (folder / "text", folder))
    weights |= {name: weight for name, weight in text.items() if name.startswith("mtp.")}
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return load(folder, settings(speculate="mtp"))


def picture(seed, width=40, height=24):
    pixels = np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8)
    file = io.BytesIO()
    PIL.Image.fromarray(pixels).save(file, "PNG")
    return Image(file.getvalue(), width, height, f"picture {seed}")


def words(count, seed):
    """Text, without the tokens of placeholders."""
    return np.random.default_rng(seed).integers(3, 120, count).tolist()


def tokens_of(placeholder):
    """Stands in for a tokenizer. Qwen's borders come from its chat template."""
    pieces = re.findall(r"<[^<>]+>|\n", placeholder.text)
    ids = [
        IMAGE_TOKEN if piece in _IMAGE_TOKENS else _NEWLINE if piece == "\n" else _BORDER
        for piece in pieces
    ]
    return [_BORDER, *ids, _BORDER] if placeholder.grid else ids


def hf_processor(family):
    folder, name = next(value for key, value in _PROCESSORS.items() if family.startswith(key))
    module = import_module(f"transformers.models.{folder}.image_processing_pil_{folder}")
    return getattr(module, f"{name}ImageProcessorPil")(**json.loads(json.dumps(_MODELS[family][3])))


def hf_placeholder_text(family, pixels):
    """What transformers' whole processor writes for an image. It needs a tokenizer to be built."""
    processor = hf_processor(family)
    names = SimpleNamespace(image_processor=processor, image_seq_len=4)
    options = {}
    if family.startswith("qwen"):
        whole = transformers.Qwen3VLProcessor
        names.image_token = "<|image_pad|>"
    elif family.startswith("gemma4"):
        whole = transformers.Gemma4Processor
        names.boi_token, names.image_token, names.eoi_token = "<|image>", "<|image|>", "<image|>"
    else:
        whole = transformers.Idefics3Processor
        names.image_token, names.fake_image_token = "<image>", "<fake_token_around_image>"
        names.global_image_tag = "<global-img>"
        options = {"return_row_col_info": True}
    return whole.replace_image_token(names, processor(images=pixels, **options), 0)


def _merge_squares(inputs, side):
    """Join Gemma 4's patches into the squares that its unified model reads."""
    merged, positions = [], []
    for patches, where in zip(inputs["pixel_values"], inputs["image_position_ids"], strict=True):
        columns, rows = (where.max(0).values + 1).tolist()
        size = round((patches.shape[1] / 3) ** 0.5)
        grid = patches[: rows * columns].view(rows // side, side, columns // side, side, size, -1)
        squares = grid.permute(0, 2, 1, 4, 3, 5).flatten(2).flatten(0, 1)
        index = torch.arange(len(squares))
        at = torch.stack([index % (columns // side), index // (columns // side)], 1)
        padding = (0, 0, 0, len(patches) // side**2 - len(squares))
        merged.append(torch.nn.functional.pad(squares, padding))
        positions.append(torch.nn.functional.pad(at, padding, value=-1))
    return {"pixel_values": torch.stack(merged), "image_position_ids": torch.stack(positions)}


@torch.no_grad()
def oracle(hf_model, tokens, images):
    """The logits after every token, from one untouched forward with the pixels."""
    ids = torch.tensor([tokens])
    family = hf_model.config.model_type
    inputs = {}
    if images:
        pixels = [PIL.Image.open(io.BytesIO(image.data)) for image in images]
        inputs = dict(hf_processor(family)(images=pixels, return_tensors="pt"))
        inputs = {name: value for name, value in inputs.items() if not name.startswith("num_")}
        if family == "gemma4_unified":
            inputs = _merge_squares(inputs, _GEMMA4_PROCESSOR["pooling_kernel_size"])
        if family.startswith(("qwen", "gemma")):
            name = "token_type_ids" if family == "gemma3" else "mm_token_type_ids"
            inputs[name] = (ids == IMAGE_TOKEN).long()
    return hf_model(input_ids=ids, use_cache=False, **inputs).logits[0].float()


def build_prompt(model, parts):
    """Return the tokens and the placed images of a list of token ids and `Image`s."""
    image_format = vision_of(model).format
    tokens, images = [], []
    for part in parts:
        if isinstance(part, Image):
            start = len(tokens)
            tokens += tokens_of(image_format.placeholder(part))
            images.append(image_format.place(part, np.array(tokens, np.int32), start))
        else:
            tokens.append(part)
    return tokens, tuple(images)


class Seeing:
    """Makes a rig's prompts lists of token ids and `Image`s."""

    def send(self, parts, new=3, marks=(), salt="", *, kind=rig.Turn, sampling=None, **prompt):
        """`kind` is a subclass of `Turn`, and `sampling` has fields of `Sampling`."""
        tokens, images = build_prompt(self.model, parts)
        turn = kind(tokens, new, marks, salt, seed=len(self.turns), images=images, **prompt)
        # transformers would take a sampled image token for a part of an image.
        never = {IMAGE_TOKEN: -100, _VIDEO_TOKEN: -100}
        turn.request.sampling = replace(turn.request.sampling, logit_bias=never, **sampling or {})
        turn.parts, turn.images = list(parts), images
        self.add(turn)
        return turn

    def ask(self, parts, new=3, marks=(), salt="", **prompt):
        """As `Rig.ask`. `turn.encoded` is how often the tower ran for it."""
        before = self.ledger.images_encoded
        turn = self.send(parts, new, marks, salt, **prompt)
        self.wait(turn)
        assert len(turn.reply) == new
        assert turn.computed == len(turn.prompt) - turn.cached == sum(turn.reuse.computed.values())
        turn.encoded = self.ledger.images_encoded - before
        return turn

    def error(self, turn):
        if not turn.logits:
            return 0.0
        images = [placed.image for placed in turn.images]
        expected = oracle(self.hf_model, turn.history[:-1], images)[len(turn.prompt) - 1 :]
        return (torch.stack(turn.logits) - expected).abs().nan_to_num(torch.inf).max().item()


def following(turn, *parts):
    """The prompt of the turn after this one."""
    return [*turn.parts, *turn.reply, *parts]


class Rig(Seeing, rig.Rig):
    def __init__(self, family="qwen3_5", folder=None, *, model=None, kernels="auto", **options):
        hf_model, own = pair(family, kernels)
        super().__init__("llama", folder, model=model or own, **options)
        self.hf_model = hf_model
