"""Convolutions and scans on a GPU."""

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from warmturn.ops.backend import Backend
from warmturn.ops.batch import Batch
from warmturn.ops.cuda.choice import Chooser
from warmturn.ops.cuda.graphs import step_of
from warmturn.ops.cuda.kernels.recurrent import convolve, linear_scan
from warmturn.ops.cuda.launch import MIN_TILE, block_size, launch
from warmturn.ops.reference.recurrent import Gates

_CHANNEL_TILE = 128  # of the convolution


class GpuRecurrent(Backend):
    """The recurrent operators of `GpuBackend`."""

    chooser: Chooser

    def conv(
        self, batch: Batch, states: Tensor, x: Tensor, taps: Tensor, bias: Tensor | None
    ) -> Tensor:
        step = step_of(batch)
        width, channels = taps.shape
        out = x.new_zeros(x.shape, dtype=torch.float32)
        inputs = (x.contiguous(), taps.contiguous(), bias)
        launch(
            convolve,
            (len(step.spans), cdiv(channels, _CHANNEL_TILE)),
            (step.spans, step.stops, states, states.stride(0), *inputs, out),
            CHANNELS=channels,
            HISTORY=width - 1,
            HISTORY_BLOCK=next_power_of_2(width),
            TOKEN_BLOCK=MIN_TILE,
            CHANNEL_BLOCK=_CHANNEL_TILE,
        )
        return out

    def scan(
        self, batch: Batch, states: Tensor, q: Tensor, k: Tensor, v: Tensor, gates: Gates
    ) -> Tensor:
        step = step_of(batch)
        _, heads, k_dim, v_dim = states.shape
        out = v.new_zeros(v.shape)
        inputs = [None if x is None else x.contiguous() for x in (q, k, v, *gates)]
        launch(
            linear_scan,
            (len(step.spans), heads, cdiv(v_dim, MIN_TILE)),
            (step.spans, step.stops, states, states.stride(0), *inputs, out),
            HEADS=heads,
            GROUP=heads // k.shape[1],
            DECAY_BY_KEY=gates.by_channel,
            K=k_dim,
            V=v_dim,
            K_BLOCK=block_size(k_dim),
            V_BLOCK=MIN_TILE,
        )
        return out

    channel_scan = scan
