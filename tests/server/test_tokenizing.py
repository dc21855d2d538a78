"""/tokenize, /detokenize and /tokenizer_info against transformers, and the model's card."""

import anthropic
import pytest
from serving import LOOPBACK, TOOLS, live_server, prompt_ids

from warmturn.server.access import Access
from warmturn.server.dialects import tokenizing

TEXT = "<|im_start|>read the file é€ \n"


def post(live, path, **body):
    response = live.http.post(path, json=body)
    assert response.status_code == 200, response.text
    return response.json()


@pytest.mark.parametrize("add", [None, True, False])
def test_a_text_goes_to_tokens_and_back(live, model, add):
    wanted = model.tokenizer.encode(TEXT, add_special_tokens=add is not False)
    reply = post(live, "/tokenize", prompt=TEXT, add_special_tokens=add, return_token_strs=True)
    assert reply == {
        "count": len(wanted),
        "max_model_len": live.service.engine.context_length,
        "tokens": wanted,
        "token_strs": model.tokenizer.convert_ids_to_tokens(wanted),
    }
    assert post(live, "/detokenize", tokens=wanted) == {"prompt": model.tokenizer.decode(wanted)}


def test_nothing_goes_to_nothing(live):
    assert post(live, "/tokenize", prompt="", add_special_tokens=False)["tokens"] == []
    assert post(live, "/detokenize", tokens=[]) == {"prompt": ""}


def test_messages_become_the_prompt_that_a_chat_gets(live, model, write):
    messages = [write.say("user"), *write.tool_round()]
    variables = {"enable_thinking": False}
    body = {"messages": messages, "tools": TOOLS, "chat_template_kwargs": variables}
    wanted = prompt_ids(model, messages, TOOLS, **variables)
    reply = post(live, "/tokenize", **body)
    assert (reply["tokens"], reply["token_strs"]) == (wanted, None)
    assert post(live, "/tokenize", add_special_tokens=True, **body)["tokens"] == [1, *wanted]


def test_a_text_may_pass_the_context_but_not_the_limit(live, monkeypatch):
    context = live.service.engine.context_length
    monkeypatch.setattr(tokenizing, "MAX_TOKENS", context + 10)
    assert post(live, "/tokenize", prompt=" file" * (context + 9))["count"] == context + 10
    for path, body in [
        ("/tokenize", {"prompt": " file" * (context + 10)}),
        ("/tokenize", {"messages": [{"role": "user", "content": " file" * (context + 10)}]}),
        ("/detokenize", {"tokens": [5] * (context + 11)}),
    ]:
        response = live.http.post(path, json=body)
        assert response.status_code == 400
        assert f"the limit is {context + 10}" in response.json()["error"]["message"]


def test_bad_input_names_its_field(live):
    hello = [{"role": "user", "content": "Hello"}]
    for path, body, param in [
        ("/tokenize", [], None),
        ("/tokenize", {}, "prompt"),
        ("/tokenize", {"prompt": [1]}, "prompt"),
        ("/tokenize", {"prompt": "a", "messages": hello}, "prompt"),
        ("/tokenize", {"messages": []}, "messages"),
        ("/tokenize", {"messages": hello, "chat_template": "{{ 1 }}"}, "chat_template"),
        ("/detokenize", {}, "tokens"),
        *[("/detokenize", {"tokens": bad}, "tokens") for bad in ("1", [-1], [640], [1.5], [True])],
    ]:
        response = live.http.post(path, json=body)
        assert (response.status_code, response.json()["error"]["param"]) == (400, param), body


def test_tokenizer_info(live, model):
    info = live.http.get("/tokenizer_info").json()
    assert (info["bos_token"], info["eos_token"]) == ("<s>", "<|im_end|>")
    assert info["chat_template"] == model.tokenizer.chat_template


def test_each_route_needs_a_key_and_follows_the_servers_template(model, tmp_path):
    template = tmp_path / "plain.jinja"
    template.write_text("{% for message in messages %}{{ message.content }}{% endfor %}")
    with live_server(model.folder, Access({"secret": "ann"}), chat_template=template) as live:
        key = {"x-api-key": "secret"}
        info = live.http.get("/tokenizer_info", headers=key).json()
        assert info["chat_template"] == template.read_text()
        paths = live.http.get("/openapi.json", headers=key).json()["paths"]
        for method, path, body in [
            ("POST", "/tokenize", {"prompt": "file"}),
            ("POST", "/detokenize", {"tokens": [20]}),
            ("GET", "/tokenizer_info", None),
        ]:
            assert live.http.request(method, path, json=body).status_code == 401
            assert live.http.request(method, path, json=body, headers=key).status_code == 200
            assert method.lower() in paths[path]


def test_anthropics_client_reads_the_models(live):
    with anthropic.Anthropic(
        base_url=str(live.http.base_url),
        api_key="none",
        http_client=anthropic.DefaultHttpxClient(**LOOPBACK),
        _strict_response_validation=True,
    ) as client:
        [card] = client.models.list()
        assert card == client.models.retrieve("claude-anything")
    assert (card.id, card.type, card.display_name) == ("served", "model", "served")
    assert card.max_input_tokens == live.service.engine.context_length - 1
    [openai_card] = live.http.get("/v1/models").json()["data"]
    assert set(openai_card) == {"id", "object", "created", "owned_by", "max_model_len"}
    assert card.created_at.timestamp() == openai_card["created"]
