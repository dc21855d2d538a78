"""For each architecture of llama.cpp, how to get back the model that its converter was given."""

from warmturn.models.gguf.architectures import delta_net, gemma, kimi, lfm2, mamba, transformer

# The keys are the values of `general.architecture`.
ARCHITECTURES = {
    "falcon-h1": mamba.FALCON_H1,
    "gemma3": gemma.GEMMA3,
    "gemma4": gemma.GEMMA4,
    "glm4moe": transformer.GLM4_MOE,
    "gpt-oss": transformer.GPT_OSS,
    "granite": mamba.GRANITE,
    "granitehybrid": mamba.GRANITE,
    "granitemoe": mamba.GRANITE,
    "kimi-linear": kimi.KIMI_LINEAR,
    "lfm2": lfm2.LFM2,
    "lfm2moe": lfm2.LFM2_MOE,
    "llama": transformer.LLAMA,
    "minimax-m2": transformer.MINIMAX_M2,
    "mistral3": transformer.MISTRAL3,
    "nemotron_h": mamba.NEMOTRON_H,
    "nemotron_h_moe": mamba.NEMOTRON_H,
    "qwen2": transformer.QWEN2,
    "qwen3": transformer.QWEN3,
    "qwen35": delta_net.QWEN3_5,
    "qwen35moe": delta_net.QWEN3_5_MOE,
    "qwen3moe": transformer.QWEN3_MOE,
    "qwen3next": delta_net.QWEN3_NEXT,
    "qwen3vl": transformer.QWEN3_VL,
    "qwen3vlmoe": transformer.QWEN3_VL_MOE,
}
