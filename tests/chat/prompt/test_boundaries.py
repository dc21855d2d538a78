"""Marks found from token ids alone, beside those that the server finds from the messages."""

from functools import cache

import numpy as np
import pytest
from serving import Writer, shared
from templates import TEMPLATES, WITH_TOOLS, history, loss

from warmturn.integrations.boundaries import Boundaries


@cache
def boundaries(chat):
    return Boundaries(chat.tokenizer.hf_tokenizer)


def forks(messages, tools, write):
    """Yield later prompts that diverge from this one, and whether an anchor should serve each."""
    for index, message in enumerate(messages[1:], 1):
        if message["role"] == "assistant":
            yield messages[:index], tools, False
            continue
        for content in ("Other", "\n\nother", " other", "{}"):
            yield [*messages[:index], {**message, "content": content}], tools, index == 1
    yield [*messages, write.say("assistant"), write.say("user")], tools, False
    if tools:
        other = [{"type": "function", "function": {"name": "Other", "description": "Else."}}]
        yield messages, other, True
        yield [{"role": "system", "content": "Other"}, *messages[1:]], tools, True


@pytest.mark.parametrize("template", TEMPLATES)
def test_forks_hit_as_well_as_with_the_messages(chat_for, template):
    chat, write = chat_for(template), Writer()
    messages, tools = history(template, write)
    tokens, known = chat.tokens(messages, tools), chat.marks(messages, tools)
    found = boundaries(chat).marks(np.array(tokens, np.int32))
    assert len(found) <= len(messages) + 2
    for later, later_tools, anchor in forks(messages, tools, write):
        if template == "gemma3" and len(later) == 2:
            continue  # only a blank line separates its system prompt from the first message
        fork = shared(tokens, chat.tokens(later, later_tools))
        assert loss(found, fork, anchor) <= loss(known, fork, anchor) + 4, (later[-1], fork)


@pytest.mark.parametrize("template", ["qwen3", "qwen3_5_think", "gptoss"])
def test_where_reasoning_will_be_dropped_is_an_anchor(chat_for, template):
    chat, write = chat_for(template), Writer()
    messages, tools = history(template, write, rounds=6)
    tokens = chat.tokens(messages, tools)
    later = chat.tokens([*messages, write.say("assistant"), write.say("user")], tools)
    found = boundaries(chat).marks(np.array(tokens, np.int32))
    assert shared(tokens, later) < len(tokens) - 100
    assert loss(found, shared(tokens, later), anchor=True) <= 4


def test_a_call_is_told_by_its_tokens(chat_for):
    chat = chat_for(WITH_TOOLS[-1])
    assert chat.tokenizer.encode("<tool_call>").tokens[0] in boundaries(chat).call_tokens


def test_without_a_template_nothing_is_found(chat_for):
    assert boundaries(chat_for(None)).marks(np.arange(600, dtype=np.int32)) == ()
