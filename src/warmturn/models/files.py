"""Finds a checkpoint's files, in a folder or on the Hugging Face hub."""

from pathlib import Path

import huggingface_hub as hub
from huggingface_hub import errors

from warmturn.errors import ModelError
from warmturn.models.config import read_config, read_json

_CONFIG, _SINGLE, _INDEX = "config.json", "model.safetensors", "model.safetensors.index.json"
_MODELOPT = "hf_quant_config.json"
_TEXT_FILES = [
    "added_tokens.json",
    "additional_chat_templates/*.jinja",
    "chat_template.jinja",
    "chat_template.json",
    "generation_config.json",
    "merges.txt",
    "special_tokens_map.json",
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
    if not _local(name):
        folder = _download(name, [_CONFIG, _INDEX, _MODELOPT, *_TEXT_FILES])
        _refuse_modelopt(folder)
        folder = _download(name, _shards(folder) if (folder / _INDEX).is_file() else [_SINGLE])
    weight_files(folder)
    return folder


def find_config(name: str) -> Path:
    """Return the config of a folder or hub id. The path of a config stands for itself."""
    if path := _local(name):
        if path.is_file() and path.suffix != ".json":
            raise ModelError(f"{name} is a file: give a folder with {_CONFIG} and safetensors")
        if path.is_dir() and not (path / _CONFIG).is_file():
            raise ModelError(f"{name} has no {_CONFIG}")
        return path / _CONFIG if path.is_dir() else path
    try:
        return Path(hub.hf_hub_download(name, _CONFIG))
    except Exception as error:  # the hub's errors share no base with its HTTP client's
        raise _hub_error(name, error) from error


def weight_files(folder: Path) -> list[Path]:
    """The files that transformers will read, which prefers a single one to an index."""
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
    weights = read_json(folder / _INDEX).get("weight_map")
    if not isinstance(weights, dict) or not weights:
        raise ModelError(f"{folder / _INDEX} has no weight_map")
    names = sorted(set(map(str, weights.values())))
    for name in names:
        if Path(name).name != name or not name.endswith(".safetensors"):
            raise ModelError(f"{_INDEX} lists {name!r}, which is not a safetensors file beside it")
    return names


def _refuse_modelopt(folder: Path) -> None:
    """NVIDIA's ModelOpt may declare its quantisation only here. This spares a long download."""
    if (folder / _MODELOPT).is_file():
        settings = read_json(folder / _MODELOPT).get("quantization")
        if isinstance(settings, dict) and (method := settings.get("quant_algo")):
            raise ModelError(
                f"checkpoints quantised with {method!r} (says {_MODELOPT}) are not supported: "
                "use the model's unquantised checkpoint"
            )


def _local(name: str) -> Path | None:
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
