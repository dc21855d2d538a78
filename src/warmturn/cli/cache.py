"""`warmturn cache`"""

import json
import re
import time
from collections.abc import Sequence
from contextlib import suppress
from datetime import datetime
from math import inf
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from platformdirs import user_cache_path

from warmturn.cli import options
from warmturn.cli.options import option
from warmturn.cli.output import plain_console, progress, table
from warmturn.errors import ConfigError
from warmturn.settings import format_size, parse_size

if TYPE_CHECKING:
    from warmturn.store.inventory import Stored

app = typer.Typer(no_args_is_help=True, help="List, verify, prune or clear the disk cache.")

_KINDS = {"full": "Full KV", "window": "Window", "recurrent": "Recurrent"}
_Model = Annotated[
    str | None, option("Cache", "Only this model, by its id in `cache list`.", metavar="ID")
]
_DryRun = Annotated[bool, option("Output", "Only say what would go.", "--dry-run")]


@app.command("list")
def list_(
    cache_dir: options.CacheDir = None, model: _Model = None, as_json: options.AsJson = False
) -> None:
    """Show what is stored for each model."""
    from warmturn.store import inventory

    folder, models = _open(cache_dir, model)
    stored: dict[str, list[Stored]] = {}
    for one in models:
        stored.setdefault(one.name, []).extend(inventory.objects(one))
    rows = [_describe(name, files) for name, files in stored.items() if files]
    size = sum(row["bytes"] for row in rows)
    if as_json:
        print(json.dumps({"cache_dir": str(folder), "bytes": size, "models": rows}, indent=2))
        return
    typer.echo(f"{folder}: {format_size(size)} in {sum(row['files'] for row in rows):,} files")
    if rows:
        head = ("Model", "Tenants", "Tokens", *_KINDS.values(), "Last written")
        plain_console().print(table(head, map(_cells, rows)))
    if damaged := sum(row["damaged"] for row in rows):
        typer.echo(f"Damaged headers: {damaged:,}. See `warmturn cache verify`.")


@app.command()
def verify(
    cache_dir: options.CacheDir = None,
    model: _Model = None,
    remove: Annotated[bool, option("Cache", "Remove the damaged files.", "--remove")] = False,
) -> None:
    """Check every byte against its checksum. The exit status is 1 if any file is damaged."""
    from warmturn.store import inventory

    count, size, damaged = 0, 0, []
    with progress("Verifying", None) as advance:
        for folder in _open(cache_dir, model)[1]:
            for file in inventory.objects(folder, thorough=True):
                count, size = count + 1, size + file.size
                damaged += [file] if file.damage else []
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
    size = inf if max_size is None else parse_size(max_size)
    before = -inf if older_than is None else time.time() - options.parse_duration(older_than)
    from warmturn.store import inventory

    models = _open(cache_dir, model)[1]
    stored = [file for one in models for file in inventory.objects(one)]
    partial = [file for one in models for file in inventory.abandoned(one)]
    _remove(partial + inventory.to_prune(stored, size, before), dry_run)


@app.command()
def clear(
    cache_dir: options.CacheDir = None, model: _Model = None, dry_run: _DryRun = False
) -> None:
    """Remove all stored state. Files that are not warmturn's stay."""
    from warmturn.store import inventory
    from warmturn.store.keyed.folder import usage_file

    folder, models = _open(cache_dir, model)
    files = [f for one in models for f in (*inventory.objects(one), *inventory.abandoned(one))]
    _remove(files + (inventory.digests(folder) if model is None else []), dry_run)
    if model is None and not dry_run:
        for one in _with_ranks(folder):
            with suppress(OSError):
                usage_file(one).unlink()


def _open(cache_dir: Path | None, model: str | None) -> tuple[Path, list[Path]]:
    from warmturn.store import inventory

    folder = (cache_dir or user_cache_path("warmturn")).expanduser()
    if cache_dir and not folder.is_dir():
        raise ConfigError(f"{folder} is not a folder")
    models = [each for one in _with_ranks(folder) for each in inventory.models(one)]
    if model is not None:
        models = [one for one in models if model and one.name.startswith(model.lower())]
        if len({one.name for one in models}) != 1:
            raise ConfigError(f"{model!r} is not the id of one model in `warmturn cache list`")
    return folder, models


def _with_ranks(folder: Path) -> list[Path]:
    """The plug-ins give each rank after the first a folder of its own."""
    ranks = (path for path in folder.glob("rank-*") if re.fullmatch(r"rank-\d+", path.name))
    return [folder, *sorted(path for path in ranks if path.is_dir())]


def _remove(files: Sequence["Stored"], dry_run: bool) -> None:
    from warmturn.store import inventory

    if not dry_run:
        inventory.remove(files)
    size = format_size(sum(file.size for file in files))
    typer.echo(f"{'Would remove' if dry_run else 'Removed'} {len(files):,} files ({size})")


def _describe(model: str, files: Sequence["Stored"]) -> dict[str, Any]:
    whole = [(file.record, file.size) for file in files if file.record]
    latest = datetime.fromtimestamp(max(file.written for file in files)).astimezone()
    return {
        "id": model,
        "files": len(files),
        "damaged": len(files) - len(whole),
        "tenants": len({record.root[:16] for record, _ in whole}),
        "tokens": sum(len(record.tokens) for record, _ in whole),
        "bytes": sum(file.size for file in files),
        "bytes_by_class": {k: sum(size for r, size in whole if r.kind == k) for k in _KINDS},
        "last_written": latest.isoformat(timespec="seconds"),
    }


def _cells(row: dict[str, Any]) -> list[str]:
    sizes = map(format_size, row["bytes_by_class"].values())
    when = row["last_written"][:16].replace("T", " ")
    return [row["id"][:8], str(row["tenants"]), f"{row['tokens']:,}", *sizes, when]
