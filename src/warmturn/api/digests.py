"""Digests of messages and tools, by which the cache tells which of them a client has changed."""

import json
import sys
from typing import Any, NamedTuple

from xxhash import xxh3_64_intdigest

from warmturn.chat.conversation import Conversation, Message
from warmturn.chat.pacing import Pacer
from warmturn.chat.prompt.image_tags import without_tags
from warmturn.core.transcript import ReplyDigests

_WHITE_SPACE = b" \t\r\n"
_DIGESTS_BYTES = 256  # of one message
_to_json = json.JSONEncoder(default=str).encode


class MessageDigests(NamedTuple):
    digest: int  # of all its fields but the reasoning
    # The rest are 0 unless the message is the assistant's. Two are as in `ReplyDigests`.
    words: int = 0
    reasoning: int = 0
    text_length: int = 0  # without the white space around it


class Digests(NamedTuple):
    messages: list[MessageDigests]  # of those that the client sent
    tools: list[int]


def digest_conversation(adapted: Conversation, pacer: Pacer) -> Digests:
    def digest_message(_: int, message: Message) -> MessageDigests:
        pacer.pause()
        text = message.parts[0]
        calls = [(call.name, call.arguments) for call in message.tool_calls]
        call_ids = [message.tool_call_id, *(call.id for call in message.tool_calls)]
        fields = [message.role, message.name, call_ids, calls, message.is_error]
        whole = digest([fields, message.loaded_tools], _utf8(text))
        if message.role != "assistant":
            return MessageDigests(whole)
        reply = reply_digests(text, message.reasoning or "", calls)
        return MessageDigests(whole, reply.words, reply.reasoning, len(without_tags(text).strip()))

    work = adapted.work
    return Digests(
        work.map("digests", digest_message, adapted.sent, lambda _: _DIGESTS_BYTES),
        work.map("tool digests", lambda _, tool: digest(tool), adapted.shown_tools, sys.getsizeof),
    )


def reply_digests(text: str, reasoning: str, calls: list[tuple[str, Any]]) -> ReplyDigests:
    """Digest a reply without the white space that may change on its way back from the client."""
    # Text on both sides of a tool call comes back as several blocks, which the template joins in
    # its own way. So with calls, white space inside the text is ignored too.
    words = _utf8(text).translate(None, _WHITE_SPACE) if calls else _utf8(text.strip())
    thoughts = _utf8(reasoning).translate(None, _WHITE_SPACE)
    return ReplyDigests(digest(calls, words), digest(None, thoughts))


def digest(value: Any, text: bytes = b"") -> int:
    """Digest some JSON and a text. The text is apart because writing it as JSON would be slow."""
    return xxh3_64_intdigest(text, seed=xxh3_64_intdigest(_to_json(value).encode()))


def _utf8(text: str) -> bytes:
    return text.encode(errors="surrogatepass")
