"""The formats of real templates, one for each style of notation."""

import tempfile
from functools import cache
from pathlib import Path

from replies import Model

JSON = "qwen3"
XML = "qwen3_5_think"
GLM = "glm4_7"
PYTHONIC = "lfm2_2_5_v2"
GEMMA = "gemma4_v5"
LLAMA = "llama3_1"
MISTRAL = "mistral_large_4"
HARMONY = "gptoss"


@cache
def format_of(template):
    with tempfile.TemporaryDirectory() as folder:
        return Model(Path(folder), template, special_tags=False).replies.format
