"""A device that computes on the CPU and, like CUDA, refuses to mix its tensors with the host's.

It takes the name of torch's meta device, the only other one that every build of torch has.
"""

from contextlib import contextmanager

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map

from warmturn.models import loading
from warmturn.models.model import Model

DEVICE = torch.device("meta")
_CPU = torch.device("cpu")
_aten = torch.ops.aten


class _DeviceTensor(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, values):
        tensor = torch.Tensor._make_wrapper_subclass(
            cls,
            values.shape,
            strides=values.stride(),
            storage_offset=values.storage_offset(),
            dtype=values.dtype,
            device=DEVICE,
        )
        tensor.on_host = values
        return tensor

    def tolist(self):
        return self.on_host.tolist()

    @classmethod
    def __torch_dispatch__(cls, operator, types, args=(), kwargs=None):
        return _run(operator, args, kwargs or {})


def _is_on_device(value):
    return isinstance(value, _DeviceTensor)


def _on_host(value):
    return value.on_host if _is_on_device(value) else value


def _may_mix(operator, args):
    """Besides scalars, CUDA takes the host's tensors only in a copy, and as indices."""
    if operator is _aten.index_put_.default:
        target, _, values = args[:3]
        return _is_on_device(target) and (_is_on_device(values) or values.ndim == 0)
    if operator is _aten.index.Tensor:
        return _is_on_device(args[0])
    return operator is _aten.copy_.default


def _run(operator, args, kwargs):
    tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
    others = [tensor for tensor in tensors if not _is_on_device(tensor)]
    if any(tensor.is_meta for tensor in others):  # a placeholder of a model without weights
        return operator(*args, **kwargs)
    is_on_device = len(others) < len(tensors)
    if is_on_device and any(tensor.ndim for tensor in others) and not _may_mix(operator, args):
        raise RuntimeError(f"{operator} was given tensors on two devices")
    if kwargs.get("device") is not None:
        is_on_device = kwargs["device"] == DEVICE
        kwargs = kwargs | {"device": _CPU}
    result = operator(*tree_map(_on_host, args), **tree_map(_on_host, kwargs))
    if operator._schema.is_mutable and result is _on_host(args[0]):
        return args[0]
    if not is_on_device:
        return result
    return tree_map(lambda x: _DeviceTensor(x) if isinstance(x, torch.Tensor) else x, result)


class _Operators(TorchDispatchMode):
    """Catches the operators that have no tensor of the device yet, such as `torch.empty`."""

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        return _run(operator, args, kwargs or {})


class _Literals(TorchFunctionMode):
    """For the meta device, torch would drop a literal's values before any operator runs."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if function in (torch.tensor, torch.as_tensor) and kwargs.get("device") == DEVICE:
            return function(*args, **kwargs | {"device": _CPU}).to(DEVICE)
        return function(*args, **kwargs)


class InPlaceLink:
    """The part of a `Link` that the mode `uva` needs."""

    def pinned(self, size):
        return torch.zeros(size, dtype=torch.uint8)

    def mapped(self, pinned):
        return _DeviceTensor(pinned)


@contextmanager
def in_use(monkeypatch):
    """Put every model that is loaded here on the device."""
    meta_model = loading.meta_model

    def model_without_weights(*args):
        with _disable_current_modes():
            return meta_model(*args)

    with monkeypatch.context() as patch, _Literals(), _Operators():
        patch.setattr(loading, "resolve_device", lambda name: DEVICE)
        patch.setattr(loading, "meta_model", model_without_weights)
        # Inference mode cannot make views of a subclass's tensors.
        patch.setattr(Model, "forward", torch.no_grad()(Model.forward.__wrapped__))
        yield
