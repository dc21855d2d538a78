"""Runs the vision tower on a thread of its own, so that other replies go on meanwhile."""

import logging
from collections.abc import Callable
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext
from threading import Event
from typing import Any

import torch

from warmturn.core.images import Features, Image
from warmturn.errors import RequestError, WarmturnError, describe
from warmturn.models import Model
from warmturn.models.vision.loading import Vision
from warmturn.models.vision.tower import Tower
from warmturn.ops.libc import release_workers
from warmturn.runner.devices import on_device
from warmturn.runner.speculation.paired import Paired

log = logging.getLogger(__name__)


def vision_of(model: Model | Paired) -> Vision | str:
    """Return what reads a model's images, or why nothing does."""
    return (model.target if isinstance(model, Paired) else model).vision


class Encoding:
    """One image on its way through the tower."""

    def __init__(self) -> None:
        self.result: Features | WarmturnError | None = None  # the encoder's thread sets it once
        self.cancelled = Event()

    def cancel(self) -> None:
        """Nobody needs it any more. The tower stops at its next product."""
        self.cancelled.set()


class ImageEncoder:
    """Owns the tower's thread, which decodes, resizes and encodes one image at a time."""

    def __init__(self, tower: Tower, wake: Callable[[], object]) -> None:
        """`wake` is called, from any thread, when an encoding has its result."""
        self.encoded = 0  # how many images the tower has finished
        self._tower = tower
        self._wake = wake
        self._thread = ThreadPoolExecutor(1, "warmturn-vision")
        # On a stream of its own, the tower's kernels run beside the steps', and not before them.
        self._stream: AbstractContextManager[Any] = nullcontext()
        if tower.device.type == "cuda":
            self._stream = torch.Stream(tower.device)

    def start(self, image: Image, known: Features | None = None) -> Encoding:
        """Queue an image, unless its features are `known` already."""
        encoding = Encoding()
        if known is None:
            self._thread.submit(self._encode, image, encoding)
        else:
            encoding.result = known
            self._wake()
        return encoding

    def close(self) -> None:
        """Call this once every encoding has been cancelled."""
        self._thread.shutdown(cancel_futures=True)

    def _encode(self, image: Image, encoding: Encoding) -> None:
        if encoding.cancelled.is_set():
            return
        try:
            with on_device(self._tower.device), self._stream:
                features = self._tower.encode(image, encoding.cancelled)
        except CancelledError:
            return
        except RequestError as error:
            encoding.result = error
        except Exception as error:
            log.exception("the vision tower failed")
            encoding.result = WarmturnError(f"cannot encode {image.name}: {describe(error)}")
        else:
            self.encoded += 1
            encoding.result = features
        finally:
            release_workers()
        self._wake()
