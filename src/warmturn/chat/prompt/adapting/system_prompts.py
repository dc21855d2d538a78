"""Adapts the system messages at the start of a conversation."""

import re
from dataclasses import replace
from itertools import takewhile

from warmturn.chat.conversation import SYSTEM_ROLES, Message
from warmturn.chat.prompt.adapting import notes
from warmturn.chat.prompt.adapting.abilities import Abilities
from warmturn.chat.prompt.adapting.edits import join

# Claude Code begins its system prompt with this line, whose values vary between requests.
_ATTRIBUTION = re.compile(
    r"\s*x-anthropic-billing-header:(?:[ \t]*+[\w.-]++=[^;\s]*+;?)*+[ \t]*(?:\r?\n)*"
)


def without_attribution(message: Message) -> Message:
    """Return a first message without Claude Code's line, which would make every request miss."""
    if message.role not in SYSTEM_ROLES or not message.parts:
        return message
    first_part, *parts = message.parts
    line = _ATTRIBUTION.match(first_part)
    if not line:
        return message
    if after_line := first_part[line.end() :]:
        return replace(message, parts=(after_line, *parts))
    images = tuple(image._replace(part=image.part - 1) for image in message.images)
    return replace(message, parts=tuple(parts), images=images)


def adapt_system_prompts(
    messages: list[Message], abilities: Abilities, noted: set[str]
) -> list[Message]:
    """Return the messages, with those of the system at their start in a form that is shown."""
    leading = list(takewhile(lambda message: message.role in SYSTEM_ROLES, messages))
    rest = messages[len(leading) :]
    letters = ["S" if message.role == "system" else "D" for message in leading]
    shape = "".join(letters[:2] + sorted(set(letters[2:])))
    if not leading or abilities.shows(shape + "U") or not abilities.shows("U"):
        return messages
    prompt = join(leading)
    if abilities.shows(letters[0] + "U"):
        noted.add(notes.SYSTEM_PROMPTS_JOINED)
        return [replace(prompt, role=leading[0].role), *rest]
    noted.add(notes.SYSTEM_AS_USER)
    if rest and rest[0].role == "user":
        return [join([prompt, rest[0]]), *rest[1:]]
    return [replace(prompt, role="user"), *rest]


def keep_system_prompt_shown(
    messages: list[Message], abilities: Abilities, noted: set[str]
) -> list[Message]:
    """Move the system prompt into the last user message, if the template would now leave it out.

    Some templates show it there themselves, but only while that message ends the conversation.
    """
    if not messages or messages[0].role != "system":
        return messages
    roles = [message.role for message in messages if message.role not in SYSTEM_ROLES]
    if "user" not in roles or roles[-1] == "user":
        return messages
    if abilities.shows("SUA") or not abilities.shows("UA"):
        return messages
    noted.add(notes.SYSTEM_AS_USER)
    last_user = max(index for index, message in enumerate(messages) if message.role == "user")
    joined = join([messages[0], messages[last_user]])
    return [*messages[1:last_user], joined, *messages[last_user + 1 :]]
