"""Converts `Block`s to the structures of blocks.c, and runs them."""

import ctypes
from ctypes import c_double, c_int64, c_void_p
from functools import partial
from typing import cast
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from warmturn.ops.batch import Batch
from warmturn.ops.blocks import AttentionMixer, Block, Decoder, DeltaMixer, ExpertsMixer
from warmturn.ops.memory import Memory
from warmturn.ops.native import calls
from warmturn.ops.native.arena import Arena
from warmturn.ops.native.calls import address, as_pool, as_rows, kernel_step
from warmturn.ops.native.linear import PackedMatrix
from warmturn.ops.native.scans import SCAN_POOLS, scan_pools
from warmturn.ops.reference.linear import Projection

# The kinds of block, as blocks.c numbers them.
_MLP, _ATTENTION, _DELTA, _EXPERTS = range(4)
# The convolution's state and the scan's pools. Attention has keys and values for each slice.
_DELTA_POOLS = 1 + SCAN_POOLS


class _Routing(ctypes.Structure):
    """`Routing` in experts.h. The fields must be in the same order."""

    _fields_ = (
        ("experts", c_int64),
        ("top_k", c_int64),
        ("uses_sigmoid", c_int64),
        ("normalises", c_int64),
        ("groups", c_int64),
        ("top_groups", c_int64),
        ("scale", c_double),
        ("bias", c_void_p),
    )


class _Block(ctypes.Structure):
    """`Block` in blocks.c. The fields must be in the same order."""

    _fields_ = (
        ("kind", c_int64),
        ("epsilon", c_double),
        ("norm", c_void_p),
        ("in_proj", c_void_p),
        ("out_proj", c_void_p),
        ("gates", c_void_p),
        ("attention", calls.Attention),
        ("q_norm", c_void_p),
        ("k_norm", c_void_p),
        ("norm_spans_heads", c_int64),
        ("gated", c_int64),
        ("slices", c_int64),
        ("conv", calls.Conv),
        ("scan", calls.Scan),
        ("decay_rate", c_void_p),
        ("dt_bias", c_void_p),
        ("out_norm", c_void_p),
        ("routing", _Routing),
        ("shared_in", c_void_p),
        ("shared_out", c_void_p),
        ("embedding_norm", c_void_p),
        ("norms_residual", c_int64),
    )


class _Decoder(ctypes.Structure):
    """`Decoder` in blocks.c. The fields must be in the same order."""

    _fields_ = (
        ("blocks", c_void_p),
        ("count", c_int64),
        ("positions", c_void_p),
        ("added", c_void_p),
        ("added_layers", c_int64),
        ("norm", c_void_p),
        ("frequencies", c_void_p),
        ("frequency_count", c_int64),
        ("rotary_scale", c_double),
        ("taps", c_void_p),
        ("tap_count", c_int64),
        ("pools_per_block", c_int64),
    )


class FusedBlocks:
    """Runs a whole decoder in one C call.

    After a pass over the weights, nothing of Python or torch is left in the CPU's caches, and even
    a small tensor operation takes tens of microseconds. So the call includes the rotary angles and
    the last norm.

    It owns the C structures and the buffer for the activations, and keeps alive the `Decoder` whose
    tensors the structures point to.
    """

    def __init__(self, library: ctypes.CDLL, decoder: Decoder) -> None:
        self._library = library
        self._decoder = decoder
        blocks = decoder.blocks
        self._structs = (_Block * len(blocks))(*map(_to_struct, blocks))
        self._taps = (c_int64 * len(decoder.taps))(*decoder.taps)
        self._pools_per_block = max(_DELTA_POOLS, *(len(block.parts) for block in blocks))
        self._struct = _Decoder(
            blocks=ctypes.addressof(self._structs),
            count=len(blocks),
            norm=address(decoder.norm),
            frequencies=address(decoder.frequencies),
            frequency_count=len(decoder.frequencies),
            rotary_scale=decoder.rotary_scale,
            taps=ctypes.addressof(self._taps),
            tap_count=len(self._taps),
            pools_per_block=self._pools_per_block,
        )
        self.address = ctypes.addressof(self._struct)  # for kernels that call `wt_decoder`
        self._pools: WeakKeyDictionary[Memory, ctypes.Array[calls.Pool]] = WeakKeyDictionary()
        self._workspace = torch.empty(0, dtype=torch.uint8)
        # For each delta block, by index: the floats to save for each token, so that the block's
        # update can be redone. They are the convolution's input, and two gate logits for each head.
        self._saved_widths = {
            index: struct.conv.channels + 2 * struct.scan.heads
            for index, struct in enumerate(self._structs)
            if struct.kind == _DELTA
        }

    def __call__(
        self, batch: Batch, hidden: Tensor, wanted: Tensor | None, embedded: Tensor | None = None
    ) -> Tensor:
        hidden = hidden.float().contiguous()
        embedded = None if embedded is None else embedded.float().contiguous()
        step = kernel_step(batch)
        tapped = None
        if self._taps:
            batch.hidden = tapped = hidden.new_empty(step.rows, len(self._taps) * hidden.shape[1])
        saved = None
        if batch.tape is not None and self._saved_widths:
            # The C call below fills this buffer, one delta block after another.
            sizes = [step.rows * width for width in self._saved_widths.values()]
            saved = hidden.new_empty(sum(sizes))
            for index, inputs in zip(self._saved_widths, saved.split(sizes), strict=True):
                batch.tape.append(partial(self._redo, index, inputs.view(step.rows, -1)))
        outputs = step.rows if wanted is None else len(wanted)
        positions, added = batch.overrides
        assert added is None or wanted is None
        self._struct.positions = address(positions)
        self._struct.added = address(added)
        self._struct.added_layers = 0 if added is None else len(added)
        status = self._library.wt_decoder(
            ctypes.byref(self._struct),
            self.pools_in(batch.memory),
            step,
            address(hidden),
            address(wanted),
            outputs,
            address(saved),
            address(embedded),
            address(tapped),
            self.workspace_for(step.rows),
        )
        calls.check(status)
        return hidden if wanted is None else hidden[:outputs]

    def _redo(self, index: int, inputs: Tensor, batch: Batch, rows: Tensor) -> None:
        """Update the state of delta block `index` for `batch`, from some rows of saved inputs."""
        block = ctypes.byref(self._structs[index])
        pools = self.pools_in(batch.memory)[self._pools_per_block * index]
        workspace = self.workspace_for(len(rows))
        self._library.wt_recur(block, pools, kernel_step(batch), as_rows(inputs[rows]), workspace)

    def workspace_for(self, rows: int) -> int:
        """Return the buffer's address. It is kept, since fresh pages cost a fault each."""
        size = self._library.wt_decoder_workspace(ctypes.byref(self._struct), rows)
        if size > self._workspace.nbytes:
            self._workspace = Arena().take(size)
        return self._workspace.data_ptr()

    def pools_in(self, memory: Memory) -> "ctypes.Array[calls.Pool]":
        """Return the array of every block's pools, which is built once for each `Memory`."""
        if memory not in self._pools:
            pools = (calls.Pool * (self._pools_per_block * len(self._structs)))()
            self._pools[memory] = pools
            for index, block in enumerate(self._decoder.blocks):
                for offset, pool in enumerate(_pools_of(block, memory)):
                    pools[self._pools_per_block * index + offset] = pool
        return self._pools[memory]


def _pools_of(block: Block, memory: Memory) -> list[calls.Pool]:
    if isinstance(block.mixer, DeltaMixer):
        conv, scan = (memory.tensors[part] for part in block.parts)
        return [as_pool(conv), *scan_pools(scan, memory.scan_buffers.get(scan))]
    return [as_pool(memory.tensors[part], memory.columns.get(part, 0)) for part in block.parts]


def _matrix_address(projection: Projection) -> int:
    return cast(PackedMatrix, projection).address


def _to_struct(block: Block) -> _Block:
    struct = _Block(
        kind=_MLP,
        epsilon=block.epsilon,
        norm=address(block.norm),
        in_proj=_matrix_address(block.in_proj),
        out_proj=_matrix_address(block.out_proj),
    )
    if block.join:
        struct.embedding_norm = address(block.join.embedding_norm)
        struct.norms_residual = block.join.norms_residual
    mixer = block.mixer
    if isinstance(mixer, AttentionMixer):
        struct.kind = _ATTENTION
        struct.attention = calls.Attention(
            mixer.heads, mixer.kv_heads, mixer.dim, mixer.window, mixer.scale, None
        )
        struct.q_norm = address(mixer.q_norm)
        struct.k_norm = address(mixer.k_norm)
        struct.norm_spans_heads = mixer.q_norm is not None and len(mixer.q_norm) > mixer.dim
        struct.gated = mixer.gated
        struct.slices = mixer.slices
    elif isinstance(mixer, DeltaMixer):
        struct.kind = _DELTA
        struct.gates = _matrix_address(mixer.gates)
        struct.conv = calls.Conv(*mixer.taps.shape, address(mixer.taps), address(mixer.conv_bias))
        struct.scan = calls.Scan(
            mixer.heads, mixer.key_heads, mixer.key_dim, mixer.value_dim, by_channel=False
        )
        struct.decay_rate = address(mixer.decay_rate)
        struct.dt_bias = address(mixer.dt_bias)
        struct.out_norm = address(mixer.out_norm)
    elif isinstance(mixer, ExpertsMixer):
        struct.kind = _EXPERTS
        struct.gates = _matrix_address(mixer.router)
        routing = mixer.routing
        struct.routing = _Routing(
            experts=routing.experts,
            top_k=routing.top_k,
            uses_sigmoid=routing.uses_sigmoid,
            normalises=routing.normalises,
            groups=routing.groups,
            top_groups=routing.top_groups,
            scale=routing.scale,
            bias=address(routing.bias),
        )
        if mixer.shared:
            struct.shared_in, struct.shared_out = map(_matrix_address, mixer.shared)
    return struct
