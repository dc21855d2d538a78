"""Real chat templates with a reader for their replies, and no weights."""

import json
from dataclasses import replace

import tokenizers
import transformers
from serving import END, _trained, trl_template

from warmturn.api.reply import OutputProcessorFactory
from warmturn.api.results import Usage, collect
from warmturn.chat.conversation import Conversation, Message
from warmturn.chat.prompt.template import Template
from warmturn.chat.reply.formats import find_format
from warmturn.chat.tokens.tokenizer import Tokenizer
from warmturn.core.request import Sampling, Token

PROPERTIES = {
    "text": {"type": "string"},
    "from": {"$ref": "#/$defs/count"},
    "dry-run": {"type": "boolean"},
    "ratio": {"anyOf": [{"type": "number"}, {"type": "null"}]},
    "items": {"type": "array"},
}
PARAMETERS = {"type": "object", "properties": PROPERTIES, "$defs": {"count": {"type": "integer"}}}
TOOLS = tuple(
    {"type": "function", "function": {"name": name, "description": "", "parameters": PARAMETERS}}
    for name in ("edit", "mcp.run-it")
)
ASK = Conversation((Message("user", ("Go",)),), TOOLS)
ENDINGS = ("<|im_end|>", "<|eot_id|>", "<|call|>", "<|tool_response>")


class Model:
    """A real template, on a tokenizer in which each of its markers is a special token."""

    def __init__(self, folder, name, declared=None):
        backend = tokenizers.Tokenizer.from_str(_trained().to_str())
        hf_tokenizer = transformers.PreTrainedTokenizerFast(
            tokenizer_object=backend, bos_token="<s>"
        )
        hf_tokenizer.response_template = declared
        hf_tokenizer.chat_template = trl_template(name)
        hf_tokenizer.save_pretrained(folder)
        self.template = Template(folder, Tokenizer(folder))
        markers = sorted(m for m in find_format(self.template).markers if m.endswith(">"))
        hf_tokenizer.add_tokens([tokenizers.AddedToken(m, special=True) for m in markers], True)
        hf_tokenizer.save_pretrained(folder)
        self.tokenizer = Tokenizer(folder)
        self.replies = OutputProcessorFactory(
            self.tokenizer, self.template, len(hf_tokenizer), frozenset([END])
        )

    def render(self, conversation):
        return self.template.render(self.template.adapt(conversation))

    def written(self, message):
        """What a model writes for `message`, if it writes just as its template does."""
        result = Message("tool", ("Done",), tool_call_id="call12345")
        prompt = self.render(ASK)
        later = self.render(replace(ASK, messages=(*ASK.messages, message, result)))
        assert later.startswith(prompt)
        reply = later[len(prompt) :]
        return reply[: min(reply.index(end) for end in ENDINGS if end in reply)]

    def split(self, text, rng):
        """Tokens for `text`, cut at random so that some markers are spelled out."""
        cuts = sorted(rng.sample(range(len(text)), int(len(text) * rng.choice([0, 0.1, 1]))))
        parts = [text[a:b] for a, b in zip([0, *cuts], [*cuts, None], strict=True)]
        return [token for part in parts for token in self.tokenizer.encode(part).tokens.tolist()]

    def read(self, text, rng=None, stops=(), cut=False, **fields):
        conversation = self.template.adapt(replace(ASK, **fields))
        prompt = self.tokenizer.encode(self.template.render(conversation))
        ((_, self.reader),) = self.replies.chat(
            conversation, prompt, stops, [Sampling(stop_tokens=frozenset([END]))]
        )
        ids = self.split(text, rng) if rng else self.tokenizer.encode(text).tokens.tolist()
        self.chunks = []
        for token in ids if cut else [*ids, END]:
            self.chunks.append(self.reader.push(Token(token)))
            if self.reader.done:
                break
        last = replace(self.reader.close(not self.reader.done), usage=Usage(0, 0, 0))
        return collect([*filter(None, self.chunks), last]).choices[0]


def calls_of(choice):
    return [(call.name, json.loads(call.arguments)) for call in choice.tool_calls]
