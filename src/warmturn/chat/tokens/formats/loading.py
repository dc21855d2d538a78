"""Loads a model's tokenizer, without running any code of the checkpoint's."""

from pathlib import Path
from typing import Any

from transformers import AutoTokenizer

from warmturn.chat.tokens.formats.gguf import gguf_tokenizer
from warmturn.chat.tokens.formats.kimi import has_kimi_tokenizer, kimi_tokenizer
from warmturn.errors import ModelError
from warmturn.models.advice import unreadable
from warmturn.models.checkpoint.plain_json import without_byte_order_marks
from warmturn.models.config import read_json
from warmturn.models.gguf.file import open_gguf


def load_tokenizer(path: Path) -> Any:
    """Return transformers' tokenizer for a model's folder or GGUF file, or raise ModelError."""
    try:
        if path.is_file():
            return gguf_tokenizer(open_gguf(path))
        if has_kimi_tokenizer(path):
            return kimi_tokenizer(path)
        # The tokenizer.json of Mistral Small 3.1, among others, splits words by another pattern
        # than the model was trained with. transformers mends that only if it is asked to.
        options = {"fix_mistral_regex": True} if _has_mistral_vocabulary(path) else {}
        with without_byte_order_marks(path) as folder:
            hf_tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False, **options)
        size = hf_tokenizer.backend_tokenizer.get_vocab_size()
    except ModelError:
        raise
    except Exception as error:  # tokenizers raises bare Exceptions
        raise unreadable(f"cannot load the tokenizer in {path}: {error}") from error
    # Given no files, transformers builds a tokenizer that has only special tokens.
    if size <= len(hf_tokenizer.added_tokens_decoder) + 1:
        raise unreadable(f"{path} has no tokenizer: tokenizer.json is missing")
    return hf_tokenizer


def _has_mistral_vocabulary(folder: Path) -> bool:
    config = folder / "tokenizer_config.json"
    added = read_json(config).get("added_tokens_decoder") if config.is_file() else None
    return bool(added and added.get("3", {}).get("content") == "[INST]")
