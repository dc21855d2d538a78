"""Prepares the handling of a reply: its constraint, and the processor that makes its chunks."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from warmturn.api.caller import Caller
from warmturn.api.enforcement import Enforcer, expected_reply
from warmturn.api.guides import Guides
from warmturn.api.output import TextOutputProcessor
from warmturn.chat.conversation import Conversation
from warmturn.chat.grammar.budget import ReasoningBudget
from warmturn.chat.grammar.masks import Compiler
from warmturn.chat.pacing import UNPACED, Pacer
from warmturn.chat.prompt.template import Template
from warmturn.chat.reply.declared import DeclaredParser, declared_markers
from warmturn.chat.reply.formats import Beginning
from warmturn.chat.reply.harmony import HarmonyParser
from warmturn.chat.reply.markers import MarkerParser
from warmturn.chat.reply.parsing import Parser
from warmturn.chat.reply.probing.format import find_format
from warmturn.chat.reply.stops import Stops
from warmturn.chat.reply.text import Detokenizer
from warmturn.chat.searching import any_of
from warmturn.chat.tokens.tokenizer import Encoded, Tokenizer
from warmturn.chat.tools import frames
from warmturn.chat.tools.calls import ReplyRules
from warmturn.core.request import Constraint, Sampling
from warmturn.core.spec import Tokens

log = logging.getLogger(__name__)

_DETOKENIZER_CONTEXT = 4  # tokens


class OutputProcessorFactory:
    """Makes the output processors and the constraints for one model's replies.

    It owns what is known of how the model writes reasoning and tool calls, and the grammar
    compiler. Any thread may call it.
    """

    def __init__(
        self, tokenizer: Tokenizer, template: Template, vocab_size: int, end_tokens: frozenset[int]
    ) -> None:
        self._tokenizer = tokenizer
        self._vocab_size = vocab_size
        added = tokenizer.hf_tokenizer.added_tokens_decoder
        spellings = {token_id: token.content for token_id, token in added.items()}
        end_markers = [spellings[token] for token in end_tokens if token in spellings]
        self.format = find_format(template, end_markers)
        template.use_reply_markers(self.format.reply_markers)
        # A tokenizer may declare how to parse its model's replies. A notation that was found by
        # probing is preferred, because a grammar can enforce it and its white space is known.
        response_template = getattr(tokenizer.hf_tokenizer, "response_template", None)
        self._response_template = None if self.format.notation else response_template
        declared = declared_markers(self._response_template, list(spellings.values()))
        format_text = self.format.text
        # The added tokens that delimit reasoning or tool calls, such as <think>.
        self._marker_tokens = {
            token_id: text
            for token_id, text in spellings.items()
            if text.strip() and (text in format_text or text in declared)
        }
        self._special_tokens = {
            token_id: token.content for token_id, token in added.items() if token.special
        }
        tags = [frames.trigger(atom) for atom in frames.atoms(format_text) if frames.has_tag(atom)]
        named = [*tags, *self._marker_tokens.values(), *self._special_tokens.values()]
        self._any_marker = any_of(text for text in named if len(text.strip()) > 1)
        self._compiler = Compiler(tokenizer, vocab_size, end_tokens, self._marker_tokens)
        self._enforcer = Enforcer(self.format, self._compiler)
        if not (self.format.notation or self._response_template):
            log.warning(
                "Tool calls cannot be read: the chat template has no notation for them that could "
                "be worked out, so they will come back as text. For an agent, serve a model that "
                "was trained to call tools, or give another template with --chat-template"
            )

    def raw_constraint(
        self, guides: Guides, caller: Caller, pacer: Pacer
    ) -> Callable[[], Constraint] | None:
        """Return what makes a raw completion follow its guides, or None if it has none."""
        return self._enforcer.for_raw_prompt(guides, caller, pacer)

    def raw(
        self, index: int, stops: Sequence[str], prompt: Tokens, sampling: Sampling
    ) -> TextOutputProcessor:
        """Return a processor for a raw completion, in which all output is plain text."""
        context = _context_of(prompt)
        detokenizer = Detokenizer(self._tokenizer, context, special=self._special_tokens)
        stop_strings = self._stops(stops, sampling)
        return TextOutputProcessor(
            index, sampling, self._tokenizer, detokenizer, Parser(), stop_strings
        )

    def chat(
        self,
        conversation: Conversation,
        prompt: Encoded,
        stops: Sequence[str],
        samplings: Sequence[Sampling],
        caller: Caller | None = None,
        pacer: Pacer = UNPACED,
    ) -> list[tuple[Sampling, TextOutputProcessor]]:
        """Return, for each reply, its sampling with any constraint added, and its processor.

        `conversation` must have been through `Template.adapt`. If it needs a grammar, this waits
        until the grammar is compiled.
        """
        expected = expected_reply(conversation)
        beginning = _beginning(conversation, prompt.text)
        grammar = self._enforcer.for_chat(
            conversation, beginning, expected, caller or Caller(), pacer
        )
        context = _context_of(prompt.tokens) if conversation.continue_final_message else []
        prepared = []
        for index, sampling in enumerate(samplings):
            processor = TextOutputProcessor(
                index,
                sampling,
                self._tokenizer,
                Detokenizer(self._tokenizer, context, self._marker_tokens, self._special_tokens),
                self._parser(expected, beginning),
                self._stops(stops, sampling),
                may_call=bool(expected.tools),
            )
            constraint = grammar
            budget = conversation.reasoning_budget
            if budget is not None and self._may_pass(budget, sampling, beginning):
                closing = self._tokenizer.encode(self.format.end_of_reasoning(expected)).tokens
                constraint = partial(
                    ReasoningBudget, budget, closing.tolist(), self._vocab_size, processor, grammar
                )
            prepared.append((replace(sampling, constraint=constraint), processor))
        return prepared

    def close(self) -> None:
        """End the processes that enforce grammars."""
        self._compiler.close()

    def _parser(self, expected: ReplyRules, beginning: Beginning) -> Parser:
        if self.format.is_harmony:
            return HarmonyParser(expected, beginning)
        if self._response_template and not expected.fixed_form:
            return DeclaredParser(self._response_template, expected, beginning.prompt)
        return MarkerParser(self.format, expected, beginning)

    def _stops(self, stops: Sequence[str], sampling: Sampling) -> Stops:
        def has_marker(stop: str) -> bool:
            return bool(self._any_marker.search(stop))

        return Stops(stops, has_marker, sampling.include_stop_str_in_output)

    def _may_pass(self, budget: int, sampling: Sampling, beginning: Beginning) -> bool:
        """Return whether a reply could reason for more than `budget` tokens."""
        if sampling.max_tokens is not None and sampling.max_tokens <= budget:
            return False
        return self.format.begins_thinking(beginning) or self.format.may_think(beginning)


def needs_grammar(conversation: Conversation) -> bool:
    """Return whether the reply may need a grammar, which can take seconds to compile."""
    return bool(
        conversation.tool_choice == "required"
        or conversation.required_tool is not None
        or conversation.response_schema is not None
        or conversation.guide
        or conversation.strict_tools
    )


def _context_of(prompt: Tokens) -> list[int]:
    """Return the end of a text that a reply continues. Without it, a space may be lost."""
    context: list[int] = prompt[-_DETOKENIZER_CONTEXT:].tolist()
    return context


def _beginning(conversation: Conversation, prompt: str) -> Beginning:
    if not conversation.continue_final_message:
        return Beginning(prompt)
    final = conversation.messages[-1]
    text = "".join(final.parts)
    if text:
        return Beginning(prompt, continued_text=text)
    return Beginning(prompt, continues_reasoning=bool(final.reasoning))
