"""Turns one reply's tokens into chunks of text, reasoning and tool calls."""

import secrets
from dataclasses import dataclass, field, replace

from warmturn.api.prompt_logprobs import alternatives_of
from warmturn.api.results import Chunk, FinishReason, Logprob, PartialCall, ToolCall
from warmturn.chat.reply.parsing import Gap, Parser, Reasoning
from warmturn.chat.reply.stops import Stops
from warmturn.chat.reply.text import Detokenizer
from warmturn.chat.tokens.tokenizer import Tokenizer
from warmturn.chat.tools.calls import Call, CallPreview
from warmturn.core.request import Sampling, Token

_CALL_ID_BYTES = 12  # of randomness in a tool call's id
# A call is streamed once its arguments have this many characters. A shorter one is sent whole, so
# nothing of it has been sent if it turns out to be malformed.
_MIN_STREAMED_CHARACTERS = 128


@dataclass
class _OpenCall:
    """The call that is being written, and how much of it has been sent."""

    name: str
    id: str = field(default_factory=lambda: f"call_{secrets.token_hex(_CALL_ID_BYTES)}")
    sent: list[str] = field(default_factory=list)
    unsent: str = ""

    def take_partial(self) -> PartialCall | None:
        if not self.unsent or not (self.sent or len(self.unsent) >= _MIN_STREAMED_CHARACTERS):
            return None
        self.sent.append(self.unsent)
        self.unsent = ""
        return PartialCall(self.id, self.name, self.sent[-1])

    def begins(self, call: Call) -> bool:
        return call.name == self.name and call.arguments.startswith("".join(self.sent))


class TextOutputProcessor:
    """Owns one reply's detokeniser, parser and stop strings, and the call that it is streaming.

    It runs on the engine's thread.
    """

    def __init__(
        self,
        index: int,
        sampling: Sampling,
        tokenizer: Tokenizer,
        detokenizer: Detokenizer,
        parser: Parser,
        stops: Stops,
        may_call: bool = False,
    ) -> None:
        self._index = index
        self._sampling = sampling
        self._tokenizer = tokenizer
        self._detokenizer = detokenizer
        self._parser = parser
        self._stops = stops
        self._may_call = may_call
        self._token_count = 0
        self._open_call: _OpenCall | None = None
        self._last_chunk: Chunk | None = None  # made at an end token, and returned by `close`
        self._was_plain = True  # whether the last token went out at once, with no line break
        self.done = False  # whether the reply ends with the last token pushed
        self.calls_tools = False
        self.reasoning_tokens = 0
        self.at_call_boundary = False

    @property
    def thinking(self) -> bool:
        return self._parser.thinking

    @property
    def is_eventful(self) -> bool:
        """Whether the next token could complete a stop string, or be a call boundary."""
        may_begin_call = self._may_call and not self.calls_tools and self._was_plain
        return may_begin_call or self._stops.has_any

    def push(self, token: Token) -> Chunk | None:
        """Take the next token, and return a chunk if there is anything new to send."""
        self.at_call_boundary = False
        if token.id in self._sampling.stop_tokens:
            # Flush now and not in `close`. Some tool calls are only complete at the end token,
            # and the engine reads `calls_tools` before `close` is called.
            self._last_chunk = self._flush(cut_short=False)
            self.done = True
            return None
        self._token_count += 1
        self._stops.is_active = self._token_count >= self._sampling.min_tokens
        was_thinking = self._parser.thinking
        text = self._decode(token.id)
        chunk = self._parse(text, last=self._stops.found_marker)
        if was_thinking or self._parser.thinking:
            self.reasoning_tokens += 1
        self.done = bool(self._stops.found) or self._parser.done
        self._note_boundary(text, chunk)
        if token.logprob is not None:
            token_bytes = self._tokenizer.token_bytes
            top = alternatives_of(token, token_bytes)
            chosen = Logprob(token.id, token_bytes(token.id), token.logprob, top)
            return replace(chunk, logprobs=(chosen,))
        if chunk.text or chunk.reasoning or chunk.tool_calls or chunk.partial_call:
            return chunk
        return None

    def close(self, cut_short: bool) -> Chunk:
        """Return the last chunk. `cut_short` says that the reply reached its token limit."""
        chunk = self._last_chunk or self._flush(cut_short)
        reason: FinishReason
        if cut_short and not self._stops.found:
            reason = "length"
        elif self.calls_tools:
            reason = "tool_calls"
        else:
            reason = "stop"
        return replace(chunk, finish_reason=reason, stop_string=self._stops.found)

    def _decode(self, token: int) -> str:
        """Return the text that a token adds, up to any stop string that has a marker in it."""
        spelling = self._detokenizer.hidden_spelling(token)
        is_ignored = token in self._sampling.ignored_end_tokens
        # In a call, a special token is part of an argument, which must not lose it.
        is_shown = self._parser.in_call or not self._sampling.skip_special_tokens
        if spelling is None and not is_ignored:
            return self._stops.before_parsing(self._detokenizer.push(token))
        if spelling is not None and is_shown:
            return self._stops.before_parsing(self._detokenizer.flush() + spelling)
        return self._stops.before_parsing(self._detokenizer.flush(), hidden=spelling or "")

    def _flush(self, cut_short: bool) -> Chunk:
        """Return whatever the detokeniser, the parser and the stop strings were holding back."""
        text = self._stops.before_parsing(self._detokenizer.flush(), last=True)
        return self._parse(text, last=True, cut_short=cut_short)

    def _parse(self, new_text: str, last: bool, cut_short: bool = False) -> Chunk:
        """Split newly decoded text into reasoning, text and tool calls, up to any stop string."""
        reasoning = ""
        text = ""
        calls = []
        stops = self._stops
        for piece in self._parser.push(new_text, last, cut_short):
            if stops.found_in_text:
                break
            if isinstance(piece, CallPreview):
                self._open_call = self._open_call or _OpenCall(piece.name)
                self._open_call.unsent += piece.arguments
                continue
            if isinstance(piece, Call):
                text += stops.end_text()
                calls.append(self._finish_call(piece))
            elif isinstance(piece, Reasoning):
                reasoning += piece
            elif isinstance(piece, Gap):
                text += stops.end_text(piece)
            else:
                text += stops.in_text(piece)
            self._open_call = None
        if last:
            text += stops.end_text()
        partial = self._open_call.take_partial() if self._open_call and not last else None
        if partial:
            text += stops.end_text()
        return Chunk(
            self._index, text, reasoning=reasoning, tool_calls=tuple(calls), partial_call=partial
        )

    def _finish_call(self, call: Call) -> ToolCall:
        """Give a call its id, which is that of its streamed beginning if it had one."""
        self.calls_tools = True
        open_call = self._open_call
        if open_call is None or not open_call.begins(call):
            open_call = _OpenCall(call.name)
        return ToolCall(open_call.id, *call)

    def _note_boundary(self, text: str, chunk: Chunk) -> None:
        """Note whether this token begins a run of white space and tags, as before a call."""
        if not (text and self._may_call) or self.calls_tools:
            return
        is_plain = "\n" not in text and (chunk.reasoning + chunk.text).endswith(text)
        self.at_call_boundary = self._was_plain and not is_plain
        self._was_plain = is_plain
