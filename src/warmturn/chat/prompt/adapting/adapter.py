"""Takes a conversation through each step of its adaptation to one template."""

import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from functools import partial

from warmturn.chat import probes
from warmturn.chat.conversation import Conversation, Message, Role, Span
from warmturn.chat.pacing import UNPACED, Pacer
from warmturn.chat.prompt.adapting import notes
from warmturn.chat.prompt.adapting.abilities import Abilities
from warmturn.chat.prompt.adapting.edits import PARAGRAPH, append, prepend
from warmturn.chat.prompt.adapting.loaded_tools import introduce_tools, list_tools
from warmturn.chat.prompt.adapting.system_prompts import (
    adapt_system_prompts,
    keep_system_prompt_shown,
    without_attribution,
)
from warmturn.chat.prompt.adapting.tool_rounds import RoundAdapter
from warmturn.chat.prompt.adapting.tool_schemas import ToolAdapter
from warmturn.chat.prompt.adapting.turns import TurnOrder, with_a_user
from warmturn.chat.prompt.adapting.written_calls import CallWriter
from warmturn.chat.prompt.compiled import Watch
from warmturn.chat.prompt.renderer import Renderer
from warmturn.chat.prompt.sampled_markers import SampledMarkerFinder

_ERROR_PREFIX = "Error: "


class Adapter:
    """Owns what probes have shown of the messages and the tools that one template takes."""

    def __init__(
        self,
        renderer: Renderer,
        kept_roles: Collection[Role],
        drop_attribution: bool,
        sort_tools: bool,
    ) -> None:
        """`kept_roles` are the system roles that the template itself shows in mid-conversation."""
        self._renderer = renderer
        self._kept_roles = kept_roles
        self._drop_attribution = drop_attribution
        self._without_tools = Abilities(partial(renderer.probe, tools=[]))
        self._with_tools = Abilities(partial(renderer.probe, tools=[probes.TOOL]))
        names_developer = renderer.has_string("developer")
        self._knows_developer_role = names_developer and self._without_tools.shows("DU")
        self._part_separator = _part_separator(renderer)
        self._writer = CallWriter(renderer.prompt_with_tools, renderer.markers)
        self._tools = ToolAdapter(renderer, sort_tools)
        self.sampled_markers = SampledMarkerFinder(renderer.markers)

    @property
    def has_call_notation(self) -> bool:
        return self._with_tools.renders_calls or self._writer.has_notation

    def adapt(
        self,
        conversation: Conversation,
        noted: set[str],
        new_watch: Callable[[], Watch],
        pacer: Pacer,
    ) -> Conversation:
        """Return the adapted conversation, and add to `noted` what was changed.

        `new_watch` gives a guard for a trial rendering of a tool, which may raise StoppedError.
        """
        shown_tools = self._tools.adapt(conversation.tools, noted, new_watch, pacer)
        first, *later = conversation.messages
        stripped = without_attribution(first) if self._drop_attribution else first
        sent = self._with_one_part([stripped, *later], noted, pacer)
        messages = self.sampled_markers.annotate(sent, pacer)

        has_introduced_tools = bool(conversation.tools)
        for index, message in enumerate(messages):
            if message.is_error:
                message = prepend(_ERROR_PREFIX, message)
            if message.loaded_tools:
                text = ""
                if not has_introduced_tools:
                    tools = self._tools.adapt(message.loaded_tools, set(), new_watch, pacer)
                    text = introduce_tools(tools, self._renderer, self.sampled_markers.tags)
                    has_introduced_tools = True
                text = text or list_tools(self._tools.as_listed(message.loaded_tools))
                message = append(message, PARAGRAPH, text, self._renderer.markers)
            messages[index] = message
        if later and first.parts and not stripped.parts and not first.loaded_tools:
            del messages[0]  # the attribution line was all that it had

        ends_open = conversation.continue_final_message or not conversation.add_generation_prompt
        arranged = self.arrange(messages, bool(conversation.tools), ends_open, noted, pacer)
        return replace(conversation, messages=arranged, sent=tuple(sent), shown_tools=shown_tools)

    def arrange(
        self,
        messages: list[Message],
        has_tools: bool,
        ends_open: bool,
        noted: set[str],
        pacer: Pacer = UNPACED,
    ) -> tuple[Message, ...]:
        """Return messages of one part each in the roles and the order that the template takes.

        With `ends_open`, nothing is added after an assistant's message that ends them.
        """
        abilities = self._with_tools if has_tools else self._without_tools
        messages = adapt_system_prompts(messages, abilities, noted)
        messages = with_a_user(messages, abilities, noted)
        turns = RoundAdapter(abilities, self._writer, noted, pacer).adapt(messages, ends_open)
        messages = TurnOrder(abilities, self._kept_roles, noted).arrange(turns, ends_open)
        return tuple(keep_system_prompt_shown(messages, abilities, noted))

    def _with_one_part(
        self, messages: Sequence[Message], noted: set[str], pacer: Pacer
    ) -> list[Message]:
        """Return each message with its parts joined, its span set, and a role that is known."""
        joined = []
        for index, message in enumerate(messages):
            pacer.pause()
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


def _part_separator(renderer: Renderer) -> str:
    """Return the white space that the template puts between a message's parts, or a line break."""
    blocks = [{"type": "text", "text": text} for text in ("PartOne", "PartTwo")]
    text = renderer.try_render([{"role": "user", "content": blocks}], [])
    joined = re.search(r"PartOne(\s*)PartTwo", text)
    return joined[1] if joined else "\n"
