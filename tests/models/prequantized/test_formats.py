"""Checkpoints that each format's own tools wrote give those tools' values, and stay narrow."""

import pytest
import tiny
import torch
import transformers
from prequantized import FIXTURES, Checkpoint, by_compressed_tensors, by_transformers, from_fixture
from serving import save_model

import warmturn
from warmturn.models import load_model
from warmturn.ops.quantized import Format

PROJECTIONS = r".*(_proj|\.w[123]|_proj_qkv|_proj_z)"
MATRICES = PROJECTIONS + r"(\.weight)?$"
FIXTURE_NAMES = sorted(path.stem for path in FIXTURES.glob("*.safetensors"))


@pytest.fixture
def check(drive, tokens):
    def check(checkpoint, hf_model=None):
        """Compare with the tool's values and transformers' logits, and return the loaded model."""
        weights = checkpoint.read()
        assert checkpoint.quantised
        for name in checkpoint.quantised:
            expected = checkpoint.values[name]
            torch.testing.assert_close(weights[name].floats(), expected, atol=0, rtol=3e-7)
        expected = tiny.oracle(hf_model or checkpoint.oracle(), tokens)
        for kernels in ("torch", "auto"):
            model = load_model(checkpoint.folder, dtype="float32", kernels=kernels)
            torch.testing.assert_close(drive(model).logits(tokens), expected, atol=1e-4, rtol=0)
        # In 16 bits the native kernels round the activations, which can change a token's experts.
        rounded = drive(load_model(checkpoint.folder, dtype="float16")).logits(tokens)
        assert ((rounded - expected).norm(dim=1) / expected.norm(dim=1)).median() < 0.05
        return model

    return check


def assert_narrow(checkpoint, model):
    """The quantised matrices take under half of the memory that they would in float32."""
    everything = sum(tensor.nbytes for tensor in checkpoint.values.values())
    quantised = sum(checkpoint.values[name].nbytes for name in checkpoint.quantised)
    assert model.weight_bytes < everything - quantised / 2
    weights = checkpoint.read()
    for name in checkpoint.quantised:
        assert isinstance(weights[name].sources[0].format, Format)


def tiny_checkpoint(folder, family, **config):
    tiny.save(family, folder, **config)
    return Checkpoint(folder)


@pytest.mark.parametrize("name", FIXTURE_NAMES)
def test_a_fixture_has_its_tools_values(tmp_path, name):
    assert from_fixture(name, tmp_path).quantised  # which compares every matrix


@pytest.mark.slow
@pytest.mark.parametrize("name", FIXTURE_NAMES)
def test_a_fixture_gives_transformers_logits(tmp_path, check, caplog, name):
    checkpoint = from_fixture(name, tmp_path)
    model = check(checkpoint)
    if name == "modelopt-nvfp4-awq":
        assert "pre_quant_scale" in caplog.text
    else:
        assert_narrow(checkpoint, model)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "group"),
    [
        ("llama", "FP8"),
        ("qwen2", "FP8_DYNAMIC"),
        ("llama", {"type": "float", "strategy": "block", "block_structure": [48, 64]}),
        ("llama", "MXFP8"),
        ("lfm2_moe", "NVFP4"),
        ("nemotron_h", "NVFP4A16"),
        ("mixtral", "MXFP4"),
        ("mistral", "W8A8"),
        ("llama", {"num_bits": 8, "strategy": "tensor", "symmetric": False}),
        ("glm4_moe", {"num_bits": 4, "group_size": 32}),
        ("qwen3_moe", {"num_bits": 4, "group_size": 32, "symmetric": False}),
        ("llama", {"num_bits": 4, "strategy": "channel", "symmetric": False}),
    ],
    ids=str,
)
def test_compressed_tensors(tmp_path, check, family, group):
    checkpoint = by_compressed_tensors(tiny_checkpoint(tmp_path, family), {PROJECTIONS: group})
    assert_narrow(checkpoint, check(checkpoint))


@pytest.mark.slow
def test_compressed_tensors_other_widths(tmp_path, check):
    widths = {".*[qk]_proj": 2, ".*[vo]_proj": 3, ".*(gate|up)_proj": 5, ".*down_proj": 6}
    groups = {
        pattern: {"num_bits": bits, "group_size": 16, "symmetric": False}
        for pattern, bits in widths.items()
    }
    checkpoint = by_compressed_tensors(tiny_checkpoint(tmp_path, "llama"), groups)
    assert_narrow(checkpoint, check(checkpoint))


@pytest.mark.slow
@pytest.mark.parametrize("tied", [False, True])
def test_mixed_precision_with_a_quantised_head_and_embedding(tmp_path, check, tied):
    groups = {
        ".*[qo]_proj": "FP8_DYNAMIC",
        ".*k_proj": {"num_bits": 8, "group_size": 32},
        ".*gate_proj": "NVFP4",
        ".*(up|down)_proj": {"num_bits": 4, "group_size": 32, "symmetric": False},
        ".*(lm_head|embed_tokens)": {"num_bits": 4, "group_size": 16},
    }
    checkpoint = tiny_checkpoint(tmp_path, "qwen3", tie_word_embeddings=tied)
    by_compressed_tensors(checkpoint, groups)
    assert "model.embed_tokens.weight" in checkpoint.quantised
    assert_narrow(checkpoint, check(checkpoint))


@pytest.mark.slow
@pytest.mark.parametrize("stacked", [False, True])
@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("qwen3_moe", {"weight_block_size": (16, 32)}),
        ("minimax_m2", {"weight_block_size": (32, 32), "scale_fmt": "ue8m0"}),
        ("qwen3_5_moe", {"weight_block_size": None}),
    ],
    ids=str,
)
def test_transformers_fp8(tmp_path, check, family, settings, stacked):
    tiny.build(family).save_pretrained(tmp_path, save_original_format=not stacked)
    checkpoint = by_transformers(Checkpoint(tmp_path), MATRICES, **settings)
    assert_narrow(checkpoint, check(checkpoint))


def test_fbgemm_fp8(tmp_path, check):
    """Its quantiser needs a GPU. These are the tensors of transformers' FbgemmFp8Linear."""
    checkpoint = tiny_checkpoint(tmp_path, "llama")
    for name in [name for name in checkpoint.tensors if name.endswith("proj.weight")]:
        scales = checkpoint.tensors[name].abs().amax(1, keepdim=True) / 448
        codes = (checkpoint.tensors[name] / scales).to(torch.float8_e4m3fn)
        checkpoint.replace(name, {name: codes, f"{name}_scale": scales}, codes.float() * scales)
    checkpoint.declare(transformers.FbgemmFp8Config().to_dict())
    assert_narrow(checkpoint, check(checkpoint.save()))


@pytest.mark.slow
def test_gpt_oss_mxfp4(tmp_path, check):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    checkpoint = tiny_checkpoint(tmp_path, "gpt_oss")
    generator = torch.Generator().manual_seed(0)
    stacks = {}
    for name in [name for name in checkpoint.tensors if name.endswith("_proj")]:
        experts, inputs, outputs = checkpoint.tensors[name].shape
        groups = (experts, outputs, inputs // 32)
        blocks = torch.randint(256, (*groups, 16), generator=generator).byte()
        scales = torch.randint(121, 123, groups, generator=generator).byte()
        stacks[name] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
        checkpoint.replace(name, {f"{name}_blocks": blocks, f"{name}_scales": scales}, stacks[name])
    checkpoint.declare({"quant_method": "mxfp4"})
    hf_model = checkpoint.save().oracle()
    checkpoint.values |= {name: stack.mT for name, stack in stacks.items()}
    assert_narrow(checkpoint, check(checkpoint, hf_model))


@pytest.mark.slow
@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
@pytest.mark.parametrize("larger", ["gate_proj", "up_proj"])
def test_fused_nvfp4_projections_keep_their_own_global_scales(tmp_path, check, family, larger):
    checkpoint = tiny_checkpoint(tmp_path, family)
    for name, tensor in checkpoint.tensors.items():
        if "gate_proj" in name or "up_proj" in name:
            tensor *= (1 if larger in name else 0.25) / tensor.abs().max()
    by_compressed_tensors(checkpoint, {PROJECTIONS: "NVFP4A16"})
    gate = next(
        name for name in checkpoint.tensors if name.endswith("gate_proj.weight_global_scale")
    )
    ratio = checkpoint.tensors[gate] / checkpoint.tensors[gate.replace("gate_proj", "up_proj")]
    assert float(ratio) == pytest.approx(0.25 if larger == "gate_proj" else 4)
    assert_narrow(checkpoint, check(checkpoint))


@pytest.mark.slow
@pytest.mark.parametrize("prefix", ["model.language_model.", "model."])
def test_skipped_layers_of_a_multimodal_checkpoint_stay_as_they_are(tmp_path, check, prefix):
    vision = {"hidden_size": 32, "intermediate_size": 32, "depth": 1, "num_heads": 2}
    config = transformers.AutoConfig.for_model(
        "qwen3_5",
        text_config=tiny.config("qwen3_5").to_dict(),
        vision_config=vision | {"out_hidden_size": 64, "num_position_embeddings": 16},
    )
    auto_class = transformers.AutoModelForImageTextToText
    tiny.sensitise(auto_class.from_config(config)).save_pretrained(tmp_path)
    checkpoint = by_transformers(
        Checkpoint(tmp_path),
        r"language_model\.layers\.[1-3]\." + MATRICES,
        weight_block_size=(32, 32),
        modules_to_not_convert=["model.visual", "lm_head", f"{prefix}layers.0"],
    )
    skipped = "model.language_model.layers.0.mlp.down_proj.weight"
    assert checkpoint.read()[skipped].floats().equal(checkpoint.tensors[skipped])
    check(checkpoint, checkpoint.oracle(auto_class))


def test_experts_with_an_order_of_inputs_each(tmp_path, check):
    """The experts are a dense GPTQ fixture's matrices, and each is given an order of its own."""
    dense = from_fixture("gptqmodel-v2", tmp_path / "dense")
    sizes = {"num_hidden_layers": 1, "moe_intermediate_size": 96}
    checkpoint = tiny_checkpoint(tmp_path / "sparse", "qwen3_moe", **sizes)
    checkpoint.declare(dense.settings())
    for name in [name for name in checkpoint.tensors if ".experts." in name]:
        module = name.removesuffix(".weight")
        *_, expert, projection = module.split(".")
        donor = f"model.layers.0.mlp.{projection}"
        parts = {part: dense.tensors[f"{donor}.{part}"] for part in ("qzeros", "scales")}
        # A word holds eight inputs, so rolling the words rolls the inputs.
        parts["qweight"] = dense.tensors[f"{donor}.qweight"].roll(int(expert), 0)
        parts["g_idx"] = dense.tensors[f"{donor}.g_idx"].roll(8 * int(expert))
        tensors = {f"{module}.{part}": tensor.clone() for part, tensor in parts.items()}
        checkpoint.replace(name, tensors, dense.values[f"{donor}.weight"].roll(8 * int(expert), 1))
    assert_narrow(checkpoint, check(checkpoint.save()))


@pytest.mark.slow
@pytest.mark.parametrize("kernels", ["torch", "auto"])
@pytest.mark.parametrize("source", ["hybrid FP8", "modelopt-nvfp4-experts", "auto-gptq-4-desc-act"])
def test_a_hit_gives_the_cold_answer(tmp_path, source, kernels):
    if source == "hybrid FP8":
        save_model(tmp_path, "qwen3_5_moe")
        checkpoint = by_transformers(Checkpoint(tmp_path), MATRICES, weight_block_size=(32, 32))
    else:
        checkpoint = from_fixture(source, tmp_path)
    prompt = torch.randint(20, 600, (150,), generator=torch.Generator().manual_seed(0)).tolist()
    settings = {"dtype": "float32", "kernels": kernels, "disk_cache": 0, "device_cache": "8MiB"}
    options = {"max_tokens": 1, "temperature": 0, "logprobs": 0}
    with warmturn.LLM(tmp_path, **settings) as llm:
        cold = llm.complete(prompt, **options)
        warm = llm.complete(prompt, **options)
    assert cold.usage.cached_tokens == 0 and warm.usage.cached_tokens > 100
    cold_token, warm_token = (result.choices[0].logprobs[0] for result in (cold, warm))
    expected = tiny.oracle(checkpoint.oracle(), prompt)[-1].log_softmax(0)[warm_token.id].item()
    assert warm_token.id == cold_token.id
    assert warm_token.logprob == pytest.approx(cold_token.logprob, abs=1e-4)
    assert warm_token.logprob == pytest.approx(expected, abs=1e-4 if kernels == "torch" else 0.15)
