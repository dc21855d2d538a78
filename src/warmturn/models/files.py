"""Finds a checkpoint's files, on this machine or on the Hugging Face hub."""

import glob
import re
from collections.abc import Callable
from pathlib import Path

import torch

from warmturn.errors import ConfigError, ModelError
from warmturn.models import gguf, prequantized
from warmturn.models.checkpoint import shards
from warmturn.models.checkpoint.hub import Repo
from warmturn.models.config import Config, meta_model, read_config
from warmturn.models.footprint import Footprint, footprint_of, footprint_of_files
from warmturn.models.formats import CONFIG, open_checkpoint
from warmturn.models.gguf.header import read_streamed_header
from warmturn.models.gguf.preview import preview_gguf
from warmturn.models.gguf.projectors import choose_projector, is_supported
from warmturn.models.gguf.tags import models_among, tag_of

# Raises if a model of this size cannot be served.
Admit = Callable[[Footprint], None]

_DEFAULT_TAG = "Q4_K_M"
# Most weights of a file with such a tag load as floats, so its size says little of what it takes.
_WIDENED_TAG = re.compile(r"(ud-)?(iq[123]|tq)")
_SMALL_FILES = [
    CONFIG,
    *prequantized.SCHEME_FILES,
    shards.INDEX,
    "added_tokens.json",
    "additional_chat_templates/*.jinja",
    "chat_template.jinja",
    "chat_template.json",
    "generation_config.json",
    "merges.txt",
    "preprocessor_config.json",
    "processor_config.json",
    "special_tokens_map.json",
    "tiktoken.model",
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
    "vocab.json",
]
_VOCABULARY_FILES = ("tiktoken.model", "tokenizer.json", "tokenizer.model", "vocab.json")


def find_model(
    name: str,
    revision: str | None = None,
    *,
    dtype: str = "auto",
    admit: Admit | None = None,
    with_projector: bool = False,
) -> Path:
    """Return a model's folder or its first GGUF file, downloading it if `name` is a hub id.

    Before any weights are downloaded, `admit` is given their footprint when run in `dtype`.
    `with_projector` also downloads a GGUF model's projector, if its repository has one.
    """
    if path := _local_path(name, revision):
        path = _find_local(path)
    else:
        repo, tag = _open_repo(name, revision)
        if _wants_gguf(repo, tag):
            path = _download_gguf(repo, tag, admit)
            if with_projector:
                _download_projector(repo, tag)
        else:
            path = _download_safetensors(repo, dtype, admit)
    first_file, *_ = open_checkpoint(path).files()  # raises if any is missing
    return path if path.is_dir() else first_file


def find_tokenizer(name: str, revision: str | None = None) -> Path | None:
    """Return the folder or GGUF file with a model's tokenizer, or None if it has only a config.

    `name` is as for `find_config`. No weights are downloaded, unless they are in that GGUF file.
    """
    if path := _local_path(name, revision):
        if path.suffix == ".json" and path.is_file():
            if path.name != CONFIG:
                return None  # a tokenizer beside it may be any model's
            path = path.parent
        if not _has_tokenizer(path):
            path = _find_local(path)
    else:
        repo, tag = _open_repo(name, revision)
        if _wants_gguf(repo, tag):
            return _download_gguf(repo, tag, None)
        path = repo.download(_SMALL_FILES)
    return path if path.is_file() or _has_tokenizer(path) else None


def tokenizer_needs_weights(name: str) -> bool:
    """Return whether `find_tokenizer` would have to download a GGUF model, weights and all."""
    if _local_path(name, None):
        return False
    repo, tag = _open_repo(name, None)
    return _wants_gguf(repo, tag) and repo.bytes_to_fetch(_gguf_files(repo, tag)) > 0


def _has_tokenizer(folder: Path) -> bool:
    return any((folder / name).is_file() for name in _VOCABULARY_FILES)


def find_config(name: str, revision: str | None = None) -> Config:
    """Return a model's config. `name` is as for `find_model`, or is the path of a config.json."""
    config = _find_config(name, revision, may_download_weights=True)
    assert config is not None
    return config


def peek_config(name: str, revision: str | None = None) -> Config | None:
    """Return what `find_config` would, or None if a GGUF model would have to be downloaded."""
    return _find_config(name, revision, may_download_weights=False)


def find_config_file(name: str, revision: str | None = None) -> Path:
    """Return the JSON or GGUF file that has a model's config, whatever its family."""
    path = _find_config_file(name, revision, may_download_weights=True)
    assert path is not None
    return path


def peek_config_file(name: str) -> Path | None:
    """Return what `find_config_file` would, or None if a GGUF model would have to be downloaded."""
    return _find_config_file(name, None, may_download_weights=False)


def find_plain_checkpoint(name: str) -> Path:
    """Return a folder with a config and safetensors of any kind, downloading it if need be."""
    if path := _local_path(name, None):
        return _find_local(path)
    repo, _ = _open_repo(name, None)
    small_files = [CONFIG, shards.INDEX]
    files = _safetensors_files(repo, repo.download(small_files))
    repo.require_disk(repo.bytes_to_fetch(files))
    return repo.download([*small_files, *files])


def _find_config(name: str, revision: str | None, may_download_weights: bool) -> Config | None:
    path = _find_config_file(name, revision, may_download_weights)
    if path is None:
        return None
    return read_config(path) if path.suffix == ".json" else open_checkpoint(path).config


def _find_config_file(name: str, revision: str | None, may_download_weights: bool) -> Path | None:
    if path := _local_path(name, revision):
        if path.suffix == ".json" and path.is_file():
            return path
        path = _find_local(path)
        return path / CONFIG if path.is_dir() else path
    repo, tag = _open_repo(name, revision)
    if not _wants_gguf(repo, tag):
        for file in repo.sizes.keys() & prequantized.SCHEME_FILES:  # they say how it is quantised
            repo.download_file(file)
        return repo.download_file(CONFIG)
    if not may_download_weights and repo.bytes_to_fetch(_gguf_files(repo, tag)):
        return None
    return _download_gguf(repo, tag, None)


def _local_path(name: str, revision: str | None) -> Path | None:
    """Return the path that `PATH` or `FOLDER:TAG` stands for, or None if nothing is there."""
    try:
        given = Path(name).expanduser()
        path = given if name and given.exists() else _tagged_file(name)
    except (OSError, RuntimeError) as error:
        raise ModelError(f"cannot read {name}: {error}. Check the path") from error
    if path and revision is not None:
        raise ConfigError(
            f"a revision is for a model on the hub, and {name} is on this machine: leave it out"
        )
    return path


def _tagged_file(name: str) -> Path | None:
    """Return the first file of `FOLDER:TAG`, or None if no such folder has GGUF models."""
    folder_name, _, tag = name.rpartition(":")
    folder = Path(folder_name).expanduser()
    if not (folder_name and folder.is_dir()):
        return None
    files = [file.relative_to(folder).as_posix() for file in folder.rglob("*") if file.is_file()]
    if not models_among(files):
        return None
    return folder / _choose_gguf(f"the folder {folder}", files, tag)[0]


def _choose_gguf(place: str, files: list[str], tag: str) -> list[str]:
    """`place` names the folder or the repository in an error."""
    try:
        return gguf.choose_gguf(files, tag)
    except ModelError as error:
        raise ModelError(f"{place}: {error}") from error


def _find_local(path: Path) -> Path:
    """Return the folder or the GGUF file that a user's path stands for."""
    if path.name == CONFIG and path.is_file():
        return path.parent
    if not path.is_dir():
        if path.suffix in (".json", ".safetensors"):
            raise ModelError(f"{path} is a file: give its folder, or a GGUF file")
        if not path.is_file():
            raise ModelError(f"{path} is neither a folder nor a regular file: check the path")
        return path
    models = models_among(file.name for file in path.glob("*") if file.is_file())
    if models and not shards.has_safetensors(path):
        first_files = [files[0] for files in models.values()]
        if len(models) > 1:
            raise ModelError(f"{path} has several models, so give one: {', '.join(first_files)}")
        return path / first_files[0]
    if not (path / CONFIG).is_file():
        raise ModelError(f"{path} has no {CONFIG}, and no GGUF file: give the folder that has one")
    return path


def _open_repo(name: str, revision: str | None) -> tuple[Repo, str | None]:
    """Return the repository and the tag of `REPO` or `REPO:TAG`."""
    if "://" in name:
        raise ModelError("a model cannot be a URL: give its id on the hub, as in OWNER/REPO")
    repo_name, colon, tag = name.partition(":")
    could_be_id = repo_name.count("/") == 1 and not Path(repo_name).parent.is_dir()
    if name.lower().endswith(".gguf") and not could_be_id:
        raise ModelError(f"there is no file {name}: check the path, or give OWNER/REPO:TAG")
    return Repo(repo_name, revision), tag if colon else None


def _wants_gguf(repo: Repo, tag: str | None) -> bool:
    has_safetensors = shards.SINGLE in repo.sizes or shards.INDEX in repo.sizes
    return tag is not None or (not has_safetensors and bool(models_among(repo.sizes)))


def _download_safetensors(repo: Repo, dtype: str, admit: Admit | None) -> Path:
    if CONFIG not in repo.sizes:
        raise ModelError(
            f"{repo.listed} has no {CONFIG}, and no GGUF file: choose a repository with "
            "safetensors or GGUF weights"
        )
    # The small files come first, since they say which weights to fetch, if any.
    read_config(repo.download_file(CONFIG))
    folder = repo.download(_SMALL_FILES)
    checkpoint = open_checkpoint(folder)
    files = _safetensors_files(repo, folder)
    if size := repo.bytes_to_fetch(files):
        if admit and checkpoint.is_quantised:
            admit(footprint_of_files(repo.name, repo.size_of(files)))
        elif admit:
            config = checkpoint.config
            hf_model = meta_model(config, getattr(torch, config.dtype(dtype)))
            hf_model.tie_weights()
            admit(footprint_of(repo.name, hf_model))
        repo.require_disk(size)
    return repo.download([*_SMALL_FILES, *files])


def _safetensors_files(repo: Repo, folder: Path) -> list[str]:
    """`folder` must have the repository's index, if there is one."""
    if shards.SINGLE not in repo.sizes and shards.INDEX in repo.sizes:
        return shards.shard_names(folder)
    return [shards.SINGLE]


def _gguf_files(repo: Repo, tag: str | None) -> list[str]:
    return _choose_gguf(repo.listed, list(repo.sizes), _DEFAULT_TAG if tag is None else tag)


def _download_gguf(repo: Repo, tag: str | None, admit: Admit | None) -> Path:
    files = _gguf_files(repo, tag)
    if size := repo.bytes_to_fetch(files):
        floats = preview_gguf(files, repo.streaming)
        if admit:
            name = f"{repo.name}:{tag or _DEFAULT_TAG}"
            narrow_bytes = 0 if floats.are_all else repo.size_of(files) - floats.stored_bytes
            admit(footprint_of_files(name, narrow_bytes, floats.weights, _sizes_by_tag(repo)))
        repo.require_disk(size)
    return repo.download([glob.escape(file) for file in files]) / files[0]


def _download_projector(repo: Repo, tag: str | None) -> None:
    file = choose_projector(repo.sizes, _gguf_files(repo, tag)[0])
    if file is None:
        return
    if size := repo.bytes_to_fetch([file]):
        with repo.streaming(file) as stream:
            metadata, _ = read_streamed_header(Path(file), stream)
        if not is_supported(metadata):
            return
        repo.require_disk(size)
    repo.download([glob.escape(file)])


def _sizes_by_tag(repo: Repo) -> dict[str, int]:
    """Return the size of each `REPO:TAG` that the repository has, and that stays that size."""
    sizes = {}
    for stem, files in models_among(repo.sizes).items():
        if (tag := tag_of(stem)) and not _WIDENED_TAG.match(tag):
            sizes[f"{repo.name}:{tag.upper()}"] = repo.size_of(files)
    return sizes
