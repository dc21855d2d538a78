"""Reads and checks a conversation's images, for a model that sees."""

import binascii
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from threading import Lock
from typing import Any, NamedTuple

import PIL.Image

from warmturn.api.caller import Caller
from warmturn.api.content import IMAGE_OMITTED
from warmturn.api.image_errors import ImageError
from warmturn.api.image_fetcher import ImageFetcher, Wanted, check_file_size
from warmturn.chat.conversation import Conversation, ImagePart, ImageSource, Message, ShownImage
from warmturn.chat.memo import Memo
from warmturn.chat.pacing import Pacer
from warmturn.core import image_files
from warmturn.core.images import Image, ImageFormat, Placeholder
from warmturn.errors import ContextOverflowError, RequestError, WarmturnError
from warmturn.settings import Settings

# Of the formats, only PNG allows more pixels on a side. Resizing takes memory in proportion to the
# side, so a small file that holds one line of pixels could take gigabytes.
MAX_SIDE = 65_535
MAX_REMEMBERED = 1 << 16  # files that are known to be whole, at about 400 bytes each
# The most characters that a byte takes as base64 in JSON: 4/3, and more for escaped line breaks
# and slashes.
BASE64_GROWTH = 1.5

_SCHEME = re.compile(r"\s{0,16}([a-z][a-z0-9+.-]{0,15}):", re.IGNORECASE)
_MAX_HEADER_LENGTH = 256  # of a data URL, up to its comma
_MAX_QUOTED_ID = 64
_URL_SAFE = bytes.maketrans(b"-_", b"+/")


class FetchNeeded(WarmturnError):
    """A request has URLs that are not in `Caller.fetched`. Fetch them, and start it again."""

    def __init__(self, wanted: Wanted) -> None:
        super().__init__("the request's images have not been fetched")
        self.wanted = wanted


class _Sent(NamedTuple):
    source: ImageSource
    name: str  # what an error calls it


class ImageLoader:
    """Owns the fetcher, and the sizes of the files that have been decoded. Any thread may call it.

    An agent resends its screenshots with every turn. Each is decoded once, to check it and to find
    its size. After that only the engine decodes it, and only if its state is not in the cache.
    """

    def __init__(self, image_format: ImageFormat, settings: Settings) -> None:
        self.fetcher = ImageFetcher(settings)
        self._format = image_format
        self._settings = settings
        self._lock = Lock()
        # By tenant, salt and digest, so that no request's time shows what another tenant has sent.
        # The least recently used comes first.
        self._sizes: dict[tuple[str, str, bytes], tuple[int, int]] = {}

    def load(
        self, conversation: Conversation, limit: int, caller: Caller, pacer: Pacer, memo: Memo
    ) -> Conversation:
        """Return the conversation with its attachments as images, or raise RequestError.

        This gives up with ContextOverflowError once the images alone have twice `limit` tokens.
        """
        sent = list(_sent_images(conversation))
        if len(sent) > self._settings.max_images:
            raise RequestError(
                f"the request has {len(sent)} images, and the limit is {self._settings.max_images} "
                "(--max-images): leave out older ones"
            )
        if not sent and IMAGE_OMITTED not in conversation.adaptations:
            return conversation
        files = self._read_files(sent, caller, pacer)
        # Decoding is slow, so it begins only once the headers are known to be within the limits.
        as_stored = self._read_headers(sent, files, limit, pacer)
        shown: dict[str, ShownImage] = {}
        keys = []
        for each, stored in zip(sent, as_stored, strict=True):
            pacer.pause()
            image = self._decoded(each, stored, pacer, memo)
            key = image.digest.hex()
            if key not in shown:
                shown[key] = ShownImage(image, self._placeholder(each, image))
            keys.append(key)
        return _with_images(conversation, keys, shown)

    def _read_files(self, sent: list[_Sent], caller: Caller, pacer: Pacer) -> list[bytes]:
        """Return each image's file. No URL is fetched unless all the rest is within the limits."""
        room = self._settings.max_total_image_bytes
        files: dict[int, bytes] = {}
        urls: dict[str, str] = {}
        for index, (source, name) in enumerate(sent):
            pacer.pause()
            with _naming(sent[index]):
                if source.refusal:
                    raise RequestError(source.refusal)
                if _is_remote(source.content):
                    self.fetcher.hosts.parse(source.content)
                    urls.setdefault(source.content, name)
                    continue
                files[index] = self._file_in(source.content)
                check_file_size(len(files[index]), room, self._settings)
            room -= len(files[index])
        fetched = self._fetched(Wanted(urls, room), caller, pacer)
        for index, each in enumerate(sent):
            if index not in files:  # a URL is fetched once, but counts each time that it is given
                files[index] = fetched[each.source.content]
                with _naming(each):
                    check_file_size(len(files[index]), room, self._settings)
                room -= len(files[index])
        return [files[index] for index in range(len(sent))]

    def _fetched(self, wanted: Wanted, caller: Caller, pacer: Pacer) -> Mapping[str, bytes]:
        at_hand = caller.fetched or {}
        if wanted.names.keys() <= at_hand.keys():
            return at_hand
        if caller.fetched is not None:
            raise FetchNeeded(wanted)
        with pacer.unlocked():
            return self.fetcher.fetch(wanted, caller.hung_up).result()

    def _file_in(self, content: Any) -> bytes:
        if isinstance(content, bytes):
            return content
        if isinstance(content, PIL.Image.Image):
            self._check_pixels(content.size)
            return image_files.encode(content)
        # This refuses a text that is far too long, without the time that decoding it would take.
        least_size = int((len(content) - _MAX_HEADER_LENGTH) / BASE64_GROWTH)
        check_file_size(least_size, least_size, self._settings)
        return _from_base64(_base64_in(content))

    def _read_headers(
        self, sent: list[_Sent], files: list[bytes], limit: int, pacer: Pacer
    ) -> list[Image]:
        """Return the files as images of the sizes in their headers, from before any rotation."""
        images = []
        features = 0
        for each, data in zip(sent, files, strict=True):
            pacer.pause()
            with _naming(each):
                size = image_files.stored_size(data)
                self._check_pixels(size)
            images.append(Image(data, *size, each.name))
            features += self._placeholder(each, images[-1]).features
            if features > 2 * limit:
                raise ContextOverflowError(features * len(sent) // len(images), limit)
        return images

    def _placeholder(self, sent: _Sent, image: Image) -> Placeholder:
        try:
            return self._format.placeholder(image)
        except RequestError as error:  # it names the image
            raise ImageError(str(error), sent.source.content) from None

    def _decoded(self, sent: _Sent, stored: Image, pacer: Pacer, memo: Memo) -> Image:
        """Return an image with its upright size. Decode it, unless that has been done before."""
        with _naming(sent), pacer.unlocked():  # hashing and decoding both release the GIL
            key = (memo.tenant, memo.salt, stored.digest)
            size = self._sizes.get(key) or image_files.decode(stored.data).size
        if memo.may_store:
            self._remember(key, size)
        is_turned = size != (stored.width, stored.height)
        return Image(stored.data, *size, sent.name) if is_turned else stored

    def _remember(self, key: tuple[str, str, bytes], size: tuple[int, int]) -> None:
        with self._lock:
            self._sizes.pop(key, None)
            self._sizes[key] = size
            if len(self._sizes) > MAX_REMEMBERED:
                del self._sizes[next(iter(self._sizes))]

    def _check_pixels(self, size: tuple[int, int]) -> None:
        width, height = size
        if width * height > self._settings.max_image_pixels:
            raise RequestError(
                f"it has {width} x {height} pixels, and the limit is "
                f"{self._settings.max_image_pixels} in all (--max-image-pixels): scale it down"
            )
        if max(size) > MAX_SIDE:
            raise RequestError(
                f"it has {width} x {height} pixels, and the limit is {MAX_SIDE} on each side: "
                "scale it down"
            )


def _sent_images(conversation: Conversation) -> Iterator[_Sent]:
    """Yield the images that a conversation holds, in order."""
    count = 0
    for message in conversation.messages:
        for attachment in message.attachments:
            if attachment.source.content is None:
                continue
            count += 1
            name = f"image {count}"
            if message.tool_call_id:
                name += f" (in the result of the call {message.tool_call_id[:_MAX_QUOTED_ID]!a})"
            yield _Sent(attachment.source, name)


@contextmanager
def _naming(sent: _Sent) -> Iterator[None]:
    """Begin the message of a RequestError from the block with the image that is at fault."""
    try:
        yield
    except RequestError as error:
        raise ImageError(f"{sent.name} cannot be read: {error}", sent.source.content) from None


def _is_remote(content: Any) -> bool:
    """Return whether an image is given by a URL that does not hold it. Base64 has no colon."""
    scheme = _SCHEME.match(content) if isinstance(content, str) else None
    return scheme is not None and scheme[1].lower() != "data"


def _base64_in(text: str) -> str:
    """Return the base64 of a data URL. Any other text is taken to be base64 itself."""
    if not _SCHEME.match(text):
        return text
    comma = text.find(",", 0, _MAX_HEADER_LENGTH)
    if comma < 0 or not text[:comma].rstrip().lower().endswith("base64"):
        raise RequestError("a data URL must have the form data:image/png;base64,DATA")
    return text[comma + 1 :]


def _from_base64(text: str) -> bytes:
    """Decode base64, which may have line breaks, lack its padding, or use the URL-safe letters."""
    with suppress(ValueError):
        return binascii.a2b_base64(text, strict_mode=True)  # the usual form needs no copies
    try:
        letters = text.encode("ascii").translate(_URL_SAFE, delete=b" \t\r\n").rstrip(b"=")
        return binascii.a2b_base64(letters + b"=" * (-len(letters) % 4), strict_mode=True)
    except ValueError:
        raise RequestError(
            "it is not valid base64, and may have been cut short. A path is never opened"
        ) from None


def _with_images(
    conversation: Conversation, keys: list[str], shown: Mapping[str, ShownImage]
) -> Conversation:
    """Put the images with these keys, in order, in place of the conversation's placeholders."""
    next_keys = iter(keys)
    messages = tuple(
        _with_image_parts(message, next_keys) if message.attachments else message
        for message in conversation.messages
    )
    adaptations = conversation.adaptations
    if sum(len(message.attachments) for message in conversation.messages) == len(keys):
        adaptations = tuple(sentence for sentence in adaptations if sentence != IMAGE_OMITTED)
    return replace(conversation, messages=messages, images=shown, adaptations=adaptations)


def _with_image_parts(message: Message, next_keys: Iterator[str]) -> Message:
    """Return the message with each image as a part of its own."""
    waiting = [each for each in reversed(message.attachments) if each.source.content is not None]
    parts: list[str] = []
    images = []
    for index, text in enumerate(message.parts):
        copied_until = 0
        while waiting and waiting[-1].part == index:
            attachment = waiting.pop()
            if before := text[copied_until : attachment.start]:
                parts.append(before)
            images.append(ImagePart(len(parts), next(next_keys)))
            parts.append("")
            copied_until = attachment.end
        if rest := text[copied_until:]:
            parts.append(rest)
    return replace(message, parts=tuple(parts), attachments=(), images=tuple(images))
