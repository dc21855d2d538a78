import torch

from warmturn.ops.cuda.slots import choose_copy


def launch_all(backend, published):
    words = 13_123_584 if published else 4096
    copy = choose_copy(backend.chooser, words, torch.device("cpu"))
    sources = torch.zeros(1, dtype=torch.int64)
    copy(torch.empty(2, words, dtype=torch.int32), sources, sources.bool(), 1)
