"""How each family of byte-level tokenizers splits a text into the words that it then merges.

A GGUF file does not hold these rules. It only names them, in `tokenizer.ggml.pre`.
"""

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Scheme:
    patterns: tuple[str, ...]  # each splits the pieces that the one before it has left
    nfc: bool = False  # whether the text is normalised first, for a file that does not say
    ignore_merges: bool = False  # a word that is a token becomes that token, whatever the merges
    add_bos: bool = False  # for a file that does not say


def _any_of(*alternatives: str) -> str:
    return "|".join(alternatives)


_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_BEFORE_WORD = r"[^\r\n\p{L}\p{N}]?"
_UPPER = r"\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}"
_LOWER = r"\p{Ll}\p{Lm}\p{Lo}\p{M}"
_DIGIT = r"\p{N}"
_THREE_DIGITS = r"\p{N}{1,3}"
_SYMBOLS = r" ?[^\s\p{L}\p{N}]+[\r\n]*"
_SYMBOLS_AND_SLASHES = r" ?[^\s\p{L}\p{N}]+[\r\n/]*"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"


def _cased_words(suffix: str = "", class_filter: str = "") -> str:
    """Return a pattern for words that end where lower case turns to upper, as in camelCase."""
    upper = f"[{_UPPER}{class_filter}]"
    lower = f"[{_LOWER}{class_filter}]"
    return _any_of(
        f"{_BEFORE_WORD}{upper}*{lower}+{suffix}", f"{_BEFORE_WORD}{upper}+{lower}*{suffix}"
    )


_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_GPT4 = _any_of(_CONTRACTION, _BEFORE_WORD + r"\p{L}+", _THREE_DIGITS, _SYMBOLS, _SPACES)
_GPT4O = _any_of(_cased_words(_CONTRACTION + "?"), _THREE_DIGITS, _SYMBOLS_AND_SLASHES, _SPACES)
_QWEN2 = _any_of(_CONTRACTION, _BEFORE_WORD + r"\p{L}+", _DIGIT, _SYMBOLS, _SPACES)
_QWEN35 = _any_of(
    _CONTRACTION,
    _BEFORE_WORD + r"[\p{L}\p{M}]+",
    _DIGIT,
    r" ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*",
    _SPACES,
)
_SEED_CODER = _any_of(
    _CONTRACTION, _BEFORE_WORD + r"\p{L}+", _DIGIT, r" ?[^\s\p{L}\p{N}]+", _SPACES
)
_TEKKEN = _any_of(_cased_words(), _DIGIT, _SYMBOLS_AND_SLASHES, _SPACES)
_TEKKEN_THOUSANDS = _any_of(
    _cased_words(),
    _THREE_DIGITS + r"(?=(?:\p{N}{3})*(?!\p{N}))",
    r"\p{N}{1,2}",
    _SYMBOLS_AND_SLASHES,
    _SPACES,
)
_KIMI = _any_of(
    r"\p{Han}+",
    _cased_words(_CONTRACTION + "?", class_filter=r"&&[^\p{Han}]"),
    _THREE_DIGITS,
    _SYMBOLS,
    _SPACES,
)

_DEEPSEEK_CJK = "[\u0800-\u9fa5\uac00-\ud7ff]+"
_DEEPSEEK_CODER = (r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _DEEPSEEK_CJK, _DIGIT)
_DEEPSEEK_LLM = (
    r"[\r\n]",
    # The letters that have a case, without Georgian's lower case and the mathematical alphabets.
    "\\s?[\\p{Lu}\\p{Ll}\\p{Lt}&&[^\u10c7-\u10ff\u2d00-\u2d2d\U0001d400-\U0001d7ff]]+",
    "\\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002]+",
    r"\s+$",
    _DEEPSEEK_CJK,
    r"\p{N}+",
)
_DEEPSEEK_V3 = (
    _THREE_DIGITS,
    "[\u4e00-\u9fa5\u3040-\u30ff]+",
    _any_of(
        r"[!-/:-@\[-`{-~][A-Za-z]+",
        r"[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+",
        r" ?[\p{P}\p{S}]+[\r\n]*",
        _SPACES,
    ),
)

KIMI = Scheme((_KIMI,), ignore_merges=True)
_LLAMA3 = Scheme((_GPT4,), ignore_merges=True, add_bos=True)
_MISTRAL = Scheme((_TEKKEN,), ignore_merges=True, add_bos=True)
_QWEN = Scheme((_QWEN2,), nfc=True)
_STARCODER = Scheme((_DIGIT, _GPT2))

# By the names that llama.cpp gives them.
SCHEMES = {
    "a.x-4.0": Scheme((_GPT2,)),
    "chatglm-bpe": Scheme((_GPT4,)),
    "dbrx": Scheme((_GPT4,)),  # Granite 4
    "deepseek-coder": Scheme(_DEEPSEEK_CODER),
    "deepseek-llm": Scheme(_DEEPSEEK_LLM),
    "deepseek-r1-qwen": _QWEN,
    "deepseek-v3": Scheme(_DEEPSEEK_V3),
    "falcon-h1": _LLAMA3,
    "falcon3": _LLAMA3,
    "glm4": Scheme((_GPT4,), ignore_merges=True),
    "gpt-2": Scheme((_GPT2,)),
    "gpt-4o": Scheme((_GPT4O,), ignore_merges=True),  # gpt-oss
    "kimi-k2": KIMI,
    "lfm2": _LLAMA3,
    "llama-bpe": _LLAMA3,
    "llama-v3": _LLAMA3,
    "llama3": _LLAMA3,
    "megrez": Scheme((_QWEN2,)),
    "mellum": Scheme((_GPT2,)),
    "midm-2.0": _LLAMA3,
    "minerva-7b": _STARCODER,
    "minicpm5": Scheme((_THREE_DIGITS, _GPT4), ignore_merges=True),
    "minimax-m2": Scheme((_GPT4O,)),
    "pixtral": _MISTRAL,  # also Nemotron-H
    "qwen2": _QWEN,
    # The original has NFC, but llama.cpp's expected ids do not. Newer files ask for it themselves.
    "qwen35": Scheme((_QWEN35,)),
    "refact": _STARCODER,
    "seed-coder": Scheme((_SEED_CODER,)),
    "smaug-bpe": Scheme((_GPT4,)),
    "smollm": _STARCODER,
    "starcoder": _STARCODER,
    "tekken": _MISTRAL,
    "tekken-num3": replace(_MISTRAL, patterns=(_TEKKEN_THOUSANDS,)),
}
