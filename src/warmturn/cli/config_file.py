"""Reads a command's flags from a TOML file. No message quotes a value, which may be a key."""

import tomllib
from difflib import get_close_matches
from pathlib import Path
from typing import Any, NamedTuple

from warmturn.cli.flags import Flags, is_switch
from warmturn.errors import ConfigError

_MAX_BYTES = 2**20

Table = dict[str, Any]


class Entry(NamedTuple):
    """One flag's value, as the command line would give it."""

    value: str | bool | list[str]
    place: str  # the file and the key, for messages


def read_config(path: Path, context: Any) -> dict[str, Entry]:
    """Return the entries that the file has for the context's command, by parameter name.

    They are the keys at its top, and those in the command's own table, which win.
    """
    flags = Flags(context)
    names = command_names(context)
    document = _parse(path)
    top = _without_tables(path, document, context.find_root().command, "")
    if names[0] == "cache":
        top = _for_cache_command(top, document.get("serve", {}), flags)
    entries = _entries(path, top, "", flags)
    table = document
    for name in names:
        table = table.get(name, {})
    return entries | _entries(path, table, ".".join(names) + ".", flags)


def command_names(context: Any) -> list[str]:
    """Return the words that name a command, such as `cache` and `list`."""
    return [*command_names(context.parent), context.info_name] if context.parent else []


def _parse(path: Path) -> Table:
    try:
        with path.expanduser().open("rb") as file:
            data = file.read(_MAX_BYTES + 1)
    except (OSError, RuntimeError) as error:
        reason = error.strerror if isinstance(error, OSError) else error
        raise ConfigError(f"cannot read the config file {path}: {reason}. Check --config") from None
    if len(data) > _MAX_BYTES:
        raise ConfigError(f"{path} is larger than a config file's limit of 1 MiB: check --config")
    try:
        # A float stays as it was written, since a name such as 3.10 is not 3.1.
        return tomllib.loads(data.decode("utf-8-sig"), parse_float=str)
    except UnicodeDecodeError:
        raise ConfigError(f"{path} is not UTF-8 text: save it as UTF-8") from None
    except (ValueError, RecursionError) as error:
        raise ConfigError(
            f"{path} is not valid TOML: {error}. Write one flag on each line, with text in "
            'quotes, as in device-cache = "4GiB"'
        ) from None


def _without_tables(path: Path, table: Table, group: Any, prefix: str) -> Table:
    """Return a table's plain keys. Raise unless each table in it is named after a command."""
    plain = {}
    for key, value in table.items():
        command = group.commands.get(key)
        if command is None and not isinstance(value, dict):
            plain[key] = value
        elif command is None:
            nearest = get_close_matches(key, group.commands, n=1, cutoff=0)[0]
            raise ConfigError(
                f"{path}: [{prefix}{key}] names no command: put its keys at the top of the file, "
                f"or in a command's table, such as [{prefix}{nearest}]"
            )
        elif not isinstance(value, dict):
            raise ConfigError(f"{path}: {prefix}{key} is a command: write [{prefix}{key}]")
        elif hasattr(command, "commands") and _without_tables(path, value, command, f"{key}."):
            raise ConfigError(
                f"{path}: [{key}] cannot have keys: put them at the top of the file, or in a "
                f"command's table, such as [{key}.{next(iter(command.commands))}]"
            )
    return plain


def _for_cache_command(top: Table, serve: Table, flags: Flags) -> Table:
    """A `cache` command can be given a server's file, from which it takes only the folder."""
    own = {key: value for key, value in top.items() if not flags.servers_with(_flag(key))}
    folder = {key: value for key, value in (top | serve).items() if _flag(key) == "--cache-dir"}
    return own | dict(list(folder.items())[-1:])


def _entries(path: Path, table: Table, prefix: str, flags: Flags) -> dict[str, Entry]:
    entries: dict[str, Entry] = {}
    for key, value in table.items():
        place = f"{path}: {prefix}{key}"
        alias = flags.find(_flag(key))
        if alias is None:
            raise ConfigError(f"{place} {_explain_unknown(_flag(key), flags)}")
        parameter = flags.parameters[alias.flag]
        if parameter.name == "config":
            raise ConfigError(f"{place} cannot name another file: copy that file's keys here")
        if parameter.name in entries:
            raise ConfigError(f"{place} sets {alias.flag} a second time: keep one of the two")
        if is_switch(parameter):
            if not isinstance(value, bool):
                raise ConfigError(f"{place} must be true or false, without quotes")
            is_negated = alias.flag in parameter.secondary_opts
            entries[parameter.name] = Entry(value != is_negated, place)
        elif parameter.multiple:
            items = value if isinstance(value, list) else [value]
            entries[parameter.name] = Entry([_text(item, place) for item in items], place)
        else:
            entries[parameter.name] = Entry(alias.convert(_text(value, place)), place)
    return entries


def _flag(key: str) -> str:
    return "--" + key.replace("_", "-")


def _text(value: Any, place: str) -> str:
    if isinstance(value, bool) or not isinstance(value, str | int):
        raise ConfigError(f"{place} must be one number, or one text in quotes")
    if value == "":
        raise ConfigError(f"{place} is empty: give it a value, or remove the line")
    if "\0" in str(value):
        raise ConfigError(f"{place} has a NUL character: remove it")
    return str(value)


def _explain_unknown(flag: str, flags: Flags) -> str:
    problem = f"is not a flag of `{flags.command}`"
    if owners := flags.servers_with(flag):
        return f"{problem}: move it to a table [{owners[0]}]"
    if advice := flags.advice(flag):
        return f"{problem}: {advice}"
    if nearest := flags.nearest(flag):
        return f"{problem}: did you mean {nearest}?"
    return f"{problem}: its --help lists them"
