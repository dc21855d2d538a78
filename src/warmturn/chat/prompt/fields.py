"""Writes a message as the dictionary that a template reads, in the form that this template wants.

The usual form is transformers' own. Another is chosen only where probes show that the template
fails on the usual one, or leaves something out.
"""

import json
import re
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from warmturn.chat import probes
from warmturn.chat.conversation import Message, Role, ToolCall
from warmturn.chat.prompt.image_tags import as_blocks, first_tag
from warmturn.chat.tokens.markers import Markers

Fields = Mapping[str, Any]  # a message, a tool or a call, as a template sees it

_OTHER_REASONING_KEYS = ("reasoning", "tool_plan", "thought", "think")
# In the Harmony format, reasoning and the text before a call are messages on two channels.
_HARMONY_REASONING = "<|channel|>analysis<|message|>"
_HARMONY_PREAMBLE = "<|end|><|start|>assistant<|channel|>commentary<|message|>"

_HELD_TEXT = "warmturn_text"  # the key of the text that the template would leave out
_DICTIONARIES_BYTES = 512  # of a message, or of a call


@dataclass(frozen=True)
class Form:
    """The ways in which a template's input differs from what transformers would give it."""

    tools_always_a_list: bool = False  # and not None when there are none
    llama_cpp_variables: bool = False  # `functions` and `datetime`
    content_as_blocks: bool = False
    null_content_with_calls: bool = False  # and not an empty string
    arguments_as_json: bool = False  # and not an object
    reasoning_key: str | None = None  # a further key that holds the reasoning
    reasoning_as_block: bool = False  # of the content
    reasoning_always_present: bool = False
    # The template takes reasoning or text before a call, but not both. So the text goes at the end
    # of the reasoning, after this.
    preamble_header: str | None = None
    # The template leaves out the text beside calls. This is what it writes before the first call's
    # name, and the text is put in before it: see `insert_texts`.
    calls_opening: str | None = None
    # A message with an image is given as a list of parts in these roles: see `images.py`.
    roles_with_image_parts: frozenset[Role] = frozenset()


# Renders messages and tools in a form. The text is empty if the template refuses them.
TryForm = Callable[[Form, Sequence[Message], list[Fields]], str]


def message_fields(message: Message, form: Form, markers: Markers) -> Fields:
    """Return what the template sees of a message, with the markers that it may have stamped."""
    text = markers.stamp_at("".join(message.parts), message.sampled_in_content)
    reasoning = message.reasoning
    if reasoning:
        reasoning = markers.stamp_at(reasoning, message.sampled_in_reasoning)
        if text and message.tool_calls and form.preamble_header:
            reasoning += markers.stamp(form.preamble_header) + text
            text = ""
    elif form.reasoning_always_present and message.role == "assistant":
        reasoning = ""
    held_text = None
    if text and message.tool_calls and form.calls_opening:
        held_text = text
        text = ""
    # A template may print a whole message, so the keys are in transformers' order.
    fields: dict[str, Any] = {
        "thinking": reasoning,
        "role": message.role,
        "content": text,
        "reasoning_content": reasoning,
        "tool_calls": [_call_fields(call, form) for call in message.tool_calls] or None,
        "tool_call_id": message.tool_call_id,
        "name": message.name,
        _HELD_TEXT: held_text,
    }
    if form.reasoning_key:
        fields[form.reasoning_key] = reasoning
    fields = {key: value for key, value in fields.items() if value is not None}
    has_image_parts = message.role in form.roles_with_image_parts and first_tag(text) >= 0
    blocks = as_blocks(text) if has_image_parts else [{"type": "text", "text": text}]
    if reasoning and form.reasoning_as_block and message.role == "assistant":
        fields["content"] = [{"type": "thinking", "thinking": reasoning}, *blocks]
    elif form.content_as_blocks or has_image_parts:
        fields["content"] = blocks
    elif form.null_content_with_calls and message.tool_calls and not text:
        fields["content"] = None
    return fields


def fields_bytes(fields: Fields) -> int:
    """Return an estimate of the memory that a message's fields take beyond the message's own."""
    calls = fields.get("tool_calls", ())
    texts = [fields["content"], fields.get("thinking"), fields.get(_HELD_TEXT)]
    if type(texts[0]) is list:
        texts += [block.get("text") for block in texts[0]]
    texts += [call["function"]["arguments"] for call in calls]
    return _DICTIONARIES_BYTES * (1 + len(calls)) + sum(map(sys.getsizeof, texts))


def _call_fields(call: ToolCall, form: Form) -> Fields:
    arguments = call.arguments
    if form.arguments_as_json and not isinstance(arguments, str):
        arguments = json.dumps(arguments, ensure_ascii=False)
    fields = {"type": "function", "function": {"name": call.name, "arguments": arguments}}
    return fields if call.id is None else {"id": call.id, **fields}


def insert_texts(
    messages: list[Fields], opening: str, run_template: Callable[[list[Fields]], str], secret: str
) -> str:
    """Render messages, and put the text that each holds back where the model wrote it.

    A tag before the name of the message's first call shows where its calls are.
    """
    nonce = "c" + secret
    texts = {}
    tagged = list(messages)
    for index, message in enumerate(messages):
        if _HELD_TEXT in message:
            texts[str(index)] = message[_HELD_TEXT]
            first, *others = message["tool_calls"]
            function = {**first["function"], "name": f"{nonce}{index}x{first['function']['name']}"}
            tagged[index] = {**message, "tool_calls": [{**first, "function": function}, *others]}
    *pieces, tail = re.split(nonce + r"(\d+)x", run_template(tagged))
    output = []
    for piece, digits in zip(pieces[::2], pieces[1::2], strict=True):
        # A result may repeat its call's name, and so the tag. Only the first gets the text.
        text = texts.pop(digits, "")
        output += [piece[: -len(opening)], text, piece[-len(opening) :]]
    return "".join([*output, tail])


def find_form(render: TryForm) -> Form:
    """Return the form nearest to transformers' in which the template shows the most."""
    form = _form_for_text(render)
    form = _form_for_calls(render, form)
    form = _form_for_text_before_calls(render, form)
    return _form_for_reasoning(render, form)


def _form_for_text(render: TryForm) -> Form:
    candidates = (
        Form(),
        Form(tools_always_a_list=True),
        Form(llama_cpp_variables=True),
        Form(content_as_blocks=True),
        Form(reasoning_always_present=True),
    )
    for form in candidates:
        text = render(form, [probes.USER, probes.ANSWER, probes.USER], [])
        if probes.USER.parts[0] in text and probes.ANSWER.parts[0] in text:
            return form
    return Form()


def _form_for_calls(render: TryForm, form: Form) -> Form:
    call = ToolCall("probe", {"key": "ProbeValue"}, probes.FULL_RESULT.tool_call_id)
    messages = [probes.USER, Message("assistant", ("",), tool_calls=(call,)), probes.FULL_RESULT]
    printed_by_python = str(call.arguments)
    for null_content in (False, True):
        for as_json in (False, True):
            candidate = replace(
                form, null_content_with_calls=null_content, arguments_as_json=as_json
            )
            text = render(candidate, messages, [probes.TOOL])
            if "ProbeValue" in text and printed_by_python not in text:
                return candidate
    return form


def _form_for_text_before_calls(render: TryForm, form: Form) -> Form:
    answer = probes.ANSWER.parts[0]
    named = replace(probes.FULL_CALL.tool_calls[0], name="ProbeName")
    call = Message("assistant", ("",), tool_calls=(named,))
    with_text = [probes.USER, probes.with_text(call, answer), probes.FULL_RESULT]
    text = render(form, with_text, [probes.TOOL])
    if answer in text and "ProbeName" in text:
        return form
    header, found, _ = render(form, [probes.USER, probes.ANSWER], [probes.TOOL]).partition(answer)
    two_rounds = render(form, [probes.USER, *[call, probes.FULL_RESULT] * 2], [probes.TOOL])
    if not (found and two_rounds.startswith(header)):
        return form  # text and calls have different headers
    opening = two_rounds.removeprefix(header).partition("ProbeName")[0]
    # After text, a call in bare JSON could not be told from more text.
    is_marked = opening.startswith(("<", "["))
    if is_marked and two_rounds.count(opening + "ProbeName") == 2:
        return replace(form, calls_opening=opening)
    return form


def _form_for_reasoning(render: TryForm, form: Form) -> Form:
    tool_round = [probes.USER, probes.FULL_CALL, probes.FULL_RESULT]
    answered = [probes.USER, replace(probes.ANSWER, reasoning=probes.THOUGHT)]
    if _HARMONY_REASONING + probes.THOUGHT in render(form, tool_round, [probes.TOOL]):
        with_text = [probes.USER, probes.with_text(probes.FULL_CALL, "Text"), probes.FULL_RESULT]
        if not render(form, with_text, [probes.TOOL]):
            return replace(form, preamble_header=_HARMONY_PREAMBLE)
    candidates = (
        form,
        *(replace(form, reasoning_key=key) for key in _OTHER_REASONING_KEYS),
        replace(form, reasoning_as_block=True),
    )
    for candidate in candidates:
        text = render(candidate, tool_round, [probes.TOOL]) + render(candidate, answered, [])
        printed_as_data = any(f"{quote}{probes.THOUGHT}{quote}" in text for quote in "'\"")
        if probes.THOUGHT in text and not printed_as_data:
            return candidate
    return form
