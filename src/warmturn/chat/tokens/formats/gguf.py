"""Rebuilds, from a GGUF file's metadata, the tokenizer that the file was converted from.

Where llama.cpp is known to differ from that original, this follows the original, on whose tokens
the model was trained.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from gguf import Keys, TokenType
from tokenizers import AddedToken, Tokenizer
from tokenizers.processors import TemplateProcessing

from warmturn.chat.tokens.formats import bpe
from warmturn.chat.tokens.formats.schemes import KIMI, SCHEMES, Scheme
from warmturn.errors import ModelError
from warmturn.models.gguf.file import GgufModel
from warmturn.models.vocabulary import ORDINARY_TYPES, read_gguf_tokens

_KEYS = Keys.Tokenizer
_NFC = "tokenizer.ggml.normalizer.nfc"
_PREPEND_SCHEME = "tokenizer.ggml.metaspace.prepend_scheme"
_NAMED_IDS = {
    "bos_token": _KEYS.BOS_ID,
    "eos_token": _KEYS.EOS_ID,
    "unk_token": _KEYS.UNK_ID,
    "pad_token": _KEYS.PAD_ID,
}
_SENTENCEPIECE_IDS = {_KEYS.UNK_ID: 0, _KEYS.BOS_ID: 1, _KEYS.EOS_ID: 2}  # where a file has none

# The converter gives these the type of special tokens, though the originals' are not special:
# Gemma's spare tokens, and Kimi's tags for reasoning and tool calls.
_SPARE_TOKEN = re.compile(r"<unused\d+>")
_KIMI_TAG = re.compile(r"</?think>|<\|tool_call\w+\|>")
# And it does the reverse with these of Gemma 4's, so that llama.cpp prints them.
_GEMMA4_TAG = re.compile(r'<\|(channel|tool_call|tool_response)>|<\w+\|>|<\|"\|>')
# Tags that no text has by chance, such as <|im_start|> and <start_of_turn>.
_TURN_TAG = re.compile(r"<\|\w+\|>|<[a-z]+_\w+>")
_FORMAT_NAME = re.compile(r"[\w.-]+")  # such as mistral-v7-tekken

# A file has room for only three end tokens, so llama.cpp knows the others by their spelling.
_END_SPELLINGS = frozenset(
    [
        *("</s>", "<eos>", "[EOS]", "<|endoftext|>", "<|end_of_text|>", "[e~["),
        "<\N{FULLWIDTH VERTICAL LINE}end▁of▁sentence\N{FULLWIDTH VERTICAL LINE}>",
        *("<|im_end|>", "<|end|>", "<end_of_turn>", "<turn|>", "<EOT>", "[EOT]"),
        *("<|eot|>", "<|eot_id|>", "<|eom_id|>", "<|return|>", "<|call|>", "<|tool_response>"),
        # These end a completion of code.
        *("<|fim_pad|>", "<fim_pad>", "<|repo_name|>", "<reponame>", "<|file_sep|>"),
    ]
)

Metadata = Mapping[str, Any]


def gguf_tokenizer(model: GgufModel) -> bpe.BuiltTokenizer:
    """Return a file's tokenizer with its chat templates. Raise ValueError if it cannot be exact."""
    metadata = model.metadata
    kind = metadata.get(_KEYS.MODEL)
    if kind not in ("gpt2", "llama", "gemma4"):
        raise ValueError(
            f"{_KEYS.MODEL} is {kind!r}, and only gpt2, llama and gemma4 are supported"
        )
    tokens, types = read_gguf_tokens(model)
    ids = _named_ids(metadata, len(tokens))
    types = _with_lost_markers(metadata, tokens, types, ids)
    if kind == "gpt2":
        scheme = _scheme(metadata)
        backend = bpe.byte_level(tokens, _listed_merges(metadata), scheme)
        add_bos = metadata.get(_KEYS.ADD_BOS, scheme.add_bos)
    else:
        is_gemma4 = kind == "gemma4"
        merges = _listed_merges(metadata) if is_gemma4 else _scored_merges(metadata, tokens, types)
        unknown = tokens[ids["unk_token"]] if "unk_token" in ids else None
        backend = bpe.sentencepiece(tokens, merges, unknown, _prefix_space(metadata))
        # Early Gemma 4 files wrongly say that there is no BOS.
        add_bos = is_gemma4 or metadata.get(_KEYS.ADD_BOS, True)
    backend.add_tokens(_added_tokens(metadata, tokens, types))
    around = {"bos_token": add_bos, "eos_token": metadata.get(_KEYS.ADD_EOS, False)}
    _add_around_text(backend, {name: ids[name] for name in around if around[name] and name in ids})
    # transformers makes a named token special. But some configs give a letter as their padding.
    named = {name: tokens[id_] for name, id_ in ids.items() if types[id_] not in ORDINARY_TYPES}
    templates = _chat_templates(metadata, named.get("bos_token") if add_bos else None)
    return bpe.BuiltTokenizer(backend, chat_template=templates, **named)


def gguf_end_tokens(model: GgufModel, hf_tokenizer: Any) -> set[int]:
    """Return the ids of the tokens that end a reply."""
    added = hf_tokenizer.added_tokens_decoder
    # Only special tokens count, since "</s>" is an HTML tag in Gemma's and Qwen's vocabularies.
    ends = {
        token.content: token_id
        for token_id, token in added.items()
        if token.special and token.content in _END_SPELLINGS
    }
    ids = set(ends.values())
    for key in (_KEYS.EOS_ID, _KEYS.EOT_ID, _KEYS.EOM_ID):
        if key in model.metadata:
            token_id = model.metadata[key]
            if token_id not in range(hf_tokenizer.vocab_size):
                raise ModelError(f"{model.path} is damaged: its {key} is not a token's id")
            ids.add(token_id)
    if {"<|end|>", "<|return|>", "<|call|>"} <= ends.keys():
        ids.remove(ends["<|end|>"])  # in gpt-oss it ends the reasoning, and the answer follows
    return ids


def _named_ids(metadata: Metadata, size: int) -> dict[str, int]:
    """Return the ids of the BOS and its kind, by transformers' names for them."""
    defaults = _SENTENCEPIECE_IDS if metadata[_KEYS.MODEL] == "llama" else {}
    ids = {name: metadata.get(key, defaults.get(key)) for name, key in _NAMED_IDS.items()}
    # Some configs say "none" with an id that is out of range.
    return {name: token_id for name, token_id in ids.items() if token_id in range(size)}


def _with_lost_markers(
    metadata: Metadata, tokens: Sequence[str], types: Sequence[int], ids: Mapping[str, int]
) -> list[int]:
    """Return `types`, with the tags of the template, the BOS and the EOS as special tokens.

    The converter takes them for ordinary tokens if tokenizer_config.json does not list them. The
    model would then be shown their letters, and its replies would not end.
    """
    tags = set(_TURN_TAG.findall(metadata.get(_KEYS.CHAT_TEMPLATE, "")))
    named = (tokens[ids[name]] for name in ("bos_token", "eos_token") if name in ids)
    tags.update(token for token in named if token.startswith("<") and token.endswith(">"))
    return [
        TokenType.CONTROL if token in tags and kind == TokenType.NORMAL else kind
        for token, kind in zip(tokens, types, strict=True)
    ]


def _scheme(metadata: Metadata) -> Scheme:
    name = metadata.get(_KEYS.PRE, "default")
    if name == "default":
        raise ValueError(f"it names no pre-tokenizer in {_KEYS.PRE}: convert the model again")
    if name not in SCHEMES:
        raise ValueError(f"the pre-tokenizer {name!r} is not one of {', '.join(SCHEMES)}")
    scheme = SCHEMES[name]
    return replace(scheme, nfc=metadata.get(_NFC, scheme.nfc))


def _prefix_space(metadata: Metadata) -> str:
    if not metadata.get(_KEYS.ADD_PREFIX, metadata[_KEYS.MODEL] == "llama"):
        return "never"
    return str(metadata.get(_PREPEND_SCHEME, "always"))


def _listed_merges(metadata: Metadata) -> bpe.Merges:
    if _KEYS.MERGES not in metadata:
        raise ValueError(f"it has no {_KEYS.MERGES}")
    return [tuple(merge.split(" ")) for merge in metadata[_KEYS.MERGES]]


def _scored_merges(metadata: Metadata, tokens: Sequence[str], types: Sequence[int]) -> bpe.Merges:
    """Return the merges of SentencePiece, which makes the token with the highest score first."""
    scores = metadata.get(_KEYS.SCORES, ())
    if len(scores) < len(tokens):
        raise ValueError(f"it has too few {_KEYS.SCORES}")
    ids = [token_id for token_id, kind in enumerate(types) if kind == TokenType.NORMAL]

    def rank(token_id: int) -> tuple[float, int]:
        # Equal scores keep the order of the ids, which is the order of training. That matters most
        # in a file made from a tokenizer.json, where all scores are equal. Runs of spaces are the
        # exception: they come last, and each grows to its full length before the next begins.
        token = tokens[token_id]
        is_spaces = not token.strip(bpe.SPACE)
        return -scores[token_id], len(tokens) - len(token) if is_spaces else 0

    ranked = [tokens[token_id] for token_id in sorted(ids, key=rank)]
    return bpe.merges_for(ranked, set(ranked))


def _added_tokens(
    metadata: Metadata, tokens: Sequence[str], types: Sequence[int]
) -> list[AddedToken]:
    """Return the tokens that are found in a text before it is split into words."""
    is_gemma4 = metadata[_KEYS.MODEL] == "gemma4"
    is_kimi = SCHEMES.get(metadata.get(_KEYS.PRE, "")) is KIMI

    def is_special(token: str, kind: int) -> bool:
        if kind == TokenType.USER_DEFINED:
            return is_gemma4 and bool(_GEMMA4_TAG.fullmatch(token))
        return not _SPARE_TOKEN.fullmatch(token) and not (is_kimi and _KIMI_TAG.fullmatch(token))

    return [
        AddedToken(token, special=is_special(token, kind), normalized=False)
        for token, kind in zip(tokens, types, strict=True)
        if kind not in ORDINARY_TYPES
    ]


def _add_around_text(backend: Tokenizer, ids: Mapping[str, int]) -> None:
    """Put any `bos_token` of `ids` before a raw prompt, and any `eos_token` after it."""
    pieces = [piece for piece in ("bos_token", "$A", "eos_token") if piece == "$A" or piece in ids]
    special_tokens = [
        {"id": name, "ids": [token_id], "tokens": [backend.id_to_token(token_id)]}
        for name, token_id in ids.items()
    ]
    backend.post_processor = TemplateProcessing(single=pieces, special_tokens=special_tokens)


def _chat_templates(metadata: Metadata, bos: str | None) -> str | dict[str, str] | None:
    """`bos` is the token with which the file says that every prompt begins, if any."""
    default = _template(metadata.get(_KEYS.CHAT_TEMPLATE), bos)
    tool_use = _template(metadata.get(_KEYS.CHAT_TEMPLATE_N.format(name="tool_use")), bos)
    return {"default": default, "tool_use": tool_use} if default and tool_use else default


def _template(source: str | None, bos: str | None) -> str | None:
    # Some files give only the name of a format that is built into llama.cpp. As a template, it
    # would make that name the whole prompt.
    if not source or _FORMAT_NAME.fullmatch(source):
        return None
    # llama.cpp adds the BOS by itself, so some exporters take it out of the template.
    if bos and "bos_token" not in source and bos not in source:
        return "{{ bos_token }}" + source
    return source
