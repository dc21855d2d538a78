"""Has the vision tower encode each image shortly before a prefill reaches it.

So an image that a hit covers is never decoded, and a history of many images has the features of
only a few in memory at once.
"""

from collections import OrderedDict
from collections.abc import Iterable

from warmturn.core.images import Features
from warmturn.core.ledger import Ledger
from warmturn.runner.image_encoder import Encoding, ImageEncoder
from warmturn.scheduler import Sequence
from warmturn.scheduler.images import images_between

# Features that no prefill needs now are kept up to this size. They spare the tower after a
# preemption, or when the text before an image has changed.
_KEPT_BYTES = 128 << 20

# A tenant, a salt and `PlacedImage.key`. Features are shared only where other state would be.
_Key = tuple[str, str, bytes]


class ImageFeeder:
    """Owns the encodings under way, the recent features, and each sequence's `features`."""

    def __init__(self, encoder: ImageEncoder, ledger: Ledger, step_tokens: int) -> None:
        self._encoder = encoder
        self._ledger = ledger
        self._lookahead = 2 * step_tokens  # with overlap, two steps are planned at once
        self._wanted: dict[Sequence, dict[int, _Key]] = {}  # each one's next images, by index
        self._encodings: dict[_Key, Encoding] = {}  # of the wanted images
        self._kept: OrderedDict[_Key, Features] = OrderedDict()  # the least recently used first
        self._kept_bytes = 0

    def request(self, running: Iterable[Sequence]) -> None:
        """Start on the images that these sequences need next, and let go of all others."""
        before = self._wanted
        self._wanted = {}
        for sequence in running:
            if sequence.prompt.images and (images := self._next_images(sequence)):
                self._wanted[sequence] = images
        for sequence in before:
            for index in sequence.features.keys() - self._wanted.get(sequence, {}).keys():
                del sequence.features[index]

        keys = {key for images in self._wanted.values() for key in images.values()}
        for key in self._encodings.keys() - keys:
            self._encodings.pop(key).cancel()
        for sequence, images in self._wanted.items():
            for index, key in images.items():
                if key not in self._encodings:
                    image = sequence.prompt.images[index].image
                    self._encodings[key] = self._encoder.start(image, self._kept.get(key))

    def deliver(self) -> dict[Sequence, Exception]:
        """Hand out the features that are ready. Return the sequences with an image that failed."""
        self._ledger.images_encoded = self._encoder.encoded
        failed: dict[Sequence, Exception] = {}
        for sequence, images in self._wanted.items():
            if sequence.slot is None:
                continue  # it has ended, or has been preempted
            for index, key in images.items():
                result = self._encodings[key].result
                if isinstance(result, Exception):
                    failed[sequence] = result
                elif result is not None and index not in sequence.features:
                    sequence.features[index] = result
                    if sequence.prompt.cacheable:
                        self._keep(key, result)
        return failed

    def close(self) -> None:
        self.request([])
        self._encoder.close()

    def _next_images(self, sequence: Sequence) -> dict[int, _Key]:
        """Return the next image that a sequence must compute, and those that closely follow it."""
        prompt = sequence.prompt
        position = sequence.allocation.position
        ahead = images_between(sequence, position, len(prompt.tokens))
        if not ahead:
            return {}
        start = max(position, prompt.images[ahead[0]].start)
        indices = images_between(sequence, start, start + self._lookahead)
        return {index: (prompt.tenant, prompt.salt, prompt.images[index].key) for index in indices}

    def _keep(self, key: _Key, features: Features) -> None:
        if key in self._kept:
            self._kept.move_to_end(key)
        elif features.nbytes <= _KEPT_BYTES:
            self._kept[key] = features
            self._kept_bytes += features.nbytes
        while self._kept_bytes > _KEPT_BYTES:
            self._kept_bytes -= self._kept.popitem(last=False)[1].nbytes
