"""Tiny models that see, with real chat templates and transformers' whole processor for each."""

import copy
import io
import json
from types import SimpleNamespace
from unittest import mock

import PIL.Image
import seeing
import torch
import transformers
from marked import Marked

_VOCAB = 704
_ROWS_AND_COLUMNS = [f"<row_{row}_col_{column}>" for row in (1, 2, 3) for column in (1, 2, 3)]
# For each family: the image token, and the other tokens that its processor needs.
_TOKENS = {
    "qwen": {"image_token": "<|image_pad|>"},
    "gemma3": {
        "image_token": "<image_soft_token>",
        "boi_token": "<start_of_image>",
        "eoi_token": "<end_of_image>",
    },
    "gemma4": {"image_token": "<|image|>", "boi_token": "<|image>", "eoi_token": "<image|>"}
    | {"audio_token": "<|audio|>", "boa_token": "<|audio>", "eoa_token": "<audio|>"},
    "idefics3": {"image_token": "<image>"},
}
_SMOLVLM_TOKENS = ["<fake_token_around_image>", "<global-img>", *_ROWS_AND_COLUMNS]


def save_seeing_model(folder, family="qwen3_5", template="qwen3_5_think"):
    """Write a servable folder, and return it with transformers' model, tokenizer and processor."""
    named = _TOKENS["qwen" if family.startswith("qwen") else family]
    more = [*named.values(), *(_SMOLVLM_TOKENS if family == "idefics3" else ())]
    Marked(folder, template, more=more)
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(
        folder, pad_token="<pad>", **named
    )
    with mock.patch.object(seeing, "IMAGE_TOKEN", tokenizer.image_token_id):
        hf_model = seeing.save(family, folder, vocab_size=_VOCAB)
    hf_model.config.image_token_id = tokenizer.image_token_id
    hf_model.config.save_pretrained(folder)
    processor = _processor(family, tokenizer, hf_model.config)
    return SimpleNamespace(
        folder=folder, hf_model=hf_model, tokenizer=tokenizer, processor=processor
    )


def _processor(family, tokenizer, config):
    parts = {"image_processor": seeing.hf_processor(family), "tokenizer": tokenizer}
    if family.startswith("qwen"):
        kind = transformers.Qwen3VLProcessor
    elif family == "gemma3":
        kind = transformers.Gemma3Processor
        parts["image_seq_length"] = config.mm_tokens_per_image
    elif family == "gemma4":
        kind = transformers.Gemma4Processor
        parts |= {"feature_extractor": None, "video_processor": None}
    else:
        kind = transformers.Idefics3Processor
        parts["image_seq_len"] = 4
    # A processor insists on its parts for video and audio, which need torchvision.
    with mock.patch.object(kind, "check_argument_for_proper_class"):
        return kind(**parts, chat_template=tokenizer.chat_template)


def hf_inputs(processor, messages, tools=None, more_images=(), **variables):
    """Return what transformers alone makes of messages, whose images are `bytes` among strings.

    `more_images` are for markers that the messages' text spells.
    """
    messages = copy.deepcopy(messages)
    files = []
    for message in messages:
        content = message.get("content", "")
        for call in message.get("tool_calls", ()):
            call["function"]["arguments"] = json.loads(call["function"]["arguments"])
        if isinstance(content, str) and "is string" in processor.chat_template:
            message["content"] = content
            continue
        parts = [content] if isinstance(content, str) else content
        files += [part for part in parts if isinstance(part, bytes)]
        message["content"] = [
            {"type": "image"} if isinstance(part, bytes) else {"type": "text", "text": part}
            for part in parts
        ]
    text = processor.tokenizer.apply_chat_template(
        messages,
        tools=tools,
        chat_template=processor.chat_template,
        add_generation_prompt=True,
        tokenize=False,
        **variables,
    )
    images = [PIL.Image.open(io.BytesIO(file)) for file in [*files, *more_images]]
    return processor(
        text=[text],
        images=[images] if images else None,
        add_special_tokens=False,
        return_tensors="pt",
    )


@torch.no_grad()
def hf_logits(model, inputs):
    """Return the logits after a prompt, from one untouched forward with the pixels."""
    return model.hf_model(**inputs, use_cache=False).logits[0, -1].float()
