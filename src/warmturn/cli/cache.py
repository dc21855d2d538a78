"""`warmturn cache`, whose subcommands inspect and clean the cache folder."""

import json
import re
import time
from collections.abc import Sequence
from contextlib import suppress
from itertools import chain
from math import inf
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, NamedTuple

import typer
from platformdirs import user_cache_path

from warmturn.cli import options
from warmturn.cli.command import Command, Config
from warmturn.cli.options import option
from warmturn.cli.output import progress
from warmturn.errors import ConfigError
from warmturn.settings import format_size

if TYPE_CHECKING:
    from warmturn.store.inventory import CacheFile

app = typer.Typer(no_args_is_help=True, help="List, verify, prune or clear the disk cache.")

_Model = Annotated[
    str | None, option("Cache", "Only this model, by its id or name in `cache list`.", metavar="ID")
]
_DryRun = Annotated[bool, option("Output", "Only say what would go.", "--dry-run")]


class _Folders(NamedTuple):
    root: Path
    state: list[Path]  # one for each model and rank
    packed: list[Path]  # one for each model whose weights are in the packed cache


@app.command("list", cls=Command)
def list_(
    config: Config = None,
    cache_dir: options.CacheDir = None,
    model: _Model = None,
    as_json: options.AsJson = False,
) -> None:
    """Show what is stored for each model."""
    from warmturn.cli import listing

    folder, model_folders, packed_folders = _find_folders(cache_dir, model)
    contents = {"cache_dir": str(folder)} | listing.describe_models(model_folders, packed_folders)
    contents |= listing.describe_rest(folder, _rank_folders(folder))
    if as_json:
        print(json.dumps(contents, indent=2))
    else:
        listing.show(contents)


@app.command(cls=Command)
def verify(
    config: Config = None,
    cache_dir: options.CacheDir = None,
    model: _Model = None,
    remove: Annotated[bool, option("Cache", "Remove the damaged files.", "--remove")] = False,
) -> None:
    """Check every byte against its checksum. The exit status is 1 if any file is damaged."""
    from warmturn.store import inventory, packed

    count = 0
    size = 0
    damaged = []
    with progress("Verifying", None) as advance:
        folders = _find_folders(cache_dir, model)
        checks = [inventory.objects(folder, thorough=True) for folder in folders.state]
        checks += map(packed.verified, folders.packed)
        for file in chain.from_iterable(checks):
            count += len(file.files)
            size += file.size
            if file.damage:
                damaged.append(file)
            advance()
    for file in damaged:
        typer.echo(f"{file.path}: {file.damage}")
    typer.echo(f"Checked {count:,} files ({format_size(size)}): {len(damaged):,} damaged")
    if damaged:
        if remove:
            _remove(damaged, dry_run=False)
        raise typer.Exit(1)


@app.command(cls=Command)
def prune(
    max_size: Annotated[
        str | None, option("Limits", "Keep at most this much, such as 10GiB.", metavar="SIZE")
    ] = None,
    older_than: Annotated[
        str | None,
        option("Limits", "Drop histories with no write for this long.", metavar="DURATION"),
    ] = None,
    config: Config = None,
    cache_dir: options.CacheDir = None,
    model: _Model = None,
    dry_run: _DryRun = False,
) -> None:
    """Remove the oldest histories, each from its end, and files that cannot be used."""
    max_bytes = options.size_of("max_size", max_size)
    age = inf if older_than is None else options.seconds_of("older_than", older_than)
    from warmturn.store import inventory

    model_folders = _find_folders(cache_dir, model).state
    stored = [file for folder in model_folders for file in inventory.objects(folder)]
    abandoned = [file for folder in model_folders for file in inventory.abandoned(folder)]
    victims = inventory.to_prune(stored, inf if max_bytes is None else max_bytes, time.time() - age)
    _remove(abandoned + victims, dry_run)


@app.command(cls=Command)
def clear(
    config: Config = None,
    cache_dir: options.CacheDir = None,
    model: _Model = None,
    dry_run: _DryRun = False,
) -> None:
    """Remove all stored state and packed weights. Files that are not warmturn's stay."""
    from warmturn.store import inventory, packed
    from warmturn.store.keyed.folder import usage_file

    folder, model_folders, packed_folders = _find_folders(cache_dir, model)
    files = [file for packed_folder in packed_folders for file in packed.files(packed_folder)]
    for model_folder in model_folders:
        files += inventory.objects(model_folder)
        files += inventory.abandoned(model_folder)
    if model is None:
        files += inventory.digests(folder)
    _remove(files, dry_run)
    if dry_run:
        return
    ids = {path.name for path in model_folders} | set(map(packed.model_id, packed_folders))
    for rank_folder in _rank_folders(folder):
        saved = inventory.saved_names(rank_folder)
        inventory.remove(file for file in saved if model is None or file.path.stem in ids)
        if model is None:
            with suppress(OSError):
                usage_file(rank_folder).unlink()


def _find_folders(cache_dir: Path | None, model: str | None) -> _Folders:
    """Return the cache's folder, and the folders of all models or of the one that `model` names.

    `model` is a name, which may have several ids, or the start of exactly one id.
    """
    from warmturn.cli.listing import name_of
    from warmturn.store import inventory, packed

    folder = (cache_dir or user_cache_path("warmturn")).expanduser()
    if cache_dir and not folder.is_dir():
        raise ConfigError(
            f"--cache-dir: {folder} is not a folder. Give the one that the server uses"
        )
    model_folders = [path for rank in _rank_folders(folder) for path in inventory.models(rank)]
    packed_folders = packed.models(folder)
    if model is None:
        return _Folders(folder, model_folders, packed_folders)
    ids = {path: path.name for path in model_folders}
    ids |= {path: packed.model_id(path) for path in packed_folders}
    chosen = {ids[path] for path in ids if (known := name_of(path)) and known.name == model}
    if not chosen:
        chosen = {model_id for model_id in ids.values() if model_id.startswith(model.lower())}
        if not model or len(chosen) != 1:
            raise ConfigError(
                f"{model!r} is not the id or the name of one model: see `warmturn cache list`"
            )
    return _Folders(
        folder,
        [path for path in model_folders if ids[path] in chosen],
        [path for path in packed_folders if ids[path] in chosen],
    )


def _rank_folders(folder: Path) -> list[Path]:
    """Return the folder of each rank. Rank 0 uses `folder`, and the plug-ins add one for others."""
    ranks = (path for path in folder.glob("rank-*") if re.fullmatch(r"rank-\d+", path.name))
    return [folder, *sorted(path for path in ranks if path.is_dir())]


def _remove(files: Sequence["CacheFile"], dry_run: bool) -> None:
    from warmturn.store import inventory

    if not dry_run:
        inventory.remove(files)
    size = format_size(sum(file.size for file in files))
    verb = "Would remove" if dry_run else "Removed"
    count = sum(len(stored.files) for stored in files)
    typer.echo(f"{verb} {count:,} files ({size})")
