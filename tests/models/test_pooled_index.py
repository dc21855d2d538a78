"""glm5_next and qwen4_exp against transformers: the index of groups, the n-grams, and loading."""

import json

import numpy as np
import pytest
import tiny
import torch
import transformers
from parameters import slow
from rig import TOLERANCE, pair
from safetensors.torch import load_file, save_file

from warmturn.core.spec import StateClass
from warmturn.errors import ModelError
from warmturn.models import load_model, read_cost, read_spec

FAMILIES = ["glm5_next", "qwen4_exp"]
END = 2  # the tiny models' end-of-sequence token
_VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}


def text(length, seed=0):
    """Random tokens, with end tokens alone, in a row and a token apart. N-grams stop at them."""
    tokens = np.random.default_rng(seed).integers(3, 128, length)
    tokens[[4, 9, 10, 17, 19]] = END
    return tokens


def assert_close(logits, expected):
    torch.testing.assert_close(logits, expected, atol=TOLERANCE, rtol=0)


def reference_choices(hf_model, tokens):
    """Return transformers' logits, and by layer the set of positions that each query attends to."""
    chosen = {}

    def note(indexer, _, positions):
        chosen[indexer.layer_idx] = [set(row) - {-1} for row in positions[0].tolist()]

    indexers = [module for name, module in hf_model.named_modules() if name.endswith(".indexer")]
    hooks = [indexer.register_forward_hook(note) for indexer in indexers]
    logits = tiny.oracle(hf_model, tokens)
    for hook in hooks:
        hook.remove()
    for layer, kind in enumerate(hf_model.config.layer_types):
        if kind == "indexed_attention" and layer not in chosen:
            chosen[layer] = chosen[layer - 1]
    return logits, chosen


def edit_checkpoint(folder, change):
    path = folder / "model.safetensors"
    weights = {name: weight.clone() for name, weight in load_file(path).items()}
    change(weights)
    save_file(weights, path)


def edit_config(folder, **fields):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


_EIGHT_IN_FOURS = {"indexer_budget": 8, "indexer_compress_ratio": 4}
_WHOLE_ROTATION = {
    "indexer_head_dim": 16,
    "rope_parameters": {"rope_theta": 100.0, "mrope_section": [3, 3, 2], "mrope_interleaved": True},
}


@pytest.mark.parametrize(
    ("family", "overrides"),
    [
        ("glm5_next", {}),
        ("qwen4_exp", _EIGHT_IN_FOURS),
        pytest.param("qwen4_exp", _EIGHT_IN_FOURS | _WHOLE_ROTATION, marks=pytest.mark.slow),
    ],
)
def test_a_top_8_over_64_tokens_are_the_references(tmp_path, drive, monkeypatch, family, overrides):
    hf_model, tokens = tiny.save(family, tmp_path, **overrides), text(64)
    expected, their_choices = reference_choices(hf_model, tokens)
    model = load_model(tmp_path)
    choices = {layer: [] for layer in their_choices}
    attend = model.backend.sparse_attention

    def watched(batch, keys, values, q, chosen, **options):
        rows = [[position for position in row if position != -1] for row in chosen.tolist()]
        choices[keys[0]] += [sorted(row) for row in rows]
        return attend(batch, keys, values, q, chosen, **options)

    monkeypatch.setattr(model.backend, "sparse_attention", watched)
    assert_close(drive(model).logits(tokens), expected)
    assert choices == {layer: list(map(sorted, rows)) for layer, rows in their_choices.items()}
    assert [len(row) for row in choices[1][-4:]] == [9, 10, 11, 8]


@pytest.mark.parametrize("family", FAMILIES)
def test_a_decode_reads_only_the_groups_keys_and_the_chosen_positions(drive, family):
    hf_model, model = pair(family)
    tokens, driver = text(47), drive(model)
    expected, chosen = reference_choices(hf_model, tokens)
    slot, table = driver.open(47)
    driver.run(driver.span(tokens, 0, 46, slot, table))

    memory, size = driver.memory, hf_model.config.index_group_size
    for part in model.spec.of(StateClass.FULL):
        key = (part.layer, part.name)
        needed = range(size - 1, 46, size) if part.name == "index" else chosen[part.layer][46]
        others = np.array(sorted(set(range(46)) - set(needed)))
        assert len(others) > 30
        blocks, offsets = np.divmod(others, memory.page_tokens)
        rows = table[blocks, memory.columns[key]] * memory.page_tokens + offsets
        memory.tensors[key][rows] = torch.nan
    assert_close(driver.run(driver.span(tokens, 46, 47, slot, table)), expected[46:])


@pytest.mark.parametrize("family", FAMILIES)
def test_forks_resume_from_captures_at_every_place_in_a_group(drive, family):
    """They run in one batch, each with other tokens to finish its group and its n-grams."""
    hf_model, model = pair(family)
    tokens, driver = text(24), drive(model)
    slot, table = driver.open(24)
    first = driver.span(tokens, 0, 24, slot, table, captures=(1, 10, 11, 12, 13))
    driver.run(first)
    spans, expected = [], []
    for position, slot in first.captures:
        fork = np.concatenate([tokens[:position], text(30, position)[position:]])
        own_table = driver.open(30)[1]
        page = driver.memory.page_tokens
        for part in model.spec.of(StateClass.FULL):
            key = (part.layer, part.name)
            pool, column = driver.memory.tensors[key], driver.memory.columns[key]
            blocks, offsets = np.divmod(np.arange(position), page)
            kept = pool[table[blocks, column] * page + offsets]
            pool[own_table[blocks, column] * page + offsets] = kept
        spans.append(driver.span(fork, position, 30, slot, own_table))
        expected.append(tiny.oracle(hf_model, fork)[position:])
    assert_close(driver.run(*spans), torch.cat(expected))


@pytest.mark.parametrize(
    ("family", "name"),
    [
        *(("glm5_next", name) for name in ("index_group", "index", "scan")),
        *(("qwen4_exp", name) for name in ("index_group", "index", "ngram_tokens", "ple_conv")),
    ],
)
def test_each_part_of_the_state_matters(drive, family, name):
    model = pair(family)[1]
    tokens, driver = text(64), drive(model)
    results = []
    for is_lost in (False, True):
        where = driver.open(64)
        driver.run(driver.span(tokens, 0, 23, *where))
        for (_, own_name), tensor in driver.memory.tensors.items():
            if is_lost and own_name == name:
                tensor.zero_()
        results.append(driver.run(driver.span(tokens, 23, 64, *where)))
    assert (results[0] - results[1]).abs().max() > 0.05


_YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "partial_rotary_factor": 0.5}


@pytest.mark.parametrize(
    ("family", "overrides"),
    [
        ("glm5_next", {"index_kpool_always_select_tail": False, "linear_lower_bound": None}),
        ("glm5_next", {"index_kpool": 1, "hc_mult": 1, "tie_word_embeddings": True}),
        ("glm5_next", {"index_kpool": 16, "index_topk": 16, "hc_sinkhorn_iters": 20}),
        ("glm5_next", {"index_topk": 2048, "attention_bias": True, "n_group": 2}),
        ("qwen4_exp", {"output_gate_type": None, "ple_layer_ids": None, "rope_parameters": _YARN}),
        ("qwen4_exp", {"ple_layer_ids": [1, 3], "ngram_size": 5, "eos_token_id": [END, 7]}),
        ("qwen4_exp", {"indexer_compress_ratio": 1, "ngram_size": 2, "ple_conv_kernel_size": 1}),
        ("qwen4_exp", {"attention_bias": True, "norm_topk_prob": False, "hc_count": 2}),
    ],
)
@pytest.mark.slow
def test_other_shapes_of_a_family(tmp_path, drive, family, overrides):
    tokens = text(55)
    expected = tiny.oracle(tiny.save(family, tmp_path, **overrides), tokens)
    for kernels in ("auto", "torch"):
        assert_close(drive(load_model(tmp_path, kernels=kernels)).logits(tokens), expected)


def test_a_gate_that_would_overflow_its_exponential_is_pooled(tmp_path, drive):
    hf_model, tokens = tiny.build("glm5_next"), text(40)
    for name, weight in hf_model.named_parameters():
        if name.endswith("compress_gate"):
            weight.data *= 100
    hf_model.save_pretrained(tmp_path)
    assert_close(drive(load_model(tmp_path)).logits(tokens), tiny.oracle(hf_model, tokens))


@pytest.mark.parametrize("original_names", [True, *slow(False)])
@pytest.mark.parametrize("family", FAMILIES)
def test_the_multimodal_wrapper_is_served_as_text(tmp_path, drive, family, original_names):
    config = transformers.AutoConfig.for_model(
        family,
        text_config=tiny.config(family).to_dict(),
        vision_config=_VISION | {"out_hidden_size": 64, "projection_intermediate_size": 16},
    )
    hf_model = tiny.sensitise(transformers.AutoModelForImageTextToText.from_config(config).eval())
    hf_model.save_pretrained(tmp_path, save_original_format=original_names)
    names = load_file(tmp_path / "model.safetensors").keys()
    assert any(name.startswith("model.visual.") for name in names)
    assert any("shard_11" in name or "hc_attn_fn" in name for name in names) == original_names
    tokens = text(40)
    assert_close(drive(load_model(tmp_path)).logits(tokens), tiny.oracle(hf_model, tokens))


@pytest.mark.slow
def test_a_flat_glm_config_with_a_prediction_layer(tmp_path, drive):
    hf_model, tokens = tiny.save("glm5_next", tmp_path), text(40)
    types = ["linear_attention", *["deepseek_sparse_attention"] * 3]
    edit_config(tmp_path, model_type="glm5_next", layer_types=types, num_nextn_predict_layers=1)
    extra = {"model.language_model.layers.4.eh_proj.weight": torch.ones(64, 128)}
    edit_checkpoint(tmp_path, lambda weights: weights.update(extra))
    assert_close(drive(load_model(tmp_path)).logits(tokens), tiny.oracle(hf_model, tokens))


@pytest.mark.slow
def test_the_hashs_integers_stay_exact_in_a_quantised_checkpoint(tmp_path):
    hf_model = tiny.save("qwen4_exp", tmp_path)
    edit_config(tmp_path, quantization_config={"quant_method": "fp8", "weight_block_size": None})
    ngrams = load_model(tmp_path, "cpu", "bfloat16").network.model.layers[2].ple.ple_embedding
    expected = hf_model.model.layers[2].ple.ple_embedding.layer_multipliers
    assert ngrams.hf_layer.layer_multipliers.tolist() == expected.tolist()


def _lose_a_shard(weights):
    [name] = [name for name in weights if "shard_3." in name]
    weights[name.replace("shard_3.", "shard_12.")] = weights.pop(name)


def _move_a_head(weights):
    [name] = [name for name in weights if name.endswith("ngram_heads_offsets")]
    weights[name][-1] += 12


@pytest.mark.parametrize(
    ("damage", "cause"),
    [(_lose_a_shard, "ngram_embedding.weight"), (_move_a_head, "do not fit its table")],
)
def test_a_damaged_table_of_ngrams_is_refused(tmp_path, damage, cause):
    tiny.save("qwen4_exp", tmp_path)
    edit_checkpoint(tmp_path, damage)
    with pytest.raises(ModelError, match=cause):
        load_model(tmp_path)


_NO_INDEXER = dict.fromkeys(
    f"indexer_{name}" for name in ("n_heads", "kv_heads", "head_dim", "budget", "compress_ratio")
)


@pytest.mark.parametrize(
    ("family", "fields", "cause"),
    [
        ("glm5_next", {"indexer_types": ["full", "shared", "full", "full"]}, "layer 1 share"),
        ("glm5_next", {"indexer_types": ["full", "full", "shared", "shared"]}, "layer 3 share"),
        ("glm5_next", {"index_topk": 0}, "not even one group"),
        ("glm5_next", {"scoring_func": "softmax"}, "scoring_func"),
        ("glm5_next", {"hidden_act": "gelu"}, "activation 'gelu'"),
        ("qwen4_exp", _NO_INDEXER, "needs indexer_n_heads"),
        ("qwen4_exp", {"rope_parameters": _YARN | {"rope_type": "proportional"}}, "proportional"),
    ],
)
def test_a_config_that_would_be_served_wrongly_is_refused(tmp_path, family, fields, cause):
    tiny.config(family).save_pretrained(tmp_path)
    edit_config(tmp_path, **fields)
    with pytest.raises(ModelError, match=cause):
        read_spec(str(tmp_path))


def test_glm_keeps_latents_and_pays_only_for_its_groups_keys(tmp_path):
    tiny.config("glm5_next").save_pretrained(tmp_path)
    assert read_spec(str(tmp_path)).nbytes(StateClass.FULL) == (3 * 24 + 2 * 8) * 4
    assert read_cost(str(tmp_path)).attention_flops == 2 * (2 * 32 * 8 // 4)
