"""Reads the parts of a message's content, in any dialect, as text.

A client resends its whole history, so refusing one part would end its session. Every part therefore
becomes text: its own if it has any, and otherwise a placeholder. That text depends on the part
alone, so the next turn's prompt has the same tokens.

An image is also kept beside its placeholder, as an `Attachment`. A model that sees gets the image
in the placeholder's place.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Annotated, Any, NamedTuple

from pydantic import BeforeValidator, Field, SkipValidation, model_validator
from pydantic.json_schema import SkipJsonSchema

from warmturn.api.attachments import attached_text
from warmturn.api.image_parts import find_image, image_in_file
from warmturn.api.options import MAX_FIELDS, Fields
from warmturn.chat.conversation import Attachment, ImageSource

MAX_PARTS = 4096  # content parts, or tool calls, in one message

# The sentences for `Conversation.adaptations`.
IMAGE_OMITTED = "An image was replaced by a placeholder."
AUDIO_OMITTED = "Audio was replaced by a placeholder."
VIDEO_OMITTED = "A video was replaced by a placeholder."
FILE_OMITTED = "A file was replaced by a placeholder."
UNKNOWN_OMITTED = "Content of an unknown type was replaced by a placeholder."
DOCUMENT_AS_TEXT = "A document was shown as plain text."
SEARCH_RESULT_AS_TEXT = "A search result was shown as plain text."
UNKNOWN_AS_TEXT = "Content of an unknown type was shown as plain text."
HOSTED_TOOL_AS_TEXT = "A hosted tool's call or result was shown as plain text."

_TEXT_TYPES = ("text", "input_text", "output_text", "reasoning_text", "summary_text")
_FILE_TYPES = ("file", "input_file", "container_upload")
_IMAGE_WORDS = ("image", "screenshot")  # the type of an image's part has one of these in it
# By a word in a part's type: what its placeholder calls it, and the adaptation.
_MEDIA = {
    "audio": ("audio", AUDIO_OMITTED),
    "video": ("video", VIDEO_OMITTED),
}
_MAX_LABEL_LENGTH = 128  # characters of a file's name, or of a type, in a placeholder
_MAX_NESTING = 8  # levels of parts within parts


class Reading(NamedTuple):
    """What the model is shown for some content, and how that differs from what was sent."""

    text: str
    adaptations: tuple[str, ...] = ()
    attachments: tuple[Attachment, ...] = ()


class Part(Fields):
    """A content part of any type. One that is not text is read as its text, or as a placeholder."""

    type: str
    text: str = ""
    cache_control: dict[str, Any] | None = None
    prompt_cache_breakpoint: dict[str, Any] | None = None
    # These two are never from the client.
    adaptations: SkipJsonSchema[SkipValidation[tuple[str, ...]]] = ()
    attachments: SkipJsonSchema[SkipValidation[tuple[Attachment, ...]]] = ()

    @model_validator(mode="before")
    @classmethod
    def _read(cls, part: Any) -> Any:
        if isinstance(part, str):
            return {"type": "text", "text": part}
        if not isinstance(part, Mapping) or len(part) > MAX_FIELDS:
            return part  # `Fields` refuses it
        reading = cls.read(part)
        if reading.adaptations:
            reading = _with_line_break(reading)
        return {**part, **reading._asdict()}

    @staticmethod
    def read(part: Mapping[str, Any]) -> Reading:
        """Read the part as it was sent. A dialect overrides this for types that only it has."""
        return read_part(part)

    @property
    def marked(self) -> bool:
        """Whether the client marks this part as the end of a prefix that it will reuse."""
        return bool(self.cache_control or self.prompt_cache_breakpoint)


def string_or_list(list_annotation: Any) -> BeforeValidator:
    """Return a validator that turns content which is a string into a list of one text part.

    `list_annotation` is the type of the list, for the OpenAPI document.
    """

    def as_list(content: Any) -> Any:
        return [{"type": "text", "text": content}] if isinstance(content, str) else content

    return BeforeValidator(as_list, json_schema_input_type=str | list_annotation)


Parts = Annotated[list[Part], Field(max_length=MAX_PARTS, fail_fast=True)]
Content = Annotated[Parts, string_or_list(Parts)]  # a string, or a list of parts


def adaptations_of(parts: Iterable[Part | Reading]) -> tuple[str, ...]:
    """Return the adaptations of all the parts, each once, in the order in which they first come."""
    return tuple(dict.fromkeys(sentence for part in parts for sentence in part.adaptations))


def attachments_of(parts: Iterable[Part]) -> tuple[Attachment, ...]:
    """Return the attachments of a message that has these parts."""
    return tuple(
        attachment._replace(part=index)
        for index, part in enumerate(parts)
        for attachment in part.attachments
    )


def after_parts(count: int, attachments: Sequence[Attachment]) -> tuple[Attachment, ...]:
    """Return a message's attachments, for when `count` more parts are put before its own."""
    return tuple(attachment._replace(part=attachment.part + count) for attachment in attachments)


def read_image(source: ImageSource, what: str = "image", label: Any = None) -> Reading:
    """Return an image's placeholder, with the image attached."""
    text = placeholder(what, label)
    return Reading(text, (IMAGE_OMITTED,), (Attachment(source, 0, len(text)),))


def placeholder(what: str, label: Any = None) -> str:
    """Return the text that stands for something that the model cannot be shown."""
    if isinstance(label, str) and label:
        what = f"{what} {label[:_MAX_LABEL_LENGTH]}"
    return f"[{what} omitted: only text can be shown]"


def read_part(part: Mapping[str, Any], depth: int = 0) -> Reading:
    """Read a part that has not been validated. Raise ValueError if it is malformed."""
    part_type = _string(part, "type")
    if part_type in _TEXT_TYPES:
        return Reading(_string(part, "text"))
    if part_type == "refusal":
        return Reading(_string(part, "refusal"))
    if part_type == "thinking":  # Mistral's clients send a list of parts here
        return read_content(part.get("thinking"), depth + 1)
    if part_type == "document":
        return _read_document(part, depth)
    if part_type == "search_result":
        body = read_content(part.get("content"), depth + 1)
        heading = join_lines("[search result]", part.get("title"), part.get("source"))
        return join_readings([Reading(heading, (SEARCH_RESULT_AS_TEXT,)), body])
    if part_type in _FILE_TYPES:
        return _read_file(part)
    if any(word in part_type for word in _IMAGE_WORDS):
        return read_image(find_image(part))
    for word, (what, adaptation) in _MEDIA.items():
        if word in part_type:
            return Reading(placeholder(what), (adaptation,))
    return _read_unknown(part, depth)


def read_content(content: Any, depth: int = 0) -> Reading:
    """Read content that has not been validated: a string, a part, or a list of those.

    Raise ValueError if it has a malformed part.
    """
    if depth > _MAX_NESTING:
        return Reading(placeholder("nested content"), (UNKNOWN_OMITTED,))
    readings = []
    for entry in content if isinstance(content, list | tuple) else [content]:
        if isinstance(entry, str):
            readings.append(Reading(entry))
        elif isinstance(entry, Mapping) and "type" in entry:
            readings.append(read_part(entry, depth))
    return join_readings(readings)


def join_readings(readings: Sequence[Reading]) -> Reading:
    """Join readings, each on a new line."""
    attachments = []
    line_start = 0
    for reading in readings:
        attachments += [
            each._replace(start=line_start + each.start, end=line_start + each.end)
            for each in reading.attachments
        ]
        if reading.text:
            line_start += len(reading.text) + 1
    text = join_lines(*(reading.text for reading in readings))
    return Reading(text, adaptations_of(readings), tuple(attachments))


def join_lines(*values: Any) -> str:
    """Join those of the values that are text, each on a new line."""
    return "\n".join(value for value in values if isinstance(value, str) and value)


def _with_line_break(reading: Reading) -> Reading:
    """End a part's text with a line break, since a message's parts may be joined without one.

    After a placeholder it counts as the placeholder's own, so that it does not follow a real image.
    """
    text = reading.text + "\n"
    attachments = tuple(
        each._replace(end=len(text)) if each.end == len(reading.text) else each
        for each in reading.attachments
    )
    return Reading(text, reading.adaptations, attachments)


def _read_document(document: Mapping[str, Any], depth: int) -> Reading:
    """Read Anthropic's form of a file."""
    source = document.get("source")
    if not isinstance(source, Mapping):
        raise ValueError("a document needs a source, which must be an object")
    title = document.get("title")
    if source.get("type") == "text":
        body = Reading(_string(source, "data"))
    elif source.get("type") == "content":
        body = read_content(source.get("content"), depth + 1)
    elif image := image_in_file(source.get("data"), source.get("media_type")):
        return read_image(image, "file", title)
    else:
        text = attached_text(source.get("data"), source.get("media_type"))
        if text is None:
            return Reading(placeholder("file", title), (FILE_OMITTED,))
        body = Reading(text)
    heading = join_lines("[document]", title, document.get("context"))
    return join_readings([Reading(heading, (DOCUMENT_AS_TEXT,)), body])


def _read_file(part: Mapping[str, Any]) -> Reading:
    """Read OpenAI's forms of a file. Chat Completions has its fields one level down."""
    nested = part.get("file")
    file = nested if isinstance(nested, Mapping) else part
    name = file.get("filename")
    data = file.get("file_data") or _data_url(file.get("file_url"))
    if image := image_in_file(data):
        return read_image(image, "file", name)
    text = attached_text(data)
    if text is None:
        return Reading(placeholder("file", name), (FILE_OMITTED,))
    return Reading(join_lines("[document]", name, text), (DOCUMENT_AS_TEXT,))


def _data_url(url: Any) -> str | None:
    """Return the URL if it holds the file itself. No other is ever fetched."""
    return url if isinstance(url, str) and url.startswith("data:") else None


def _read_unknown(part: Mapping[str, Any], depth: int) -> Reading:
    """Read a type that the APIs have added since. They keep text in the same two fields."""
    body = read_content(part.get("text") or part.get("content"), depth + 1)
    if body.text:
        return body._replace(adaptations=(UNKNOWN_AS_TEXT, *body.adaptations))
    return Reading(placeholder("content of type", part["type"]), (UNKNOWN_OMITTED,))


def _string(part: Mapping[str, Any], name: str) -> str:
    value = part.get(name)
    if not isinstance(value, str):
        raise ValueError(f"needs the field {name}, which must be a string")
    return value
