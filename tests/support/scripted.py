"""A sampler that says what a test tells it to, and notes what the model saw."""

from contextlib import contextmanager
from types import SimpleNamespace

import pytest
import tiny
import torch
from serving import END

from warmturn.runner import model_runner
from warmturn.runner.sampler import Sampler


def qwen_reply(reasoning, text="", calls=()):
    """A reply as Qwen3.5 writes it, after the `<think>` that ends its prompt."""
    blocks = [
        f"<tool_call>\n<function={name}>\n"
        + "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in values.items())
        + "</function>\n</tool_call>"
        for name, values in calls
    ]
    return f"{reasoning}\n</think>\n\n" + "\n\n".join(filter(None, [text, "\n".join(blocks)]))


class Script:
    """`reply` is the text of every reply, or a function from the prompt's text to it."""

    def __init__(self, model, reply):
        self.model, self.reply = model, reply
        self.seen = []  # each reply's prompt, and the model's own logits after it

    def begin(self, prompt, logits):
        tokenizer, prompt = self.model.tokenizer, prompt.tolist()
        text = tokenizer.decode(prompt)
        self.seen.append(SimpleNamespace(ids=prompt, text=text, logits=logits.cpu().clone()))
        reply = self.reply(text) if callable(self.reply) else self.reply
        if isinstance(reply, str):
            reply = tokenizer.encode(reply, add_special_tokens=False)
        return iter(reply)

    def check(self):
        """Return the last prompt's tokens, given that its logits were those of transformers."""
        last = self.seen[-1]
        wanted = tiny.oracle(self.model.hf_model, last.ids)[-1]
        torch.testing.assert_close(last.logits, wanted, atol=2e-4, rtol=0)
        return last.ids


@contextmanager
def scripted(model, reply=""):
    """A grammar still has the last word: the script only makes its token the likeliest."""
    script, choose = Script(model, reply), Sampler.choose

    def follow(sampler, logits, mask=None):
        if not hasattr(sampler, "lines"):
            sampler.lines = script.begin(sampler._prompt, logits)
        token = torch.tensor(next(sampler.lines, END), device=logits.device)
        return choose(sampler, logits.index_fill(0, token, 1e4), mask)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Sampler, "choose", follow)
        patch.setattr(model_runner, "BATCHED_DEVICES", ())  # a GPU would not call `choose`
        yield script
