"""llama.cpp's converter and vocabulary files, which `make test-slow` unpacks into the venv."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

_SOURCE = Path(sys.prefix, "llama.cpp")
# One process runs every conversion, since the converter's imports take seconds.
_RUN_CONVERTER = """
import json, sys
import conversion, conversion.llama, convert_hf_to_gguf

def write_no_tokenizer(self):
    self.gguf_writer.add_tokenizer_model("none")
    self.gguf_writer.add_vocab_size(self.hparams["vocab_size"])

jobs, with_tokenizer = json.load(sys.stdin)

def new_subclass(*args, **kwargs):
    # The converter keeps its options in the class.
    found = conversion.get_model_class(*args, **kwargs)
    attributes = {"model_arch": found.model_arch}
    if not with_tokenizer:
        attributes["set_vocab"] = write_no_tokenizer
    return type(found.__name__, (found,), attributes)

if not with_tokenizer:
    conversion.llama.LlamaModel.set_vocab = write_no_tokenizer  # Mistral 3 makes one of these
convert_hf_to_gguf.get_model_class = new_subclass
for sys.argv[1:] in jobs:
    convert_hf_to_gguf.main()
"""


def source():
    if not (_SOURCE / "installed").exists():
        pytest.fail(f"llama.cpp's source is not in {_SOURCE}: `make test-slow` fetches it")
    return _SOURCE


def vocabulary(name):
    """The file of a published vocabulary, such as "qwen2". Its cases are in `.inp` and `.out`."""
    return source() / "models" / f"ggml-vocab-{name}.gguf"


def convert(jobs, with_tokenizer=False):
    """Run convert_hf_to_gguf.py once for each list of arguments."""
    paths = os.pathsep.join([str(source()), str(source() / "gguf-py")])
    done = subprocess.run(
        [sys.executable, "-c", _RUN_CONVERTER],
        input=json.dumps([jobs, with_tokenizer], default=str),
        env=os.environ | {"PYTHONPATH": paths, "HF_HUB_OFFLINE": "1"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr[-3000:]
