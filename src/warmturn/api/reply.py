"""Turns one reply's tokens into chunks."""

import secrets
from collections.abc import Callable, Sequence
from dataclasses import replace

from warmturn.api.caller import Caller
from warmturn.api.results import Chunk, FinishReason, Logprob, ToolCall
from warmturn.chat.conversation import Conversation
from warmturn.chat.grammar.masks import Compiler
from warmturn.chat.grammar.writer import write_grammar
from warmturn.chat.pacing import UNPACED, Pacer
from warmturn.chat.prompt.template import Template
from warmturn.chat.reply.declared import DeclaredParser, declared_markers
from warmturn.chat.reply.formats import find_format
from warmturn.chat.reply.harmony import HarmonyParser
from warmturn.chat.reply.parsing import Expected, MarkerParser, Parser, Reasoning
from warmturn.chat.reply.text import Detokenizer, StopStrings
from warmturn.chat.tokens.tokenizer import Encoded, Tokenizer
from warmturn.chat.tools.calls import HARMONY, Call
from warmturn.chat.tools.schemas import check_size
from warmturn.core.request import Constraint, Sampling, Token
from warmturn.errors import RequestError


class Reader:
    """Reads one reply, on the engine's thread."""

    def __init__(
        self,
        index: int,
        tokenizer: Tokenizer,
        end_tokens: frozenset[int],
        stops: Sequence[str],
        text: Detokenizer,
        parser: Parser,
    ) -> None:
        self._index, self._end_tokens = index, end_tokens
        self._bytes = tokenizer.token_bytes
        self._text, self._parser, self._stops = text, parser, StopStrings(list(stops))
        self._rest: Chunk | None = None
        self.done = False  # the reply ends with the last token pushed
        self.calls_tools = False
        self.reasoning_tokens = 0

    def push(self, token: Token) -> Chunk | None:
        if token.id in self._end_tokens:
            # Some calls end only here, and the engine asks for `calls_tools` before `close`.
            self.done, self._rest = True, self._read(self._text.flush(), last=True)
            return None
        was_thinking = self._parser.thinking
        chunk = self._read(self._text.push(token.id))
        self.reasoning_tokens += was_thinking or self._parser.thinking
        self.done = bool(self._stops.found) or self._parser.done
        if token.logprob is not None:
            top = tuple(Logprob(other, self._bytes(other), value) for other, value in token.top)
            logprob = Logprob(token.id, self._bytes(token.id), token.logprob, top)
            return replace(chunk, logprobs=(logprob,))
        return chunk if chunk.text or chunk.reasoning or chunk.tool_calls else None

    def close(self, cut_short: bool) -> Chunk:
        """The last chunk. A reply is cut short by its token limit."""
        chunk = self._rest or self._read(self._text.flush(), last=True)
        reason: FinishReason = "tool_calls" if self.calls_tools else "stop"
        if cut_short and not self._stops.found:
            reason = "length"
        return replace(chunk, finish_reason=reason, stop_string=self._stops.found)

    def _read(self, written: str, last: bool = False) -> Chunk:
        reasoning, text, calls = "", "", []
        for piece in self._parser.push(written, last):
            if self._stops.found:
                break
            if isinstance(piece, Call):
                text += self._stops.flush()
                calls.append(ToolCall(f"call_{secrets.token_hex(12)}", *piece))
                self.calls_tools = True
            elif isinstance(piece, Reasoning):
                reasoning += piece
            else:
                text += self._stops.push(piece)
        if last:
            text += self._stops.flush()
        return Chunk(self._index, text, reasoning=reasoning, tool_calls=tuple(calls))


class Replies:
    """Knows how one model writes its replies. Any thread may call it."""

    def __init__(
        self, tokenizer: Tokenizer, template: Template, vocab_size: int, end_tokens: frozenset[int]
    ) -> None:
        self._tokenizer, self._end_tokens = tokenizer, end_tokens
        self._format = find_format(template)
        # A known notation comes first, since it can be enforced and its white space is known.
        declared = getattr(tokenizer.stock, "response_template", None)
        self._declared = None if self._format.notation else declared
        added = {i: token.content for i, token in tokenizer.stock.added_tokens_decoder.items()}
        markers = self._format.markers | declared_markers(self._declared, [*added.values()])
        self._markers = {i: text for i, text in added.items() if text in markers}
        self._compiler = Compiler(tokenizer, vocab_size, end_tokens, self._markers)

    def raw(self, index: int, stops: Sequence[str], context: Sequence[int]) -> Reader:
        """A reader that parses nothing. `context` is the end of the text that the reply goes on."""
        text = Detokenizer(self._tokenizer, context)
        return Reader(index, self._tokenizer, self._end_tokens, stops, text, Parser())

    def chat(
        self,
        conversation: Conversation,
        prompt: Encoded,
        stops: Sequence[str],
        samplings: Sequence[Sampling],
        caller: Caller | None = None,
        pacer: Pacer = UNPACED,
    ) -> list[tuple[Sampling, Reader]]:
        """For each reply to an adapted conversation: how to sample it, and its reader."""
        expected = _expected(conversation)
        caller = caller or Caller()
        constraint = self._constraint(conversation, expected, prompt.text, caller, pacer)
        return [
            (replace(sampling, constraint=constraint), self._reader(index, stops, expected, prompt))
            for index, sampling in enumerate(samplings)
        ]

    def close(self) -> None:
        """End the processes that enforce grammars."""
        self._compiler.close()

    def _constraint(
        self,
        conversation: Conversation,
        expected: Expected,
        prompt: str,
        caller: Caller,
        pacer: Pacer,
    ) -> Callable[[], Constraint] | None:
        if not needs_grammar(conversation):
            return None
        schema = conversation.response_schema
        if _must_call(conversation):
            if self._format.notation is None:
                raise RequestError(
                    "a tool call cannot be required: this model's chat template has no notation "
                    "for calls that warmturn knows",
                    "tool_choice",
                )
            if not expected.tools:
                raise RequestError("tool_choice requires a tool that is not listed", "tool_choice")
            schema, param = None, "tools"
        else:
            param = "response_format"
            check_size(schema, param, pacer)
            if self._format.notation is None:
                expected = replace(expected, tools={})
        check_size(list(expected.tools.values()), "tools", pacer)
        grammar = write_grammar(self._format, prompt, expected, schema, pacer)
        return self._compiler.compile(grammar, param, caller.tenant, caller.check_present)

    def _reader(
        self, index: int, stops: Sequence[str], expected: Expected, prompt: Encoded
    ) -> Reader:
        parser: Parser
        if self._format.notation is HARMONY:
            parser = HarmonyParser(expected)
        elif self._declared and not expected.json:
            parser = DeclaredParser(self._declared, expected, prompt.text)
        else:
            parser = MarkerParser(self._format, expected, prompt.text)
        text = Detokenizer(self._tokenizer, markers=self._markers)
        return Reader(index, self._tokenizer, self._end_tokens, stops, text, parser)


def needs_grammar(conversation: Conversation) -> bool:
    return _must_call(conversation) or conversation.response_schema is not None


def _must_call(conversation: Conversation) -> bool:
    return conversation.tool_choice == "required" or conversation.required_tool is not None


def _expected(conversation: Conversation) -> Expected:
    named = conversation.required_tool
    functions = [tool["function"] for tool in conversation.tools]
    tools = {f["name"]: f.get("parameters") for f in functions if named in (None, f["name"])}
    return Expected(
        tools={} if conversation.tool_choice == "none" else tools,
        one_call=not conversation.parallel_tool_calls or named is not None,
        json=conversation.response_schema is not None,
    )
