"""Runs each operator of `Elementwise` in Triton, once its kernel has passed a trial."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import Any, TypeVar

import torch
from torch import Tensor

from warmturn.ops.blocks import Routing
from warmturn.ops.cuda.choice import Candidate, Chooser
from warmturn.ops.cuda.elementwise_launches import TritonElementwise
from warmturn.ops.elementwise import Decay, Elementwise, GateFunction, Norm, ScanArguments

T = TypeVar("T")

_TRIAL_TOKENS = 11  # more than one tile of tokens, and not a whole number of them


class GpuElementwise(Elementwise):
    """Hands each call to Triton's kernels or to torch's, whichever its chooser has found sound."""

    def __init__(self, chooser: Chooser) -> None:
        super().__init__(_unchanged)
        self._chooser = chooser
        self._reference = Elementwise(_unchanged)
        self._kernels = TritonElementwise(_unchanged)
        self._candidates: list[Candidate[Elementwise]] = [
            Candidate("Triton", lambda: self._kernels)
        ]

    def norm(self, x: Tensor, norm: Norm) -> Tensor:
        out: Tensor = self._run("norms", _kind(norm), lambda ops, x: ops.norm(x, norm), x)
        return out

    def add_and_norm(self, x: Tensor, residual: Tensor, norm: Norm) -> tuple[Tensor, Tensor]:
        def call(ops: Elementwise, x: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
            return ops.add_and_norm(x, residual, norm)

        return self._run("norms", ("add", _kind(norm)), call, x, residual)

    def gated_norm(
        self, x: Tensor, gate: Tensor, function: GateFunction, norm: Norm, *, gate_first: bool
    ) -> Tensor:
        def call(ops: Elementwise, x: Tensor, gate: Tensor) -> Tensor:
            return ops.gated_norm(x, gate, function, norm, gate_first=gate_first)

        return self._run("norms", (function, gate_first, _kind(norm)), call, x, gate)

    def delta_output(self, y: Tensor, gate: Tensor, norm: Norm) -> Tensor:
        def call(ops: Elementwise, y: Tensor, gate: Tensor) -> Tensor:
            return ops.delta_output(y, gate, norm)

        return self._run("norms", "delta", call, y, gate)

    def gate(
        self, x: Tensor, gate: Tensor, function: GateFunction, addend: Tensor | None = None
    ) -> Tensor:
        def call(ops: Elementwise, x: Tensor, gate: Tensor, *addend: Tensor) -> Tensor:
            return ops.gate(x, gate, function, *addend)

        return self._run("gates", function, call, x, gate, *(() if addend is None else (addend,)))

    def rotate(
        self,
        q: Tensor,
        k: Tensor,
        cos: Tensor,
        sin: Tensor,
        norms: tuple[Norm, Norm] | None = None,
    ) -> tuple[Tensor, Tensor]:
        def call(
            ops: Elementwise, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor
        ) -> tuple[Tensor, Tensor]:
            return ops.rotate(q, k, cos, sin, norms)

        return self._run("rotations", norms is None, call, q, k, cos, sin)

    def route(self, logits: Tensor, routing: Routing) -> tuple[Tensor, Tensor]:
        def trial(ops: Elementwise) -> list[Tensor]:
            # Equal logits could be chosen in either order, so these all differ, even in bfloat16.
            order = _random((routing.experts,), torch.float32, logits.device, 0).argsort(1)
            weights, chosen = ops.route((4 - order / 64).to(logits.dtype), routing)
            return [weights.new_zeros(order.shape).scatter_(1, chosen, weights)]

        signature = (replace(routing, bias=None), routing.bias is None, logits.dtype)
        return self._choose("routers", signature, trial, torch.float32).route(logits, routing)

    def delta_inputs(
        self,
        mixed: Tensor,
        beta_logits: Tensor,
        decay_logits: Tensor,
        decay: Decay,
        key_shape: tuple[int, int],
    ) -> ScanArguments:
        def call(ops: Elementwise, mixed: Tensor, betas: Tensor, decays: Tensor) -> ScanArguments:
            return ops.delta_inputs(mixed, betas, decays, decay, key_shape)

        return self._run("gates", ("delta", key_shape), call, mixed, beta_logits, decay_logits)

    def mamba_inputs(
        self,
        mixed: Tensor,
        dt_logits: Tensor,
        decay: Decay,
        key_shape: tuple[int, int],
        dt_limits: tuple[float, float],
    ) -> tuple[ScanArguments, Tensor]:
        def call(ops: Elementwise, mixed: Tensor, dts: Tensor) -> tuple[ScanArguments, Tensor]:
            return ops.mamba_inputs(mixed, dts, decay, key_shape, dt_limits)

        return self._run("gates", ("mamba", key_shape), call, mixed, dt_logits)

    def add_product(self, y: Tensor, x: Tensor, factors: Tensor) -> None:
        self._kernels.add_product(y, x, factors)  # it is one of torch's own

    def _run(self, operator: str, options: Hashable, call: Callable[..., T], *inputs: Tensor) -> T:
        """Return `call(ops, *inputs)`. The first dimension of each input runs over the tokens."""

        def trial(ops: Elementwise) -> list[Tensor]:
            made_up = [
                _random(x.shape[1:], x.dtype, x.device, seed) for seed, x in enumerate(inputs)
            ]
            return _tensors_in(call(ops, *made_up))

        signature = (options, *[(x.shape[1:], x.dtype) for x in inputs])
        narrowest = min(inputs, key=lambda x: x.itemsize).dtype
        return call(self._choose(operator, signature, trial, narrowest), *inputs)

    def _choose(
        self,
        operator: str,
        signature: Hashable,
        trial: Callable[[Elementwise], Sequence[Tensor]],
        dtype: torch.dtype,
    ) -> Elementwise:
        return self._chooser.choose(
            operator, signature, self._candidates, self._reference, trial, dtype
        )


def _unchanged(function: Any) -> Any:
    return function


def _kind(norm: Norm) -> int:
    """Return which of the three kinds of weight a norm has: none, shared, or one for each head."""
    return 0 if norm.weight is None else norm.weight.ndim


def _random(shape: Sequence[int], dtype: torch.dtype, device: torch.device, seed: int) -> Tensor:
    """Return a trial's input. As in a joined projection, other values lie between its tokens."""
    generator = torch.Generator().manual_seed(seed)
    values = torch.randn(_TRIAL_TOKENS, 2, *shape, generator=generator, device="cpu")
    return values.to(device, dtype)[:, 0]


def _tensors_in(result: object) -> list[Tensor]:
    if isinstance(result, tuple):
        return [tensor for item in result for tensor in _tensors_in(item)]
    return [result] if isinstance(result, Tensor) else []
