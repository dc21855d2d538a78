"""A model's tokens, in the form that llguidance takes."""

from contextlib import suppress
from dataclasses import dataclass

from llguidance import LLTokenizer, TokenizerWrapper
from tokenizers import Tokenizer


@dataclass(frozen=True)
class Vocabulary:
    """Plain data, which the server sends to the supervisor."""

    size: int
    ends: frozenset[int]
    plain: dict[int, bytes]  # the tokens that a grammar can spell
    tokenizer_json: str

    def table(self) -> LLTokenizer:
        return LLTokenizer(TokenizerWrapper(_Speller(self)), eos_token=[*self.ends])


class _Speller:
    """What llguidance asks of a tokenizer."""

    bos_token_id = None

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._tokenizer = Tokenizer.from_str(vocabulary.tokenizer_json)
        self._plain = vocabulary.plain
        self._by_byte = {text[0]: i for i, text in self._plain.items() if len(text) == 1}
        ids = range(vocabulary.size)
        self.eos_token_id = min(vocabulary.ends)
        self.special_token_ids = [i for i in ids if i not in self._plain]
        self.tokens = [self._plain.get(i) or b"\xff<%d>" % i for i in ids]

    def __call__(self, text: bytes) -> list[int]:
        """Split text that a grammar forces, as the tokenizer would if that spells it exactly."""
        # After a line break, a tokenizer puts no space of its own before the text.
        for lead in ("", "\n"):
            with suppress(UnicodeDecodeError, KeyError):
                encoding = self._tokenizer.encode(lead + text.decode(), add_special_tokens=False)
                ids: list[int] = encoding.ids
                for start in range(1 + 2 * len(lead)):
                    if b"".join(self._plain[i] for i in ids[start:]) == text:
                        return ids[start:]
        return [self._by_byte[byte] for byte in text if byte in self._by_byte]
