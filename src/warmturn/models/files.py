"""Finds a checkpoint's files, in a folder or on the Hugging Face hub."""

from pathlib import Path

import huggingface_hub as hub
from huggingface_hub import errors

from warmturn.errors import ModelError
from warmturn.models.config import read_config, read_json

_CONFIG = "config.json"
_SINGLE = "model.safetensors"  # the weights of a checkpoint that has no shards
_INDEX = "model.safetensors.index.json"  # lists the shards of one that has
_MODELOPT = "hf_quant_config.json"
_TEXT_FILES = [
    "added_tokens.json",
    "additional_chat_templates/*.jinja",
    "chat_template.jinja",
    "chat_template.json",
    "generation_config.json",
    "merges.txt",
    "special_tokens_map.json",
    "tiktoken.model",
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
    "vocab.json",
]


def find_model(name: str) -> Path:
    """Return the folder of a model, downloading it if `name` is a hub id."""
    config = find_config(name)
    read_config(config).require_loadable()
    folder = config.parent
    if not _local_path(name):
        # The small files come first, since they say which weights to fetch, if any.
        folder = _download(name, [_CONFIG, _INDEX, _MODELOPT, *_TEXT_FILES])
        _refuse_modelopt(folder)
        folder = _download(name, _shards(folder) if (folder / _INDEX).is_file() else [_SINGLE])
    weight_files(folder)  # raises if any is missing
    return folder


def find_config(name: str) -> Path:
    """Return the path of a model's config. `name` is a folder, a hub id or that path itself."""
    if path := _local_path(name):
        if path.is_file() and path.suffix != ".json":
            raise ModelError(f"{name} is a file: give a folder with {_CONFIG} and safetensors")
        if path.is_dir() and not (path / _CONFIG).is_file():
            raise ModelError(f"{name} has no {_CONFIG}")
        return path / _CONFIG if path.is_dir() else path
    try:
        return Path(hub.hf_hub_download(name, _CONFIG))
    except Exception as error:  # the hub's errors and its HTTP client's have no common base class
        raise _hub_error(name, error) from error


def weight_files(folder: Path) -> list[Path]:
    """Return a checkpoint's weight files. As in transformers, a single file wins over an index."""
    if (folder / _SINGLE).is_file():
        return [folder / _SINGLE]
    if not (folder / _INDEX).is_file():
        raise ModelError(f"{folder} has no safetensors weights ({_SINGLE} or {_INDEX})")
    files = [folder / name for name in _shards(folder)]
    for file in files:
        if not file.is_file():
            raise ModelError(f"{folder} lacks {file.name}, which {_INDEX} lists")
    return files


def _shards(folder: Path) -> list[str]:
    """Return the names of the files that the index lists."""
    weights = read_json(folder / _INDEX).get("weight_map")
    if not isinstance(weights, dict) or not weights:
        raise ModelError(f"{folder / _INDEX} has no weight_map")
    names = sorted(set(map(str, weights.values())))
    for name in names:
        if Path(name).name != name or not name.endswith(".safetensors"):
            raise ModelError(f"{_INDEX} lists {name!r}, which is not a safetensors file beside it")
    return names


def _refuse_modelopt(folder: Path) -> None:
    """Raise if NVIDIA's ModelOpt quantised the checkpoint, before its weights are downloaded.

    ModelOpt may say so only in its own file, and not in config.json.
    """
    if (folder / _MODELOPT).is_file():
        settings = read_json(folder / _MODELOPT).get("quantization")
        if isinstance(settings, dict) and (method := settings.get("quant_algo")):
            raise ModelError(
                f"checkpoints quantised with {method!r} (says {_MODELOPT}) are not supported: "
                "use the model's unquantised checkpoint"
            )


def _local_path(name: str) -> Path | None:
    """Return `name` as a path, or None if nothing is there."""
    try:
        path = Path(name).expanduser()
        return path if name and path.exists() else None
    except (OSError, RuntimeError) as error:
        raise ModelError(f"cannot read {name}: {error}") from error


def _download(name: str, patterns: list[str]) -> Path:
    try:
        return Path(hub.snapshot_download(name, allow_patterns=patterns))
    except Exception as error:
        raise _hub_error(name, error) from error


def _hub_error(name: str, error: Exception) -> ModelError:
    if isinstance(error, errors.HFValidationError):
        return ModelError(f"{name!r} is neither a folder nor a Hugging Face model id")
    if isinstance(error, errors.GatedRepoError):
        return ModelError(f"{name} is gated: accept its terms on the hub, and run `hf auth login`")
    if isinstance(error, errors.RepositoryNotFoundError):
        return ModelError(f"{name} is neither a folder nor a model that you can see on the hub")
    return ModelError(f"{name} is not a folder, and fetching it from the hub failed: {error}")
