"""Tells whoever builds a prompt how a model wants its images."""

import hashlib

from warmturn.core.images import Image, PlacedImage, Placeholder, runs_of
from warmturn.core.spec import Tokens
from warmturn.errors import RequestError
from warmturn.models.vision.processors import Processor


class Placeholders:
    """Implements `ImageFormat`."""

    def __init__(self, processor: Processor, token_id: int, fingerprint: bytes) -> None:
        """`fingerprint` covers all that decides an image's features, besides the image."""
        self.marker = processor.marker
        self.token_id = token_id
        self._processor = processor
        self._fingerprint = fingerprint

    def placeholder(self, image: Image) -> Placeholder:
        size = f"{image.width} x {image.height} pixels"
        try:
            placeholder = self._processor.placeholder(image.width, image.height)
        except ValueError as error:
            raise RequestError(f"{image.name}: the model cannot take {size}: {error}") from None
        if not placeholder.features:
            raise RequestError(f"{image.name}: the model cannot take {size}, which is too narrow")
        return placeholder

    def place(self, image: Image, tokens: Tokens, start: int) -> PlacedImage:
        _, features, grid = self.placeholder(image)
        runs = runs_of(self.token_id, features, tokens, start)
        found = sum(map(len, runs))
        if found != features or (grid and len(runs) > 1):
            raise RequestError(
                f"{image.name} needs {features} image tokens (id {self.token_id}) in the prompt, "
                f"which has {found} in {len(runs)} runs there: check the model's tokenizer"
            )
        key = hashlib.sha256(self._fingerprint + image.digest).digest()
        return PlacedImage(image, key, runs, grid, self._processor.longest_whole_run > 0)
