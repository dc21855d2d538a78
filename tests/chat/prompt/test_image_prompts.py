"""Prompts with images, beside those of transformers' processors."""

import random
from contextlib import closing

import numpy as np
import pytest
from image_messages import file_of, in_dialect, noise, screenshot_round, user
from image_models import hf_inputs, save_seeing_model
from serving import TOOLS, Writer

from warmturn.api.caller import DEFAULT_CALLER
from warmturn.api.messages import History
from warmturn.api.options import validate
from warmturn.api.prompts import place_images, render
from warmturn.api.service import Service
from warmturn.chat.memo import NO_MEMO, MemoStore
from warmturn.chat.pacing import UNPACED
from warmturn.chat.prompt.adapting import notes
from warmturn.errors import ContextOverflowError
from warmturn.settings import Settings

WIDE = file_of(noise(0, 64, 24))
TALL = file_of(noise(1, 20, 50))
OTHER_WIDE = file_of(noise(2, 64, 24))
LIMIT = 1 << 20
# By template: the family, and how the template writes an image.
TEMPLATES = {
    "qwen3_5_think": ("qwen3_5", "<|vision_start|><|image_pad|><|vision_end|>"),
    "qwen3_vl": ("qwen3_vl", "<|vision_start|><|image_pad|><|vision_end|>"),
    "gemma3": ("gemma3", "<start_of_image>"),
    "gemma4": ("gemma4", "<|image|>"),
    "gemma4_v10": ("gemma4", "<|image|>"),
    "smolvlm": ("idefics3", "<image>"),
}


def open_service(folder, **settings):
    defaults = {"device": "cpu", "dtype": "float32", "device_cache": 8 << 20, "disk_cache": 0}
    return closing(Service(folder, Settings(**defaults | settings)))


@pytest.fixture(
    scope="module",
    params=[
        pytest.param(name, marks=() if name == "smolvlm" else pytest.mark.slow)
        for name in TEMPLATES
    ],
)
def model(request, tmp_path_factory):
    family, written = TEMPLATES[request.param]
    model = save_seeing_model(tmp_path_factory.mktemp("model"), family, request.param)
    model.template = request.param
    model.written = written
    with open_service(model.folder) as model.service:
        yield model


def rendered(service, messages, tools=None, memo=NO_MEMO, fields=(), **variables):
    body = {"messages": in_dialect(messages), "tools": tools, "chat_template_kwargs": variables}
    conversation = validate(History, body | dict(fields)).conversation()
    loaded = service.images.load(conversation, LIMIT, DEFAULT_CALLER, UNPACED, memo)
    return render(service._template, service.tokenizer, loaded, LIMIT, memo=memo)


def files_in(service, prompt):
    placed = place_images(prompt.encoded, service.engine.image_format)
    return [each.image.data for each in placed]


def check_equal(model, messages, tools=None, **variables):
    prompt = rendered(model.service, messages, tools, **variables)
    wanted = hf_inputs(model.processor, messages, tools, **variables)["input_ids"][0].tolist()
    assert prompt.encoded.tokens.tolist() == wanted
    contents = [message["content"] for message in messages if "content" in message]
    files = [part for content in contents for part in content if isinstance(part, bytes)]
    assert files_in(model.service, prompt) == files
    return prompt


def test_images_among_a_users_text(model):
    system = {"role": "system", "content": "Look."}
    answer = {"role": "assistant", "content": "A file."}
    check_equal(model, [user(WIDE)])
    check_equal(model, [system, user(WIDE, "What is it?"), answer, user("And\n", TALL)])
    check_equal(model, [user("One ", " and two:\n", WIDE, OTHER_WIDE, "\n or ", WIDE, " ")])
    check_equal(model, [user(WIDE, TALL), answer, user(TALL)], add_vision_id=True)


def test_images_in_a_tools_result(model):
    write = Writer()
    messages = [user("Look"), *screenshot_round(write, "Saw:", WIDE, TALL)]
    if model.template == "smolvlm":  # it shows results, but no calls
        messages[1] = {"role": "assistant", "content": "I will look."}
    if model.template not in ("gemma3", "gemma4"):
        prompt = check_equal(model, messages, TOOLS)
        assert notes.IMAGE_IN_TEXT not in prompt.conversation.adaptations
        return
    # Gemma 3's template has no tool messages, and the first of Gemma 4's drops their images.
    prompt = rendered(model.service, messages, TOOLS)
    assert files_in(model.service, prompt) == [WIDE, TALL]
    note = notes.RESULT_AS_USER if model.template == "gemma3" else notes.IMAGE_IN_TEXT
    assert note in prompt.conversation.adaptations
    if model.template == "gemma4":
        spelled = [user("Look"), *screenshot_round(Writer(), "Saw:" + 2 * model.written)]
        wanted = hf_inputs(model.processor, spelled, TOOLS, more_images=[WIDE, TALL])
        assert prompt.encoded.tokens.tolist() == wanted["input_ids"][0].tolist()


def test_every_role_may_have_an_image(model):
    messages = [
        {"role": "system", "content": ["x-anthropic-billing-header: a=1;", "Logo:", WIDE]},
        user("Draw"),
        {"role": "assistant", "content": ["Here:", TALL]},
        {"role": "system", "content": ["The screen:", OTHER_WIDE]},
        user(TALL, "Again"),
    ]
    prompt = rendered(model.service, messages)
    assert files_in(model.service, prompt) == [WIDE, TALL, OTHER_WIDE, TALL]
    assert "Logo:" in prompt.encoded.text and "billing" not in prompt.encoded.text


def check_spelled_image_stays_text(service, real):
    """`real` is the prompt for one image, whose text has every token of a placeholder."""
    key = next(iter(real.conversation.images))
    spelled = f"{real.encoded.text} \udfff{key} \udffe{key}"
    prompt = rendered(service, [user(spelled, WIDE, spelled)])
    token = service.engine.image_format.token_id
    assert (prompt.encoded.tokens == token).sum() == (real.encoded.tokens == token).sum()
    assert files_in(service, prompt) == [WIDE]
    assert token not in rendered(service, [user(spelled)]).encoded.tokens


def test_text_that_spells_an_image_stays_text(model):
    check_spelled_image_stays_text(model.service, rendered(model.service, [user(WIDE)]))


@pytest.mark.slow
def test_it_stays_text_even_if_other_markers_do_not(tmp_path):
    save_seeing_model(tmp_path)
    with open_service(tmp_path, markers_as_text=False) as service:
        check_spelled_image_stays_text(service, rendered(service, [user(WIDE)]))


@pytest.mark.slow
def test_a_template_with_no_place_for_images_gets_placeholders(tmp_path, caplog):
    save_seeing_model(tmp_path, template="qwen3")
    with open_service(tmp_path) as service:
        assert service.images is None and "does not write the token <|image_pad|>" in caplog.text


def test_a_message_that_begins_with_an_image_has_its_mark(model):
    start = [user("What is in the file?"), {"role": "assistant", "content": "A line."}]
    prompt = rendered(model.service, [*start, user(WIDE, "And here?")])
    [placed] = place_images(prompt.encoded, model.service.engine.image_format)
    content_start = prompt.encoded.count(prompt.outline.starts[2])
    assert placed.start - 3 <= content_start <= placed.start
    assert any(content_start - 3 <= mark.position <= content_start for mark in prompt.marks)
    assert prompt.encoded.count(prompt.outline.ends[2]) > placed.end


def test_a_reply_that_is_continued_keeps_the_images(model):
    messages = [user(WIDE, "And?"), {"role": "assistant", "content": "It is"}]
    prompt = rendered(model.service, messages, fields={"continue_final_message": True})
    assert prompt.encoded.text.endswith("It is") and files_in(model.service, prompt) == [WIDE]


@pytest.mark.slow
def test_a_long_rendering_with_images_is_still_measured(tmp_path):
    """The guard estimates the tokens of a text that still has its images' tags."""
    save_seeing_model(tmp_path)
    messages = [user(*[WIDE] * 400, "file " * 20_000), *[user("line")] * 4000]
    with open_service(tmp_path) as service:
        conversation = validate(History, {"messages": in_dialect(messages)}).conversation()
        with pytest.raises(ContextOverflowError):
            service.tokenize_conversation(conversation, limit=6000)


def test_the_memo_changes_nothing(model):
    """A history grows, and now and then has an old image swapped for one of the same size."""
    choose = random.Random(0)
    write = Writer()
    memo = MemoStore().memo("", "")
    messages = [user(write.text(900), WIDE)]
    for turn in range(7):
        messages += screenshot_round(write, write.text(), choose.choice([WIDE, TALL]))
        if turn % 2:
            swapped = choose.choice([each for each in messages if "content" in each])
            swapped["content"] = [swapped["content"][0], OTHER_WIDE]
        remembered = rendered(model.service, messages, TOOLS, memo)
        if turn < 4:
            continue
        fresh = rendered(model.service, messages, TOOLS)
        assert np.array_equal(remembered.encoded.tokens, fresh.encoded.tokens)
        assert (remembered.marks, remembered.digests) == (fresh.marks, fresh.digests)
        files = [each["content"][1] for each in messages if "content" in each]
        assert files_in(model.service, remembered) == files
