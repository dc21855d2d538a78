"""Runs the real flash-linear-attention in Triton's interpreter, against torch.

It runs as a program, with TRITON_INTERPRET=1. Its arguments are the rules to try, by default all.
"""

import sys

import torch
from scans import RULES, Scanned, assert_all_close, span

from warmturn.ops.backend import Backend
from warmturn.ops.cuda.backend import GpuBackend


def long_history(scanned, tokens):
    """Return the outputs and states of buffered decodes, and then of prefills beside a decode.

    One prefill begins with a long segment and one with a short, and one is on a decode's slot.
    """
    outputs = [scanned.step(span(4, 1, 5), span(4, 1, 2))]
    end = 5 + tokens
    spans = [span(5, tokens, 5, (end - 1, 7)), span(5, 1, 2), span(2, 65, 3, (3, 1))]
    outputs.append(scanned.step(*spans, rate=1 / tokens))
    # Here the long segments are apart, and only the second has a capture.
    spans = [span(end, 64, 5), span(6, 1, 2), span(67, 65, 3, (131, 4))]
    outputs.append(scanned.step(*spans, rate=0.02))
    scanned.flush(5, 2, 3, 7, 1, 4)
    return [*outputs, scanned.states]


def suit_the_interpreter():
    """Make up for what the interpreter does otherwise than a GPU."""
    import triton.language as tl
    from fla.ops.common import chunk_delta_h, chunk_h
    from triton.runtime.autotuner import Autotuner
    from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

    from warmturn.ops.cuda import recurrent_fla

    # It can neither time a kernel nor multiply in bfloat16.
    prune = Autotuner.prune_configs
    Autotuner.prune_configs = lambda self, keywords: prune(self, keywords)[:1]
    Autotuner._bench = lambda *_, **__: [0.0]
    recurrent_fla.PRODUCT_DTYPE = torch.float32
    # Its loops count in Python's integers.
    for module in (chunk_delta_h, chunk_h):
        module.range = lambda *bounds: (tl.full([], index, tl.int32) for index in range(*bounds))
    # It gives a comparison the type of its operands, so a scalar one does not spread to a mask.
    binary_op = InterpreterBuilder.binary_op

    def with_boolean_results(*arguments):
        result = binary_op(*arguments)
        return TensorHandle(result.data, tl.int1) if result.data.dtype == bool else result

    InterpreterBuilder.binary_op = with_boolean_results


def main():
    sys.path.append(f"{sys.prefix}/fla")  # where `make test-slow` installs it
    suit_the_interpreter()
    backend = GpuBackend(checks=False)
    backend._may_use_fla = lambda device: True
    for rule in sys.argv[1:] or RULES:
        shape, key_heads = ((1, 16, 16) if "channel" in rule else (2, 16, 12)), 1
        found = Scanned(backend, rule, shape, key_heads, [5, 2, 3], buffered=True)
        expected = Scanned(Backend(), rule, shape, key_heads, [5, 2, 3])
        assert_all_close(long_history(found, 70), long_history(expected, 70), 1e-4)
        assert backend.chooser.chosen["scan"] == {"flash-linear-attention"}
        print(f"{rule}: right")


if __name__ == "__main__":
    main()
