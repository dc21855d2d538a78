"""Loads a model's tokenizer, without running any code of the checkpoint's."""

from pathlib import Path
from typing import Any

from transformers import AutoTokenizer

from warmturn.chat.tokens.formats.gguf import gguf_tokenizer
from warmturn.chat.tokens.formats.kimi import has_kimi_tokenizer, kimi_tokenizer
from warmturn.errors import ModelError
from warmturn.models.gguf.file import open_gguf


def load_tokenizer(path: Path) -> Any:
    """Return transformers' tokenizer for a model's folder or GGUF file, or raise ModelError."""
    try:
        if path.is_file():
            return gguf_tokenizer(open_gguf(path))
        if has_kimi_tokenizer(path):
            return kimi_tokenizer(path)
        hf_tokenizer = AutoTokenizer.from_pretrained(path, trust_remote_code=False)
        size = hf_tokenizer.backend_tokenizer.get_vocab_size()
    except ModelError:
        raise
    except Exception as error:  # tokenizers raises bare Exceptions
        raise ModelError(f"cannot load the tokenizer in {path}: {error}") from error
    # Given no files, transformers builds a tokenizer that has only special tokens.
    if size <= len(hf_tokenizer.added_tokens_decoder) + 1:
        raise ModelError(f"{path} has no tokenizer: tokenizer.json is missing")
    return hf_tokenizer
