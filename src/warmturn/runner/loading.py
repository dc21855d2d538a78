"""Loads the model that the settings name, with its drafter if it has one."""

from pathlib import Path

from warmturn.errors import ModelError
from warmturn.models import Model, find_model, load_model
from warmturn.models.vocabulary import same_vocabulary
from warmturn.runner.speculation.mtp import PredictionHead
from warmturn.runner.speculation.paired import DraftModel, Paired
from warmturn.settings import Settings
from warmturn.store.disk import cache_folder


def load(folder: Path, settings: Settings) -> Model | Paired:
    digests = None if settings.disk_cache == 0 else cache_folder(settings.cache_dir) / "digests"

    def load_one(folder: Path) -> Model:
        return load_model(
            folder,
            settings.device,
            settings.dtype,
            digests,
            kernels=settings.kernels,
            quantization=settings.quantization,
        )

    if settings.draft_model:
        draft = find_model(str(settings.draft_model))
        if not same_vocabulary(draft, folder):
            raise ModelError(f"the draft model {settings.draft_model} has another tokenizer")
        return Paired(load_one(folder), DraftModel(load_one(draft)))
    model = load_one(folder)
    return Paired(model, PredictionHead(folder, model)) if settings.speculate == "mtp" else model
