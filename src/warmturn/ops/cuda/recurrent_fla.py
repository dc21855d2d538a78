"""Runs the scans of prefills on flash-linear-attention. Importing this needs `fla-core`.

It calls the stages of fla's forward passes, and not the functions around them. Two of those build
their table of chunks with a copy that waits for the device. Kimi's also picks its kernels by the
number of chunks, so a request of a new length would compile and tune more. The stages' kernels are
compiled and tuned by the heads' shapes alone.
"""

import math

import torch
from fla.ops.common.chunk_delta_h import chunk_gated_delta_rule_fwd_h
from fla.ops.common.chunk_h import chunk_fwd_h
from fla.ops.common.chunk_o import chunk_fwd_o
from fla.ops.gated_delta_rule.chunk_fwd import chunk_gated_delta_rule_fwd
from fla.ops.gla.chunk import chunk_gla_fwd_o_gk
from fla.ops.kda.chunk_fwd_intra import chunk_kda_fwd_intra
from fla.ops.utils import chunk_local_cumsum
from torch import Tensor

from warmturn.ops.batch import Batch
from warmturn.ops.cuda import recurrent_triton
from warmturn.ops.cuda.recurrent_rounds import CHUNK, Chunked, plan_rounds
from warmturn.ops.reference.recurrent import LEAST_LOG_DECAY, Gates

# The type of the products' inputs. The state is summed in float32, but is also such an input, and
# may outgrow float16.
PRODUCT_DTYPE = torch.bfloat16


def scan(batch: Batch, states: Tensor, q: Tensor, k: Tensor, v: Tensor, gates: Gates) -> Tensor:
    """Implement `Backend.scan` and `Backend.channel_scan`."""
    if batch.metadata.longest < CHUNK:
        return recurrent_triton.scan(batch, states, q, k, v, gates)
    out = v.new_empty(v.shape, dtype=torch.float32)
    buffer = batch.memory.scan_buffers.get(states)
    for stepped, chunked in batch.shared(plan_rounds):
        if stepped is not None:
            recurrent_triton.scan_spans(*stepped, states, buffer, q, k, v, gates, out)
        if chunked is not None:
            if buffer is not None:
                recurrent_triton.flush_scan(buffer, chunked.touched_slots)
            with torch.cuda.device_of(states):
                _scan_chunked(chunked, states, q, k, v, gates, out)
    return out


def _scan_chunked(
    plan: Chunked, states: Tensor, q: Tensor, k: Tensor, v: Tensor, gates: Gates, out: Tensor
) -> None:
    def packed(x: Tensor, dtype: torch.dtype) -> Tensor:
        # Always a new tensor: fla takes no strides, and compiles anew for an unaligned pointer.
        return x[plan.rows].to(dtype, memory_format=torch.contiguous_format, copy=True)[None]

    q, k, v = (packed(x, PRODUCT_DTYPE) for x in (q, k, v))
    # fla subtracts running sums of these, in which a huge one would swallow those after it.
    log_decay = packed(gates.log_decay, torch.float32).clamp_(min=LEAST_LOG_DECAY)
    initial = states.index_select(0, plan.slots)
    if gates.beta is None:
        outputs, final = _plain_decay(plan, initial, q, k, v, log_decay)
    else:
        rule = _delta_rule_by_channel if gates.by_channel else _delta_rule
        outputs, final = rule(plan, initial, q, k, v, log_decay, packed(gates.beta, torch.float32))
    if isinstance(plan.rows, slice):
        out[plan.rows] = outputs[0]
    else:
        out.index_copy_(0, plan.rows, outputs[0].float())
    states.index_copy_(0, plan.slots, final)
    if len(plan.capture_slots):
        states.index_copy_(0, plan.capture_slots, final[: len(plan.capture_slots)])


def _chunking(plan: Chunked) -> dict[str, Tensor | int]:
    """Return the keywords that every stage takes."""
    return {"cu_seqlens": plan.token_offsets, "chunk_indices": plan.chunks, "chunk_size": CHUNK}


def _summed(plan: Chunked, log_decay: Tensor) -> Tensor:
    """Return the running sums within each chunk, as logarithms to the base 2."""
    sums: Tensor = chunk_local_cumsum(log_decay, scale=1 / math.log(2), **_chunking(plan))
    return sums


def _delta_rule(
    plan: Chunked, initial: Tensor, q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor
) -> tuple[Tensor, Tensor]:
    _, outputs, _, final, *_ = chunk_gated_delta_rule_fwd(
        q=q,
        k=k,
        v=v,
        g=log_decay,
        beta=beta,
        scale=1.0,
        initial_state=initial,
        output_final_state=True,
        chunk_offsets=plan.chunk_offsets,
        **_chunking(plan),
    )
    return outputs, final


def _delta_rule_by_channel(
    plan: Chunked, initial: Tensor, q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor
) -> tuple[Tensor, Tensor]:
    chunking = _chunking(plan)
    sums = _summed(plan, log_decay)
    w, u, _, decayed_keys, scores, _ = chunk_kda_fwd_intra(
        q=q, k=k, v=v, gk=sums, beta=beta, scale=1.0, **chunking
    )
    chunk_states, updates, final = chunk_gated_delta_rule_fwd_h(
        k=decayed_keys,
        w=w,
        u=u,
        gk=sums,
        initial_state=initial,
        output_final_state=True,
        chunk_offsets=plan.chunk_offsets,
        **chunking,
    )
    outputs = chunk_gla_fwd_o_gk(
        q=q, v=updates, g=sums, A=scores, h=chunk_states, scale=1.0, **chunking
    )
    return outputs, final


def _plain_decay(
    plan: Chunked, initial: Tensor, q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor
) -> tuple[Tensor, Tensor]:
    chunking = _chunking(plan)
    sums = _summed(plan, log_decay)
    # Of the two stages, only the second lets heads share a key.
    heads, key_heads = v.shape[2], k.shape[2]
    own_keys = k if heads == key_heads else k.repeat_interleave(heads // key_heads, 2)
    chunk_states, final = chunk_fwd_h(
        k=own_keys, v=v, g=sums, h0=initial, output_final_state=True, **chunking
    )
    return chunk_fwd_o(q=q, k=k, v=v, h=chunk_states, g=sums, scale=1.0, **chunking), final
