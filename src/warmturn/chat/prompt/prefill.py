"""Renders a conversation whose last message the reply is to continue.

As in transformers, a tag is put at the end of that message, and the text is cut at the tag. The tag
also keeps the template from trimming the white space before it.
"""

import secrets
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from jinja2 import TemplateError

from warmturn.chat import probes
from warmturn.chat.conversation import Message
from warmturn.chat.prompt.system_messages import Render
from warmturn.chat.tokens.markers import Markers

_THINK = "<think>"


def render_open(messages: Sequence[Message], render: Render, markers: Markers) -> str:
    """Return the stamped text up to the end of the last message's text.

    If that message has only reasoning, the text ends inside the reasoning.
    """
    *earlier, last = messages
    tag = "p" + secrets.token_hex(8)
    in_reasoning = bool(last.reasoning) and not last.parts[0]
    if in_reasoning:
        tagged = replace(last, reasoning=f"{last.reasoning}{tag}")
        # Some templates show only the reasoning that comes before a call.
        attempts = [tagged, replace(tagged, tool_calls=probes.FULL_CALL.tool_calls)]
    else:
        attempts = [replace(last, parts=(last.parts[0] + tag,))]
    for attempt in attempts:
        with suppress(TemplateError):  # the template refuses to end with this message
            head, found, _ = render([*earlier, attempt], False).partition(tag)
            if found:
                return head

    # The template does not show the message, so it goes where a new reply would.
    prompt = render(earlier or [Message("user", ("",))], True)
    if not in_reasoning:
        return prompt + markers.stamp_at(last.parts[0], last.sampled_in_content)
    if not markers.unstamp(prompt).rstrip().endswith(_THINK):
        prompt += markers.stamp(_THINK) + "\n"
    return prompt + markers.stamp_at(last.reasoning or "", last.sampled_in_reasoning)
