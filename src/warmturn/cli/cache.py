"""`warmturn cache`, whose subcommands inspect and clean the cache folder."""

import json
import re
import time
from collections.abc import Sequence
from contextlib import suppress
from datetime import datetime
from itertools import chain
from math import inf
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple

import typer
from platformdirs import user_cache_path

from warmturn.cli import options
from warmturn.cli.options import option
from warmturn.cli.output import plain_console, progress, table
from warmturn.errors import ConfigError
from warmturn.settings import format_size, parse_size

if TYPE_CHECKING:
    from warmturn.store.inventory import CacheFile

app = typer.Typer(no_args_is_help=True, help="List, verify, prune or clear the disk cache.")

# The title of each class of state in the table.
_STATE_CLASSES = {"full": "Full KV", "window": "Window", "recurrent": "Recurrent"}
_TENANT_PREFIX = 16  # the first bytes of a stored object's root key, which identify its tenant
_SHORT_ID = 8  # the characters of a model's id that the table shows
_Model = Annotated[
    str | None, option("Cache", "Only this model, by its id in `cache list`.", metavar="ID")
]
_DryRun = Annotated[bool, option("Output", "Only say what would go.", "--dry-run")]


class _Folders(NamedTuple):
    root: Path
    state: list[Path]  # one for each model and rank
    packed: list[Path]  # one for each model whose weights are in the packed cache


@app.command("list")
def list_(
    cache_dir: options.CacheDir = None, model: _Model = None, as_json: options.AsJson = False
) -> None:
    """Show what is stored for each model."""
    from warmturn.store import inventory

    folder, model_folders, packed_folders = _find_folders(cache_dir, model)
    # A model has a folder in each rank's folder, all with the same name.
    by_model: dict[str, list[CacheFile]] = {}
    for model_folder in model_folders:
        by_model.setdefault(model_folder.name, []).extend(inventory.objects(model_folder))
    rows = [_summarise(model_id, files) for model_id, files in by_model.items() if files]
    size = sum(row["bytes"] for row in rows)
    packed_rows = [row for row in map(_summarise_packed, packed_folders) if row["files"]]
    if as_json:
        listing = {"cache_dir": str(folder), "bytes": size, "models": rows, "packed": packed_rows}
        print(json.dumps(listing, indent=2))
        return
    typer.echo(f"{folder}: {format_size(size)} in {sum(row['files'] for row in rows):,} files")
    if rows:
        header = ("Model", "Tenants", "Tokens", *_STATE_CLASSES.values(), "Last written")
        plain_console().print(table(header, map(_table_row, rows)))
    if damaged := sum(row["damaged"] for row in rows):
        typer.echo(f"Damaged headers: {damaged:,}. See `warmturn cache verify`.")
    if packed_rows:
        typer.echo(f"Packed weights: {format_size(sum(row['bytes'] for row in packed_rows))}")
        plain_console().print(table(("Model", "Size", "Last used"), map(_packed_row, packed_rows)))


@app.command()
def verify(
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
            count += 1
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


@app.command()
def prune(
    max_size: Annotated[
        str | None, option("Limits", "Keep at most this much, such as 10GiB.", metavar="SIZE")
    ] = None,
    older_than: Annotated[
        str | None,
        option("Limits", "Drop histories with no write for this long.", metavar="DURATION"),
    ] = None,
    cache_dir: options.CacheDir = None,
    model: _Model = None,
    dry_run: _DryRun = False,
) -> None:
    """Remove the oldest histories, each from its end, and files that cannot be used."""
    max_bytes = inf if max_size is None else parse_size(max_size)
    cutoff = -inf if older_than is None else time.time() - options.parse_duration(older_than)
    from warmturn.store import inventory

    model_folders = _find_folders(cache_dir, model).state
    stored = [file for folder in model_folders for file in inventory.objects(folder)]
    abandoned = [file for folder in model_folders for file in inventory.abandoned(folder)]
    _remove(abandoned + inventory.to_prune(stored, max_bytes, cutoff), dry_run)


@app.command()
def clear(
    cache_dir: options.CacheDir = None, model: _Model = None, dry_run: _DryRun = False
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
    if model is None and not dry_run:
        for rank_folder in _rank_folders(folder):
            with suppress(OSError):
                usage_file(rank_folder).unlink()


def _find_folders(cache_dir: Path | None, model: str | None) -> _Folders:
    """Return the cache's folder, and the folders of all models or of the one that `model` names.

    `model` may be the start of an id, as long as only one model has it.
    """
    from warmturn.store import inventory, packed

    folder = (cache_dir or user_cache_path("warmturn")).expanduser()
    if cache_dir and not folder.is_dir():
        raise ConfigError(f"{folder} is not a folder")
    model_folders = [path for rank in _rank_folders(folder) for path in inventory.models(rank)]
    packed_folders = packed.models(folder)
    if model is not None:
        prefix = model.lower()
        model_folders = [path for path in model_folders if path.name.startswith(prefix)]
        packed_folders = [path for path in packed_folders if path.name.startswith(prefix)]
        ids = {path.name for path in model_folders} | set(map(packed.model_id, packed_folders))
        if not prefix or len(ids) != 1:
            raise ConfigError(f"{model!r} is not the id of one model in `warmturn cache list`")
    return _Folders(folder, model_folders, packed_folders)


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
    typer.echo(f"{verb} {len(files):,} files ({size})")


def _summarise(model_id: str, files: Sequence["CacheFile"]) -> dict[str, Any]:
    """Return one model's entry in the JSON of `cache list`."""
    # A file has no record if its header is damaged.
    readable = [(file.record, file.size) for file in files if file.record]
    bytes_by_class = {}
    for kind in _STATE_CLASSES:
        bytes_by_class[kind] = sum(size for record, size in readable if record.kind == kind)
    return {
        "id": model_id,
        "files": len(files),
        "damaged": len(files) - len(readable),
        "tenants": len({record.root[:_TENANT_PREFIX] for record, _ in readable}),
        "tokens": sum(len(record.tokens) for record, _ in readable),
        "bytes": sum(file.size for file in files),
        "bytes_by_class": bytes_by_class,
        "last_written": _iso_time(max(file.written for file in files)),
    }


def _summarise_packed(folder: Path) -> dict[str, Any]:
    from warmturn.store import packed

    files = packed.files(folder)
    return {
        "id": packed.model_id(folder),
        "files": len(files),
        "bytes": sum(file.size for file in files),
        "last_used": _iso_time(packed.last_used(folder)),
    }


def _table_row(entry: dict[str, Any]) -> list[str]:
    sizes = map(format_size, entry["bytes_by_class"].values())
    written = _to_the_minute(entry["last_written"])
    return [entry["id"][:_SHORT_ID], str(entry["tenants"]), f"{entry['tokens']:,}", *sizes, written]


def _packed_row(entry: dict[str, Any]) -> list[str]:
    used = _to_the_minute(entry["last_used"])
    return [entry["id"][:_SHORT_ID], format_size(entry["bytes"]), used]


def _iso_time(unix_time: float) -> str:
    return datetime.fromtimestamp(unix_time).astimezone().isoformat(timespec="seconds")


def _to_the_minute(iso_time: str) -> str:
    return iso_time[: len("YYYY-MM-DDThh:mm")].replace("T", " ")
