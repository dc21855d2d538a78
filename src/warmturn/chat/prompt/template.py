"""Renders a conversation with the model's own chat template, or with the user's."""

import inspect
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from warmturn.chat.conversation import Conversation, Message, Role
from warmturn.chat.intake import check_and_measure
from warmturn.chat.memo import NO_MEMO, NO_WORK, Memo
from warmturn.chat.pacing import UNPACED, Pacer
from warmturn.chat.prompt.adapting import notes
from warmturn.chat.prompt.adapting.adapter import Adapter
from warmturn.chat.prompt.adapting.effort import EffortAdapter
from warmturn.chat.prompt.adapting.system_prompts import without_attribution
from warmturn.chat.prompt.clock import Clock
from warmturn.chat.prompt.compiled import MAIN_RENDERING
from warmturn.chat.prompt.guard import Guard, StoppedError
from warmturn.chat.prompt.image_tags import count_tags, without_tags
from warmturn.chat.prompt.images import ImageTokens, ImageWriter
from warmturn.chat.prompt.prefill import render_open
from warmturn.chat.prompt.renderer import Renderer
from warmturn.chat.prompt.runs import Watch
from warmturn.chat.prompt.sampled_markers import ReplyMarkers, SampledMarkerFinder
from warmturn.chat.prompt.source import checkpoint_template, read_template_file
from warmturn.chat.prompt.system_messages import SystemMessagePlacer
from warmturn.chat.tokens.markers import PromptImages, PromptText
from warmturn.chat.tokens.tokenizer import Tokenizer
from warmturn.errors import RequestError


class Template:
    """One model's chat template. Call `adapt` on a conversation, and then `render` on the result.

    It owns the renderer, and the parts that know from probes what the template accepts. Any thread
    may call it.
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
        image_tokens: ImageTokens | None = None,
    ) -> None:
        """`path` is the model's, and so are `image_tokens` if it sees.

        The other options are the `Settings` of the same names.
        """
        hf_tokenizer = tokenizer.hf_tokenizer
        self._tokenizer = tokenizer
        if chat_template is None:
            self.source = checkpoint_template(path, hf_tokenizer)
        else:
            self.source = read_template_file(chat_template)
        spellings = (image_tokens.marker, image_tokens.feature) if image_tokens else ()
        self._renderer = Renderer(self.source, hf_tokenizer, markers_as_text, spellings)
        self.markers = self._renderer.markers
        self._image_writer = ImageWriter(self._renderer, image_tokens) if image_tokens else None
        trimming_roles: Collection[Role] = ()
        if self._image_writer:
            self._renderer.give_images_as_parts(self._image_writer.roles_with_parts)
            trimming_roles = self._image_writer.roles_with_trimmed_parts
        # transformers takes these names as its own arguments, so they cannot be variables.
        self._reserved_names = {"self", "messages", "conversations"}.union(
            inspect.signature(hf_tokenizer.apply_chat_template).parameters
        )
        self.clock = Clock(self._renderer, stable_prompts)
        self._system_placer: SystemMessagePlacer | None = None
        if system_in_place:
            self._system_placer = SystemMessagePlacer(
                self._try_messages, self.markers, self.clock.probe_dates
            )
        kept_roles = self._system_placer.kept_roles if self._system_placer else ()
        self._adapter = Adapter(self._renderer, kept_roles, stable_prompts, trimming_roles)
        self._drop_attribution = drop_attribution
        self._effort = EffortAdapter(self._renderer)

    @property
    def has_call_notation(self) -> bool:
        """Whether a call is rendered as the model writes one. If not, it is only described."""
        return self._adapter.has_call_notation

    @property
    def shows_images(self) -> bool:
        """Whether a conversation may have `images`."""
        return self._image_writer is not None and self._image_writer.shows_images

    def use_reply_markers(self, tags: ReplyMarkers) -> None:
        """Set which tags the model samples in a reply. Call this before the first request."""
        self._adapter.sampled_markers = SampledMarkerFinder(self.markers, tags)

    def adapt(
        self,
        conversation: Conversation,
        pacer: Pacer = UNPACED,
        limit: int | None = None,
        memo: Memo = NO_MEMO,
    ) -> Conversation:
        """Return the conversation in a form that this template accepts, or raise RequestError.

        Every message of the result has exactly one part. It is not to be adapted again. This may
        raise ContextOverflowError, if the prompt is sure to have twice `limit` tokens. To add to
        `memo`, keep the result's `work` once it has been rendered.
        """
        if not self.source:
            raise RequestError(
                "this model has no chat template: start the server with --chat-template FILE, or "
                "use a raw completion",
                "messages",
            )
        _check_last_message(conversation)
        noted: set[str] = set()
        variables = self._used_variables(conversation.variables, noted)
        # An unread image is shown as its placeholder, and the memo must not keep its bytes.
        first, *later = [
            replace(message, attachments=()) if message.attachments else message
            for message in conversation.messages
        ]
        stripped = without_attribution(first) if self._drop_attribution else first
        # The attribution line may be all that the first message has.
        hides_first = bool(later and first.parts) and not (stripped.parts or first.loaded_tools)
        unchecked = replace(conversation, messages=(stripped, *later), variables=variables)
        checked, is_mended = check_and_measure(unchecked, pacer, memo)
        if is_mended:
            noted.add(notes.MENDED_UNICODE)
        Guard(checked, self._tokenizer, self.markers, limit, pacer).check_message_count()
        new_watch = partial(self._new_watch, checked, limit, pacer)
        try:
            adapted = self._adapter.adapt(checked, hides_first, noted, new_watch, pacer)
        except StoppedError as stopped:
            raise stopped.reason from None
        if self._has_image_in_text(adapted):
            noted.add(notes.IMAGE_IN_TEXT)
        adaptations = tuple(dict.fromkeys([*conversation.adaptations, *sorted(noted)]))
        return replace(adapted, adaptations=adaptations)

    def adapt_probe(self, adapted: Conversation, messages: Sequence[Message]) -> Conversation:
        """Return an adapted conversation with made-up messages in place of its own."""
        arranged = self._adapter.arrange(list(messages), bool(adapted.tools))
        return replace(
            adapted,
            messages=arranged,
            continue_final_message=False,
            add_generation_prompt=True,
            work=NO_WORK,
        )

    def render(
        self, conversation: Conversation, pacer: Pacer = UNPACED, limit: int | None = None
    ) -> PromptText:
        """Render an adapted conversation, up to where the assistant's reply begins.

        It may stop early with ContextOverflowError, once the text has twice `limit` tokens.
        """
        stamped, images = self._render(conversation, MAIN_RENDERING, pacer, limit)
        if images:
            sent = sum(count_tags(message.parts[0]) for message in conversation.messages)
            if len(images.shown) < sent:
                raise RequestError("the model's chat template leaves out an image", "messages")
        return PromptText(stamped, self.markers, images)

    def render_stamped(
        self, conversation: Conversation, name: str, pacer: Pacer, limit: int | None = None
    ) -> str:
        """As `render`, for a variation of a prompt. Each kind of variation has its own `name`."""
        stamped, _ = self._render(conversation, name, pacer, limit)
        return stamped

    def _render(
        self, conversation: Conversation, name: str, pacer: Pacer, limit: int | None
    ) -> tuple[str, PromptImages | None]:
        work = conversation.work
        tools = list(conversation.shown_tools or conversation.tools) if conversation.tools else []
        variables = {**conversation.variables, **self.clock.variables}

        def run_template(messages: Sequence[Message], add_generation_prompt: bool) -> str:
            fields = self._renderer.fields(messages, pacer, work, name)
            watch = self._new_watch(conversation, limit, pacer)
            return self._renderer.render(
                fields, tools, variables, watch, add_generation_prompt, work, name
            )

        def render_messages(messages: Sequence[Message], add_generation_prompt: bool) -> str:
            if self._system_placer:
                return self._system_placer.render(
                    messages, add_generation_prompt, run_template, work, name
                )
            return run_template(messages, add_generation_prompt)

        pacer.pause()
        try:
            if conversation.continue_final_message:
                stamped = render_open(conversation.messages, render_messages, self.markers)
            else:
                stamped = render_messages(conversation.messages, conversation.add_generation_prompt)
            if self._image_writer and conversation.images:
                return self._image_writer.write(stamped, conversation.images)
        except StoppedError as stopped:
            raise stopped.reason from None
        except Exception as error:  # a template is a program, and can fail in any way
            pacer.pause()  # this raises again if the cause was that the client has left
            # The error may quote a message with a tag in it, which the next turn will use again.
            cause = self.markers.unstamp(without_tags(str(error))).replace(work.nonce(), "")
            raise RequestError(
                f"the model's chat template refused the conversation: {cause}", "messages"
            ) from None
        return stamped, None

    def _has_image_in_text(self, adapted: Conversation) -> bool:
        if not (self._image_writer and adapted.images):
            return False
        roles = {message.role for message in adapted.messages if count_tags(message.parts[0])}
        return not roles <= self._image_writer.roles_with_parts

    def _used_variables(self, variables: Mapping[str, Any], noted: set[str]) -> dict[str, Any]:
        """Return the variables that the template reads. Raise if any has a reserved name."""
        if reserved := self._reserved_names.intersection(variables):
            raise RequestError(
                f"chat_template_kwargs cannot set {min(reserved)}", "chat_template_kwargs"
            )
        translated = self._effort.adapt(variables, noted)
        return {name: value for name, value in translated.items() if self._renderer.reads(name)}

    def _new_watch(self, conversation: Conversation, limit: int | None, pacer: Pacer) -> Watch:
        return Guard(conversation, self._tokenizer, self.markers, limit, pacer).watch

    def _try_messages(self, messages: Sequence[Message], add_generation_prompt: bool) -> str:
        return self._renderer.try_render(self._renderer.fields(messages), [], add_generation_prompt)


def _check_last_message(conversation: Conversation) -> None:
    if not conversation.messages:
        raise RequestError("a conversation needs at least one message", "messages")
    if not conversation.continue_final_message:
        return
    last = conversation.messages[-1]
    if last.role not in ("assistant", "user"):
        raise RequestError(
            f"a {last.role} message cannot be continued: end with an assistant message", "messages"
        )
    if last.tool_calls:
        raise RequestError(
            "the last message cannot be continued, because it ends with tool calls: send their "
            "results after it, or leave the calls out",
            "messages",
        )
