"""One rank's model under `--layer-split`.

The network is the usual one, and runs on this rank's tokens. Its operators that touch state are
wrapped, so that no family and no back end needs to know of the split.
"""

import hashlib
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

from torch import Tensor

from warmturn.core.layer_split import homes, is_worth_dividing, rank_share
from warmturn.core.spec import StateClass, StateSpec
from warmturn.models.compressed import CompressedAttention
from warmturn.models.layer_split.histories import SENT, Histories, in_memory, plan_reads
from warmturn.models.layer_split.passes import DividedPass, WholePass
from warmturn.models.layer_split.scratch import Scratch
from warmturn.models.layer_split.sparse import SplitSparseOperators
from warmturn.models.layers import kv_layer
from warmturn.models.mixers import RecurrentLayer
from warmturn.models.model import Model
from warmturn.ops.backend import Network
from warmturn.ops.batch import Batch, Redo
from warmturn.ops.memory import Memory, PartKey
from warmturn.ops.reference.recurrent import Gates
from warmturn.store.names import ModelName

# Increase this when `homes` changes, since stored state is then that of other layers.
_SPLIT_VERSION = 1


class LayerSplit:
    """Owns a rank's scratch buffers, and the pass that is running."""

    def __init__(self, model: Model) -> None:
        """Wrap the operators of a model that has all of its layers' state."""
        self.homes = homes(model.spec, model.ranks.layers.size)
        self._ranks = model.ranks
        self._device = model.device
        self._owners = {layer: home.owner for layer, home in self.homes.items()}
        # The owner of such a layer attends for every rank, so its KV is never broadcast.
        compressed = [m for m in model.network.modules() if isinstance(m, CompressedAttention)]
        self._undivided = {attention.layer for attention in compressed}
        sent = [layer for layer in _kv_layers_in_order(model) if layer not in self._undivided]
        self._reads = plan_reads(sent, self._owners)
        self._scratch: tuple[StateSpec, Scratch] | None = None  # with the share that it suits
        # The results of `_memory_by_layer`. They must not keep a closed runner's pool alive.
        self._views: WeakKeyDictionary[Memory, Memory] = WeakKeyDictionary()
        self._pass: WholePass | None = None

        backend: Any = model.backend
        backend.attention = partial(self._attend, backend.attention)
        backend.latent_attention = partial(self._attend, backend.latent_attention)
        sparse = SplitSparseOperators(backend, self._pass_of)
        backend.store_rows = sparse.store_rows
        backend.choose_positions = sparse.choose_positions
        backend.sparse_attention = sparse.sparse_attention
        for module in model.network.modules():
            if isinstance(module, RecurrentLayer):
                mixer: Any = module
                mixer.convolve = partial(self._convolve, mixer.layer, mixer.convolve)
                mixer.scan = partial(self._scan, mixer.layer, mixer.scan)
        for mixer in compressed:
            mixer.attend = partial(self._attend_on_owner, mixer.layer, mixer.attend)

    def scratch(self, share: StateSpec, context: int) -> Scratch:
        """Return the scratch for a rank whose state is `share`. The first call allocates it."""
        if self._scratch is None or self._scratch[0] != share:
            parts = tuple(
                replace(part, layer=layer, layers=1)
                for layer, home in self.homes.items()
                for part in share.parts
                if part.layer == home.kept_as and layer not in self._undivided
            )
            self._scratch = share, Scratch(replace(share, parts=parts), context, self._device)
        return self._scratch[1]

    def _memory_by_layer(self, memory: Memory) -> Memory:
        """Return a rank's memory under every layer's number. Only its own layers are there."""
        if memory not in self._views:
            kept: dict[PartKey, PartKey] = {
                (layer, name): (kept_as, name)
                for layer, home in self.homes.items()
                for kept_as, name in memory.tensors
                if kept_as == home.kept_as
            }
            tensors = {key: memory.tensors[at] for key, at in kept.items()}
            columns = {key: memory.columns[at] for key, at in kept.items() if at in memory.columns}
            self._views[memory] = replace(memory, tensors=tensors, columns=columns)
        return self._views[memory]

    def run(self, batch: Batch, network: Network, scratch: Scratch) -> Tensor:
        """Run the network on this rank's tokens, and return the whole batch's logits."""
        whole = self._by_layer(batch)
        if batch.tape is not None:
            whole.tape = []
            batch.tape.append(partial(self._redo, whole.tape))
        self._pass = this_pass = self._plan(whole, scratch)
        try:
            logits = network(this_pass.local)
        finally:
            self._pass = None
        if this_pass.local.hidden is not None:
            batch.hidden = this_pass.whole_rows(this_pass.local.hidden)
        return this_pass.whole_logits(logits)

    def _plan(self, whole: Batch, scratch: Scratch) -> WholePass:
        group = self._ranks.layers
        spans = whole.spans if whole.host_plans is None else ()  # a graph holds only decodes
        prefills = {
            index: span
            for index, span in enumerate(spans)
            if is_worth_dividing(len(span.tokens), span.logits, group.size)
        }
        in_scratch = scratch.fitting(prefills, whole.memory.page_tokens)
        if not in_scratch:
            return WholePass(whole, self._owners, group)
        start = partial(Histories, scratch=scratch, reads=self._reads, group=self._ranks.histories)
        return DividedPass(whole, self._owners, group, prefills, in_scratch, start)

    def _pass_of(self, layer: int) -> WholePass | None:
        """Return the running pass, unless the layer's whole attention is run by its owner."""
        return None if layer in self._undivided else self._pass

    def _by_layer(self, batch: Batch) -> Batch:
        return in_memory(batch, self._memory_by_layer(batch.memory))

    def _redo(self, tape: list[Redo], accepted: Batch, rows: Tensor) -> None:
        """Each owner has recorded its own layers' inputs, so a rollback needs no other rank."""
        renamed = self._by_layer(accepted)
        for redo in tape:
            redo(renamed, rows)

    # Outside a pass these change nothing. A rollback and an MTP head call them there.

    def _attend(
        self,
        attend: Callable[..., Tensor],
        batch: Batch,
        layer: int,
        *inputs: Tensor,
        **options: Any,
    ) -> Tensor:
        def operator(batch: Batch, inputs: Sequence[Tensor]) -> Tensor:
            return attend(batch, layer, *inputs, **options)

        if self._pass is None:
            return operator(batch, inputs)
        return self._pass.attend(layer, operator, inputs)

    def _attend_on_owner(
        self, layer: int, attend: Callable[..., Tensor], batch: Batch, q: Tensor, *others: Tensor
    ) -> Tensor:
        def operator(batch: Batch, inputs: Sequence[Tensor]) -> Tensor:
            return attend(batch, *inputs)

        if self._pass is None:
            return attend(batch, q, *others)
        return self._pass.recur(layer, operator, [q, *others], q.shape[1:])

    def _convolve(
        self, layer: int, convolve: Callable[..., Tensor], batch: Batch, x: Tensor, **options: Any
    ) -> Tensor:
        def operator(batch: Batch, inputs: Sequence[Tensor]) -> Tensor:
            return convolve(batch, *inputs, **options)

        if self._pass is None:
            return operator(batch, [x])
        return self._pass.recur(layer, operator, [x], x.shape[1:])

    def _scan(
        self,
        layer: int,
        scan: Callable[..., Tensor],
        batch: Batch,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        gates: Gates,
    ) -> Tensor:
        def operator(batch: Batch, inputs: Sequence[Tensor]) -> Tensor:
            q, k, v, *gates = inputs
            return scan(batch, q, k, v, Gates(*gates))

        if self._pass is None:
            return scan(batch, q, k, v, gates)
        inputs = [q, k, v, *(gate for gate in gates if gate is not None)]
        return self._pass.recur(layer, operator, inputs, v.shape[1:])


@dataclass(frozen=True, eq=False)
class SplitModel(Model):
    """A model whose `spec` has only one rank's share of the layers."""

    split: LayerSplit = field(kw_only=True, repr=False)

    def run(self, batch: Batch) -> Tensor:
        scratch = self.split.scratch(self.spec, self.context_length)
        return self.split.run(batch, super().run, scratch)


def split_layers(model: Model) -> Model:
    """Return the model with its layers' state shared among `model.ranks.layers`, if several."""
    ranks = model.ranks.layers.size
    if ranks == 1:
        return model
    identity = f"{model.fingerprint}, layer split {_SPLIT_VERSION} among {ranks}"
    name = model.name and ModelName(model.name.name, f"{model.name.variant}, layer split {ranks}")
    values = {each.name: getattr(model, each.name) for each in fields(model)}
    return replace(
        SplitModel(**values, split=LayerSplit(model)),
        spec=rank_share(model.spec, ranks),
        fingerprint=hashlib.sha256(identity.encode()).hexdigest(),
        name=name,
    )


def reserve_scratch(model: Model, max_context: int | None) -> None:
    """Allocate a split model's scratch now, so that the cache's default budget leaves room."""
    if isinstance(model, SplitModel):
        context = min(max_context or model.context_length, model.context_length)
        model.split.scratch(model.spec, context)


def take_broadcast_bytes(model: Model) -> Counter[StateClass]:
    """Return the bytes of KV that all the ranks have broadcast since the last call."""
    counts = SENT.pop(model.ranks.histories, Counter())
    # Each tensor-parallel rank has its own group, in which it broadcasts its share of the heads.
    groups = model.ranks.world.size // model.ranks.layers.size
    return Counter({kind: size * groups for kind, size in counts.items()})


def _kv_layers_in_order(model: Model) -> list[int]:
    """Return the layer whose KV each attention reads. Those that share KV come last."""
    keeping = {part.layer for part in model.spec.parts if part.kind is not StateClass.RECURRENT}
    modules = model.network.modules()
    sharing = [kv_layer(module) for module in modules if vars(module).get("is_kv_shared_layer")]
    return [*sorted(keeping), *sharing]
