"""Prepares the handling of a reply: its grammar, and the processor that turns tokens to chunks."""

import secrets
from collections.abc import Callable, Sequence
from dataclasses import replace

from warmturn.api.caller import Caller
from warmturn.api.guides import Guides
from warmturn.api.results import Chunk, FinishReason, Logprob, ToolCall
from warmturn.chat.conversation import Conversation
from warmturn.chat.grammar.masks import Compiler
from warmturn.chat.grammar.writer import write_grammar
from warmturn.chat.pacing import UNPACED, Pacer
from warmturn.chat.prompt.template import Template
from warmturn.chat.reply.declared import DeclaredParser, declared_markers
from warmturn.chat.reply.formats import find_format
from warmturn.chat.reply.harmony import HarmonyParser
from warmturn.chat.reply.parsing import MarkerParser, Parser, Reasoning, ReplyRules
from warmturn.chat.reply.text import Detokenizer, StopStrings
from warmturn.chat.tokens.tokenizer import Encoded, Tokenizer
from warmturn.chat.tools.calls import HARMONY, Call
from warmturn.chat.tools.schemas import check_size
from warmturn.core.request import Constraint, Sampling, Token
from warmturn.errors import RequestError

_CALL_ID_BYTES = 12  # of randomness in a tool call's id


class TextOutputProcessor:
    """Turns one reply's tokens into chunks of text, reasoning and tool calls.

    It owns the reply's detokeniser, parser and stop-string matcher, which each token passes through
    in that order. It runs on the engine's thread.
    """

    def __init__(
        self,
        index: int,
        tokenizer: Tokenizer,
        end_tokens: frozenset[int],
        stops: Sequence[str],
        detokenizer: Detokenizer,
        parser: Parser,
    ) -> None:
        self._index = index
        self._end_tokens = end_tokens
        self._token_bytes = tokenizer.token_bytes
        self._detokenizer = detokenizer
        self._parser = parser
        self._stops = StopStrings(list(stops))
        self._last_chunk: Chunk | None = None  # made at an end token, and returned by `close`
        self.done = False  # whether the reply ends with the last token pushed
        self.calls_tools = False
        self.reasoning_tokens = 0
        self.at_call_boundary = False

    def push(self, token: Token) -> Chunk | None:
        """Take the next token, and return a chunk if there is anything new to send."""
        if token.id in self._end_tokens:
            # Flush now and not in `close`. Some tool calls are only complete at the end token,
            # and the engine reads `calls_tools` before `close` is called.
            self._last_chunk = self._flush()
            self.done = True
            return None
        was_thinking = self._parser.thinking
        text = self._detokenizer.push(token.id)
        chunk = self._parse(text)
        self.at_call_boundary = not self.calls_tools and ("\n" in text or text == "<tool_call>")
        if was_thinking or self._parser.thinking:
            self.reasoning_tokens += 1
        self.done = bool(self._stops.found) or self._parser.done
        if token.logprob is not None:
            top = tuple(
                Logprob(token_id, self._token_bytes(token_id), logprob)
                for token_id, logprob in token.top
            )
            chosen = Logprob(token.id, self._token_bytes(token.id), token.logprob, top)
            return replace(chunk, logprobs=(chosen,))
        if chunk.text or chunk.reasoning or chunk.tool_calls:
            return chunk
        return None

    def close(self, cut_short: bool) -> Chunk:
        """Return the last chunk. `cut_short` says that the reply reached its token limit."""
        chunk = self._last_chunk or self._flush()
        reason: FinishReason
        if cut_short and not self._stops.found:
            reason = "length"
        elif self.calls_tools:
            reason = "tool_calls"
        else:
            reason = "stop"
        return replace(chunk, finish_reason=reason, stop_string=self._stops.found)

    def _flush(self) -> Chunk:
        """Return whatever the detokeniser, the parser and the stop matcher were holding back."""
        return self._parse(self._detokenizer.flush(), last=True)

    def _parse(self, new_text: str, last: bool = False) -> Chunk:
        """Split newly decoded text into reasoning, text and tool calls, up to any stop string."""
        reasoning = ""
        text = ""
        calls = []
        for piece in self._parser.push(new_text, last):
            if self._stops.found:
                break
            if isinstance(piece, Call):
                text += self._stops.flush()
                calls.append(ToolCall(f"call_{secrets.token_hex(_CALL_ID_BYTES)}", *piece))
                self.calls_tools = True
            elif isinstance(piece, Reasoning):
                reasoning += piece
            else:
                text += self._stops.push(piece)
        if last:
            text += self._stops.flush()
        return Chunk(self._index, text, reasoning=reasoning, tool_calls=tuple(calls))


class OutputProcessorFactory:
    """Makes the output processors and the grammars for one model's replies.

    It owns what is known of how the model writes reasoning and tool calls, and the grammar
    compiler. Any thread may call it.
    """

    def __init__(
        self, tokenizer: Tokenizer, template: Template, vocab_size: int, end_tokens: frozenset[int]
    ) -> None:
        self._tokenizer = tokenizer
        self._end_tokens = end_tokens
        self._format = find_format(template)
        # A tokenizer may declare how to parse its model's replies. A tool-call notation that we
        # know is preferred, because a grammar can enforce it and its white space is known.
        response_template = getattr(tokenizer.hf_tokenizer, "response_template", None)
        self._response_template = None if self._format.notation else response_template
        added_tokens = {
            token_id: token.content
            for token_id, token in tokenizer.hf_tokenizer.added_tokens_decoder.items()
        }
        declared = declared_markers(self._response_template, list(added_tokens.values()))
        markers = self._format.markers | declared
        # The added tokens that delimit reasoning or tool calls, such as <think>.
        self._marker_tokens = {
            token_id: text for token_id, text in added_tokens.items() if text in markers
        }
        self._compiler = Compiler(tokenizer, vocab_size, end_tokens, self._marker_tokens)

    def raw_constraint(
        self, guides: Guides, caller: Caller, pacer: Pacer
    ) -> Callable[[], Constraint] | None:
        """Return what makes a raw completion follow its guides, or None if it has none."""
        return None

    def raw(
        self, index: int, stops: Sequence[str], context: Sequence[int], sampling: Sampling
    ) -> TextOutputProcessor:
        """Return a processor for a raw completion, in which all output is plain text.

        `context` is the last few tokens of the prompt, whose text the reply continues.
        """
        detokenizer = Detokenizer(self._tokenizer, context)
        return TextOutputProcessor(
            index, self._tokenizer, sampling.stop_tokens, stops, detokenizer, Parser()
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
        """Return, for each reply, its sampling with any grammar added, and its processor.

        `conversation` must have been through `Template.adapt`. If it needs a grammar, this waits
        until the grammar is compiled.
        """
        expected = _expected_reply(conversation)
        caller = caller or Caller()
        constraint = None
        if needs_grammar(conversation):
            constraint = self._compile_grammar(conversation, expected, prompt.text, caller, pacer)
        prepared = []
        for index, sampling in enumerate(samplings):
            processor = self._chat_processor(index, stops, expected, prompt, sampling)
            prepared.append((replace(sampling, constraint=constraint), processor))
        return prepared

    def close(self) -> None:
        """End the processes that enforce grammars."""
        self._compiler.close()

    def _compile_grammar(
        self,
        conversation: Conversation,
        expected: ReplyRules,
        prompt: str,
        caller: Caller,
        pacer: Pacer,
    ) -> Callable[[], Constraint]:
        """Compile the request's grammar, and return a function that makes a constraint from it."""
        if _requires_tool_call(conversation):
            if self._format.notation is None:
                raise RequestError(
                    "a tool call cannot be required: this model's chat template has no notation "
                    "for calls that warmturn knows",
                    "tool_choice",
                )
            if not expected.tools:
                raise RequestError("tool_choice requires a tool that is not listed", "tool_choice")
            schema = None
            param = "tools"
        else:
            schema = conversation.response_schema
            param = "response_format"
            check_size(schema, param, pacer)
            if self._format.notation is None:
                # The grammar cannot describe calls in an unknown notation, so it allows none.
                expected = replace(expected, tools={})
        check_size(list(expected.tools.values()), "tools", pacer)
        grammar = write_grammar(self._format, prompt, expected, schema, pacer)
        return self._compiler.compile(grammar, param, caller.tenant, caller.raise_if_hung_up)

    def _chat_processor(
        self,
        index: int,
        stops: Sequence[str],
        expected: ReplyRules,
        prompt: Encoded,
        sampling: Sampling,
    ) -> TextOutputProcessor:
        parser: Parser
        if self._format.notation is HARMONY:
            parser = HarmonyParser(expected)
        elif self._response_template and not expected.json:
            parser = DeclaredParser(self._response_template, expected, prompt.text)
        else:
            parser = MarkerParser(self._format, expected, prompt.text)
        detokenizer = Detokenizer(self._tokenizer, markers=self._marker_tokens)
        return TextOutputProcessor(
            index, self._tokenizer, sampling.stop_tokens, stops, detokenizer, parser
        )


def needs_grammar(conversation: Conversation) -> bool:
    """Return whether the reply must be a tool call, or must follow a JSON schema."""
    return _requires_tool_call(conversation) or conversation.response_schema is not None


def _requires_tool_call(conversation: Conversation) -> bool:
    return conversation.tool_choice == "required" or conversation.required_tool is not None


def _expected_reply(conversation: Conversation) -> ReplyRules:
    """Return what the request allows in its reply: which tools, how many calls, and JSON or not."""
    required_tool = conversation.required_tool
    parameters_by_tool = {}
    if conversation.tool_choice != "none":
        for tool in conversation.tools:
            function = tool["function"]
            if required_tool is None or required_tool == function["name"]:
                parameters_by_tool[function["name"]] = function.get("parameters")
    return ReplyRules(
        tools=parameters_by_tool,
        one_call=not conversation.parallel_tool_calls or required_tool is not None,
        json=conversation.response_schema is not None,
    )
