"""Reads Kimi's tokenizer: a tiktoken.model, for which the checkpoint names code of its own."""

import re
from pathlib import Path
from typing import Any

from tokenizers import AddedToken

from warmturn.chat.tokens.formats import bpe
from warmturn.chat.tokens.formats.schemes import KIMI
from warmturn.errors import ModelError
from warmturn.models.config import read_json
from warmturn.models.vocabulary import TIKTOKEN_FILE, read_tiktoken

_CONFIG = "tokenizer_config.json"
# The file has only the tokens. The pattern that splits a text is in the code, so it is known only
# for Moonshot's own class.
_KIMI_CLASS = re.compile(r"\btokenization_(kimi|moonshot)\.TikTokenTokenizer\b")
_RESERVED_TOKENS = 256  # they follow the file's tokens, and the config names some of them


def has_kimi_tokenizer(folder: Path) -> bool:
    """Return whether to use `kimi_tokenizer`. Raise for a tiktoken.model that needs other code."""
    if (folder / "tokenizer.json").exists() or not (folder / TIKTOKEN_FILE).exists():
        return False
    code = read_json(folder / _CONFIG).get("auto_map")
    if code and not _KIMI_CLASS.search(str(code)):
        raise ModelError(
            f"{folder / _CONFIG} needs the checkpoint's own code ({code}), which is never run: "
            f"only Kimi's {TIKTOKEN_FILE} can be read without it"
        )
    return bool(code)


def kimi_tokenizer(folder: Path) -> bpe.BuiltTokenizer:
    config = read_json(folder / _CONFIG)
    tokens = read_tiktoken(folder / TIKTOKEN_FILE)
    backend = bpe.byte_level(tokens, bpe.merges_for(tokens, set(tokens)), KIMI)
    added = _added_tokens(config, first_id=len(tokens))
    backend.add_tokens(added)
    if backend.token_to_id(added[-1].content) != len(tokens) + len(added) - 1:
        raise ValueError(f"{_CONFIG} adds a token that there is already")
    named = {"bos_token": "[BOS]", "eos_token": "[EOS]"}
    for name in ("bos_token", "eos_token", "unk_token", "pad_token"):
        if token := config.get(name):
            named[name] = token["content"] if isinstance(token, dict) else token
    for name, token in named.items():
        if backend.token_to_id(token) is None:
            raise ValueError(f"{_CONFIG} gives no id for its {name}, {token}")
    return bpe.BuiltTokenizer(backend, chat_template=_chat_template(folder, config), **named)


def _added_tokens(config: dict[str, Any], first_id: int) -> list[AddedToken]:
    """Return the tokens that follow the file's, in the order of their ids."""
    named = {int(key): entry for key, entry in config.get("added_tokens_decoder", {}).items()}
    ids = range(first_id, first_id + _RESERVED_TOKENS)
    if outside := named.keys() - ids:
        raise ValueError(f"{_CONFIG} adds token {min(outside)}, which is not a reserved id")
    added = []
    for token_id in ids:
        entry = named.get(token_id, {"content": f"<|reserved_token_{token_id}|>", "special": True})
        special = bool(entry.get("special"))
        added.append(AddedToken(entry["content"], special=special, normalized=False))
    return added


def _chat_template(folder: Path, config: dict[str, Any]) -> Any:
    file = folder / "chat_template.jinja"
    return file.read_text("utf-8") if file.is_file() else config.get("chat_template")
