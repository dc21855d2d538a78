import numpy as np
import torch

from warmturn.core.step import Span
from warmturn.ops.batch import Batch
from warmturn.ops.memory import Memory
from warmturn.ops.reference.recurrent import Gates


def launch_all(backend, published):
    heads, dim = (16, 128) if published else (2, 16)
    table = np.zeros((2, 1), np.int64)
    span = Span(0, np.zeros(40, np.int32), 1, 0, table, table, 0)
    batch = Batch([span], Memory(32, {}, {}), torch.device("cpu"))
    channels = 3 * heads * dim
    x = torch.empty(40, channels, dtype=torch.bfloat16)
    backend.conv(batch, torch.empty(1, 3, channels), x, torch.empty(4, channels), None)
    x = torch.empty(40, heads, dim)
    backend.scan(batch, torch.empty(1, heads, dim, dim), x, x, x, Gates(x[..., 0], x[..., 0]))
