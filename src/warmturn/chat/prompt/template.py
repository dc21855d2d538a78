"""Renders a conversation with the model's own chat template."""

import inspect
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from warmturn.chat import probes
from warmturn.chat.conversation import Conversation, Message
from warmturn.chat.intake import check_and_measure
from warmturn.chat.pacing import UNPACED, Pacer
from warmturn.chat.prompt.adapting.adapter import MessageAdapter
from warmturn.chat.prompt.guard import Guard, StoppedError
from warmturn.chat.prompt.renderer import Renderer
from warmturn.chat.prompt.sampled_markers import ReplyMarkers, SampledMarkerFinder
from warmturn.chat.prompt.sampling_defaults import read_json
from warmturn.chat.prompt.system_messages import SystemMessagePlacer
from warmturn.chat.tokens.markers import PromptText
from warmturn.chat.tokens.tokenizer import Tokenizer
from warmturn.errors import RequestError


class Template:
    """One model's chat template. Call `adapt` on a conversation, and then `render` on the result.

    It owns the renderer, and what probes showed of the forms that the template accepts. Nothing in
    it changes after it is built.
    """

    def __init__(
        self,
        path: Path,
        tokenizer: Tokenizer,
        system_in_place: bool = True,
        drop_attribution: bool = True,
        markers_as_text: bool = True,
        chat_template: Path | None = None,
        stable_prompts: bool = False,
    ) -> None:
        """`path` is the model's. The options are the `Settings` of the same names."""
        hf_tokenizer = tokenizer.hf_tokenizer
        self._tokenizer = tokenizer
        self._source = hf_tokenizer.chat_template or _processor_template(path)
        self._renderer = Renderer(self._source, hf_tokenizer, markers_as_text)
        self._markers = self._renderer.markers
        # transformers takes these names as its own arguments, so they cannot be variables.
        self._reserved_names = {"self", "messages", "conversations"}.union(
            inspect.signature(hf_tokenizer.apply_chat_template).parameters
        )
        # Templates differ in what they accept, so find out about this one.
        self._accepts_bare_tools = _accepts_bare_tools(self._renderer)
        self._system_placer = SystemMessagePlacer(self._render_probe) if system_in_place else None
        kept_roles = self._system_placer.kept_roles if self._system_placer else ()
        self._messages = MessageAdapter(self._renderer, kept_roles, drop_attribution)

    @property
    def has_call_notation(self) -> bool:
        """Whether a call is rendered as the model writes one. If not, it is only described."""
        return self._messages.has_call_notation

    def use_reply_markers(self, tags: ReplyMarkers) -> None:
        """Set which tags the model samples in a reply. Call this before the first request."""
        self._messages.sampled_markers = SampledMarkerFinder(self._markers, tags)

    def adapt(self, conversation: Conversation, pacer: Pacer = UNPACED) -> Conversation:
        """Return the conversation in a form that this template accepts, or raise RequestError.

        Every message of the result has exactly one part.
        """
        if not self._source:
            raise RequestError("this model has no chat template: use a raw completion", "messages")
        variables = self._used_variables(conversation.variables)
        conversation = check_and_measure(replace(conversation, variables=variables), pacer)
        noted: set[str] = set()
        conversation = self._messages.adapt(conversation, noted, pacer)
        tools = conversation.tools
        if not self._accepts_bare_tools:
            tools = tuple(_with_all_fields(tool) for tool in tools)
        adaptations = tuple(dict.fromkeys([*conversation.adaptations, *sorted(noted)]))
        return replace(conversation, tools=tools, adaptations=adaptations)

    def render(
        self, conversation: Conversation, pacer: Pacer = UNPACED, limit: int | None = None
    ) -> PromptText:
        """Render an adapted conversation, up to where the assistant's reply begins.

        It may stop early with ContextOverflowError, once the text has twice `limit` tokens.
        """
        guard = Guard(conversation, self._tokenizer, self._markers, limit, pacer)

        def run_template(messages: Sequence[Message]) -> str:
            fields = self._renderer.fields(messages, pacer)
            tools = list(conversation.tools)
            return self._renderer.render(fields, tools, conversation.variables, guard.watch)

        pacer.pause()
        try:
            if self._system_placer:
                stamped = self._system_placer.render(conversation.messages, run_template)
            else:
                stamped = run_template(conversation.messages)
        except StoppedError as stopped:
            raise stopped.reason from None
        except Exception as error:  # a template is a program, and can fail in any way
            pacer.pause()  # this raises again if the cause was that the client has left
            cause = self._markers.unstamp(str(error))
            raise RequestError(
                f"the model's chat template refused the conversation: {cause}", "messages"
            ) from None
        return PromptText(stamped, self._markers)

    def _used_variables(self, variables: Mapping[str, Any]) -> dict[str, Any]:
        """Return the variables that the template reads. Raise if any has a reserved name."""
        if reserved := self._reserved_names.intersection(variables):
            raise RequestError(
                f"chat_template_kwargs cannot set {min(reserved)}", "chat_template_kwargs"
            )
        return {name: value for name, value in variables.items() if self._renderer.reads(name)}

    def _render_probe(self, messages: Sequence[Message], add_generation_prompt: bool) -> str:
        return self._renderer.try_render(self._renderer.fields(messages), [], add_generation_prompt)


def _accepts_bare_tools(renderer: Renderer) -> bool:
    """Return whether the template accepts a tool with no description and no parameters."""
    bare_tool = {"type": "function", "function": {"name": "f"}}
    return bool(renderer.try_render(renderer.fields([probes.USER]), [bare_tool]))


def _processor_template(path: Path) -> Any:
    """Return the template that a multimodal checkpoint keeps with its processor, or None."""
    if path.is_file():  # a GGUF file has only the tokenizer's
        return None
    for name in ("chat_template.json", "processor_config.json"):
        if source := read_json(path / name).get("chat_template"):
            return source
    return None


def _with_all_fields(tool: Mapping[str, Any]) -> Mapping[str, Any]:
    """Return the tool with an empty description and no parameters where it lacks those fields."""
    function = dict(tool["function"])
    function.setdefault("description", "")
    function.setdefault("parameters", {"type": "object", "properties": {}})
    return {**tool, "function": function}
