"""Builds transformers' model from a checkpoint, and moves it onto warmturn's operators."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import torch

from warmturn.errors import ConfigError, ModelError
from warmturn.models import layers, offload
from warmturn.models.advice import unreadable
from warmturn.models.checkpoint.hub import name_of
from warmturn.models.checkpoint.packed import PackedCache, PackedOptions
from warmturn.models.checkpoint.progress import progress
from warmturn.models.config import meta_model
from warmturn.models.fingerprint import fingerprint, hash_files, narrow_fingerprint
from warmturn.models.footprint import footprint_of
from warmturn.models.formats import open_checkpoint
from warmturn.models.fused import FusedDecoder
from warmturn.models.fusing import fuse_layers
from warmturn.models.gguf.projectors import Projector
from warmturn.models.layer_split import split_layers
from warmturn.models.model import Model
from warmturn.models.shape import cost_of, spec_of
from warmturn.models.sharding.model import Sharding
from warmturn.models.weights import attach_weights, is_text_weight
from warmturn.ops.backend import Arithmetic
from warmturn.ops.libc import release_workers
from warmturn.ops.native.backend import NativeBackend
from warmturn.ops.ranks import ALONE, Ranks
from warmturn.ops.rounding import BITS
from warmturn.ops.select import choose_backend
from warmturn.settings import format_size
from warmturn.store import names
from warmturn.store.digests import stamp

log = logging.getLogger(__name__)


def load_model(
    path: Path,
    device: str = "auto",
    dtype: str = "auto",
    digests: Path | None = None,
    *,
    arithmetic: Arithmetic | None = None,
    kernels: str = "auto",
    quantization: str | None = None,
) -> Model:
    """Return the model in a folder or a GGUF file, ready to run. See `UnreadModel`."""
    model = UnreadModel(
        path, device, dtype, arithmetic=arithmetic, kernels=kernels, quantization=quantization
    )
    return model.read(digests)


def with_narrow_state(
    model: Model, kv_cache_dtype: str = "auto", snapshot_dtype: str = "auto"
) -> Model:
    """Return a model with the same weights, which keeps its state as these settings ask.

    The operators take the type of KV from the memory that they are given, so only the description
    of the state changes, and with it the keys.
    """
    spec = model.spec.narrowed(kv_cache_dtype, snapshot_dtype)
    name = model.name
    if name:
        name = names.ModelName(name.name, ", ".join([name.variant, *spec.approximations]))
    identity = narrow_fingerprint(model.fingerprint, spec)
    return replace(model, spec=spec, fingerprint=identity, name=name)


class UnreadModel:
    """A checkpoint that has been checked and measured, but whose matrices are still on disk.

    `arithmetic` overrides how a CPU multiplies 16-bit weights. The other options are those of
    `Settings`. With several `ranks`, it is one rank's share, and all must call `read` together.
    """

    def __init__(
        self,
        path: Path,
        device: str = "auto",
        dtype: str = "auto",
        *,
        arithmetic: Arithmetic | None = None,
        kernels: str = "auto",
        quantization: str | None = None,
        weight_offload: str | None = None,
        weight_offload_size: int = 0,
        cpu_experts: bool = False,
        projector: Projector | None = None,
        ranks: Ranks = ALONE,
    ) -> None:
        self._ranks = ranks
        self._checkpoint = open_checkpoint(path, projector)
        config = self._checkpoint.config
        self._device = resolve_device(device)
        self._dtype_name = config.dtype(dtype)
        self._dtype = getattr(torch, self._dtype_name)
        self._quantization = quantization
        self._backend = choose_backend(self._device, self._dtype, arithmetic, kernels)
        self._backend.bits = BITS[quantization] if quantization else None
        self._hf_model = meta_model(config, self._dtype)
        self._sharding = Sharding(self._hf_model, config.family, ranks.tensor, self._backend)
        self._offload_mode = weight_offload or "auto"
        self._offload_size = weight_offload_size
        if weight_offload_size:
            offload.require_offloading_device(self._device)
        self._experts_backend = self._backend
        if cpu_experts:
            require_experts(self._hf_model, str(path))
            self._experts_backend = offload.cpu_backend_for(self._backend, self._dtype)
        self._cost = cost_of(self._hf_model, config)
        with self._explaining_read_errors():
            self._stamps = {file: stamp(file) for file in self._checkpoint.files()}
            weights = self._checkpoint.weights(lambda name: is_text_weight(name, config))
            attach_weights(self._hf_model, weights, config, self._device, path)
            self._sharding.cut_layers()
            self._sharding.cut_vocabulary()
        self.footprint = footprint_of(str(path), self._hf_model)
        if quantization and self.footprint.is_quantised:
            sizes = self.footprint.times(ranks.tensor.size).total
            log.warning(
                "%s is already quantised, and --quantization rounds only the matrices that it left "
                "in floats: its weights take %s with %s, and %s without",
                path,
                format_size(sizes[quantization]),
                quantization,
                format_size(sizes[None]),
            )

    @property
    def packs(self) -> bool:
        """Whether it can use the packed cache, for its experts at least."""
        return isinstance(self._experts_backend, NativeBackend)

    def read(self, digests: Path | None = None, packed: PackedOptions | None = None) -> Model:
        """Read the matrices, which can be done only once, and return the model.

        `digests` is a folder in which to cache the hashes of weight files. With `packed`, the
        native kernels keep their weights in the packed cache.
        """
        config = self._checkpoint.config
        backend = self._backend
        arithmetic = f"{backend.name}-{self._quantization}" if self._quantization else backend.name
        if self._experts_backend is not backend:
            arithmetic += f", experts {self._experts_backend.name}"
        if self._ranks.tensor.size > 1:
            arithmetic += f", tensor parallel {self._ranks.tensor.size}"
        small_bytes = layers.small_weight_bytes(self._hf_model)
        if self._fuses:
            small_bytes -= _router_bytes(self._hf_model)
        layers.replace_mixers(self._hf_model, config.family, backend)
        spec = spec_of(self._hf_model, config, self._dtype_name)
        name = names.ModelName(name_of(self._checkpoint.path), f"{self._dtype_name}, {arithmetic}")
        with self._explaining_read_errors():
            hashes = hash_files(self._checkpoint.files(), digests, self._ranks.world, self._device)
            identity = fingerprint(self._checkpoint, hashes, self._dtype_name, arithmetic)
            self.require_unchanged()
            cache = self._open_packed_cache(packed, identity) if packed else None
            if packed and cache:
                names.save(packed.cache_dir, identity, name)
            total = self.footprint.total[self._quantization]
            with progress("Loading weights", total, lambda: backend.weight_bytes + small_bytes):
                self._move_to_backend()
            self.require_unchanged()
        release_workers()  # the model will run on another thread
        model = Model(
            spec=spec,
            device=self._device,
            dtype=self._dtype,
            vocab_size=config.text.vocab_size,
            context_length=config.context_length,
            fingerprint=identity,
            weight_bytes=backend.weight_bytes + small_bytes,
            cost=self._cost,
            backend=backend,
            network=self._hf_model,
            packed_cache=cache,
            name=name,
            ranks=self._ranks,
        )
        return split_layers(model)

    def require_unchanged(self) -> None:
        """The files are read twice, to hash and to load. Their stamps show a change in between."""
        if any(stamp(file) != before for file, before in self._stamps.items()):
            path = self._checkpoint.path
            raise ModelError(f"the weights in {path} changed while they were loading: start again")

    @property
    def _fuses(self) -> bool:
        config = self._checkpoint.config
        is_fusable = config.family.norm_offset is not None and config.text.hidden_act == "silu"
        # A fused decoder is one call, with no place for a collective between its blocks.
        is_alone = self._ranks.tensor.size == 1 and self._ranks.layers.size == 1
        return is_fusable and self._backend.fuses and is_alone

    def _move_to_backend(self) -> None:
        hf_model, backend = self._hf_model, self._backend
        fuse_layers(hf_model, backend)
        if self._fuses:
            norm_offset = self._checkpoint.config.family.norm_offset
            assert norm_offset is not None
            hf_model.fused_decoder = FusedDecoder(hf_model, backend, norm_offset)
        if self._experts_backend is not backend:
            offload.keep_experts_on_cpu(hf_model, backend, self._experts_backend)
        if self._offload_size:
            offload.offload_weights(hf_model, backend, self._offload_mode, self._offload_size)
        layers.replace_stateless(hf_model, backend, self._dtype)
        layers.replace_attention(hf_model)
        self._sharding.join()

    def _open_packed_cache(self, options: PackedOptions, identity: str) -> PackedCache | None:
        assert isinstance(self._experts_backend, NativeBackend)
        try:
            cache = PackedCache(options, identity, self.require_unchanged)
        except OSError as error:
            log.warning("loading without the packed cache, since it is unusable: %s", error)
            return None
        self._experts_backend.memory = cache
        return cache

    @contextmanager
    def _explaining_read_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            path = self._checkpoint.path
            raise unreadable(f"cannot read the weights in {path}: {error}") from error


def require_experts(hf_model: torch.nn.Module, name: str) -> None:
    if not any(map(layers.is_experts, hf_model.modules())):
        raise ConfigError(f"cpu_experts is set, but {name} has no experts: leave it out")


def _router_bytes(hf_model: torch.nn.Module) -> int:
    """Return the size of the routers, which fused blocks hand over to the back end."""
    return sum(
        weight.nbytes
        for name, weight in hf_model.named_parameters()
        if name.endswith(".gate.weight")
    )


def resolve_device(name: str) -> torch.device:
    """Return the device with this name. "auto" is the accelerator if there is one, else the CPU."""
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    default = accelerator or torch.device("cpu")
    try:
        device = default if name == "auto" else torch.device(name)
    except RuntimeError as error:
        raise ConfigError(f"{name!r} is not a device: try auto, cpu, cuda or cuda:1") from error
    if device.type == "cpu":
        return torch.device("cpu")
    present = accelerator is not None and accelerator.type == device.type
    if not present or (device.index or 0) >= torch.accelerator.device_count():
        raise ConfigError(
            f"the device {name!r} is not available on this machine: use auto, which is "
            f"{default} here. A GPU needs its driver, and a build of torch that supports it"
        )
    return torch.device(device.type, device.index or 0)
