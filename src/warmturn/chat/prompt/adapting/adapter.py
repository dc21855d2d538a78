"""Takes a conversation through each step of its adaptation to one template."""

import re
from collections.abc import Collection
from dataclasses import replace
from functools import partial

from warmturn.chat import probes
from warmturn.chat.conversation import Conversation, Message, Role, Span
from warmturn.chat.pacing import Pacer
from warmturn.chat.prompt.adapting import notes
from warmturn.chat.prompt.adapting.abilities import Abilities
from warmturn.chat.prompt.adapting.edits import prepend
from warmturn.chat.prompt.adapting.system_prompts import (
    adapt_system_prompts,
    keep_system_prompt_shown,
    without_attribution,
)
from warmturn.chat.prompt.adapting.tool_rounds import RoundAdapter
from warmturn.chat.prompt.adapting.turns import TurnOrder
from warmturn.chat.prompt.adapting.written_calls import CallWriter
from warmturn.chat.prompt.renderer import Renderer
from warmturn.chat.prompt.sampled_markers import SampledMarkerFinder

_ERROR_PREFIX = "Error: "


class MessageAdapter:
    """Owns what probes have shown of the messages that one template takes."""

    def __init__(
        self, renderer: Renderer, kept_roles: Collection[Role], drop_attribution: bool
    ) -> None:
        """`kept_roles` are the system roles that the template itself shows in mid-conversation."""
        self._kept_roles = kept_roles
        self._drop_attribution = drop_attribution
        self._without_tools = Abilities(partial(renderer.probe, tools=[]))
        self._with_tools = Abilities(partial(renderer.probe, tools=[probes.TOOL]))
        self._knows_developer_role = renderer.has_string("developer") and (
            self._without_tools.shows("DU")
        )
        self._part_separator = _part_separator(renderer)
        self._writer = CallWriter(renderer.prompt_with_tools, renderer.markers)
        self.sampled_markers = SampledMarkerFinder(renderer.markers)

    @property
    def has_call_notation(self) -> bool:
        return self._with_tools.renders_calls or self._writer.has_notation

    def adapt(self, conversation: Conversation, noted: set[str], pacer: Pacer) -> Conversation:
        """Return the conversation with its `messages` adapted and its `sent` set."""
        abilities = self._with_tools if conversation.tools else self._without_tools
        sent = self._with_one_part(conversation.messages, noted, pacer)
        messages = self.sampled_markers.annotate(sent, pacer)
        if len(sent) > 1 and not sent[0].parts[0] and not sent[0].loaded_tools:
            original = conversation.messages[0]
            if original.parts and not self._without_attribution(original).parts:
                del messages[0]  # the attribution line was all that it had
        messages = [self._with_flags_shown(message) for message in messages]
        messages = adapt_system_prompts(messages, abilities, noted)
        turns = RoundAdapter(abilities, self._writer, noted, pacer).adapt(messages)
        order = TurnOrder(abilities, self._kept_roles, noted)
        messages = order.arrange(turns, conversation.continue_final_message)
        messages = keep_system_prompt_shown(messages, abilities, noted)
        return replace(conversation, messages=tuple(messages), sent=tuple(sent))

    def _with_one_part(
        self, messages: tuple[Message, ...], noted: set[str], pacer: Pacer
    ) -> list[Message]:
        """Return each message with its parts joined, its span set, and a role that is known."""
        joined = []
        for index, message in enumerate(messages):
            pacer.pause()
            if index == 0:
                message = self._without_attribution(message)
            role = message.role
            if role == "developer" and not self._knows_developer_role:
                noted.add(notes.DEVELOPER_AS_SYSTEM)
                role = "system"
            if message.tool_calls and role != "assistant":
                noted.add(notes.CALLS_OF_OTHER_ROLES)
                message = replace(message, tool_calls=())
            content = self._part_separator.join(message.parts)
            spans = (Span(index, 0, len(content)),)
            joined.append(replace(message, role=role, parts=(content,), spans=spans))
        return joined

    def _without_attribution(self, message: Message) -> Message:
        return without_attribution(message) if self._drop_attribution else message

    def _with_flags_shown(self, message: Message) -> Message:
        if message.is_error:
            message = prepend(_ERROR_PREFIX, message)
        return message


def _part_separator(renderer: Renderer) -> str:
    """Return the white space that the template puts between a message's parts, or a line break."""
    blocks = [{"type": "text", "text": text} for text in ("PartOne", "PartTwo")]
    text = renderer.try_render([{"role": "user", "content": blocks}], [])
    joined = re.search(r"PartOne(\s*)PartTwo", text)
    return joined[1] if joined else "\n"
