from functools import partial

import torch

from warmturn.core.spec import ScanInputs
from warmturn.ops.cuda.recurrent_trials import ConvShape, ScanShape, try_conv, try_flush, try_scan

CPU = torch.device("cpu")
SMALL = [((2, 16, 16), ScanInputs(1), True)]
# The state, the inputs and whether it follows the delta rule.
PUBLISHED = [
    ((32, 128, 128), ScanInputs(16), True),  # Qwen3.5-9B
    ((96, 128, 128), ScanInputs(96, by_channel=True), True),  # Kimi K3
    ((64, 128, 64), ScanInputs(8), False),  # Nemotron 3 Nano
    ((32, 256, 80), ScanInputs(2), False),  # longer keys, and columns that leave a tile part empty
]


def launch_all(backend, published):
    try_conv(ConvShape(4, 8192 if published else 96, True, torch.bfloat16), CPU, backend.conv)
    for state, inputs, has_beta in PUBLISHED if published else SMALL:
        shape = partial(ScanShape, state, inputs, has_beta)
        # The scan with a buffer has all the code of the one without.
        for has_buffer in (False, True) if published else (True,):
            try_scan(shape(has_buffer), 6, CPU, backend.scan)
        try_flush(shape(True), CPU, backend.flush_scan)
