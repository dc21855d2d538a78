"""The order of offloaded weights' copies and uses, on simulated streams and on a GPU."""

import gc
import random

import pytest
import torch
from formats import FORMATS, random_weight, width_for
from links import EagerStream, LateLink, Stream

from warmturn.ops.backend import Backend
from warmturn.ops.offload.backend import OffloadedBackend, room_for
from warmturn.ops.offload.link import CudaLink
from warmturn.ops.offload.prefetch import Prefetcher
from warmturn.ops.weights import Weight

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
CUDA = torch.device("cuda:0")


def numbered_layers(link, count):
    """Return a prefetcher of layers of several sizes, whose bytes are all the layer's number."""
    return Prefetcher(link, [link.pinned(8 + layer % 3).fill_(layer) for layer in range(count)])


def wrong_reads(seed, link):
    """Run passes, some of them cut short or out of order, while both streams run at random."""
    rng = random.Random(seed)
    count = rng.randint(1, 7)
    prefetcher = numbered_layers(link, count)
    eagerness = {link.compute: rng.choice([0, 1, 4]), link.copies: rng.choice([0, 1, 4])}
    reads = []
    for _ in range(6):
        layers = [*range(count)][: rng.choice([count, count, rng.randint(1, count)])]
        if rng.random() < 0.2:
            rng.shuffle(layers)
        for layer in layers:
            for _ in range(rng.randint(1, 3)):
                prefetcher.use(layer)
                place = prefetcher.place_of(layer)
                link.compute.issue(lambda at=place, own=layer: reads.append((at == own).all()))
                for stream, most in eagerness.items():
                    for _ in range(rng.randint(0, most)):
                        stream.advance()
    link.compute.run_until(link.compute.record_event())
    assert len(reads) >= 6
    return len(reads) - int(sum(reads))


def test_every_kernel_reads_its_own_layer_however_the_streams_interleave():
    assert [wrong_reads(seed, LateLink(Stream())) for seed in range(200)] == [0] * 200


@pytest.mark.parametrize("careless", ["compute", "copies"])
def test_each_of_the_two_waits_is_needed(careless):
    def link():
        return LateLink(Stream(careless == "compute"), Stream(careless == "copies"))

    assert sum(wrong_reads(seed, link()) > 0 for seed in range(40)) >= 10


@pytest.mark.parametrize("count", [4, 5])
def test_a_layer_is_copied_once_in_a_pass_and_before_its_turn(count):
    link = LateLink(EagerStream())
    prefetcher = numbered_layers(link, count)
    for layer in [*range(count)] * 3:
        prefetcher.use(layer)
        prefetcher.use(layer)
        if layer + 1 < count:
            assert link.copied[-1] == layer + 1
            assert (prefetcher.place_of(layer + 1) != layer + 1).all()  # nothing waited for it
    assert link.copied[: 3 * count] == [*range(count)] * 3
    assert len(link.buffers) == 2


@pytest.mark.parametrize("failing_copy", range(5))
@pytest.mark.parametrize("first_after", range(4))
def test_a_copy_that_raises_leaves_no_layer_half_there(monkeypatch, failing_copy, first_after):
    link = LateLink(EagerStream())
    prefetcher = numbered_layers(link, 4)
    copy = link.copy

    def fail_once(target, source):
        copy(target, source)
        if len(link.copied) == failing_copy + 1:
            raise RuntimeError("failed")

    monkeypatch.setattr(link, "copy", fail_once)
    with pytest.raises(RuntimeError, match="failed"):
        for layer in range(4):
            prefetcher.use(layer)
    for layer in [first_after, *range(4)]:
        prefetcher.use(layer)
        assert (prefetcher.place_of(layer) == layer).all()


def assert_products_are_unchanged(link, device, form, mode):
    torch.manual_seed(0)
    inputs = width_for(form, 97)
    # The float rows make a second part, as when a file has two types in one layer.
    pieces = [random_weight(each, 3, 21, inputs) for each in (form, torch.float32)]
    stack = Weight.concatenate(pieces).to(torch.float32).take(torch.randperm(42))
    biases = torch.randn(3, 42, device=device)
    x, experts = torch.randn(4, inputs, device=device), torch.tensor([0, 2, 2, 2], device=device)
    resident = Backend()
    resident.device = device
    host = link.pinned(room_for([stack]))
    prefetcher = Prefetcher(link, [host])
    on_device = link.mapped(host) if mode == "uva" else prefetcher.place_of(0)
    offloaded = OffloadedBackend(resident, host, on_device).experts(stack, biases)
    if mode == "prefetch":
        prefetcher.use(0)
    assert offloaded(x, experts).equal(resident.experts(stack, biases)(x, experts))


@pytest.mark.parametrize("form", FORMATS.values(), ids=FORMATS)
def test_products_of_every_format_are_unchanged(form):
    assert_products_are_unchanged(LateLink(EagerStream()), torch.device("cpu"), form, "prefetch")


@needs_gpu
@pytest.mark.parametrize("mode", ["uva", "prefetch"])
@pytest.mark.parametrize("form", FORMATS.values(), ids=FORMATS)
def test_products_of_every_format_are_unchanged_on_a_gpu(form, mode):
    assert_products_are_unchanged(CudaLink(CUDA), CUDA, form, mode)


@needs_gpu
def test_a_gpu_reads_mapped_memory_in_place_until_its_last_view_has_gone():
    link = CudaLink(CUDA)
    allocated = torch.cuda.memory_allocated(CUDA)
    host = link.pinned(1 << 20)
    mapped = link.mapped(host)
    assert mapped.device == CUDA and torch.cuda.memory_allocated(CUDA) == allocated
    del link
    gc.collect()
    host.fill_(3)
    assert (mapped == 3).all() and host.is_pinned()
    del mapped
    gc.collect()
    assert not host.is_pinned()


@needs_gpu
@pytest.mark.parametrize("slow", ["compute", "copies"])
def test_real_streams_wait_for_each_other(slow):
    link = CudaLink(CUDA)
    prefetcher = numbered_layers(link, 5)
    reads = []
    for layer in [*range(5)] * 2:
        prefetcher.use(layer)
        with torch.cuda.stream(getattr(link, slow)):
            torch.cuda._sleep(10**8)  # clock cycles
        reads.append(prefetcher.place_of(layer)[:8].clone())
    assert torch.stack(reads).tolist() == [[layer] * 8 for layer in range(5)] * 2
