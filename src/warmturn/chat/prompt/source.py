"""Finds the source of the chat template: in the user's file, or else in the checkpoint."""

from pathlib import Path
from typing import Any

from jinja2 import TemplateSyntaxError

from warmturn.chat.prompt.compiled import CompiledTemplate
from warmturn.chat.prompt.sampling_defaults import read_json
from warmturn.errors import ConfigError


def checkpoint_template(path: Path, hf_tokenizer: Any) -> Any:
    """Return the checkpoint's one template, its several by name, or None."""
    if hf_tokenizer.chat_template:
        return hf_tokenizer.chat_template
    if path.is_file():  # a GGUF file has only the tokenizer's
        return None
    # A multimodal checkpoint may keep the template with its processor.
    for name in ("chat_template.json", "processor_config.json"):
        if source := read_json(path / name).get("chat_template"):
            return source
    return None


def read_template_file(file: Path) -> str:
    """Return the template in a user's file, or raise ConfigError."""
    subject = f"the chat template {file}"
    advice = "Give --chat-template a file with a Jinja chat template"
    try:
        source = Path(file).expanduser().read_text(encoding="utf-8-sig")
    except OSError as error:
        raise ConfigError(f"{subject} cannot be read: {error.strerror}. {advice}") from None
    except UnicodeDecodeError as error:
        raise ConfigError(
            f"{subject} is not UTF-8 text (at byte {error.start}). Save it as UTF-8"
        ) from None
    if not source.strip():
        raise ConfigError(f"{subject} is empty. {advice}")
    try:
        names = CompiledTemplate(source, str).names
    except TemplateSyntaxError as error:
        raise ConfigError(
            f"{subject} is not valid Jinja at line {error.lineno}: {error.message}"
        ) from None
    if "messages" not in names:
        raise ConfigError(f"{subject} never reads the variable `messages`. {advice}")
    return source
