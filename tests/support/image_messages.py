"""Image files, and the parts in which each API sends them."""

import base64
import io

import numpy as np
from dialects import Chat, Messages, Responses
from PIL import Image


def noise(seed, width=48, height=32):
    pixels = np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8)
    return Image.fromarray(pixels)


def file_of(image, format="PNG", **options):
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()


def encoded(data):
    return base64.b64encode(data).decode()


def data_url(data):
    return f"data:image/png;base64,{encoded(data)}"


def text_part(text, dialect=Chat):
    return {"type": "input_text" if dialect is Responses else "text", "text": text}


def image_part(image, dialect=Chat):
    """`image` is a URL, or a file's bytes."""
    url = image if isinstance(image, str) else data_url(image)
    if dialect is Responses:
        return {"type": "input_image", "image_url": url, "detail": "auto"}
    if dialect is not Messages:
        return {"type": "image_url", "image_url": {"url": url}}
    if isinstance(image, str):
        return {"type": "image", "source": {"type": "url", "url": url}}
    source = {"type": "base64", "media_type": "image/png", "data": encoded(image)}
    return {"type": "image", "source": source}


def in_dialect(messages, dialect=Chat):
    """Return messages whose content lists strings and files, with each of those as a part."""

    def part(entry):
        return text_part(entry, dialect) if isinstance(entry, str) else image_part(entry, dialect)

    return [
        {**message, "content": list(map(part, message["content"]))}
        if isinstance(message.get("content"), list)
        else message
        for message in messages
    ]


def user(*content):
    return {"role": "user", "content": list(content)}


def screenshot_round(write, *content):
    call, result = write.tool_round()
    return [call, {**result, "content": list(content)}]
