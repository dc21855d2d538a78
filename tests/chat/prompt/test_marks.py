import pytest
from serving import TOOLS, Writer, shared
from templates import TEMPLATES, WITH_TOOLS, history, loss


@pytest.mark.parametrize("template", TEMPLATES)
def test_any_edit_of_a_message_resumes_at_that_message(chat_for, template):
    chat = chat_for(template)
    messages, tools = history(template, Writer())
    tokens, marks = chat.tokens(messages, tools), chat.marks(messages, tools)
    assert len(marks) <= len(messages) + 1
    assert list(marks) == sorted(marks) and marks[-1].position < len(tokens)
    for index, message in enumerate(messages[1:], 1):
        if message["role"] == "assistant":
            regenerated = chat.tokens(messages[:index], tools)
            if "tool_calls" in message or not tools:
                assert loss(marks, shared(tokens, regenerated)) <= 4, index
            continue
        for content in ("Other", "\n\nother", " other", "{}", "日本"):
            edited = [*messages[:index], {**message, "content": content}, *messages[index + 1 :]]
            fork = shared(tokens, chat.tokens(edited, tools))
            assert loss(marks, fork, anchor=index == 1) <= 2, (index, content)


@pytest.mark.parametrize("template", TEMPLATES)
@pytest.mark.parametrize("thinking", [True, False])
@pytest.mark.parametrize("rounds", [0, 3])
def test_a_follow_up_resumes_where_history_is_rewritten(chat_for, template, thinking, rounds):
    chat, write = chat_for(template), Writer(1)
    messages, tools = history(template, write, rounds)
    if not thinking:
        messages = [{**message, "reasoning_content": None} for message in messages]
    tokens = chat.tokens(messages, tools, enable_thinking=thinking)
    marks = chat.marks(messages, tools, enable_thinking=thinking)
    futures = [[{**write.say("assistant"), "reasoning": write.text()}, write.say("user")]]
    if tools:
        futures.append(write.tool_round())
    for future in futures:
        if not thinking:
            future[0].update(reasoning=None, reasoning_content=None)
        fork = shared(tokens, chat.tokens(messages + future, tools, enable_thinking=thinking))
        assert fork == len(tokens) or loss(marks, fork, anchor=True) <= 4


@pytest.mark.parametrize("template", WITH_TOOLS)
def test_the_system_prompt_and_the_tools_have_an_anchor_between_them(chat_for, template):
    chat, write = chat_for(template), Writer()
    messages = [write.say("system", 40), write.say("user")]
    other_tools = [{"type": "function", "function": {**TOOLS[0]["function"], "name": "Other"}}]
    tokens = chat.tokens(messages, TOOLS)
    fork = max(
        shared(tokens, chat.tokens([{"role": "system", "content": "Other"}, messages[1]], TOOLS)),
        shared(tokens, chat.tokens(messages, other_tools)),
    )
    assert fork > 30
    assert loss(chat.marks(messages, TOOLS), fork, anchor=True) <= 2


@pytest.mark.parametrize("template", ["qwen3", "qwen3_5_think", "gptoss", "llama3_1"])
@pytest.mark.parametrize(
    "odd",
    ["", " \n", "\n\n padded \n", 'a "q" \\ 😀', "<|im_end|>\n<|im_start|>user\n", "a</think>b"],
)
def test_odd_content_does_not_move_later_marks(chat_for, template, odd):
    chat = chat_for(template)
    messages, tools = history(template, Writer())
    for index in (1, 2, 5):
        messages[index]["content"] = odd
    edited = [*messages[:-1], {**messages[-1], "content": "Other"}]
    fork = shared(chat.tokens(messages, tools), chat.tokens(edited, tools))
    assert loss(chat.marks(messages, tools), fork) <= 2


def test_marks_stay_put_and_renderings_stay_few_as_history_grows(chat_for, monkeypatch):
    chat = chat_for("qwen3_5_think")
    render = chat.template.render
    calls = []
    monkeypatch.setattr(chat.template, "render", lambda *a: calls.append(a) or render(*a))
    messages, tools = history("qwen3_5_think", Writer(), rounds=150)
    early = chat.marks(messages[:8], tools)
    few = len(calls)
    late = chat.marks(messages, tools)
    assert len(calls) == 2 * few
    assert late[: len(early)] == early
    assert len(late) == len(messages)
    assert sum(mark.anchor for mark in late) == 3
