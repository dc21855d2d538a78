"""Counts what would reach a GPU, from what reaches the meta device."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from triton.runtime import KernelInterface

from benchmarks.counting.libraries import with_libraries

_ALLOCATIONS = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"}
# These only describe memory anew, though torch does not mark them as views.
_VIEWS = {"_unsafe_view", "unsafe_split", "unsafe_split_with_sizes", "unsqueeze_", "squeeze_"}
_INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}
# The host waits for these, to learn the size of the result or to check the input.
_DATA_DEPENDENT = {"nonzero", "masked_select", "bincount", "_unique2", "unique_dim"}

# By an operation and its arguments' shapes: a tensor like its result, or None if it works in place.
_known_results: dict[Hashable, Tensor | None] = {}


@dataclass
class Counts:
    """By the name of the operation or kernel."""

    launches: Counter[str] = field(default_factory=Counter)
    syncs: Counter[str] = field(default_factory=Counter)


@contextmanager
def counting(experts: int = 1) -> Iterator[Counts]:
    """Count the work on meta tensors. Values that the host reads are zeros.

    Only the number of experts in use depends on values. Tokens choose evenly among `experts`.
    """
    counts = Counts()

    def launcher(kernel: Any, grid: object) -> Callable[..., None]:
        while not hasattr(kernel, "__name__"):  # a library's kernel may be wrapped in a tuner
            kernel = kernel.fn
        return lambda *arguments, **options: counts.launches.update([f"Triton {kernel.__name__}"])

    with (
        patch.object(KernelInterface, "__getitem__", launcher),
        with_libraries(counts.launches),
        _Literals(),
        _Operations(counts, experts),
    ):
        yield counts


class _Literals(TorchFunctionMode):
    """Makes a literal's upload visible. For the meta device, torch would skip it."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is Tensor.new_tensor:
            func, args, like = torch.tensor, args[1:], args[0]
            kwargs = {"dtype": like.dtype, "device": like.device} | kwargs
        is_literal = func in (torch.tensor, torch.as_tensor) and not isinstance(args[0], Tensor)
        if is_literal and str(kwargs.get("device")) == "meta":
            return func(*args, **kwargs | {"device": "cpu"}).to("meta")
        return func(*args, **kwargs)


class _Operations(TorchDispatchMode):
    def __init__(self, counts: Counts, experts: int) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._counts = counts
        self._experts = experts
        self._random = torch.Generator().manual_seed(0)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        # Some operations are made of others, or do nothing, as `contiguous` and `to` may.
        if func.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd):
            with self:
                return func.decompose(*args, **kwargs)
        name = func.overloadpacket.__name__
        inputs = _tensors([args, *kwargs.values()])
        if any(tensor.is_meta for tensor in inputs):
            read = self._read(name, args, kwargs)
            if read is not None:
                return read
        result = func(*args, **kwargs) if func.is_view else _run(func, args, kwargs)
        outputs = _tensors(result)
        is_on_device = any(tensor.is_meta for tensor in inputs + outputs)
        is_work = not (func.is_view or name in _VIEWS or name in _ALLOCATIONS)
        if is_on_device and is_work and any(tensor.numel() for tensor in outputs):
            self._counts.launches[name] += 1
            self._count_waits(name, args, kwargs, inputs)
        return result

    def _read(self, name: str, args: Any, kwargs: Any) -> Any:
        """If an operation brings values to the host, count it and return made-up ones."""
        source = args[0]
        result: Any
        if name in ("_local_scalar_dense", "equal"):
            result = torch.zeros((), dtype=torch.bool if name == "equal" else source.dtype).item()
        elif name == "_to_copy" and str(kwargs.get("device")) == "cpu":
            result = torch.zeros(source.shape, dtype=kwargs.get("dtype") or source.dtype)
        elif name == "copy_" and source.is_cpu:
            result = source.zero_()
        elif name == "unique_consecutive":
            chosen = torch.randint(self._experts, source.shape, generator=self._random)
            result = chosen.sort().values.unique_consecutive(True, True)
            # These are already on the host, so count here the two reads that would fetch them.
            self._counts.launches["read"] += 2
            self._counts.syncs["read"] += 2
        elif name in _DATA_DEPENDENT:
            raise NotImplementedError(f"{name} waits for the device, and its size is unknown here")
        else:
            return None
        self._counts.launches["read"] += 1
        if not _is_non_blocking(name, args, kwargs):
            self._counts.syncs["read"] += 1
        return result

    def _count_waits(self, name: str, args: Any, kwargs: Any, inputs: list[Tensor]) -> None:
        if name in _INDEXING and any(index.dtype is torch.bool for index in _tensors(args[1])):
            self._counts.syncs["index by a mask"] += 1
        # A kernel takes a scalar of the host as an argument. Anything larger is uploaded first.
        is_copy = name in ("_to_copy", "copy_")
        uploads = sum(tensor.is_cpu and (is_copy or tensor.ndim > 0) for tensor in inputs)
        if uploads and not _is_non_blocking(name, args, kwargs):
            self._counts.syncs["blocking upload"] += uploads
        if uploads and not is_copy:
            self._counts.launches["upload"] += uploads


def _run(func: Any, args: Any, kwargs: Any) -> Any:
    """Run an operation. torch takes long to find a meta result's shape, so that is remembered."""
    key = (func, _described(args), _described(list(kwargs.items())))
    if key in _known_results:
        known = _known_results[key]
        return args[0] if known is None else known.new_empty_strided(known.shape, known.stride())
    result = func(*args, **kwargs)
    if isinstance(result, Tensor) and result.is_meta:
        if not func._schema.is_mutable:
            _known_results[key] = result.new_empty_strided(result.shape, result.stride())
        elif result is args[0] and torch.Tag.inplace_view not in func.tags:
            _known_results[key] = None
    return result


def _described(value: object) -> Hashable:
    if isinstance(value, Tensor):
        return value.shape, value.stride(), value.dtype, value.is_meta
    if isinstance(value, list | tuple):
        return tuple(map(_described, value))
    return type(value), value


def _is_non_blocking(name: str, args: Any, kwargs: Any) -> bool:
    return bool(kwargs.get("non_blocking") or (name == "copy_" and len(args) > 2 and args[2]))


def _tensors(values: object) -> list[Tensor]:
    if isinstance(values, list | tuple):
        return [tensor for value in values for tensor in _tensors(value)]
    return [values] if isinstance(values, Tensor) else []
