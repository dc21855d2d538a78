"""Chooses the kernels for convolutions and scans on a GPU.

The candidates are in `recurrent_fla.py` and `recurrent_triton.py`, and what they are checked on is
in `recurrent_trials.py`. One choice serves both decodes and prefills, and its trial compiles both.
"""

from functools import partial

import torch
from torch import Tensor

from warmturn.core.spec import ScanInputs
from warmturn.ops.backend import Backend
from warmturn.ops.batch import Batch
from warmturn.ops.cuda import recurrent_triton
from warmturn.ops.cuda.choice import Candidate, Chooser
from warmturn.ops.cuda.recurrent_trials import (
    Conv,
    ConvShape,
    Flush,
    Scan,
    ScanShape,
    try_conv,
    try_flush,
    try_scan,
)
from warmturn.ops.memory import ScanBuffer
from warmturn.ops.reference import recurrent
from warmturn.ops.reference.recurrent import Gates


def _load_fla() -> Scan:
    from warmturn.ops.cuda import recurrent_fla

    return recurrent_fla.scan


_FLA_SCAN = Candidate("flash-linear-attention", _load_fla, is_library=True)
_TRITON_SCAN: Candidate[Scan] = Candidate("Triton", lambda: recurrent_triton.scan)
_TRITON_CONV: Candidate[Conv] = Candidate("Triton", lambda: recurrent_triton.conv)
_TRITON_FLUSH: Candidate[Flush] = Candidate("Triton", lambda: recurrent_triton.flush_scan)
# The tokens of a trial's prefill. fla tunes its kernels on the first that it sees, so that one is
# as long as a usual prefill.
_FLA_TRIAL_TOKENS = 2000
_TRITON_TRIAL_TOKENS = 6


class GpuRecurrent(Backend):
    """The recurrent operators of `GpuBackend`."""

    chooser: Chooser
    # The model's type. A scan's inputs are float32 in any model, so they do not show it.
    activation_dtype = torch.float32

    def conv(
        self, batch: Batch, states: Tensor, x: Tensor, taps: Tensor, bias: Tensor | None
    ) -> Tensor:
        width, channels = taps.shape
        shape = ConvShape(width, channels, bias is not None, x.dtype)
        trial = partial(try_conv, shape, x.device)
        conv = self.chooser.choose(
            "convolution", shape, [_TRITON_CONV], recurrent.causal_conv, trial, torch.float32
        )
        return conv(batch, states, x, taps, bias)

    def scan(
        self, batch: Batch, states: Tensor, q: Tensor, k: Tensor, v: Tensor, gates: Gates
    ) -> Tensor:
        shape = ScanShape(
            tuple(states.shape[1:]),
            ScanInputs(k.shape[1], gates.by_channel),
            has_beta=gates.beta is not None,
            has_buffer=states in batch.memory.scan_buffers,
        )
        if self._may_use_fla(states.device):
            candidates, tokens, dtype = [_FLA_SCAN, _TRITON_SCAN], _FLA_TRIAL_TOKENS, torch.bfloat16
        else:
            candidates, tokens, dtype = [_TRITON_SCAN], _TRITON_TRIAL_TOKENS, torch.float32
        trial = partial(try_scan, shape, tokens, states.device)
        scan = self.chooser.choose("scan", shape, candidates, recurrent.linear_scan, trial, dtype)
        return scan(batch, states, q, k, v, gates)

    channel_scan = scan

    def flush_scan(self, buffer: ScanBuffer, slots: Tensor) -> None:
        inputs = ScanInputs(buffer.keys.shape[1], buffer.by_channel)
        shape = ScanShape(tuple(buffer.states.shape[1:]), inputs, has_beta=False, has_buffer=True)
        trial = partial(try_flush, shape, slots.device)
        flush = self.chooser.choose(
            "scan flush", shape, [_TRITON_FLUSH], recurrent.flush_scan, trial, torch.float32
        )
        flush(buffer, slots)

    def _may_use_fla(self, device: torch.device) -> bool:
        """Its products round to 16 bits or to TF32, which is too coarse for a float32 model."""
        return device.type == "cuda" and self.activation_dtype != torch.float32
