"""The state and the weights of attention layers: plain, latent, sparse and compressed."""

from dataclasses import dataclass

from warmturn.core.layout import ceil_div
from warmturn.core.spec import Part, StateClass
from warmturn.errors import ConfigError
from warmturn.plan.kv_types import AUTO, FP8_DS_MLA, INT8, NVFP4_DS_MLA, KvType
from warmturn.plan.mixer import Matrix, Mixer, Storage

_DS_MLA_WIDTH = 576  # the only latent that DeepSeek's formats hold
_V4_BYTES = 584  # 448 codes, 64 rotated channels in bfloat16, and 8 scales
_V41_MXFP8_BYTES = 528  # 512 codes and 16 scales
_V41_NVFP4_BYTES = 288  # 512 codes of half a byte, and 32 scales
_V41_PENDING_TOKENS = 8  # vLLM's smallest ring of a compressor's inputs
_INDEX_BLOCK = 128  # the fp8 codes of an index key that share a float32 scale


@dataclass(frozen=True)
class Index:
    """Sparse attention scores every earlier token by a small key, and attends to the best."""

    heads: int
    width: int
    selected: int  # tokens
    has_keys: bool = True  # if not, the layer uses an earlier layer's selection
    pool: int = 1  # the tokens that share a key

    @property
    def pair_flops(self) -> int:
        return 2 * self.heads * self.width // self.pool if self.has_keys else 0

    @property
    def fp8_bytes(self) -> int:
        return self.width + self.width // _INDEX_BLOCK * 4

    def parts(self, layer: int, ranks: int, key_bytes: int, input_bytes: int) -> list[Part]:
        """A pooled key needs the inputs, of `input_bytes` each, of the pool that is not full."""
        if not self.has_keys:
            return []
        shape = (ceil_div(ranks * key_bytes, self.pool),)
        parts = [Part(layer, "index", StateClass.FULL, shape, "uint8")]
        if self.pool > 1:
            pending = (ranks, self.pool, input_bytes)
            parts.append(Part(layer, "pending", StateClass.RECURRENT, pending, "uint8"))
        return parts

    def matrices(self, hidden: int, query_rank: int) -> list[Matrix]:
        size = query_rank * self.heads * self.width + hidden * (self.width + self.heads)
        return [Matrix("self_attn.indexer.wq_b", size, is_replicated=True)] * self.has_keys


@dataclass(frozen=True)
class Attention(Mixer):
    heads: int
    kv_heads: int
    key_width: int
    value_width: int
    span: int  # its window, or 0
    has_kv: bool  # if not, it reads an earlier layer's
    is_gated: bool
    keys_are_values: bool  # they then share weights, but the cache still has both
    index: Index | None

    @property
    def window(self) -> int:
        return self.span

    @property
    def pair_flops(self) -> int:
        if self.index:
            return self.index.pair_flops
        return 0 if self.span else self._flops

    @property
    def selected_flops(self) -> int:
        return self.index.selected * self._flops if self.index else 0

    @property
    def _flops(self) -> int:
        return 2 * self.heads * (self.key_width + self.value_width)

    def parts(self, storage: Storage) -> list[Part]:
        storage.require_divisible(self.heads, "attention heads")
        heads = storage.with_replicas(self.kv_heads, "KV heads")
        if storage.kv_type.latent_bytes:
            raise _wrong_type(storage.kv_type, "a model without latent attention", "fp8")
        if not self.has_kv:
            return []
        kind = StateClass.WINDOW if self.span else StateClass.FULL
        parts = [
            _kv_part(self.layer, "k", kind, heads, self.key_width, storage),
            _kv_part(self.layer, "v", kind, heads, self.value_width, storage),
        ]
        if self.index:
            key_bytes = 2 * self.index.width  # in bfloat16, whatever the KV's type
            parts += self.index.parts(self.layer, storage.ranks, key_bytes, key_bytes)
        return parts

    def matrices(self) -> list[Matrix]:
        queries = self.heads * self.key_width * (2 if self.is_gated else 1)
        widths = {"q_proj": queries, "o_proj": self.heads * self.value_width}
        if self.has_kv:
            widths["k_proj"] = self.kv_heads * self.key_width
        if self.has_kv and not self.keys_are_values:
            widths["v_proj"] = self.kv_heads * self.value_width
        matrices = [Matrix(f"self_attn.{name}", self.hidden * n) for name, n in widths.items()]
        return matrices + (self.index.matrices(self.hidden, self.hidden) if self.index else [])


@dataclass(frozen=True)
class LatentAttention(Mixer):
    """All heads read one latent for each token, so every rank has a whole copy of it."""

    is_replicated = True

    heads: int
    rank: int
    query_rank: int  # or 0, if the queries are not compressed
    plain_width: int  # the channels of a head's key that come from the latent
    rotated_width: int
    value_width: int
    is_gated: bool
    index: Index | None
    has_kv: bool  # if not, it reads an earlier layer's latents

    @property
    def pair_flops(self) -> int:
        if self.index:
            return self.index.pair_flops
        return 2 * self.heads * (self.plain_width + self.rotated_width + self.value_width)

    @property
    def selected_flops(self) -> int:
        selected = self.index.selected if self.index else 0
        return selected * 2 * self.heads * (2 * self.rank + self.rotated_width)

    def parts(self, storage: Storage) -> list[Part]:
        storage.require_divisible(self.heads, "attention heads")
        kv_type = storage.kv_type
        kind = StateClass.FULL
        width = self.rank + self.rotated_width
        if kv_type.latent_bytes and width != _DS_MLA_WIDTH:
            raise _wrong_type(kv_type, f"a latent of {width} channels", "fp8")
        if kv_type.head_scale_bytes and kv_type != INT8:
            raise _wrong_type(kv_type, "latent attention", "fp8")
        if not self.has_kv:
            parts = []
        elif kv_type.latent_bytes:
            parts = [
                Part(self.layer, "latent", kind, (storage.ranks, kv_type.latent_bytes), "uint8")
            ]
        else:
            parts = [_kv_part(self.layer, "latent", kind, storage.ranks, width, storage)]
        if self.index:
            input_bytes = 2 * 2 * self.index.width  # a key and a score, in bfloat16
            parts += self.index.parts(self.layer, storage.ranks, self.index.fp8_bytes, input_bytes)
        return parts

    def matrices(self) -> list[Matrix]:
        queries = self.heads * (self.plain_width + self.rotated_width)
        values = self.heads * self.value_width
        latent = self.rank + self.rotated_width if self.has_kv else 0
        query_input = self.query_rank or self.hidden
        matrices = [
            Matrix("self_attn.q_a_proj", self.hidden * self.query_rank, is_replicated=True),
            Matrix("self_attn.q_b_proj", query_input * queries),
            Matrix("self_attn.kv_a_proj_with_mqa", self.hidden * latent, is_replicated=True),
            Matrix("self_attn.kv_b_proj", self.rank * (self.heads * self.plain_width + values)),
            Matrix("self_attn.o_proj", values * self.hidden * (2 if self.is_gated else 1)),
        ]
        return matrices + (self.index.matrices(self.hidden, query_input) if self.index else [])


@dataclass(frozen=True)
class CompressedAttention(Mixer):
    """DeepSeek V4: a window of latents, and before it one latent for every `ratio` tokens."""

    is_replicated = True
    broadcasts_kv = False

    heads: int
    width: int
    query_rank: int
    output_groups: int
    output_rank: int
    span: int
    ratio: int  # or 0, if the layer has only its window
    earlier: int  # the layers before it with the same ratio
    index: Index | None

    @property
    def window(self) -> int:
        return self.span

    @property
    def pair_flops(self) -> int:
        flops = self.index.pair_flops if self.index else 4 * self.heads * self.width
        return flops // self.ratio if self.ratio else 0

    @property
    def selected_flops(self) -> int:
        return self.index.selected * 4 * self.heads * self.width if self.index else 0

    @property
    def _compressor_width(self) -> int:
        """A value and a score for each channel. With an index, neighbouring groups overlap."""
        return 2 * 2 * (self.width + self.index.width) if self.index else 2 * self.width

    def parts(self, storage: Storage) -> list[Part]:
        storage.require_divisible(self.heads, "attention heads")
        storage.require_divisible(self.output_groups, "groups of attention heads")
        ranks = storage.ranks
        row = self._latent_bytes(storage.kv_type)
        parts = [Part(self.layer, "latent", StateClass.WINDOW, (ranks, row), "uint8")]
        if not self.ratio:
            return parts
        rows = {"compressed": row} | ({"index": self.index.fp8_bytes} if self.index else {})
        for name, size in rows.items():
            parts.append(
                Part(self.layer, name, StateClass.FULL, (self._share(ranks * size),), "uint8")
            )
        # The compressor keeps its inputs for the tokens whose latent is not complete yet.
        pending = (ranks, self.ratio * (2 if self.index else 1), self._compressor_width)
        return [*parts, Part(self.layer, "pending", StateClass.RECURRENT, pending, "float32")]

    def _share(self, size: int) -> int:
        """Return one token's bytes of a row. They are rounded so that the layers' sum is right."""
        before = ceil_div(self.earlier * size, self.ratio)
        return ceil_div((self.earlier + 1) * size, self.ratio) - before

    def _latent_bytes(self, kv_type: KvType) -> int:
        if kv_type.floats:
            return 2 * self.width
        if kv_type == AUTO or kv_type.name in ("fp8", FP8_DS_MLA.name):
            return _V4_BYTES
        raise _wrong_type(kv_type, "compressed attention", "fp8 or bfloat16")

    def matrices(self) -> list[Matrix]:
        channels = self.heads * self.width
        inputs = self.hidden * (self.query_rank + self.width)
        compressor = self.hidden * self._compressor_width if self.ratio else 0
        matrices = [
            Matrix("self_attn.wq_a", inputs, is_replicated=True),
            Matrix("self_attn.wq_b", self.query_rank * channels),
            Matrix("self_attn.wo_a", channels * self.output_rank),
            Matrix("self_attn.wo_b", self.output_groups * self.output_rank * self.hidden),
            Matrix("self_attn.compressor", compressor, is_replicated=True, may_be_quantized=False),
        ]
        return matrices + (self.index.matrices(self.hidden, self.query_rank) if self.index else [])


@dataclass(frozen=True)
class SharedCompressedAttention(CompressedAttention):
    """DeepSeek V4.1: only a few layers compress, and the layers after each read its latents."""

    broadcasts_kv = True  # those layers have other owners

    has_kv: bool

    @property
    def _compressor_width(self) -> int:
        """A value for each channel, and a score too if there are several tokens to weigh."""
        if not self.has_kv:
            return 0
        return 2 * self.width if self.ratio > 1 else self.width

    def parts(self, storage: Storage) -> list[Part]:
        storage.require_divisible(self.heads, "attention heads")
        storage.require_divisible(self.output_groups, "groups of attention heads")
        ranks = storage.ranks
        if storage.kv_type == NVFP4_DS_MLA:
            window_row, row = _V41_MXFP8_BYTES, _V41_NVFP4_BYTES
        else:
            window_row = row = self._latent_bytes(storage.kv_type)
        parts = [Part(self.layer, "latent", StateClass.WINDOW, (ranks, window_row), "uint8")]
        if not self.has_kv:
            return parts
        rows = {"compressed": row}
        if self.index and self.index.has_keys:
            rows["index"] = self.index.fp8_bytes
        for name, size in rows.items():
            shape = (ceil_div(ranks * size, self.ratio),)
            parts.append(Part(self.layer, name, StateClass.FULL, shape, "uint8"))
        if self.ratio > 1:
            pending = (ranks, _V41_PENDING_TOKENS, self._compressor_width)
            parts.append(Part(self.layer, "pending", StateClass.RECURRENT, pending, "float32"))
        return parts


def _kv_part(
    layer: int, name: str, kind: StateClass, heads: int, width: int, storage: Storage
) -> Part:
    kv_type = storage.kv_type
    if kv_type == AUTO or kv_type.floats:
        return Part(layer, name, kind, (heads, width), kv_type.floats or storage.dtype)
    return Part(layer, name, kind, (heads, kv_type.vector_bytes(width)), "uint8")


def _wrong_type(kv_type: KvType, what: str, instead: str) -> ConfigError:
    return ConfigError(f"kv_cache_dtype {kv_type.name} is not for {what}: give {instead}")
