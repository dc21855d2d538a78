"""Takes a conversation through each step of its adaptation to one template."""

import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from functools import partial

from warmturn.chat import probes
from warmturn.chat.conversation import Conversation, Message, Role, Span
from warmturn.chat.memo import count_identical
from warmturn.chat.pacing import UNPACED, Pacer
from warmturn.chat.prompt.adapting import notes
from warmturn.chat.prompt.adapting.abilities import Abilities
from warmturn.chat.prompt.adapting.edits import PARAGRAPH, append, prepend
from warmturn.chat.prompt.adapting.loaded_tools import introduce_tools, list_tools
from warmturn.chat.prompt.adapting.progress import Progress, cuts, thinned, usable
from warmturn.chat.prompt.adapting.system_prompts import (
    adapt_system_prompts,
    keep_system_prompt_shown,
)
from warmturn.chat.prompt.adapting.tool_rounds import RoundAdapter
from warmturn.chat.prompt.adapting.tool_schemas import ToolAdapter
from warmturn.chat.prompt.adapting.turns import TurnOrder, with_a_user
from warmturn.chat.prompt.adapting.written_calls import CallWriter
from warmturn.chat.prompt.fields import Fields
from warmturn.chat.prompt.image_tags import tagged_parts
from warmturn.chat.prompt.renderer import Renderer
from warmturn.chat.prompt.runs import Watch
from warmturn.chat.prompt.sampled_markers import SampledMarkerFinder

_ERROR_PREFIX = "Error: "


class Adapter:
    """Owns what probes have shown of the messages and the tools that one template takes."""

    def __init__(
        self,
        renderer: Renderer,
        kept_roles: Collection[Role],
        sort_tools: bool,
        trimming_roles: Collection[Role] = (),
    ) -> None:
        """`kept_roles` are the system roles that the template itself shows in mid-conversation.

        In `trimming_roles`, it trims each text part of a message that has images.
        """
        self._trimming_roles = trimming_roles
        self._renderer = renderer
        self._kept_roles = kept_roles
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
        hides_first: bool,
        noted: set[str],
        new_watch: Callable[[], Watch],
        pacer: Pacer,
    ) -> Conversation:
        """Return the adapted conversation, and add to `noted` what was changed.

        With `hides_first`, the template does not get the first message. `new_watch` gives a guard
        for a trial rendering of a tool, which may raise StoppedError.
        """
        shown_tools = self._shown_tools(conversation, noted, new_watch, pacer)
        work = conversation.work
        messages = conversation.messages
        has_tools = bool(conversation.tools)
        ends_open = conversation.continue_final_message or not conversation.add_generation_prompt

        # Beside the messages, this is all that the saved states depend on.
        setting = (self.sampled_markers, has_tools, hides_first)
        earlier_setting, earlier_messages, saved = work.get("adaptation") or (None, (), [])
        same = count_identical(earlier_messages, messages) if earlier_setting == setting else 0
        saved = usable(saved, messages, same)
        progress = saved[-1].copy(pacer) if saved else self._begin(has_tools, pacer)
        places = cuts(messages, len(progress.sent)) if work.remembers else []
        for end in [*places, len(messages)]:
            is_first = not progress.sent
            is_last = end == len(messages)
            stretch = self._read(messages[len(progress.sent) : end], progress, new_watch, pacer)
            if is_first:
                stretch = self._adapt_start(stretch[1:] if hides_first else stretch, progress)
            progress.turns.extend(progress.rounds.adapt(stretch, ends_open and is_last))
            if not is_last:
                saved.append(progress.copy(UNPACED))
        saved = thinned(saved, len(messages))
        nbytes = conversation.size.nbytes + sum(each.nbytes for each in saved)
        work.put("adaptation", (setting, messages, saved), nbytes)

        arranged = self._finish(progress, ends_open)
        noted |= progress.noted
        sent = tuple(progress.sent)
        return replace(conversation, messages=arranged, sent=sent, shown_tools=shown_tools)

    def arrange(self, messages: list[Message], has_tools: bool) -> tuple[Message, ...]:
        """Return made-up messages of one part each, in roles and an order that are accepted."""
        progress = self._begin(has_tools, UNPACED)
        progress.turns.extend(progress.rounds.adapt(self._adapt_start(messages, progress), False))
        return self._finish(progress, ends_open=False)

    def _shown_tools(
        self,
        conversation: Conversation,
        noted: set[str],
        new_watch: Callable[[], Watch],
        pacer: Pacer,
    ) -> tuple[Fields, ...]:
        earlier_tools, shown, changes = conversation.work.get("shown tools") or (None, (), set())
        if earlier_tools is not conversation.tools:
            changes = set()
            shown = self._tools.adapt(conversation.tools, changes, new_watch, pacer)
        conversation.work.put("shown tools", (conversation.tools, shown, changes))
        noted |= changes
        return tuple(shown)

    def _begin(self, has_tools: bool, pacer: Pacer) -> Progress:
        abilities = self._with_tools if has_tools else self._without_tools
        noted: set[str] = set()
        return Progress(
            abilities=abilities,
            sent=[],
            noted=noted,
            has_introduced_tools=has_tools,
            markers=self.sampled_markers.nothing_seen(pacer),
            rounds=RoundAdapter(abilities, self._writer, noted, pacer),
            turns=TurnOrder(abilities, self._kept_roles, noted),
        )

    def _read(
        self,
        stretch: Sequence[Message],
        progress: Progress,
        new_watch: Callable[[], Watch],
        pacer: Pacer,
    ) -> list[Message]:
        """Return the next messages, each with all that it is to show in its one part."""
        sent = self._with_one_part(stretch, len(progress.sent), progress.noted, pacer)
        progress.sent += sent
        messages = progress.markers.annotate(sent)
        for index, message in enumerate(messages):
            if message.is_error:
                message = prepend(_ERROR_PREFIX, message)
            if message.loaded_tools:
                text = ""
                if not progress.has_introduced_tools:
                    tools = self._tools.adapt(message.loaded_tools, set(), new_watch, pacer)
                    text = introduce_tools(tools, self._renderer, self.sampled_markers.tags)
                    progress.has_introduced_tools = True
                text = text or list_tools(self._tools.as_listed(message.loaded_tools))
                message = append(message, PARAGRAPH, text, self._renderer.markers)
            messages[index] = message
        return messages

    def _adapt_start(self, messages: list[Message], progress: Progress) -> list[Message]:
        messages = adapt_system_prompts(messages, progress.abilities, progress.noted)
        return with_a_user(messages, progress.abilities, progress.noted)

    def _finish(self, progress: Progress, ends_open: bool) -> tuple[Message, ...]:
        """With `ends_open`, nothing is added after an assistant's message that ends the history."""
        messages = progress.turns.finish(ends_open)
        return tuple(keep_system_prompt_shown(messages, progress.abilities, progress.noted))

    def _with_one_part(
        self, messages: Sequence[Message], first_index: int, noted: set[str], pacer: Pacer
    ) -> list[Message]:
        """Return each message with its parts joined, its span set, and a role that is known."""
        joined = []
        for index, message in enumerate(messages, first_index):
            pacer.pause()
            role = message.role
            if role == "developer" and not self._knows_developer_role:
                noted.add(notes.DEVELOPER_AS_SYSTEM)
                role = "system"
            if message.tool_calls and role != "assistant":
                noted.add(notes.CALLS_OF_OTHER_ROLES)
                message = replace(message, tool_calls=())
            if message.images:
                message = self._with_image_tags(message, role)
            content = self._part_separator.join(message.parts)
            spans = (Span(index, 0, len(content)),)
            joined.append(replace(message, role=role, parts=(content,), spans=spans))
        return joined

    def _with_image_tags(self, message: Message, role: Role) -> Message:
        parts = tagged_parts(message.parts, message.images)
        if role in self._trimming_roles:
            parts = [part.strip() for part in parts]  # once joined, they could not be told apart
        return replace(message, parts=tuple(parts), images=())


def _part_separator(renderer: Renderer) -> str:
    """Return the white space that the template puts between a message's parts, or a line break."""
    blocks = [{"type": "text", "text": text} for text in ("PartOne", "PartTwo")]
    text = renderer.try_render([{"role": "user", "content": blocks}], [])
    joined = re.search(r"PartOne(\s*)PartTwo", text)
    return joined[1] if joined else "\n"
