"""What the cross-compiled kernels are made of. Run `make test-arm`."""

import re
import subprocess

import pytest
import torch
from arm import TARGETS
from arm.emulator import Emulator
from formats import FORMATS, random_weight

from warmturn.ops.native.backend import NativeBackend


def multiply(library, form):
    # A float32 model keeps its activations as floats, and so needs no integer products.
    project = NativeBackend(torch.bfloat16, library).projection(random_weight(form, 8, 256), None)
    return project(torch.ones(1, 256))


def test_dot_product_instructions_are_there_and_are_run(arm_kernels, pytestconfig):
    has_dot_products = TARGETS[pytestconfig.option.arm].has_dot_products
    command = ["aarch64-linux-gnu-objdump", "--disassemble", arm_kernels.library]
    listing = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    instructions = set(re.findall(r"\t(\w+)\t", listing))
    assert {"fmla", "tbl"} <= instructions
    assert ("sdot" in instructions) == has_dot_products
    assert multiply(arm_kernels, FORMATS["Q4_K"]).isfinite().all()
    if has_dot_products:
        older = Emulator(TARGETS["plain"].cpu, arm_kernels.driver, arm_kernels.library)
        with pytest.raises(RuntimeError, match="qemu ended with -4"):  # SIGILL
            multiply(older, FORMATS["Q4_K"])


def test_a_wild_pointer_is_a_failure(arm_kernels):
    with pytest.raises(RuntimeError, match="crashed on the address"):
        arm_kernels.call("wt_conv", [1 << 40] * 8)
    assert multiply(arm_kernels, torch.float32).isfinite().all()
