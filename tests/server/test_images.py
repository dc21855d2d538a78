"""Images through each API: what the model sees, what hits, and what is refused."""

import base64
import logging
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import PIL.Image
import pytest
import torch
from dialects import DIALECTS, Chat, Messages, Responses
from image_messages import (
    data_url,
    encoded,
    file_of,
    image_part,
    in_dialect,
    noise,
    screenshot_round,
    text_part,
    user,
)
from image_models import hf_inputs, hf_logits, save_seeing_model
from scripted import scripted
from serving import TOOLS, head, live_server, wait_for

import warmturn
from warmturn.api import image_fetcher
from warmturn.api.content import IMAGE_OMITTED
from warmturn.core import image_files
from warmturn.errors import ConfigError, RequestError
from warmturn.server import handler
from warmturn.server.handler import MAX_BODY
from warmturn.server.preparation import THREADS
from warmturn.settings import Settings

FIRST = file_of(noise(1))
SECOND = file_of(noise(2))  # of the same size
LIMITS = {
    "max_images": 12,
    "max_image_bytes": 100 << 10,
    "max_total_image_bytes": 256 << 10,
    "max_image_pixels": 1_000_000,
}


class _Files(BaseHTTPRequestHandler):
    """Each path is a way in which a host may answer."""

    def do_GET(self):
        self.server.paths.append(self.path)
        action, _, argument = self.path[1:].partition("/")
        if action == "held":
            self.server.release.wait(30)
        self.send_response({"redirect": 302, "circle": 307, "missing": 404}.get(action, 200))
        self.send_header("Location", argument or self.path)
        if action in ("short", "huge"):
            self.send_header("Content-Length", 50_000 if action == "short" else 10**9)
        with suppress(OSError):  # the server under test hangs up on some of these
            self.end_headers()
            self.wfile.write(b"<html>" if action == "page" else self.server.file)
            while action == "endless":
                self.wfile.write(bytes(1 << 16))

    def log_message(self, *args):
        pass


@contextmanager
def file_server():
    with ThreadingHTTPServer(("127.0.0.1", 0), _Files) as server:
        server.paths = []
        server.file = FIRST
        server.release = threading.Event()
        server.host = f"127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield server
        finally:
            server.release.set()
            server.shutdown()


@pytest.fixture(scope="module")
def files():
    with file_server() as server:
        yield server


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_seeing_model(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def live(model, files):
    with live_server(model.folder, allowed_media_domains=(files.host,), **LIMITS) as server:
        yield server


def check(model, script, messages, tools=None):
    """Check the last prompt's logits against those of transformers' processor and model."""
    inputs = hf_inputs(model.processor, messages, tools)
    torch.testing.assert_close(script.seen[-1].logits, hf_logits(model, inputs), atol=1e-4, rtol=0)
    return inputs["input_ids"][0].tolist()


def post(live, dialect, messages, **more):
    api = dialect(live)
    return live.http.post(api.path, json=api.body(messages) | {"max_tokens": 1} | more)


def refusal(live, *parts, dialect=Chat, **more):
    response = post(live, dialect, [user(*parts)], **more)
    assert response.status_code == 400, response.text
    return response.json()["error"]["message"]


def shown(live, monkeypatch, dialect, messages):
    """Return the files that the engine is given for a request, and the reply's adaptations."""
    requests = []
    submit = live.service.engine.submit
    with monkeypatch.context() as patch:
        patch.setattr(
            live.service.engine, "submit", lambda new: submit(requests.extend(new) or new)
        )
        response = post(live, dialect, messages)
    assert response.status_code == 200, response.text
    images = [placed.image.data for placed in requests[0].prompt.images]
    return images, response.json()["usage"].get("adaptations", [])


def test_a_history_with_screenshots_hits_and_a_swapped_one_is_explained(model, api, script, write):
    dialect = type(api)
    messages = [user(write.text(), SECOND), *screenshot_round(write, "Saw:", FIRST)]
    first = api.ask(in_dialect(messages, dialect), TOOLS)
    ids = check(model, script, messages, TOOLS)
    assert first.prompt == len(ids)

    longer = [*messages, *screenshot_round(write, "Then:", SECOND)]
    assert api.ask(in_dialect(longer, dialect), TOOLS, stream=True).cached >= len(ids) - 2

    longer[2] = {**longer[2], "content": ["Saw:", SECOND]}
    swapped = api.ask(in_dialect(longer, dialect), TOOLS)
    check(model, script, longer, TOOLS)
    image_start = len(ids) - ids[::-1].index(model.tokenizer.vocab["<|vision_start|>"])
    assert image_start - 12 <= swapped.cached <= image_start
    changed = swapped.why["changed"]
    assert (changed["message"], changed["role"]) == (2, "tool")
    assert "image is not the same" in changed["advice"]


def test_idle_prefill_has_the_images_where_they_have_moved_to(model, live, script, write):
    """The template drops the reasoning before the screenshot once the user speaks again."""
    ledger = live.service.engine._loop.cache.ledger
    messages = [user(write.text()), *screenshot_round(write, "Saw:", FIRST)]
    before = ledger.computed["idle"]
    Chat(live).ask(in_dialect(messages), TOOLS)
    wait_for(lambda: ledger.computed["idle"] > before and not live.service.engine.has_requests)
    messages += [{"role": "assistant", "content": "Done"}, user("Thanks")]
    reply = Chat(live).ask(in_dialect(messages), TOOLS)
    ids = check(model, script, messages, TOOLS)
    assert reply.cached > len(ids) - ids[::-1].index(model.tokenizer.image_token_id)


def test_counts_have_the_images_tokens(model, live):
    messages = [user("What is it?", FIRST)]
    ids = hf_inputs(model.processor, messages)["input_ids"][0].tolist()
    assert (
        live.http.post("/tokenize", json={"messages": in_dialect(messages)}).json()["tokens"] == ids
    )
    count = Messages(live).client.messages.count_tokens
    assert count(model="", messages=in_dialect(messages, Messages)).input_tokens == len(ids)


def test_the_model_card_says_that_images_are_taken(live):
    [card] = live.client.models.list()
    assert card.architecture["input_modalities"] == ["text", "image"]
    assert Messages(live).client.models.retrieve("any").capabilities.image_input.supported


def test_every_form_of_a_part(live, monkeypatch):
    url = data_url(FIRST)
    plain = encoded(FIRST)
    block = image_part(FIRST, Messages)
    forms = {
        Chat: [
            {"type": "image_url", "image_url": url},
            {"type": "image_url", "image_url": {"url": url, "detail": "low"}},
            image_part(plain),
            image_part("data:image/jpeg;base64," + base64.encodebytes(FIRST).decode()),
            image_part("DATA:;base64," + base64.urlsafe_b64encode(FIRST).decode().rstrip("=")),
            {"type": "image", "data": plain, "mimeType": "image/png"},
            {"type": "image", "url": url},
            {"type": "file", "file": {"filename": "a.png", "file_data": url}},
        ],
        Messages: [
            block,
            image_part(url, Messages),
            {"type": "document", "source": block["source"]},
            {"type": "document", "source": {"type": "content", "content": ["Tea", block, "Pot"]}},
            {"type": "mcp_tool_result", "tool_use_id": "a", "content": [block]},
        ],
        Responses: [image_part(FIRST, Responses), {"type": "input_file", "file_data": url}],
    }
    for dialect, parts in forms.items():
        images, adaptations = shown(live, monkeypatch, dialect, [user(*parts)])
        assert images == [FIRST] * len(parts) and IMAGE_OMITTED not in adaptations


def test_images_in_other_items_of_a_history(live, script, monkeypatch):
    screenshot = {"type": "computer_screenshot", "image_url": data_url(FIRST)}
    items = [
        user(text_part("Draw", Responses)),
        {"role": "assistant", "content": "Here it is"},
        {"type": "image_generation_call", "result": encoded(SECOND)},
        {"type": "computer_call_output", "call_id": "a", "output": screenshot},
    ]
    items = [{"role": "user"} | item for item in items]
    images, adaptations = shown(live, monkeypatch, Responses, items)
    assert images == [SECOND, FIRST] and IMAGE_OMITTED not in adaptations
    # Another server has kept this one, and the session must go on.
    items[-1]["output"] = {"type": "computer_screenshot", "file_id": "file-1"}
    images, adaptations = shown(live, monkeypatch, Responses, items)
    assert images == [SECOND] and IMAGE_OMITTED in adaptations
    assert "[image omitted" in script.seen[-1].text


def test_a_cleared_result_loses_its_image(live, write):
    rounds = [*screenshot_round(write, FIRST), *screenshot_round(write, "Saw:", SECOND)]
    messages = in_dialect([user("Look"), *rounds], Messages)
    edit = {
        "type": "clear_tool_uses_20250919",
        "trigger": {"type": "tool_uses", "value": 1},
        "keep": {"type": "tool_uses", "value": 1},
    }
    edited = post(live, Messages, messages, context_management={"edits": [edit]}).json()["usage"]
    messages[2]["content"] = "[This result was cleared to save room.]"
    usage = post(live, Messages, messages).json()["usage"]
    assert usage["input_tokens"] == 1 and IMAGE_OMITTED not in edited["adaptations"]


def test_an_image_is_decoded_once_for_each_salt(live, write, monkeypatch):
    decoded = []
    decode = image_files.decode
    monkeypatch.setattr(image_files, "decode", lambda data: decoded.append(data) or decode(data))
    screenshots = [file_of(noise(seed)) for seed in range(10, 16)]
    messages = [user("Look")]
    for screenshot in screenshots:
        messages += screenshot_round(write, screenshot)
        live.http.post("/tokenize", json={"messages": in_dialect(messages)}).raise_for_status()
    assert decoded == screenshots
    live.http.post("/tokenize", json={"messages": in_dialect(messages), "cache_salt": "other"})
    assert decoded == screenshots * 2


def test_a_rotated_photo_is_shown_upright(model, live, script):
    exif = PIL.Image.Exif()
    exif[PIL.ExifTags.Base.Orientation] = 6
    upright = noise(3, 24, 56)
    stored = upright.transpose(PIL.Image.Transpose.ROTATE_90)
    Chat(live).ask(in_dialect([user(file_of(stored, exif=exif))]))
    check(model, script, [user(file_of(upright))])


@pytest.mark.parametrize(
    ("dialect", "field"),
    [
        (Chat, "messages.2.content.1.image_url.url"),
        (Messages, "messages.2.content.0.content.1.source.data"),
        (Responses, "input.3.output.1.image_url"),
    ],
)
def test_a_damaged_image_is_named_before_a_stream_begins(live, write, caplog, dialect, field):
    caplog.set_level(logging.DEBUG, "warmturn")
    messages = [user(FIRST), *screenshot_round(write, "Saw:", SECOND[:-500])]
    response = post(live, dialect, in_dialect(messages, dialect), stream=True)
    assert response.status_code == 400
    assert response.json()["error"]["message"].startswith(
        f"{field}: image 2 (in the result of the call 'call00001') cannot be read: it is damaged"
    )
    post(live, dialect, in_dialect(messages[:1], dialect)).raise_for_status()
    public = response.text + caplog.text + live.http.get("/page.json").text
    assert encoded(FIRST)[:12] not in public and "PNG" not in public


def test_parts_that_hold_no_image(live):
    downsized = image_part(FIRST, Messages) | {"transformations": {"oversized_image": "error"}}
    for part, cause in [
        (image_part(b""), "it is empty"),
        (image_part(b"%PDF-1.7"), "not a PNG, JPEG, WebP or GIF"),
        (image_part("data:image/png;base64,A"), "not valid base64"),
        (image_part("data:image/png;base64,\N{SNOWMAN}"), "not valid base64"),
        (image_part("data:image/png,abc"), "must have the form"),
        (image_part("shot.png"), "A path is never opened"),
        ({"type": "image_url", "image_url": {"url": 5}}, "has no URL"),
        ({"type": "input_image", "file_id": "file-1"}, "no files are stored"),
        (downsized, "oversized_image"),
        (image_part(file_of(noise(0, 900, 2))), "cannot take 900 x 2 pixels"),
    ]:
        message = refusal(live, image_part(FIRST), part)
        assert "image 2" in message and cause in message


def test_each_limit_is_served_and_one_more_is_refused(live, monkeypatch):
    def padded(size):
        return image_part(FIRST.ljust(size, b"\0"))

    largest = LIMITS["max_image_bytes"]
    rest = LIMITS["max_total_image_bytes"] - 2 * largest
    square = image_part(file_of(PIL.Image.new("1", (1000, 1000))))
    for parts in ([image_part(FIRST)] * 12, [padded(largest)] * 2 + [padded(rest)], [square]):
        live.http.post("/tokenize", json={"messages": [user(*parts)]}).raise_for_status()
    monkeypatch.delattr(image_files, "decode")
    assert "13 images, and the limit is 12" in refusal(live, *[image_part(FIRST)] * 13)
    assert "limit of 100 KiB (--max-image-bytes)" in refusal(live, padded(largest + 1))
    message = refusal(live, padded(largest), padded(largest), padded(rest + 1))
    assert "image 3" in message and "--max-total-image-bytes" in message
    # Not even the images before the one at fault are decoded.
    unseen = image_part(file_of(noise(99)))
    for size, cause in [((1000, 1001), "1000 x 1001"), ((1, 65_536), "65535 on each side")]:
        assert cause in refusal(live, unseen, image_part(file_of(PIL.Image.new("1", size))))
    monkeypatch.setattr(live.service.engine, "context_length", 20)
    assert "too long" in refusal(live, *[unseen] * 12)


@pytest.mark.parametrize("dialect", DIALECTS)
def test_a_body_has_room_for_its_images_and_for_no_more_text(live, monkeypatch, dialect):
    limit = 4096
    monkeypatch.setattr(handler, "MAX_BODY", limit)
    large = FIRST.ljust(LIMITS["max_image_bytes"], b"\0")
    post(live, dialect, in_dialect([user(large, large)], dialect)).raise_for_status()
    for text in ("a " * limit, data_url(large)):
        response = post(live, dialect, in_dialect([user(FIRST, text)], dialect))
        assert response.status_code == 413 and "apart from its images" in response.text


def test_a_body_past_that_room_is_not_read(live):
    room = LIMITS["max_total_image_bytes"] * 3 // 2
    for path, size in [(Chat.path, MAX_BODY + room + 1), ("/v1/completions", MAX_BODY + 1)]:
        with socket.create_connection(live.address, timeout=30) as connection:
            connection.sendall(head(path, size))
            assert connection.recv(12) == b"HTTP/1.1 413"


def test_images_count_towards_the_context(live, monkeypatch):
    messages = in_dialect([user(*[FIRST] * 12)])
    length = post(live, Chat, messages).json()["usage"]["prompt_tokens"]
    for context in (length, 20):  # the second is found before all the images have been read
        monkeypatch.setattr(live.service.engine, "context_length", context)
        assert post(live, Chat, messages).json()["error"]["code"] == "context_length_exceeded"


def test_blending_is_refused(live, write):
    chunk = write.text(40)
    parts = [text_part(chunk), image_part(FIRST)]
    assert "blend" in refusal(live, *parts, blend={"chunks": [chunk]}, stream=True)


def test_a_url_is_fetched_each_time_so_its_content_decides(live, files, monkeypatch):
    url = f"http://{files.host}/redirect//shot.png"
    for dialect in DIALECTS:
        messages = [user(image_part(url, dialect), image_part(url, dialect))]
        assert shown(live, monkeypatch, dialect, messages)[0] == [FIRST, FIRST]
    assert files.paths[-6:] == ["/redirect//shot.png", "/shot.png"] * 3
    monkeypatch.setattr(files, "file", SECOND)
    assert shown(live, monkeypatch, Chat, [user(image_part(url))])[0] == [SECOND]
    live.http.post("/tokenize", json={"messages": [user(image_part(url))]}).raise_for_status()


def test_no_other_host_is_contacted(live, files, tmp_path):
    (tmp_path / "shot.png").write_bytes(FIRST)
    with file_server() as other:
        for url, cause in [
            (f"http://{other.host}/", f"is at '{other.host}', which the server's --allowed"),
            (f"http://{files.host}@{other.host}/", "does not list"),
            (f"http://localhost:{files.server_port}/named", "does not list"),
            (f"http://{files.host}/redirect/http://{other.host}/", f"redirects to '{other.host}'"),
            (f"http://{files.host}/redirect///{other.host}/", "redirects to"),
            (f"http://{files.host}/redirect/{(tmp_path / 'shot.png').as_uri()}", "must begin with"),
            ((tmp_path / "shot.png").as_uri(), "must begin with https://"),
            (f"ftp://{files.host}/named", "must begin with https://"),
        ]:
            assert cause in refusal(live, image_part(url))
        assert other.paths == [] and "/named" not in files.paths


def test_a_host_that_answers_badly(live, files, monkeypatch):
    for path, cause in [
        ("missing", "status 404"),
        ("circle", "redirects more than the limit of 5"),
        ("huge", "--max-image-bytes"),
        ("endless", "--max-image-bytes"),
        ("short", "cut short"),
        ("page", "not a PNG"),
    ]:
        message = refusal(
            live, image_part(FIRST), image_part(f"http://{files.host}/{path}/?secret")
        )
        assert message.startswith("messages.0.content.1.image_url.url: image 2")
        assert cause in message and "secret" not in message
    monkeypatch.setattr(files, "release", threading.Event())
    monkeypatch.setattr(image_fetcher, "FETCH_SECONDS", 0.05)
    assert "limit of 0.05 seconds" in refusal(live, image_part(f"http://{files.host}/held"))
    files.release.set()


def test_a_slow_host_holds_up_no_other_request(live, files, monkeypatch):
    monkeypatch.setattr(files, "release", threading.Event())
    count = THREADS + 1

    def ask(path):
        return post(live, Chat, [user(image_part(f"http://{files.host}/{path}"))]).status_code

    with ThreadPoolExecutor(count) as pool:
        waiting = [pool.submit(ask, "held/slow") for _ in range(count)]
        wait_for(lambda: files.paths.count("/held/slow") == count)
        assert ask("quick") == 200 and not any(each.done() for each in waiting)
        files.release.set()
        assert [each.result() for each in waiting] == [200] * count


def test_a_fetch_ends_with_its_client_or_with_the_server(files, monkeypatch):
    monkeypatch.setattr(files, "release", threading.Event())
    fetcher = image_fetcher.ImageFetcher(Settings(allowed_media_domains=(files.host,)))
    wanted = image_fetcher.Wanted({f"http://{files.host}/held/ended": "image 1"}, room=1 << 20)
    hung_up = threading.Event()
    abandoned = fetcher.fetch(wanted, hung_up)
    waiting = fetcher.fetch(wanted, threading.Event())
    wait_for(lambda: files.paths.count("/held/ended") == 2)
    hung_up.set()
    assert "closed the connection" in str(abandoned.exception(10)) and not waiting.done()
    fetcher.close()
    assert "shutting down" in str(waiting.exception(10))
    files.release.set()


def test_a_host_must_be_given_in_full():
    for entry in ("*", "*.example.com", "https://example.com", "a/b", "a:99999", "", "a,b"):
        with pytest.raises(ConfigError, match="allowed_media_domains has"):
            Settings(allowed_media_domains=(entry,))
    hosts = image_fetcher.AllowedHosts(["Images.Example", "[::1]:81", "secure.example:443"])
    for url in ("https://IMAGES.example:1/a", "http://[::1]:81/", "https://secure.example/"):
        assert hosts.parse(url)
    for url in ("http://a.images.example/", "http://images.example.net/", "http://secure.example/"):
        with pytest.raises(RequestError, match="does not list"):
            hosts.parse(url)


@pytest.mark.slow
@pytest.mark.parametrize("allowed", [False, True])
def test_the_python_api(model, files, allowed):
    hosts = {"allowed_media_domains": ["127.0.0.1"]} if allowed else {}
    settings = {"dtype": "float32", "device_cache": "16MiB", "disk_cache": 0, "device": "cpu"}
    by_url = [user(image_part(f"http://{files.host}/python{allowed}"))]
    with warmturn.LLM(model.folder, **settings, **hosts) as llm, scripted(model) as script:
        for image in (FIRST, noise(1), data_url(FIRST)):
            llm.chat([user({"type": "image", "image": image})], max_tokens=1)
            check(model, script, [user(FIRST)])
        with pytest.raises(
            RequestError, match=r"messages\.0\.content\.0\.image: image 1 .* damaged"
        ):
            llm.chat([user({"type": "image", "image": FIRST[:99]})])
        if allowed:
            llm.chat(by_url, max_tokens=1)
            check(model, script, [user(FIRST)])
        else:
            with pytest.raises(RequestError, match="--allowed-media-domains"):
                llm.chat(by_url)
    assert (f"/python{allowed}" in files.paths) == allowed
