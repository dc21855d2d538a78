import torch

from warmturn.store.packing import codecs, kernels


def launch_all(backend, published):
    codec = codecs.ExponentCodec(torch.device("cpu"), kernels.unpack_block)
    trials = list(codecs._trials(codec.device))
    for raw, run in trials if published else trials[:1]:
        codec.unpack(codec.pack(raw, [run]), len(raw))
