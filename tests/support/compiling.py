"""Compiles our Triton kernels for each chip, since the interpreter accepts what compilers refuse.

It runs as a program, because the interpreter alters Triton's modules. It prints a line for each
kernel that it compiles: the chip, the kernel and its bytes of shared memory.
"""

import argparse
import importlib
import pkgutil

import kernel_cases
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime.jit import create_function_from_signature

from warmturn.ops.cuda import chip as chips
from warmturn.ops.cuda.backend import GpuBackend

# Each chip's target, and the shared memory that a block may have. sm_80's code also runs on
# sm_86 and sm_89, which have less than an A100.
CHIPS = {
    "sm_80": (GPUTarget("cuda", 80, 32), 99 * 1024),
    "sm_90": (GPUTarget("cuda", 90, 32), 227 * 1024),
    "sm_100": (GPUTarget("cuda", 100, 32), 227 * 1024),
    "gfx942": (GPUTarget("hip", "gfx942", 64), 64 * 1024),
}


def compile_launch(chip, kernel, arguments, keywords):
    """Specialise on the arguments as a real launch does, and compile."""
    target, shared_memory = CHIPS[chip]
    backend = make_backend(target)
    bind = create_function_from_signature(kernel.signature, kernel.params, backend)
    bound, specialisation, options = bind(*arguments, **keywords)
    options, types, constants, attributes = kernel._pack_args(
        backend, keywords, bound, specialisation, options
    )
    source = ASTSource(kernel, types, constants, attributes)
    compiled = triton.compile(source, target=target, options=options.__dict__)
    assert compiled.asm[backend.binary_ext]
    print(chip, kernel.__name__, compiled.metadata.shared, flush=True)
    assert compiled.metadata.shared <= shared_memory, f"{kernel.__name__} overflows on {chip}"


def main():
    cases = [module.name for module in pkgutil.iter_modules(kernel_cases.__path__)]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--published", action="store_true", help="use published models' shapes")
    parser.add_argument("--chips", nargs="+", choices=CHIPS, default=list(CHIPS))
    parser.add_argument("--cases", nargs="+", choices=cases, default=cases)
    given = parser.parse_args()

    def run(kernel, *arguments, grid, warmup, **keywords):
        compile_launch(chip, kernel, arguments, keywords)

    triton.JITFunction.run = run
    for chip in given.chips:
        # Operators choose their tiles for the chip, and take a CPU tensor to be on this one.
        target, shared_memory = CHIPS[chip]
        capability = divmod(target.arch, 10) if target.backend == "cuda" else None
        chips.least_chip = chips.Chip(132, shared_memory, capability)
        for name in given.cases:
            module = importlib.import_module(f"kernel_cases.{name}")
            module.launch_all(GpuBackend(libraries=False, checks=False), given.published)


if __name__ == "__main__":
    main()
