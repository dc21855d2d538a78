"""Projectors from llama.cpp's own converter see as the models that they were made from."""

import json
from dataclasses import dataclass, field

import llama_cpp
import pytest
import seeing
import tiny
from gguf import GGMLQuantizationType as Type
from gguf_files import Contents
from safetensors.torch import load_file, save_file
from seeing import IMAGE_TOKEN, picture, words

from warmturn.errors import ModelError
from warmturn.runner.loading import load

pytestmark = pytest.mark.slow

_FULL, _SLIDING = "full_attention", "sliding_attention"


@dataclass
class Case:
    token: str
    # Changes to the tiny text model, where GGUF has no key for one of its settings.
    text: dict = field(default_factory=dict)
    # Settings of the tiny processor that no projector file holds.
    processor: dict = field(default_factory=dict)
    flags: tuple = ()


_QWEN_SIZE = {"size": {"shortest_edge": 64, "longest_edge": 64 * 64}}
# Sections that divide a tiny head's frequencies in another way than transformers' default does.
_AXES = {
    "rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [5, 2, 1]}
}
_QWEN3_5 = Case("<|image_pad|>", _AXES, _QWEN_SIZE, ("--no-mtp",))
_QWEN3_VL = Case("<|image_pad|>", _AXES, _QWEN_SIZE)
_GEMMA3_TEXT = {
    "query_pre_attn_scalar": 16,
    "num_hidden_layers": 6,
    "layer_types": [_SLIDING] * 5 + [_FULL],
}
CASES = {
    "qwen3_5": _QWEN3_5,
    "qwen3_5_moe": _QWEN3_5,
    "qwen3_vl": _QWEN3_VL,
    "qwen3_vl_moe": _QWEN3_VL,
    "gemma3": Case("<image_soft_token>", _GEMMA3_TEXT),
    "gemma4": Case("<|image|>", processor={"max_soft_tokens": 70}),
    "gemma4_unified": Case(
        "<|image|>", {"hidden_size_per_layer_input": 0}, {"max_soft_tokens": 70}
    ),
    "idefics3": Case("<image>"),
}


def _save(family, folder):
    """Save a model with all that the converter needs, and return it."""
    model = seeing.save(family, folder, **CASES[family].text)
    if family == "gemma4":
        model = _clipped_and_standardised(model)
        model.save_pretrained(folder)
    if family == "gemma3":  # the converter always rounds this matrix to float16
        projection = model.model.multi_modal_projector.mm_input_projection_weight
        projection.data = projection.data.half().float()
        model.save_pretrained(folder)
    _as_published(family, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    if family == "gemma4_unified":
        config["audio_config"] = {"audio_embed_dim": 8}
    if family == "idefics3":
        config["text_config"]["architectures"] = ["VLlama3ForCausalLM"]
    (folder / "config.json").write_text(json.dumps(config))
    processor = seeing.hf_processor(family).to_dict() | {"image_seq_length": 25}
    (folder / "preprocessor_config.json").write_text(json.dumps(processor, default=dict))
    if family.startswith("gemma"):  # the converter cuts the embedding to the vocabulary
        vocabulary = {"model": {"vocab": list(range(128))}, "added_tokens": []}
        (folder / "tokenizer.json").write_text(json.dumps(vocabulary))
    return model


def _clipped_and_standardised(model):
    """Return a Gemma 4 whose tower has both of the options that the published ones use."""
    model.config.vision_config.use_clipped_linears = True
    model.config.vision_config.standardize = True
    model = tiny.sensitise(type(model)(model.config).eval())
    values = {"input_min": -1.1, "input_max": 1.2, "output_min": -1.3, "output_max": 1.4}
    values |= {"std_bias": 0.3, "std_scale": 0.8}
    for name, buffer in model.named_buffers():
        if value := values.get(name.rpartition(".")[2]):
            buffer.fill_(value)
    return model


def _as_published(family, file):
    """transformers now saves Gemma 3's tower one level higher, and Qwen3-VL's experts turned."""
    weights = load_file(file)
    for name in list(weights):
        if family == "gemma3":
            weights[name.replace("vision_tower.", "vision_tower.vision_model.")] = weights.pop(name)
        elif family == "qwen3_vl_moe" and ".experts." in name:
            weights[name] = weights[name].mT.contiguous()
    save_file(weights, file)


def _edit(path, metadata):
    contents = Contents.read(path)
    contents.metadata |= metadata
    contents.write(path)


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    """Maps each family to its original model and its GGUF file, beside which is the projector."""
    models = {}
    jobs = []
    for family, case in CASES.items():
        folder = tmp_path_factory.mktemp(family)
        models[family] = _save(family, folder), folder / "model.gguf"
        options = [folder, "--no-lazy", "--outtype", "f32", "--outfile"]
        jobs.append([*options, folder / "model.gguf", *case.flags])
        jobs.append([*options, folder / "mmproj.gguf", "--mmproj"])
    llama_cpp.convert(jobs)
    for family, (_, path) in models.items():
        _edit(path, {"tokenizer.ggml.tokens": [*map(str, range(IMAGE_TOKEN)), CASES[family].token]})
        if family.startswith("gemma4"):  # llama.cpp reads this key, but its converter omits it
            _edit(path.with_name("mmproj.gguf"), {"clip.vision.projector.scale_factor": 2})
    return models


def _load(family, path, **fields):
    processor = CASES[family].processor or None
    return load(path, seeing.settings(mm_processor_kwargs=processor, **fields))


def _check(model, original):
    """The rig holds every logit against the original's, which is given the pixels."""
    rig = seeing.Rig("idefics3", model=model)
    rig.hf_model = original
    first = rig.ask([*words(9, 0), picture(1), *words(5, 1)])
    second = rig.ask([*first.parts, *first.reply, picture(2, 24, 56), *words(4, 2)])
    assert (first.encoded, second.encoded) == (1, 1)
    assert second.cached >= len(first.prompt)


@pytest.mark.parametrize("family", CASES)
def test_a_converted_model_sees_as_the_original(family, converted):
    original, path = converted[family]
    _check(_load(family, path), original)


@pytest.mark.parametrize("family", ["qwen3_5", "gemma4", "gemma4_unified"])
def test_text_has_the_same_keys_and_bits_without_the_projector(family, converted, drive, tokens):
    path = converted[family][1]
    seeing_model = _load(family, path)
    text_model = load(path, seeing.settings(language_model_only=True))
    assert seeing_model.fingerprint == text_model.fingerprint
    assert drive(seeing_model).logits(tokens).equal(drive(text_model).logits(tokens))


@pytest.mark.parametrize("family", ["gemma3", "idefics3"])
def test_early_files_have_their_mlps_matrices_under_each_others_names(family, converted, tmp_path):
    original, path = converted[family]
    contents = Contents.read(path.with_name("mmproj.gguf"))
    for kind in ("weight", "bias"):
        up, down = f"v.blk.0.ffn_up.{kind}", f"v.blk.0.ffn_down.{kind}"
        contents.tensors |= {up: contents.tensors[down], down: contents.tensors[up]}
    _check(_load(family, path, mmproj=contents.write(tmp_path / "early.gguf")), original)


def test_gemma3_without_its_image_token_takes_the_padding_token(converted, tmp_path):
    path = converted["gemma3"][1]
    contents = Contents.read(path)
    contents.metadata["tokenizer.ggml.tokens"] = ["<pad>", *map(str, range(1, 128))]
    model = _load(
        "gemma3", contents.write(tmp_path / "m.gguf"), mmproj=path.with_name("mmproj.gguf")
    )
    assert model.vision.format.token_id == 0
    assert model.vision.format.placeholder(picture(1)).text.count("<pad>") == 25


def test_qwen3_5_refuses_the_projector_of_qwen3_vl_though_the_widths_agree(converted):
    other = converted["qwen3_vl"][1].with_name("mmproj.gguf")
    with pytest.raises(ModelError, match="2 DeepStack layers, and the model takes 0"):
        _load("qwen3_5", converted["qwen3_5"][1], mmproj=other)


def test_a_quantised_projector_gives_the_features_of_its_values(converted, tmp_path):
    path = converted["qwen3_vl"][1]
    contents = Contents.read(path.with_name("mmproj.gguf")).quantise([Type.Q8_0])
    assert any(isinstance(tensor, tuple) for tensor in contents.tensors.values())
    quantised = contents.write(tmp_path / "quantised.gguf")
    floats = Contents.read(quantised).write(tmp_path / "floats.gguf")
    first, second = (
        _load("qwen3_vl", path, mmproj=file).vision.tower.encode(picture(1))
        for file in (quantised, floats)
    )
    assert (first == second).all()
