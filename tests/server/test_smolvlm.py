"""The published SmolVLM-256M-Instruct, on a live server."""

import PIL.Image
import pytest
import transformers
from dialects import DIALECTS, Chat
from huggingface_hub import snapshot_download
from image_messages import file_of, in_dialect, user
from image_models import hf_inputs
from serving import live_server

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
PICTURES = {colour: file_of(PIL.Image.new("RGB", (96, 64), colour)) for colour in ("red", "blue")}
# One tile for a picture, in place of 13 for these.
PROCESSOR = {"do_image_splitting": False}
QUESTION = "What color is this image?"


def ask(live, dialect, messages):
    """Return the reply, and how often the vision tower ran for it."""
    ledger = live.service.engine._loop.cache.ledger
    before = ledger.images_encoded
    reply = dialect(live).ask(
        in_dialect(messages, dialect), extra_body={"temperature": 0, "max_tokens": 12}
    )
    return reply, ledger.images_encoded - before


def colours_in(reply):
    return [colour for colour in PICTURES if colour in reply.text.lower()]


@pytest.mark.slow
def test_smolvlm_tells_red_from_blue_and_its_next_turn_hits(tmp_path):
    settings = {"mm_processor_kwargs": PROCESSOR, "cache_dir": tmp_path, "disk_cache": 64 << 20}
    opening = user(PICTURES["red"], QUESTION)
    with live_server(MODEL, **settings) as live:
        first, tower_runs = ask(live, Chat, [opening])
        assert (colours_in(first), first.cached, tower_runs) == (["red"], 0, 1)
        ids = live.http.post("/tokenize", json={"messages": in_dialect([opening])}).json()["tokens"]
        image_token = live.service.engine.image_format.token_id
        image_start = ids.index(image_token)
        image_end = len(ids) - ids[::-1].index(image_token)
        later = [
            {"role": "assistant", "content": first.text.strip()},
            user("Name its color again."),
        ]

        swapped, tower_runs = ask(live, Chat, [user(PICTURES["blue"], QUESTION)])
        assert (colours_in(swapped), tower_runs) == (["blue"], 1) and swapped.cached <= image_start

        for dialect in DIALECTS[1:]:
            for colour, picture in PICTURES.items():
                reply, tower_runs = ask(live, dialect, [user(picture, QUESTION)])
                assert (colours_in(reply), tower_runs) == ([colour], 0)

        second, tower_runs = ask(live, Chat, [opening, *later])
        assert (colours_in(second), tower_runs) == (["red"], 0) and second.cached > image_end

    with live_server(MODEL, **settings) as live:
        restored, tower_runs = ask(live, Chat, [opening, *later])
        assert (restored.text, tower_runs) == (second.text, 0)
        assert restored.why["restored"]["disk"] > image_end

    folder = snapshot_download(MODEL, allow_patterns=["*.json", "*.txt"])
    processor = transformers.AutoProcessor.from_pretrained(folder, backend="pil", **PROCESSOR)
    assert ids == hf_inputs(processor, [opening])["input_ids"][0].tolist()
