"""The official client against a live server."""

import pytest
import torch
import transformers
from serving import END, GREEDY, Writer, greedy, live_server, prompt_ids

# The client calls its raw completions deprecated.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
HELLO = [{"role": "user", "content": "Hello"}]


@pytest.mark.slow
def test_a_conversation_with_smollm2_is_that_of_transformers():
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOLLM2)
    hf_model = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=torch.float32)
    messages, known = [], 0
    with live_server(SMOLLM2) as live:
        for question in ("What is the capital of France?", "And of Italy?", "And of Spain?"):
            messages.append({"role": "user", "content": question})
            reply = live.client.chat.completions.create(
                model="any", messages=messages, temperature=0, max_tokens=12
            )
            inputs = tokenizer.apply_chat_template(
                messages, add_generation_prompt=True, return_tensors="pt"
            )
            length = inputs["input_ids"].shape[1]
            wanted = hf_model.generate(**inputs, do_sample=False, max_new_tokens=12)[0, length:]
            text = reply.choices[0].message.content
            assert text == tokenizer.decode(wanted, skip_special_tokens=True)
            assert reply.usage.prompt_tokens == length
            assert reply.usage.completion_tokens == len(wanted)
            assert reply.usage.prompt_tokens_details.cached_tokens >= known
            known = reply.usage.total_tokens - 1
            messages.append(reply.choices[0].message.model_dump())
    assert "Madrid" in text


def test_models_and_health(live):
    assert [card.id for card in live.client.models.list()] == ["served"]
    assert live.client.models.retrieve("some/name").id == "served"
    assert live.http.get("/health").status_code == 200


def test_a_stream_says_what_the_whole_reply_says(live):
    fields = {"model": "any", "messages": [Writer(1).say("user")], "max_completion_tokens": 12}
    fields |= {"n": 3, "seed": 7, "logprobs": True, "top_logprobs": 2, "logit_bias": {END: -100}}
    plain = {"chat_template_kwargs": {"enable_thinking": False}}
    whole = live.client.chat.completions.create(**fields, extra_body=plain | {"unheard_of": [1]})
    chunks = list(
        live.client.chat.completions.create(
            **fields, stream=True, stream_options={"include_usage": True}, extra_body=plain
        )
    )
    assert len({choice.message.content for choice in whole.choices}) == 3
    for choice in whole.choices:
        own = [c for chunk in chunks for c in chunk.choices if c.index == choice.index]
        assert own[0].delta.role == "assistant"
        assert "".join(c.delta.content or "" for c in own) == choice.message.content
        assert [c.finish_reason for c in own] == [None] * (len(own) - 1) + ["length"]
        tokens = [token for c in own[1:] for token in c.logprobs.content]
        assert [t.bytes for t in tokens] == [t.bytes for t in choice.logprobs.content]
        assert [len(t.top_logprobs) for t in tokens] == [2] * 12
    usage = chunks[-1].usage
    assert chunks[-1].choices == [] and all(chunk.usage is None for chunk in chunks[:-1])
    assert (usage.prompt_tokens, usage.completion_tokens) == (whole.usage.prompt_tokens, 36)
    assert whole.usage.prompt_tokens_details.cached_tokens <= 4
    assert usage.prompt_tokens_details.cached_tokens >= usage.prompt_tokens - 4


def test_completions_take_texts_and_token_ids(live, model):
    texts = ["file test", "read write path"]
    ids = [model.tokenizer.encode(text) for text in texts]
    for prompt in (texts, ids):
        reply = live.client.completions.create(model="", prompt=prompt, n=2, logprobs=1, **GREEDY)
        assert reply.usage.prompt_tokens == sum(map(len, ids))
        assert [choice.index for choice in reply.choices] == [0, 1, 2, 3]
        for choice in reply.choices[1:3]:
            tokens, logprobs = greedy(model, ids[choice.index // 2], 16)
            assert choice.text == model.tokenizer.decode(tokens, skip_special_tokens=True)
            assert choice.logprobs.token_logprobs == pytest.approx(logprobs, abs=1e-4)
            assert choice.logprobs.text_offset[0] == len(texts[choice.index // 2])


@pytest.mark.parametrize("stream", [False, True])
def test_echo_and_a_stop_string_that_spans_tokens(live, model, stream):
    (word,) = model.tokenizer.encode(" file", add_special_tokens=False)
    reply = live.client.completions.create(
        model="", prompt="path", echo=True, stop="le fi", logit_bias={word: 100}, stream=stream
    )
    choices = [chunk.choices[0] for chunk in (reply if stream else [reply])]
    assert "".join(choice.text for choice in choices) == "path fi"
    assert choices[-1].finish_reason == "stop"


def test_an_end_token_ends_the_reply_and_max_tokens_is_clamped(live):
    reply = live.client.chat.completions.create(
        model="", messages=HELLO, max_tokens=10**30, logit_bias={END: 100}
    )
    assert (reply.choices[0].message.content, reply.choices[0].finish_reason) == ("", "stop")
    assert reply.usage.completion_tokens == 1


def test_tool_choice_none_keeps_the_prompt(live, model):
    tools = [{"type": "function", "function": {"name": "f"}}]
    for choice in ("auto", "none"):
        reply = live.client.chat.completions.create(
            model="", messages=HELLO, tools=tools, tool_choice=choice, max_tokens=1
        )
        assert reply.usage.prompt_tokens == len(prompt_ids(model, HELLO, tools))
