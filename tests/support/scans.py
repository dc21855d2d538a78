"""Made-up steps for one scan, on slots as the device pool lays them out."""

import numpy as np
import torch

from warmturn.core.layout import Layout
from warmturn.core.spec import Part, ScanInputs, StateClass, StateSpec
from warmturn.core.step import Capture, Span
from warmturn.ops.batch import Batch
from warmturn.ops.memory import Memory, scan_buffers_in
from warmturn.ops.reference.recurrent import Gates
from warmturn.store.device_pool import DevicePool

RULES = ["plain decay", "delta", "delta by channel"]
SLOTS = 8
_NO_PAGES = np.zeros((0, 1), np.int64)


def span(start, tokens, slot, *captures):
    taken = tuple(Capture(*capture) for capture in captures)
    return Span(start, np.zeros(tokens, np.int32), 0, slot, _NO_PAGES, _NO_PAGES, 0, taken)


class Scanned:
    """One scan's slots. Those in `live` begin with a state, and the others with NaN.

    Two of these with the same rule and shapes get the same states and inputs.
    """

    def __init__(self, backend, rule, shape, key_heads, live, buffered=False, device="cpu"):
        self.backend, self.rule, self.key_heads = backend, rule, key_heads
        self.device, self._generator = torch.device(device), torch.Generator().manual_seed(1)
        inputs = ScanInputs(key_heads, "channel" in rule)
        part = Part(0, "scan", StateClass.RECURRENT, shape, "float32", scan_inputs=inputs)
        layout = Layout(StateSpec((part,)), 4, buffers_scans=buffered)
        self.pool = DevicePool(layout, 1, SLOTS, self.device)
        self.pool.poison()
        tensors = self.pool.tensors
        self.memory = Memory(4, tensors, {}, scan_buffers_in(tensors))
        self.states = tensors[0, "scan"]
        self.buffer = self.memory.scan_buffers.get(self.states)
        for slot in live:
            self.states[slot] = self._noise(*shape)
            if buffered:
                self.buffer.counts[slot] = 0

    def _noise(self, *shape):
        return torch.randn(shape, generator=self._generator).to(self.device)

    def step(self, *spans, rate=0.1):
        """Return the outputs. The inputs are views with gaps, and one token forgets everything."""
        tokens = sum(len(span.tokens) for span in spans)
        _, heads, key_dim, value_dim = self.states.shape
        qk = self._noise(tokens, 2, self.key_heads, key_dim)
        q, k = torch.nn.functional.normalize(qk, dim=-1).unbind(1)
        v = self._noise(tokens, heads + 1, value_dim)[:, 1:]
        decays = (heads, key_dim) if "channel" in self.rule else (heads,)
        log_decay = -rate * self._noise(tokens, *decays).abs()
        if tokens > 9:
            log_decay[9, 0] = -1e5
        beta = None if self.rule == "plain decay" else self._noise(tokens, heads).sigmoid()
        gates = Gates(log_decay, beta)
        scan = self.backend.channel_scan if gates.by_channel else self.backend.scan
        return scan(Batch(spans, self.memory, self.device), self.states, q, k, v, gates)

    def flush(self, *slots):
        if self.buffer:
            self.backend.flush_scan(self.buffer, torch.tensor(slots, device=self.device))


def mixed_history(scanned, decodes):
    """Return the outputs and last states of decodes, then a prefill and drafts on their slots."""
    outputs = [scanned.step(span(14 + i, 1, 5), span(i, 1, 2)) for i in range(decodes)]
    at = 14 + decodes
    prefill = span(at, 11, 5, (at + 1, 7), (at + 10, 1))
    outputs.append(scanned.step(span(decodes, 1, 2), prefill))
    outputs.append(scanned.step(span(at + 11, 1, 5), span(decodes + 1, 2, 2)))
    scanned.flush(5, 7, 1)
    return [*outputs, scanned.states]


def assert_all_close(found, expected, tolerance=2e-5):
    for own, right in zip(found, expected, strict=True):
        torch.testing.assert_close(own, right, atol=tolerance, rtol=tolerance, equal_nan=True)
