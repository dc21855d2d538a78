"""The tools that Anthropic defines and the client runs, such as `bash_20250124`.

A request names only their type, since Claude is trained on them. Other models need a description
and a schema. The names of the commands and parameters are those that clients expect in a call.
"""

from collections.abc import Callable, Iterable
from typing import NamedTuple

from warmturn.api.options import Fields
from warmturn.server.dialects.base import Json


class ToolSettings(Fields):
    """The fields that some of these tools have in `tools`."""

    max_characters: int | None = None
    display_width_px: int | None = None
    display_height_px: int | None = None
    enable_zoom: bool = False
    max_wait_seconds: int | None = None


class ClientTool(NamedTuple):
    description: str
    schema: Json


def client_tool(tool_type: str, settings: ToolSettings) -> ClientTool | None:
    """Describe the tool of this type, or return None if it is not one that the client runs.

    A type ends in its version's date. A version that is newer than all these is read as the newest.
    """
    family, _, version = tool_type.rpartition("_")
    describe = _FAMILIES.get(family)
    if describe is None or not version.isdigit():
        return None
    return describe(version, settings)


def _bash(version: str, settings: ToolSettings) -> ClientTool:
    description = (
        "Run a command in a bash shell. The shell stays open between calls, so its directory and "
        "its variables last. It cannot answer prompts, so do not run interactive programs."
    )
    schema = _object(
        [],
        command=_field("string", "The command to run. Give this unless you restart the shell."),
        restart=_field("boolean", "Set to true to replace the shell with a new one."),
    )
    return ClientTool(description, schema)


def _text_editor(version: str, settings: ToolSettings) -> ClientTool:
    commands = dict(_FILE_COMMANDS)
    parameters = dict(_FILE_PARAMETERS)
    if version < "20250429":
        commands["undo_edit"] = "take back the last change to the file"
    if version < "20250728":
        commands["insert"] = "add new_str after line insert_line"
        parameters["new_str"] = _field("string", "For str_replace and insert: the new text.")
        del parameters["insert_text"]
    description = f"Read, create and change text files.\n{_listed(commands)}"
    if settings.max_characters is not None:
        description += f"\nview shows at most {settings.max_characters} characters of a file."
    schema = _object(["command", "path"], command=_one_of(commands), **parameters)
    return ClientTool(description, schema)


def _memory(version: str, settings: ToolSettings) -> ClientTool:
    commands = _FILE_COMMANDS | {
        "delete": "remove the file or directory",
        "rename": "move old_path to new_path",
    }
    description = (
        "Keep notes that outlast this conversation, as files under /memories. View that directory "
        "before you begin a task, and save there what you will need later. Every command but "
        f"rename needs a path.\n{_listed(commands)}"
    )
    schema = _object(
        ["command"],
        command=_one_of(commands),
        **_FILE_PARAMETERS,
        old_path=_field("string", "For rename: the path to move."),
        new_path=_field("string", "For rename: where to move it."),
    )
    return ClientTool(description, schema)


def _computer(version: str, settings: ToolSettings) -> ClientTool:
    actions = ["key", "type", "mouse_move", "left_click", "left_click_drag", "right_click"]
    actions += ["middle_click", "double_click", "screenshot", "cursor_position"]
    parameters = {
        "text": _field("string", "The text to type, or the keys to press, such as ctrl+s."),
        "coordinate": _integers("Where to move, click or drag to: [x, y], from the top left."),
    }
    if version >= "20250124":
        actions += ["triple_click", "left_mouse_down", "left_mouse_up", "scroll", "hold_key"]
        actions += ["wait"]
        parameters |= {
            "start_coordinate": _integers("For left_click_drag: the [x, y] to drag from."),
            "scroll_direction": _one_of(["up", "down", "left", "right"]),
            "scroll_amount": _field("integer", "For scroll: how many steps of the wheel."),
            "duration": _field("integer", "For hold_key and wait: how many seconds."),
        }
    if settings.enable_zoom:
        actions.append("zoom")
        parameters["region"] = _integers("For zoom: [left, top, right, bottom].")
    description = "Use a computer's keyboard and mouse."
    if settings.display_width_px and settings.display_height_px:
        size = f"{settings.display_width_px} by {settings.display_height_px}"
        description += f" Its screen is {size} pixels."
    return ClientTool(description, _object(["action"], action=_one_of(actions), **parameters))


def _wait(version: str, settings: ToolSettings) -> ClientTool:
    description = "Wait for a result from a tool call that is still running."
    if settings.max_wait_seconds is not None:
        description += f" One wait lasts at most {settings.max_wait_seconds} seconds."
    timeout = _field("integer", "Stop waiting after this many seconds.")
    return ClientTool(description, _object([], timeout_seconds=timeout))


def _object(required: list[str], **properties: Json) -> Json:
    return {"type": "object", "properties": properties, "required": required}


def _field(json_type: str, description: str) -> Json:
    return {"type": json_type, "description": description}


def _integers(description: str) -> Json:
    return {**_field("array", description), "items": {"type": "integer"}}


def _one_of(names: Iterable[str]) -> Json:
    return {"type": "string", "enum": list(names)}


def _listed(commands: dict[str, str]) -> str:
    return "\n".join(f"- {name}: {meaning}" for name, meaning in commands.items())


# The text editor and the memory share these.
_FILE_COMMANDS = {
    "view": "show a file with its line numbers, or list a directory",
    "create": "write a file whose whole content is file_text",
    "str_replace": "replace old_str with new_str",
    "insert": "add insert_text after line insert_line",
}
_FILE_PARAMETERS = {
    "path": _field("string", "The absolute path of the file or directory."),
    "view_range": _integers("For view: [first line, last line], from 1. A last of -1 is the end."),
    "file_text": _field("string", "For create: the file's content."),
    "old_str": _field("string", "For str_replace: exact text that the file has only once."),
    "new_str": _field("string", "For str_replace: the new text."),
    "insert_line": _field("integer", "For insert: the line before the new text, or 0 for none."),
    "insert_text": _field("string", "For insert: the new text."),
}
_FAMILIES: dict[str, Callable[[str, ToolSettings], ClientTool]] = {
    "bash": _bash,
    "text_editor": _text_editor,
    "memory": _memory,
    "computer": _computer,
    "wait": _wait,
}
