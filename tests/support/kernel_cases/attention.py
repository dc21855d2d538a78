import torch
from attending import PUBLISHED_LAYERS, Layer, Sequence, Step

from warmturn.ops.cuda.attention_call import runs_of
from warmturn.ops.cuda.attention_triton import add_sinks, write_page_list

CPU = torch.device("cpu")
DECODE = Sequence(40, 1)
PREFILL = Sequence(0, 40)


def launch_all(backend, published):
    # Between them, these two take every branch that is decided when a kernel compiles.
    latent = Layer(dim=48, dtype=torch.bfloat16, latent=True)
    narrow = Layer(dim=48, dtype=torch.bfloat16, narrow="fp8", window=128, sinks=True)
    cases = [(latent, [PREFILL]), (narrow, [DECODE])]
    if published:
        cases = [(layer, [DECODE, PREFILL]) for layer in PUBLISHED_LAYERS.values()]
    for layer, sequences in cases:
        Step(layer, sequences, device=CPU).attend(backend)

    # The two kernels that serve FlashInfer.
    batch = Step(Layer(), [DECODE], device=CPU).batch
    write_page_list(batch, *runs_of(batch), 0, torch.empty(2, dtype=torch.int32))
    out = torch.empty(1, 64, 64, dtype=torch.bfloat16)
    add_sinks(out, torch.empty(1, 64), out[0, 0])
