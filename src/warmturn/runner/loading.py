"""Finds and loads the model that the settings name, with its drafter if it has one."""

import logging
from dataclasses import replace
from functools import partial
from pathlib import Path

from warmturn.errors import ConfigError, ModelError
from warmturn.models import Model, find_model
from warmturn.models.drafters.loading import UnreadDrafter, peek_drafter_config
from warmturn.models.formats import open_checkpoint
from warmturn.models.gguf.projectors import Projector
from warmturn.models.layer_split import reserve_scratch
from warmturn.models.loading import UnreadModel, resolve_device, with_narrow_state
from warmturn.models.offload import require_offloading_device
from warmturn.models.sharding.sizes import tensor_parallel_sizes
from warmturn.models.vision.loading import Vision, load_vision
from warmturn.models.vocabulary import same_vocabulary
from warmturn.ops.ranks import ALONE, Group, Ranks
from warmturn.runner.fit import packed_options, require_fit, require_room_for_tower
from warmturn.runner.projector import projector_for, text_only_flag
from warmturn.runner.speculation.mtp import PredictionHead, require_head
from warmturn.runner.speculation.paired import DraftModel, Paired
from warmturn.settings import Settings
from warmturn.store.disk import cache_folder

log = logging.getLogger(__name__)


def find(name: str, settings: Settings) -> Path:
    """Return the model's folder or GGUF file. One that cannot fit is not downloaded."""
    if settings.weight_offload_size:
        require_offloading_device(resolve_device(settings.device))
    admit = partial(require_fit, settings=settings)
    with_projector = not (settings.mmproj or text_only_flag(settings))
    return find_model(
        name, settings.revision, dtype=settings.dtype, admit=admit, with_projector=with_projector
    )


def load(path: Path, settings: Settings, ranks: Ranks = ALONE) -> Model | Paired:
    """Return one rank's model. All of `ranks` must call this together."""
    draft = None
    # A draft model runs several times in a step, so none of it is offloaded.
    for_draft = replace(
        settings, revision=None, weight_offload=None, weight_offload_size=0, cpu_experts=False
    )
    trained = None
    if settings.draft_model and (config := peek_drafter_config(str(settings.draft_model))):
        trained = UnreadDrafter(config, open_checkpoint(path).config)
    elif settings.draft_model:
        draft = find(str(settings.draft_model), replace(for_draft, language_model_only=True))
        if not same_vocabulary(draft, path):
            raise ModelError(
                f"the draft model {settings.draft_model} has another tokenizer: choose one of the "
                "same family, or use --speculate ngram"
            )
    if settings.speculate == "mtp":
        require_head(path)
    projector = projector_for(path, settings)
    unread = _open(path, settings, ranks, projector)
    model = _read(unread, settings)
    if ranks.world.rank == 0:  # the others get images' features with their spans
        model = replace(model, vision=_vision(path, projector, model, settings))
        unread.require_unchanged()
    if trained:
        # Each rank has all of it, and none of it is packed in files.
        ranks_footprint = trained.footprint.times(settings.tensor_parallel_size)
        require_fit(ranks_footprint, replace(for_draft, packed_cache=0))
        digests = _digests(settings) if settings.disk_cache != 0 else None
        return Paired(model, trained.read(model, settings, digests))
    if draft:
        unread_draft = _open(draft, for_draft, _draft_ranks(draft, ranks))
        return Paired(model, DraftModel(_read(unread_draft, for_draft)))
    if settings.speculate == "mtp":
        head = PredictionHead(path, model, settings.kv_cache_dtype)
        unread.require_unchanged()
        return Paired(model, head)
    return model


def _vision(
    path: Path, projector: Projector | None, model: Model, settings: Settings
) -> Vision | str:
    """Load the model's vision tower, or return why it takes no images."""
    overrides = settings.mm_processor_kwargs
    vision: Vision | str
    if flag := text_only_flag(settings):
        vision = f"the server was started with {flag}, which serves text only"
    elif path.is_file() and projector is None:
        vision = "a GGUF model needs a projector file for images, which --mmproj names"
    else:
        digests = _digests(settings) if settings.disk_cache != 0 else None
        checkpoint = open_checkpoint(path, projector)
        admit = partial(require_room_for_tower, device=model.device)
        vision = load_vision(checkpoint, model.device, model.dtype, overrides, digests, admit)
    for name in ("mmproj", "mm_processor_kwargs"):
        if getattr(settings, name) and isinstance(vision, str):
            raise ConfigError(f"{name} is set, but {vision}: leave it out")
    return vision


def _draft_ranks(draft: Path, ranks: Ranks) -> Ranks:
    """Return the ranks for a draft model. If they cannot divide its heads, each has all of them."""
    size = ranks.tensor.size
    if size == 1 or size in tensor_parallel_sizes(open_checkpoint(draft).config):
        return ranks
    log.info("%d ranks cannot divide the draft model's heads, so each runs all of it", size)
    return replace(ranks, tensor=Group())


def _digests(settings: Settings) -> Path:
    return cache_folder(settings.cache_dir) / "digests"


def _open(
    path: Path, settings: Settings, ranks: Ranks, projector: Projector | None = None
) -> UnreadModel:
    return UnreadModel(
        path,
        settings.device,
        settings.dtype,
        kernels=settings.kernels,
        quantization=settings.quantization,
        weight_offload=settings.weight_offload,
        weight_offload_size=settings.weight_offload_size,
        cpu_experts=settings.cpu_experts,
        projector=projector,
        ranks=ranks,
    )


def _read(model: UnreadModel, settings: Settings) -> Model:
    if not model.packs:
        settings = replace(settings, kernels="torch")  # "auto" may have found no compiler
    footprint = model.footprint.times(settings.tensor_parallel_size)
    require_fit(footprint, settings)
    packed = packed_options(footprint, settings) if model.packs else None
    uses_disk = settings.disk_cache != 0 or packed is not None
    digests = _digests(settings) if uses_disk else None
    exact = model.read(digests, packed)
    narrowed = with_narrow_state(exact, settings.kv_cache_dtype, settings.snapshot_dtype)
    reserve_scratch(narrowed, settings.max_context)
    return narrowed
