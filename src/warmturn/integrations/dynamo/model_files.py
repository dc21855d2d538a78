"""Gives Dynamo's front end the files from which it renders and tokenises prompts."""

import hashlib
import json
import tempfile
from pathlib import Path

from warmturn.chat.prompt.sampling_defaults import default_sampling
from warmturn.chat.tokens.tokenizer import Tokenizer
from warmturn.errors import ConfigError
from warmturn.models.gguf.file import open_gguf
from warmturn.store.disk import cache_folder


def front_end_folder(path: Path, tokenizer: Tokenizer) -> Path:
    """Return a model's own folder, or for a GGUF file, one that has the same tokenizer."""
    if path.is_dir():
        return path.resolve()
    files = _describe_gguf(path, tokenizer)
    # Dynamo takes workers for the same model only if their folders have the same path. So that
    # depends on the contents alone, and not on a worker's own --cache-dir.
    digest = hashlib.sha256(json.dumps(files).encode()).hexdigest()
    folder = cache_folder(None) / "tokenizers" / digest[:32]
    try:
        folder.mkdir(parents=True, exist_ok=True)
        # Other workers may be reading the same files, so each is replaced in one step.
        with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
            for name, text in files.items():
                Path(scratch, name).write_text(text, "utf-8")
                Path(scratch, name).replace(folder / name)
    except OSError as error:
        raise ConfigError(f"cannot write the tokenizer for Dynamo to {folder}: {error}") from error
    return folder


def _describe_gguf(path: Path, tokenizer: Tokenizer) -> dict[str, str]:
    """Return the text of each file, by its name."""
    hf_tokenizer = tokenizer.hf_tokenizer
    end_tokens = sorted(default_sampling(path, tokenizer).stop_tokens)
    architecture = open_gguf(path).metadata["general.architecture"]
    config = {
        "architectures": [architecture],
        "model_type": architecture,
        "bos_token_id": hf_tokenizer.bos_token_id,
        "eos_token_id": end_tokens,
    }
    template = hf_tokenizer.chat_template
    if isinstance(template, dict):
        template = [{"name": name, "template": source} for name, source in template.items()]
    tokenizer_config = {**hf_tokenizer.special_tokens_map, "chat_template": template}
    return {
        "config.json": json.dumps(config),
        "tokenizer.json": hf_tokenizer.backend_tokenizer.to_str(),
        "tokenizer_config.json": json.dumps(tokenizer_config),
    }
