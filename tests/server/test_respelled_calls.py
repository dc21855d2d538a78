"""A long reply whose call comes back in another spelling costs only that call."""

import json

import pytest
from dialects import Chat
from scripted import qwen_reply
from serving import TOOLS, prompt_ids

ARGUMENTS = {"path": "file", "mode": "read"}


@pytest.mark.parametrize("difference", ["order", "white space"])
@pytest.mark.slow
def test_only_the_call_is_computed_again(live, model, script, write, difference):
    reasoning = "\n".join(write.text(30) for _ in range(5))
    text = "\n\n".join(write.text(30) for _ in range(5))
    script.reply = qwen_reply(reasoning, text, [("read_file", ARGUMENTS)])
    if difference == "white space":
        script.reply = script.reply.replace("\n\n<tool_call>", "\n<tool_call>")
    before_call = script.reply.partition("<tool_call>")[0].rstrip()
    kept = len(model.tokenizer.encode(before_call, add_special_tokens=False))
    assert kept >= 300

    api, messages = Chat(live), [write.say("user", 30)]
    first = api.ask(messages, TOOLS)
    echo, result = write.tool_round()
    echo |= {"reasoning_content": first.reasoning, "content": first.text}
    arguments = dict(reversed(ARGUMENTS.items())) if difference == "order" else ARGUMENTS
    echo["tool_calls"][0]["function"]["arguments"] = json.dumps(arguments)
    second = api.ask([*messages, echo, result], TOOLS)
    assert script.check() == prompt_ids(model, [*messages, echo, result], TOOLS)
    assert kept <= second.cached - first.prompt <= kept + 3
