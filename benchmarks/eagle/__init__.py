"""Trains an EAGLE-3 head on a model's own text, and measures it. See docs/training-a-drafter.md."""

from benchmarks.common.paths import DATA

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DEFAULT_FOLDER = DATA / "eagle"
