"""The chat templates under test, and a history for each."""

from serving import TOOLS

WITH_TOOLS = [
    *("llama3_1", "llama3_2", "gptoss", "lfm2_2_5_v2", "nemotron_3_nano", "nemotron_3_super"),
    *("qwen3", "qwen3_instruct_2507", "qwen3_thinking_2507", "qwen3_coder_next"),
    *("qwen3_5_think", "qwen3_5_nothink", "qwen3_6"),
]
TEMPLATES = [*WITH_TOOLS, "smollm2", "llama3", "gemma3", "lfm2"]


def history(template, write, rounds=2):
    messages = [write.say("system", 30), write.say("user"), write.say("assistant")]
    messages.append(write.say("user"))
    if template not in WITH_TOOLS:
        return messages, None
    return messages + [m for _ in range(rounds) for m in write.tool_round()], TOOLS


def loss(marks, position, anchor=False):
    """The tokens between `position` and the last mark that is not past it."""
    usable = [m.position for m in marks if m.position <= position and m.anchor >= anchor]
    return position - max(usable, default=0)
