"""A mistake fails before the model is looked for, and its message says what to do."""

import json
import shutil
import socket
from codecs import BOM_UTF8

import pytest
from serving import GREEDY, greedy, save_model

import warmturn
from warmturn.chat.conversation import Conversation, Message


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("model"), "llama")


@pytest.fixture
def busy_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        yield listener.getsockname()[1]


@pytest.fixture
def early(refusal, model, monkeypatch, tmp_path, busy_port):
    """Return a function that gives a command's error. To start a model is a failure."""

    def too_late(*arguments):
        raise AssertionError("the model was started")

    monkeypatch.setattr("warmturn.api.service.Service", too_late)
    monkeypatch.setattr("warmturn.runner.loading.find", too_late)
    monkeypatch.setattr("warmturn.integrations.dynamo.fleet.run", too_late)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "file").write_text("{% if %}")

    def run(command, flags):
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = [] if command == "worker" else ["--port", free.getsockname()[1]]
        workers = ["--workers=1"] if command == "fleet" else []
        words = flags.replace("BUSY", str(busy_port)).split()
        return refusal(command, model.folder, *port, *workers, *words)

    return run


@pytest.mark.parametrize("command", ["serve", "worker", "fleet"])
@pytest.mark.parametrize(
    ("flags", "start", "advice"),
    [
        ("--dtype int3", "--dtype must be", "bfloat16"),
        ("--device tpu9", "--device: ", "try auto"),
        ("--device cuda:99", "--device: ", "use auto"),
        ("--device cpu --kernels triton", "the triton", "auto"),
        ("--device cpu --weight-offload-size 1GiB", "--weight-offload-size", "leave it out"),
        ("-t -2", "-t must be", "at least 1"),
        ("--host-cache 900000TiB", "--host-cache: ", "--disk-cache"),
        ("--device cpu --device-cache 1kB", "a device cache", "Raise --device-cache"),
        ("--device cpu --device-cache 1MiB -c 4000", "a device cache", "raise --device-cache to"),
        ("-c 100M", "-c is", "lower it"),
        ("--cpu-experts", "--cpu-experts is set", "leave it out"),
        ("--cache-dir file/cache", "--cache-dir: ", "set --disk-cache to 0"),
        ("--record-trace missing/trace", "--record-trace: ", "Name a file"),
        ("--record-trace file", "--record-trace: ", "name a new file"),
        ("--kv-events 5557", "--kv-events: ", "tcp://"),
        ("--kv-events tcp://127.0.0.1:BUSY", "--kv-events: ", "a free address"),
        ("--remote-cache ftp://:hunter2@127.0.0.1", "--remote-cache: ", "redis://"),
        ("--remote-cache redis://:hunter2@127.0.0.1:x", "--remote-cache: ", "HOST:PORT"),
        ("-md missing.gguf", "-md: ", "check the path"),
    ],
)
def test_a_bad_flag(early, tmp_path, command, flags, start, advice):
    said = early(command, flags)
    assert said.startswith(start) and advice in said and "hunter2" not in said
    assert [path.name for path in tmp_path.iterdir()] == ["file"]


@pytest.mark.parametrize("command", ["serve", "fleet"])
def test_a_taken_port(early, command):
    assert "give another --port" in early(command, "--port BUSY")


@pytest.mark.parametrize("name", ["missing.jinja", "chatml", "file", "."])
def test_a_bad_template(early, name):
    assert early("serve", f"--chat-template {name}").startswith("--chat-template")


def test_the_suggested_cache_is_enough(early, model):
    size = early("serve", "--device cpu --device-cache 1MiB -c 4000").split()[-1]
    settings = {"device": "cpu", "kernels": "torch", "disk_cache": 0}
    with warmturn.LLM(model.folder, device_cache=size, max_context=4000, **settings) as llm:
        assert llm._service.engine.context_length == 4000


def test_byte_order_marks_change_nothing(model, tmp_path):
    folder = shutil.copytree(model.folder, tmp_path / "model")
    for path in folder.glob("*.json"):
        path.write_bytes(BOM_UTF8 + path.read_bytes().replace(b"\n", b"\r\n"))
    prompt = model.tokenizer.encode("a test")
    settings = {"device": "cpu", "kernels": "torch", "device_cache": "8MiB", "disk_cache": 0}
    with warmturn.LLM(folder, **settings) as llm:
        result = llm.complete("a test", max_tokens=2, logprobs=0, **GREEDY)
    assert [token.id for token in result.choices[0].logprobs] == greedy(model, prompt, 2)[0]


@pytest.mark.parametrize(
    ("name", "content", "advice"),
    [
        ("config.json", json.dumps({"model_type": "gpt2"}), "Choose a model"),
        ("config.json", "{", "Correct the file"),
        ("tokenizer.json", "{", "Correct the file"),
        ("model.safetensors", "cut", "Download the model again"),
    ],
)
def test_a_bad_checkpoint(model, tmp_path, name, content, advice):
    folder = shutil.copytree(model.folder, tmp_path / "model")
    (folder / name).write_text(content)
    with pytest.raises(warmturn.ModelError, match=advice):
        warmturn.LLM(folder, device="cpu", kernels="torch", disk_cache=0)


def test_a_good_template_makes_the_prompt(model, tmp_path, monkeypatch, refusal):
    template = tmp_path / "template.jinja"
    template.write_bytes(BOM_UTF8 + b"{{ messages[0].content * 7 }}")

    def count(service, *arguments):
        tokens = service.count_tokens(Conversation((Message("user", ("test ",)),)))
        service.close()
        raise warmturn.ConfigError(f"{tokens} tokens")

    monkeypatch.setattr("warmturn.server.run.Server", count)
    flags = ["--port=0", "--kernels=torch", "--device-cache=8MiB", "--disk-cache=0"]
    said = refusal("serve", model.folder, *flags, WARMTURN_CHAT_TEMPLATE=str(template))
    expected = model.tokenizer.encode("test " * 7, add_special_tokens=False)
    assert said == f"{len(expected)} tokens"
