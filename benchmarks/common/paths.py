"""Where the benchmarks keep what they download, write and build. Git ignores all of it."""

from pathlib import Path

DATA = Path(__file__).resolve().parents[2] / "data"
TRACES = DATA / "traces"
WEKA = TRACES / "weka"
MODELS = DATA / "models"
LLAMA = DATA / "llama.cpp"
