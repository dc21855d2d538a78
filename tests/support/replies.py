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
from warmturn.chat.reply.probing.format import find_format
from warmturn.chat.tokens.tokenizer import Tokenizer
from warmturn.chat.tools.frames import TAG, common_start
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
# The tokens at which these templates' models stop.
_ENDINGS = """<|im_end|> <|eot_id|> <|eom_id|> <|call|> <|tool_response> <turn|> <|observation|>
</s> <|user|> <seed:eos> <|END_OF_TURN_TOKEN|> <|tools_suffix|> <|ifm|im_end|> <|end_of_msg|> [e~[
<|eot|> <end_of_sentence> <SPECIAL_12> <sep> <|end_of_text|> <|role_end|> </assistant> <|calls|>
<|content_model_end_sampling|> <|assistant_end|> <|endoftext|> <\uff5chy_eos:opensource\uff5c>
<\uff5cend\u2581of\u2581sentence\uff5c> <\uff5ctool\u2581outputs\u2581begin\uff5c>"""
ENDINGS = _ENDINGS.split()


class Model:
    """A real template, on a tokenizer in which each of its tags is a special token.

    `name` is that of one of trl's templates, unless a `source` is given.
    """

    def __init__(self, folder, name, declared=None, source=None, special_tags=True):
        backend = tokenizers.Tokenizer.from_str(_trained().to_str())
        hf_tokenizer = transformers.PreTrainedTokenizerFast(
            tokenizer_object=backend, bos_token="<s>", eos_token="</s>"
        )
        hf_tokenizer.response_template = declared
        hf_tokenizer.chat_template = source = source or trl_template(name)
        hf_tokenizer.save_pretrained(folder)
        if special_tags:
            found = find_format(Template(folder, Tokenizer(folder)), ENDINGS)
            tags = sorted({*TAG.findall(found.text), *(end for end in ENDINGS if end in source)})
            hf_tokenizer.add_tokens([tokenizers.AddedToken(t, special=True) for t in tags], True)
            hf_tokenizer.save_pretrained(folder)
        self.tokenizer = Tokenizer(folder)
        self.template = Template(folder, self.tokenizer)
        vocabulary = hf_tokenizer.get_added_vocab()
        self.end_tokens = frozenset(vocabulary[end] for end in ENDINGS if end in vocabulary)
        self.replies = OutputProcessorFactory(
            self.tokenizer, self.template, len(hf_tokenizer), self.end_tokens
        )

    def render(self, conversation):
        return self.template.render(self.template.adapt(conversation))

    def written(self, message, ask=ASK):
        """What a model writes for `message`, if it writes just as its template does."""
        results = [
            Message("tool", ("Done",), tool_call_id=call.id) for call in message.tool_calls
        ] or [Message("tool", ("Done",), tool_call_id="call12345")]
        prompt = self.render(ask).rpartition("Go")[2]
        later = self.render(replace(ask, messages=(*ask.messages, message, *results)))
        later = later.partition(ask.messages[0].parts[0] + prompt[:1])[2].rpartition("Done")[0]
        later = prompt[:1] + later
        reply = later.removeprefix(common_start(prompt, later))
        return reply[: min((reply.index(end) for end in ENDINGS if end in reply), default=None)]

    def split(self, text, rng):
        """Tokens for `text`, cut at random so that some markers are spelled out."""
        cuts = sorted(rng.sample(range(len(text)), int(len(text) * rng.choice([0, 0.1, 1]))))
        parts = [text[a:b] for a, b in zip([0, *cuts], [*cuts, None], strict=True)]
        return [token for part in parts for token in self.tokenizer.encode(part).tokens.tolist()]

    def start(self, stops=(), sampling=None, **fields):
        """Return a request's sampling and its reader."""
        conversation = self.template.adapt(replace(ASK, **fields))
        prompt = self.tokenizer.encode(self.template.render(conversation))
        sampling = Sampling(stop_tokens=self.end_tokens, **sampling or {})
        return self.replies.chat(conversation, prompt, stops, [sampling])[0]

    def read(self, text, rng=None, stops=(), cut=False, **fields):
        _, self.reader = self.start(stops, **fields)
        ids = self.split(text, rng) if rng else self.tokenizer.encode(text).tokens.tolist()
        self.chunks = []
        for token in ids if cut else [*ids, END]:
            self.chunks.append(self.reader.push(Token(token)))
            if self.reader.done:
                break
        last = replace(self.reader.close(not self.reader.done), usage=Usage(0, 0, 0))
        chunks = [*filter(None, self.chunks), last]
        choice = collect(chunks).choices[0]
        # What was streamed of each call, by its id. That of a call which failed is here too.
        self.streamed = {}
        for partial in (chunk.partial_call for chunk in chunks if chunk.partial_call):
            self.streamed[partial.id] = self.streamed.get(partial.id, "") + partial.arguments
        for call in choice.tool_calls:
            assert call.arguments[:-1].startswith(self.streamed.get(call.id, ""))
        return choice


def calls_of(choice):
    return [(call.name, json.loads(call.arguments)) for call in choice.tool_calls]
