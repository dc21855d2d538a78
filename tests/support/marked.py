"""Tokenizers that hold a template's markers as tokens, in the ways that published ones do."""

import json
import re
from functools import cache

import tokenizers
import transformers
from serving import WORDS, _trained, trl_template
from tokenizers import AddedToken, normalizers, pre_tokenizers

from warmturn.api.messages import History
from warmturn.api.options import validate
from warmturn.api.prompts import render
from warmturn.chat.prompt.template import Template
from warmturn.chat.tokens.tokenizer import Tokenizer

# Added tokens that are no template's markers, as in Gemma's vocabulary.
ORDINARY = ["\n\n\n", "    ", "<table>", "</td>"]
_BAR = "\N{FULLWIDTH VERTICAL LINE}"
_SPELLINGS = re.compile(
    rf'<[|{_BAR}][^<>\s\'"+]+>|<\w+\|>|<\|"\|>|\[/?[A-Z_]{{4,}}\]|<\w+_of_\w+>'
    r"|</?(?:think|tool_call|tool_response)>"
)


def markers_of(source):
    return set(_SPELLINGS.findall(source))


def byte_level():
    return tokenizers.Tokenizer.from_str(_trained().to_str())


@cache
def _pieces():
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(unk_token="<unk>"))
    backend.pre_tokenizer = pre_tokenizers.Metaspace()
    alphabet = [chr(code) for code in range(33, 127)] + ["\n"]
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=300, special_tokens=["<unk>"], initial_alphabet=alphabet, show_progress=False
    )
    backend.train_from_iterator([" ".join(WORDS), "user assistant think aaaaaaaa 1212"], trainer)
    return backend.to_str()


def sentencepiece(scheme):
    """`scheme` says where a space is put before text: "legacy" is after every added token too."""
    backend = tokenizers.Tokenizer.from_str(_pieces())
    if scheme == "legacy":
        backend.pre_tokenizer = None
        backend.normalizer = normalizers.Sequence(
            [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
        )
    else:
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)
    return backend


def unigram():
    """Its vocabulary has markers as pieces, which plain text reaches."""
    letters = [(chr(code), -9.0) for code in (10, *range(33, 127), ord("▁"))]
    pieces = [("<unk>", 0.0), ("<|im_end|>", 0.0), ("<|im_start|>", 0.0), *letters]
    backend = tokenizers.Tokenizer(tokenizers.models.Unigram(pieces, unk_id=0))
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="never")
    return backend


class Marked:
    """A template, by trl's name or as source, over a tokenizer that has all its markers."""

    def __init__(self, folder, template, backend=None, more=(), **flags):
        source = template if "{" in template else trl_template(template)
        self.spellings = sorted({*markers_of(source), *more})
        backend = backend or byte_level()
        for spelling in self.spellings:
            # As in Qwen's tokenizer, the tags of reasoning and tools are not special.
            special = not re.search("think>|tool_call>|tool_response>", spelling)
            token = AddedToken(spelling, special=special, **{"normalized": False, **flags})
            backend.add_tokens([token])
        backend.add_tokens([AddedToken(text, normalized=False) for text in ORDINARY])
        named = {"bos_token": "<s>", "eos_token": "</s>"}
        if backend.token_to_id("<unk>") is not None:
            named["unk_token"] = "<unk>"
        hf_tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **named)
        hf_tokenizer.chat_template = source
        hf_tokenizer.save_pretrained(folder)
        self.spellings += named.values()
        self._load(folder)

    @classmethod
    def published(cls, folder):
        self = cls.__new__(cls)
        self._load(folder)
        self.spellings = [
            token.content for token in self.hf_tokenizer.added_tokens_decoder.values()
        ]
        return self

    def _load(self, folder):
        self.tokenizer = Tokenizer(folder)
        self.hf_tokenizer = self.tokenizer.hf_tokenizer
        self.template = Template(folder, self.tokenizer)

    def rendered(self, messages, tools=None, limit=1 << 20, **variables):
        body = {"messages": messages, "tools": tools, "chat_template_kwargs": variables}
        return render(self.template, self.tokenizer, validate(History, body).conversation(), limit)

    def ids(self, *args, **variables):
        return self.rendered(*args, **variables).encoded.tokens.tolist()

    def hf_text(self, messages, tools=None, **variables):
        messages = json.loads(json.dumps(messages))
        for call in (call for message in messages for call in message.get("tool_calls", ())):
            call["function"]["arguments"] = json.loads(call["function"]["arguments"])
        return self.hf_tokenizer.apply_chat_template(
            messages, tools=tools, add_generation_prompt=True, tokenize=False, **variables
        )

    def hf_ids(self, *args, **variables):
        return self.hf_tokenizer.encode(self.hf_text(*args, **variables), add_special_tokens=False)

    def markers_in(self, ids):
        return [
            each for each in self.hf_tokenizer.convert_ids_to_tokens(ids) if each in self.spellings
        ]

    def spelled(self, ids):
        """What the model reads."""
        return b"".join(map(self.tokenizer.token_bytes, ids)).decode()
