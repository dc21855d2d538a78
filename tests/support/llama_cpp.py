"""llama.cpp's converter and vocabulary files, which `make test-slow` unpacks into the venv."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

_SOURCE = Path(sys.prefix, "llama.cpp")
# Each conversion is a fork of one process, since importing takes seconds, and the converter keeps
# its options in its classes.
_RUN_CONVERTER = """
import json, multiprocessing, sys
import conversion, convert_hf_to_gguf, transformers.models.auto.modeling_auto

def write_no_tokenizer(self):
    self.gguf_writer.add_tokenizer_model("none")
    self.gguf_writer.add_vocab_size(self.hparams["vocab_size"])

def convert(arguments, with_tokenizer):
    def find_class(*args, **kwargs):
        found = conversion.get_model_class(*args, **kwargs)
        if not with_tokenizer:
            for each in [found, conversion.llama.LlamaModel]:
                each.set_vocab = write_no_tokenizer
        return found

    convert_hf_to_gguf.get_model_class = find_class
    sys.argv[1:] = arguments
    convert_hf_to_gguf.main()

import conversion.llama
jobs, with_tokenizer = json.load(sys.stdin)
for arguments in jobs:
    child = multiprocessing.get_context("fork").Process(
        target=convert, args=(arguments, with_tokenizer)
    )
    child.start()
    child.join()
    if child.exitcode:
        sys.exit(f"could not convert {arguments}")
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
