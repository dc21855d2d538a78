"""A model's tokens, in the form that llguidance takes."""

from contextlib import suppress
from dataclasses import dataclass

from llguidance import LLTokenizer, TokenizerWrapper
from tokenizers import Tokenizer

# What to put before a text to encode it, and how many tokens that may add at most. Some tokenizers
# put a space of their own before a text, but none does so after a line break.
_PREFIXES = (("", 0), ("\n", 2))


@dataclass(frozen=True)
class Vocabulary:
    """Plain data, which the server sends to the supervisor."""

    size: int
    end_tokens: frozenset[int]
    token_bytes: dict[int, bytes]  # only for the tokens that a grammar can spell
    tokenizer_json: str

    def to_llguidance(self) -> LLTokenizer:
        wrapper = TokenizerWrapper(_TokenizerAdapter(self))
        return LLTokenizer(wrapper, eos_token=list(self.end_tokens))


class _TokenizerAdapter:
    """Has the attributes and the call that llguidance's `TokenizerWrapper` needs."""

    bos_token_id = None

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._tokenizer = Tokenizer.from_str(vocabulary.tokenizer_json)
        self._token_bytes = vocabulary.token_bytes
        self._token_of_byte = {
            spelling[0]: token
            for token, spelling in self._token_bytes.items()
            if len(spelling) == 1
        }
        ids = range(vocabulary.size)
        self.eos_token_id = min(vocabulary.end_tokens)
        self.special_token_ids = [token for token in ids if token not in self._token_bytes]
        # The other tokens get a name that begins with 0xFF, a byte that no UTF-8 text has.
        self.tokens = [self._token_bytes.get(token) or b"\xff<%d>" % token for token in ids]

    def __call__(self, text: bytes) -> list[int]:
        """Return tokens for text that a grammar forces.

        They are the tokenizer's own if those spell the text exactly, or else one for each byte.
        """
        for prefix, max_added_tokens in _PREFIXES:
            with suppress(UnicodeDecodeError, KeyError):
                encoding = self._tokenizer.encode(prefix + text.decode(), add_special_tokens=False)
                ids: list[int] = encoding.ids
                for skipped in range(max_added_tokens + 1):
                    if b"".join(self._token_bytes[token] for token in ids[skipped:]) == text:
                        return ids[skipped:]
        return [self._token_of_byte[byte] for byte in text if byte in self._token_of_byte]
