"""Finding a model's projector, and refusing one that cannot be its own."""

import random
from dataclasses import replace

import numpy as np
import pytest
from gguf_files import Contents, small_llama
from hub import FakeHub

from warmturn.errors import ConfigError, ModelError
from warmturn.models.gguf.projectors import choose_projector
from warmturn.runner.loading import find, load
from warmturn.settings import Settings

_WIDTH = 8
_TOKENS = [*map(str, range(127)), "<image>"]


def small_projector(seed=0):
    """SmolVLM's type for `small_llama`, with one layer."""
    shapes = {"v.patch_embd": (_WIDTH, 3, 4, 4), "v.post_ln": (_WIDTH,)}
    shapes |= {f"v.blk.0.{norm}": (_WIDTH,) for norm in ("ln1", "ln2")}
    shapes |= {f"v.blk.0.attn_{part}": (_WIDTH, _WIDTH) for part in ("q", "k", "v", "out")}
    shapes |= {"v.blk.0.ffn_up": (16, _WIDTH), "v.blk.0.ffn_down": (_WIDTH, 16)}
    shapes = {f"{name}.weight": shape for name, shape in shapes.items()} | {
        f"{name}.bias": shape[:1] for name, shape in shapes.items()
    }
    shapes |= {"v.position_embd.weight": (4, _WIDTH), "mm.model.fc.weight": (32, 4 * _WIDTH)}
    shapes["a.blk.0.attn_q.weight"] = (2, 2)  # of an audio tower
    generator = np.random.default_rng(seed)
    tensors = {name: generator.standard_normal(shape, np.float32) for name, shape in shapes.items()}
    keys = {
        "projection_dim": 32,
        "image_size": 8,
        "patch_size": 4,
        "embedding_length": _WIDTH,
        "feed_forward_length": 16,
        "block_count": 1,
        "attention.head_count": 2,
        "attention.layer_norm_epsilon": 1e-6,
        "projector.scale_factor": 2,
        "image_mean": [0.5] * 3,
        "image_std": [0.5] * 3,
    }
    metadata = {f"clip.vision.{key}": value for key, value in keys.items()}
    return Contents("clip", metadata | {"clip.projector_type": "idefics3"}, tensors)


def write_model(path, tokens=_TOKENS):
    model = small_llama()
    model.metadata["tokenizer.ggml.tokens"] = tokens
    return model.write(path)


def loaded(path, **fields):
    return load(path, Settings(disk_cache=0, kernels="torch", **fields))


@pytest.mark.parametrize(
    ("others", "expected"),
    [
        (["mmproj-F16.gguf", "mmproj-F32.gguf", "Owl-3B-Q8_0.gguf"], "mmproj-F16.gguf"),
        (["mmproj-Owl-3B-f16.gguf", "mmproj-Owl-3B-Q8_0.gguf"], "mmproj-Owl-3B-Q8_0.gguf"),
        (["Q4/mmproj-F32.gguf", "mmproj-Q4_K_M.gguf"], "Q4/mmproj-F32.gguf"),
        (["Q8/mmproj-F16.gguf"], None),
        (["Elk-3B-Q8_0.gguf", "mmproj-F16.gguf"], None),
        (["Elk-3B-Q8_0.gguf", "mmproj-Elk-3B-F16.gguf"], None),
        (["Elk-3B-Q8_0.gguf", "Elk-3B.mmproj.gguf", "owl-3b.mmproj.gguf"], "owl-3b.mmproj.gguf"),
        (["mmproj-Elk-F16.gguf", "mmproj-Fox-F16.gguf"], None),
        (["._mmproj-F16.gguf", "mmproj.txt"], None),
    ],
)
def test_the_projector_is_chosen_by_folder_name_and_type_in_any_order(others, expected):
    model = "Q4/Owl-3B-Q4_K_M.gguf"
    files = [model, *others]
    for seed in range(3):
        random.Random(seed).shuffle(files)
        assert choose_projector(files, model) == expected


def test_the_hubs_projector_is_downloaded_only_if_it_will_be_used(tmp_path, monkeypatch):
    repo = tmp_path / "repo"
    (repo / "Q4").mkdir(parents=True)
    write_model(repo / "Q4/m-Q4_K_M.gguf")
    for tag in ("F16", "F32"):
        small_projector().write(repo / f"mmproj-{tag}.gguf")
    hub = FakeHub(monkeypatch, tmp_path / "hub", {"abc123": repo})
    settings = Settings(revision="abc123")
    find("owner/name", replace(settings, language_model_only=True))
    foreign = small_projector()
    foreign.metadata["clip.projector_type"] = "pixtral"
    foreign.write(repo / "mmproj-F16.gguf")
    find("owner/name", settings)
    assert hub.fetched == ["Q4/m-Q4_K_M.gguf"]

    small_projector().write(repo / "mmproj-F16.gguf")
    path = find("owner/name", settings)
    assert hub.fetched[1:] == ["mmproj-F16.gguf"]
    hub.reachable = False
    assert find("owner/name", settings) == path
    assert loaded(path).vision.format.token_id == 127


def test_the_projector_is_in_the_keys_of_images_and_of_nothing_else(tmp_path):
    path = write_model(tmp_path / "m.gguf")
    alone = loaded(path)
    first, second = (
        loaded(path, mmproj=small_projector(seed).write(tmp_path / "p.gguf")) for seed in (0, 1)
    )
    assert "--mmproj" in alone.vision
    assert alone.fingerprint == first.fingerprint == second.fingerprint
    assert first.vision.format._fingerprint != second.vision.format._fingerprint


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("vision.projection_dim", 64, "does not fit.*64 values, and the model's tokens 32"),
        ("projector_type", "gemma3", "does not fit.*for a gemma3 model, and not a llama"),
        ("projector_type", "pixtral", "'pixtral', which is not supported"),
        ("vision.feature_layer", [0], r"clip\.vision\.feature_layer is \[0\]"),
        ("vision.image_std", [0.5, 0.0, 0.5], "image_std"),
        ("vision.image_mean", [0.5], "image_mean"),
        ("use_silu", True, "SiLU"),
    ],
)
def test_a_misfit_stops_the_start_if_named_and_leaves_text_if_found(
    key, value, message, tmp_path, caplog
):
    path = write_model(tmp_path / "m.gguf")
    projector = small_projector()
    projector.metadata[f"clip.{key}"] = value
    written = projector.write(tmp_path / "mmproj.gguf")
    with pytest.raises(ModelError, match=message):
        loaded(path, mmproj=written)
    assert isinstance(loaded(path).vision, str)
    assert str(written) in caplog.text


def test_other_faults_are_named(tmp_path, caplog):
    path = write_model(tmp_path / "m.gguf")
    projector = small_projector()
    whole = projector.write(tmp_path / "whole.gguf")
    with pytest.raises(ModelError, match="vocabulary has no <image>"):
        loaded(write_model(tmp_path / "text.gguf", _TOKENS[:-1]), mmproj=whole)
    with pytest.raises(ModelError, match="is not a projector"):
        loaded(path, mmproj=path)
    with pytest.raises(ModelError, match=r"cannot read .*absent\.gguf"):
        loaded(path, mmproj=tmp_path / "absent.gguf")
    with pytest.raises(ConfigError, match=r"mmproj.*only for a GGUF"):
        loaded(tmp_path, mmproj=whole)
    with pytest.raises(ConfigError, match=r"mmproj.*--language-model-only"):
        loaded(path, mmproj=whole, language_model_only=True)
    del projector.tensors["v.post_ln.bias"]
    with pytest.raises(ConfigError, match="mmproj"):
        loaded(path, mmproj=projector.write(tmp_path / "short.gguf"))
    assert "post_layernorm.bias" in caplog.text
