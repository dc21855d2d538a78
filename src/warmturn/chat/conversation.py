"""The one form that every API dialect's history takes before it is rendered."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from warmturn.chat.memo import NO_WORK, Work
from warmturn.core.images import Image, Placeholder

Role = Literal["system", "developer", "user", "assistant", "tool"]
SYSTEM_ROLES: tuple[Role, ...] = ("system", "developer")
# The key of a schema that the prompt has in place of a tool's own, which calls must still fit.
SHOWN_PARAMETERS = "shown_parameters"


@dataclass(frozen=True)
class ToolCall:
    name: str
    # This is a string only if the client's arguments were not a JSON object.
    arguments: Mapping[str, Any] | str
    id: str | None = None


class Span(NamedTuple):
    """Where the content of one of the client's messages lies in an adapted message's content."""

    source: int  # the index of the client's message
    start: int
    end: int


class ImageSource(NamedTuple):
    """An image as a client sent it."""

    # A URL or base64. In the Python API, it may also be a file's bytes or a Pillow image. It is
    # None where another server's item says only that there was an image.
    content: Any
    refusal: str = ""  # why it cannot be shown, if that is known without reading it


class Attachment(NamedTuple):
    """An image that has not been read, and the placeholder that stands for it in a message."""

    source: ImageSource
    start: int  # the placeholder's range of characters, in the part with the index `part`
    end: int
    part: int = 0

    def __repr__(self) -> str:
        return f"Attachment(part={self.part}, start={self.start})"  # never the image's bytes


class ImagePart(NamedTuple):
    """Says that one of a message's parts is an image. That part's text is empty."""

    part: int
    key: str  # in `Conversation.images`


class ShownImage(NamedTuple):
    """An image that has been read and checked, and what stands for it in the prompt."""

    image: Image
    placeholder: Placeholder


@dataclass(frozen=True)
class Message:
    role: Role
    parts: tuple[str, ...] = ()  # the content's text, one string for each block the client sent
    reasoning: str | None = None
    tool_calls: tuple[ToolCall, ...] = ()
    tool_call_id: str | None = None
    name: str | None = None
    is_error: bool = False  # a tool's result says that the call failed
    # The definitions of the tools that this message makes available, such as the result of a tool
    # search. They are shown here and not at the top of the prompt, so the history still hits.
    loaded_tools: tuple[Mapping[str, Any], ...] = ()
    # The client expects a later prompt to share everything up to the end of this message.
    marked: bool = False
    # Some of the content is from elsewhere, such as a web page that a hosted tool fetched. No tag
    # in it is then taken for a marker that the model sampled.
    has_foreign_text: bool = False
    # A dialect gives `attachments`. For a model that sees, `ImageLoader` turns them into `images`,
    # which `Template.adapt` turns into tags in the text: see `prompt/image_tags.py`.
    attachments: tuple[Attachment, ...] = ()
    images: tuple[ImagePart, ...] = ()
    # The character positions of the markers that the model sampled as single tokens.
    # `Template.adapt` sets these: see `prompt/sampled_markers.py`.
    sampled_in_content: tuple[int, ...] = ()
    sampled_in_reasoning: tuple[int, ...] = ()
    spans: tuple[Span, ...] = ()  # `Template.adapt` sets these too


@dataclass(frozen=True)
class Size:
    """How much data a conversation gives its template."""

    values: int = 0  # messages, plus the keys and values in tools, calls and variables
    characters: int = 0
    nbytes: int = field(default=0, compare=False)  # an estimate of the memory that it takes


@dataclass(frozen=True)
class Guide:
    """A form that a reply's text must have, other than a JSON schema."""

    kind: Literal["choice", "regex", "grammar"]
    value: str | tuple[str, ...]  # the choices, or the pattern, or a grammar in GBNF or Lark
    param: str  # the request's field that it came from


@dataclass(frozen=True)
class Conversation:
    messages: tuple[Message, ...]
    # Each is {"type": "function", "function": {"name", "description", "parameters"}}. It may also
    # have `SHOWN_PARAMETERS` beside "function".
    tools: tuple[Mapping[str, Any], ...] = ()
    # Further variables for the template, such as `enable_thinking`.
    variables: Mapping[str, Any] = field(default_factory=dict)
    tools_marked: bool = False  # as `Message.marked`, for the end of the tools
    # The reply goes on from the end of the last message, which is the assistant's.
    continue_final_message: bool = False
    add_generation_prompt: bool = True  # the prompt ends with the header of an assistant's turn
    # A short sentence for each way in which the history is not as the client sent it. None of them
    # quotes the client's text. A dialect may give some, and `Template.adapt` adds its own.
    adaptations: tuple[str, ...] = ()
    # The images of its messages, by the SHA-256 of each one's file in hexadecimal.
    images: Mapping[str, ShownImage] = field(default_factory=dict)
    # The fields from here to `size` constrain the reply.
    tool_choice: Literal["auto", "none", "required"] = "auto"
    required_tool: str | None = None  # the name of the one function that the reply must call
    allowed_tools: frozenset[str] | None = None  # the names that it may call, if not all of them
    strict_tools: frozenset[str] = frozenset()  # a call to one of these must fit its schema
    parallel_tool_calls: bool = True
    response_schema: Mapping[str, Any] | None = None  # a JSON schema
    guide: Guide | None = None
    reasoning_budget: int | None = None  # the most tokens of reasoning
    # `Template.adapt` sets the rest.
    size: Size = Size()
    # The client's messages, each with one part. `messages` may have joined or split them.
    sent: tuple[Message, ...] = ()
    # `tools` as the template gets them. They may be in another order, or have simpler schemas.
    shown_tools: tuple[Mapping[str, Any], ...] = ()
    # What was done for earlier turns of this history, and is being done for this one.
    work: Work = field(default=NO_WORK, compare=False, repr=False)

    @property
    def all_tools(self) -> tuple[Mapping[str, Any], ...]:
        """The tools at the top of the prompt, and then those that its messages load."""
        loaded = [tool for message in self.messages for tool in message.loaded_tools]
        return (*self.tools, *loaded)
