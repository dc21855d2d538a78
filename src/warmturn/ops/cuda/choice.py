"""Chooses each operator's kernel, by checking the candidates against torch on the user's device."""

import logging
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Generic, TypeVar, cast

import torch
from torch import Tensor

from warmturn.errors import describe

log = logging.getLogger(__name__)

K = TypeVar("K")  # whatever an operator calls: a function, or an object with several
REFERENCE = "torch"

# The largest error that passes, as a share of the largest value. A mistake in a layout or a mask
# gives an error near 1, and rounding in 16 bits stays several times below these.
_TOLERANCES = {torch.bfloat16: 3e-2, torch.float16: 5e-3}
_FLOAT32_TOLERANCE = 1e-4


class Unsupported(Exception):
    """A candidate is not meant for this device or these shapes. That is no cause for a warning."""


@dataclass(frozen=True)
class Candidate(Generic[K]):
    name: str  # for the log, such as "FlashInfer" or "Triton"
    # Returns the kernel. It raises ImportError if its library is missing, or else `Unsupported`.
    load: Callable[[], K]
    # A library's kernel is passed over under `--kernels triton`.
    is_library: bool = False


class Chooser:
    """Owns the kernel that each operator uses for each of its signatures."""

    def __init__(self, libraries: bool = True, checks: bool = True) -> None:
        """Without `checks` it takes the first that loads, for tools that compute no values."""
        self._libraries = libraries
        self._checks = checks
        self._kernels: dict[tuple[str, Hashable], Any] = {}
        self._warned: set[str] = set()
        self.chosen: dict[str, set[str]] = {}  # by operator: the names of its kernels

    def choose(
        self,
        operator: str,
        signature: Hashable,
        candidates: Sequence[Candidate[K]],
        reference: K,
        trial: Callable[[K], Sequence[Tensor]],
        dtype: torch.dtype,
    ) -> K:
        """Return the first candidate that equals `reference` in the trial, or else `reference`.

        The choice is made once for each `signature`, which holds all the shapes and types that a
        kernel is built for. `trial` runs a kernel on inputs and state of its own, which are the
        same in each call, and returns the outputs and that state. `dtype` sets the tolerance.
        """
        key = (operator, signature)
        if key not in self._kernels:
            with _without_tf32():
                name, kernel = self._first_sound(operator, candidates, reference, trial, dtype)
            self._kernels[key] = kernel
            self.chosen.setdefault(operator, set()).add(name)
        return cast(K, self._kernels[key])

    def _first_sound(
        self,
        operator: str,
        candidates: Sequence[Candidate[K]],
        reference: K,
        trial: Callable[[K], Sequence[Tensor]],
        dtype: torch.dtype,
    ) -> tuple[str, K]:
        expected = trial(reference) if self._checks else None
        problems = []
        name, kernel = REFERENCE, reference
        for candidate in candidates:
            if candidate.is_library and not self._libraries:
                continue
            try:
                loaded = candidate.load()
                problem = None if expected is None else mismatch(trial(loaded), expected, dtype)
            except Unsupported as error:
                log.debug("%s: %s does not apply: %s", operator, candidate.name, error)
                continue
            except ImportError as error:
                problem = f"is missing ({error})"
            except Exception as error:  # a library's compiler can fail in any way
                problem = f"failed ({describe(error)})"
            if problem is None:
                name, kernel = candidate.name, loaded
                break
            problems.append(f"{candidate.name} {problem}")
        if problems:
            self._warn_once(f"{operator} falls back to {name}: {', and '.join(problems)}")
        return name, kernel

    def _warn_once(self, line: str) -> None:
        if line not in self._warned:
            self._warned.add(line)
            log.warning("%s", line)


@contextmanager
def _without_tf32() -> Iterator[None]:
    """NVIDIA's containers have torch round float32 products, which would spoil the reference."""
    products: Any = torch.backends.cuda.matmul
    if products.fp32_precision != "tf32":
        yield
        return
    # torch has two settings for this, and raises if they disagree. This one sets both.
    products.allow_tf32 = False
    try:
        yield
    finally:
        products.allow_tf32 = True


def mismatch(found: Sequence[Tensor], expected: Sequence[Tensor], dtype: torch.dtype) -> str | None:
    """Say how a kernel's results are wrong, or return None if they are right.

    Trials fill unused memory with NaN, so both must have NaN in the same places.
    """
    tolerance = _TOLERANCES.get(dtype, _FLOAT32_TOLERANCE)
    for own, right in zip(found, expected, strict=True):
        if own.shape != right.shape:
            return f"is wrong (it gives the shape {tuple(own.shape)}, not {tuple(right.shape)})"
        own, right = own.float(), right.float()
        is_number = right.isfinite()
        if not torch.equal(own.isfinite(), is_number):
            return "is wrong (it gives NaN or infinity in other places than torch)"
        if not is_number.any():
            continue
        error = (own - right)[is_number].abs().max().item()
        largest = right[is_number].abs().max().item()
        if error > tolerance * largest:
            return f"is wrong (off by {error:.2g}, in values up to {largest:.2g})"
    return None
