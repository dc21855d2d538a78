"""What `warmturn cache list` shows: a description of a cache folder, as JSON and as text."""

import os
from collections.abc import Sequence
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import Any

import typer

from warmturn.cli.output import plain_console, table
from warmturn.settings import format_size
from warmturn.store import format, inventory, names, packed
from warmturn.store.inventory import CacheFile

Json = dict[str, Any]

# The title of each class of state in the table.
_STATE_CLASSES = {"full": "Full KV", "window": "Window", "recurrent": "Recurrent"}
_TENANT_PREFIX = 16  # the first bytes of a stored object's root key, which identify its tenant
_SHORT_ID = 8  # the characters of a model's id that the table shows
# warmturn's folders that belong to no one model.
_SHARED_FOLDERS = {
    "digests": "hashes of weight files, which shorten a start",
    "tokenizers": "GGUF models' tokenizers, which a fleet's front end reads",
}
_FOREIGN_SHOWN = 10


def name_of(model_folder: Path) -> names.ModelName | None:
    """Return the name of the model whose state or packed weights are in this folder."""
    return names.load(model_folder.parents[1], model_folder.name)


def describe_models(state: Sequence[Path], packed_folders: Sequence[Path]) -> Json:
    # A model has a folder in each rank's folder, all with the same name.
    by_model: dict[str, list[Path]] = {}
    for folder in state:
        by_model.setdefault(folder.name, []).append(folder)
    rows = []
    for model_id, folders in by_model.items():
        if files := [file for folder in folders for file in inventory.objects(folder)]:
            rows.append(_identity(model_id, folders) | _summarise(files))
    return {
        "bytes": sum(row["bytes"] for row in rows),
        "raw_bytes": sum(row["raw_bytes"] for row in rows),
        "models": rows,
        "packed": [row for row in map(_summarise_packed, packed_folders) if row["files"]],
    }


def describe_rest(root: Path, rank_folders: Sequence[Path]) -> Json:
    """Describe what the folder holds besides its models. What is not warmturn's is only named."""
    other = []
    for name, purpose in _SHARED_FOLDERS.items():
        if sizes := _file_sizes(root / name):
            other.append(
                {"name": name, "purpose": purpose, "files": len(sizes), "bytes": sum(sizes)}
            )
    own = {format.ROOT, packed.ROOT, names.ROOT, *_SHARED_FOLDERS}
    entries = sorted(path for path in root.glob("*") if path not in rank_folders)
    return {"other": other, "unknown": [path.name for path in entries if path.name not in own]}


def show(listing: Json) -> None:
    rows, packed_rows = listing["models"], listing["packed"]
    files = sum(row["files"] for row in rows)
    total = f"{listing['cache_dir']}: {format_size(listing['bytes'])} in {files:,} files"
    if listing["raw_bytes"] != listing["bytes"]:
        total += f", packed from {format_size(listing['raw_bytes'])}"
    typer.echo(total)
    # A name is too long for the tables, so each gets a line.
    for row in {row["id"]: row for row in packed_rows + rows}.values():
        typer.echo(f"  {row['id'][:_SHORT_ID]}  {_title(row)}")
    if rows:
        header = ("Model", "Tenants", "Tokens", *_STATE_CLASSES.values(), "If raw", "Last written")
        plain_console().print("", table(header, map(_table_row, rows)))
    if damaged := sum(row["damaged"] for row in rows):
        typer.echo(f"Damaged headers: {damaged:,}. See `warmturn cache verify`.")
    if packed_rows:
        typer.echo(f"\nPacked weights: {format_size(sum(row['bytes'] for row in packed_rows))}")
        plain_console().print(table(("Model", "Size", "Last used"), map(_packed_row, packed_rows)))
    if listing["other"] or listing["unknown"]:
        typer.echo("\nAlso in the folder:")
    for entry in listing["other"]:
        typer.echo(f"  {entry['name']}/  {format_size(entry['bytes'])}, {entry['purpose']}")
    if unknown := listing["unknown"]:
        shown = ", ".join(map(_printable, unknown[:_FOREIGN_SHOWN]))
        more = f" and {len(unknown) - _FOREIGN_SHOWN:,} more" if unknown[_FOREIGN_SHOWN:] else ""
        typer.echo(f"  {shown}{more}, which warmturn does not know and leaves alone")


def _identity(model_id: str, folders: Sequence[Path]) -> Json:
    known = next(filter(None, map(name_of, folders)), None)
    if known is None:
        return {"id": model_id, "name": None, "variant": None}
    return {"id": model_id, "name": known.name, "variant": known.variant}


def _summarise(files: Sequence[CacheFile]) -> Json:
    # A file has no record if its header is damaged.
    readable = [(file.record, file.size) for file in files if file.record]
    bytes_by_class = {}
    for kind in _STATE_CLASSES:
        bytes_by_class[kind] = sum(size for record, size in readable if record.kind == kind)
    return {
        "files": sum(len(stored.files) for stored in files),
        "damaged": len(files) - len(readable),
        "tenants": len({record.root[:_TENANT_PREFIX] for record, _ in readable}),
        "tokens": sum(len(record.tokens) for record, _ in readable),
        "bytes": sum(file.size for file in files),
        "bytes_by_class": bytes_by_class,
        "raw_bytes": sum(file.raw_size for file in files),
        "last_written": _iso_time(max(file.written for file in files)),
    }


def _summarise_packed(folder: Path) -> Json:
    files = packed.files(folder)
    return _identity(packed.model_id(folder), [folder]) | {
        "files": len(files),
        "bytes": sum(file.size for file in files),
        "last_used": _iso_time(packed.last_used(folder)),
    }


def _file_sizes(folder: Path) -> list[int]:
    sizes = []
    for parent, _, file_names in os.walk(folder):
        for name in file_names:
            with suppress(OSError):
                sizes.append(Path(parent, name).lstat().st_size)
    return sizes


def _title(row: Json) -> str:
    if row["name"] is None:
        return "(its name will show once it has been served again)"
    return _printable(f"{row['name']} ({row['variant']})")


def _printable(text: str) -> str:
    """Escape what would break a line, or control the terminal."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def _table_row(entry: Json) -> list[str]:
    sizes = map(format_size, [*entry["bytes_by_class"].values(), entry["raw_bytes"]])
    written = _to_the_minute(entry["last_written"])
    return [entry["id"][:_SHORT_ID], str(entry["tenants"]), f"{entry['tokens']:,}", *sizes, written]


def _packed_row(entry: Json) -> list[str]:
    used = _to_the_minute(entry["last_used"])
    return [entry["id"][:_SHORT_ID], format_size(entry["bytes"]), used]


def _iso_time(unix_time: float) -> str:
    return datetime.fromtimestamp(unix_time).astimezone().isoformat(timespec="seconds")


def _to_the_minute(iso_time: str) -> str:
    return iso_time[: len("YYYY-MM-DDThh:mm")].replace("T", " ")
