"""Narrow products and routed experts: on a GPU if there is one, else in Triton's interpreter."""

import pytest
import torch
from formats import FORMATS, random_weight, width_for
from links import EagerStream, LateLink
from mixtures import DEVICE, Products, mixed_weight, random_layer, routed_tokens
from torch.utils._python_dispatch import TorchDispatchMode

from warmturn.ops.cuda import products_experts, products_matrix
from warmturn.ops.cuda.stacks import read_stack
from warmturn.ops.offload.backend import offloaded_backend, room_for
from warmturn.ops.offload.link import CudaLink
from warmturn.ops.offload.prefetch import Prefetcher

triton = pytest.importorskip("triton")
from warmturn.ops.cuda import products_triton  # noqa: E402

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("interpreter")]
ON_GPU = DEVICE.type == "cuda"
needs_gpu = pytest.mark.skipif(not ON_GPU, reason="too large for the interpreter")
slow = pytest.mark.slow
F16, BF16, F32 = torch.float16, torch.bfloat16, torch.float32
NARROW = {name: form for name, form in FORMATS.items() if not isinstance(form, torch.dtype)}


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def assert_close(found, expected):
    tolerance = {F32: 2e-5, F16: 3e-3, BF16: 2e-2}[found.dtype] * expected.abs().max().item()
    torch.testing.assert_close(found.float().cpu(), expected.cpu(), atol=tolerance, rtol=0)


def check_matrix(weight, dtype, counts, backend=None):
    outputs, inputs = weight.shape
    bias = torch.randn(outputs).to(dtype)
    matrix = (backend or Products()).projection(weight.to(dtype), bias.to(DEVICE))
    exact = weight.floats()
    for count in counts:
        x = torch.randn(1, count, inputs).to(dtype)
        assert_close(matrix(x.to(DEVICE)), x.float() @ exact.T + bias)
    return matrix


def check_layer(layer, dtype, counts, top_k=2, backend=None):
    mixture = layer.on(backend or Products())
    for count in counts:
        inputs = routed_tokens(layer, count, top_k, dtype)
        assert_close(mixture(*inputs), layer.exact(*inputs))
    return mixture


@pytest.mark.parametrize("form", FORMATS.values(), ids=FORMATS)
def test_a_stack_keeps_the_values_of_every_format(form):
    weight = random_weight(form, 2, 5, width_for(form, 45))
    stack = read_stack(weight.parts()[0].source, DEVICE, Products()._allocate)
    for expert, exact in enumerate(weight.floats()):
        in_stored_order = exact if stack.columns is None else exact[:, stack.columns[expert].cpu()]
        rows = slice(5 * expert, 5 * expert + 5)
        assert stack.floats(rows).float().cpu().equal(in_stored_order)


@slow
@pytest.mark.parametrize("form", NARROW.values(), ids=NARROW)
def test_a_kernel_reads_every_format(form):
    weight = random_weight(form, 9, width_for(form, 203))
    indices = torch.tensor([[8, 0], [3, 3]])
    rows = Products().embedding(weight).rows(indices.to(DEVICE))
    torch.testing.assert_close(rows.cpu(), weight.floats()[indices], atol=1e-8, rtol=1e-6)


@slow
@pytest.mark.parametrize(
    ("names", "outputs", "inputs", "dtype", "counts"),
    [
        (["int4"], 70, 139, F16, [1, 65, 300]),
        (["6 bits in odd groups"], 9, 200, F32, [17]),
        (["GPTQ", "float16"], 20, 130, F16, [2, 300]),
        (["Q4_K", "bfloat16"], 9, 256, F16, [3]),
    ],
)
def test_a_narrow_product_is_right_for_each_class_of_length(
    monkeypatch, names, outputs, inputs, dtype, counts
):
    monkeypatch.setattr(products_triton, "_MIN_SPLIT_INPUTS", 80)
    weight = mixed_weight([FORMATS[name] for name in names], outputs, inputs)
    matrix = check_matrix(weight, dtype, counts)
    assert matrix(torch.empty(1, 0, inputs, dtype=dtype, device=DEVICE)).shape == (1, 0, outputs)


@slow
def test_a_long_prefill_widens_a_matrix_in_pieces(monkeypatch):
    monkeypatch.setattr(products_matrix, "_TRITON_ELEMENTS", 1)
    check_matrix(random_weight(FORMATS["int8"], 130, 16), F32, [257])


@slow
@pytest.mark.parametrize(
    ("names", "activation", "biased", "dtype", "experts", "counts"),
    [
        (["float32"], "silu", False, F32, 11, [1, 13]),  # more tiles than a band has
        (["MXFP4"], "gpt-oss", True, F16, 3, [2]),
        (["float16"], "gateless", False, F16, 2, [20, 50]),
        (["GPTQ", "float32"], "gelu", True, F32, 3, [1]),
        (["float32"], "unknown", False, F32, 3, [1]),
    ],
)
def test_experts_give_the_weighted_sum(names, activation, biased, dtype, experts, counts):
    forms = [FORMATS[name] for name in names]
    check_layer(random_layer(forms, experts, 40, 24, dtype, activation, biased), dtype, counts)


@slow
def test_an_expert_may_fill_several_tiles_and_only_chosen_experts_are_read():
    layer = random_layer([F32], 5, 70, 8, F32)
    backend = Products()
    mixture = layer.on(backend)
    x, _, weights = routed_tokens(layer, 34, 1, F32)
    chosen = torch.tensor([3] * 17 + [1] * 17, device=DEVICE)[torch.randperm(34), None]
    for product in (mixture.up, mixture.down):
        product.stacks[0].codes.unflatten(0, (5, -1))[::2] = torch.nan
    x[0] = torch.nan  # as in a graph's padding
    assert_close(mixture(x, chosen, weights)[1:], layer.exact(x[1:], chosen[1:], weights[1:]))


@slow
@pytest.mark.parametrize(("tokens", "top_k", "experts"), [(1, 1, 1), (23, 3, 5), (2, 2, 7)])
def test_the_sort_is_stable(monkeypatch, tokens, top_k, experts):
    monkeypatch.setattr(products_triton, "_PAIR_BLOCK", 32)
    chosen = torch.randint(experts, (tokens, top_k), device=DEVICE)
    routing = products_triton.route(chosen, experts)
    in_order, order = chosen.flatten().sort(stable=True)
    assert routing.row_experts.tolist() == in_order.tolist()
    assert routing.row_tokens.tolist() == (order // top_k).tolist()
    assert routing.pair_rows.tolist() == order.argsort().tolist()
    assert routing.ends.tolist() == in_order.bincount(minlength=experts).cumsum(0).tolist()


@slow
def test_the_library_runs_a_prefill(monkeypatch):
    if ON_GPU and not products_experts.has_grouped_kernel(DEVICE):
        pytest.skip("grouped_mm has no kernel for this GPU")
    monkeypatch.setattr(products_experts, "has_grouped_kernel", lambda device: True)
    backend = Products()
    check_layer(random_layer([BF16], 2, 16, 8, BF16), BF16, [9], backend=backend)
    assert backend.chooser.chosen["experts in a prefill"] == {"grouped_mm"}


class Recorder(TorchDispatchMode):
    """Lists the kernels that are launched, ours and torch's, and runs none of ours."""

    def __init__(self, monkeypatch):
        super().__init__()
        self.launches = []
        self.builds = set()
        monkeypatch.setattr(products_triton, "launch", self.launch)

    def launch(self, kernel, grid, arguments, **constants):
        self.launches.append(kernel.__name__)
        fixed = (name not in kernel.do_not_specialize for name in kernel.arg_names)
        kinds = [getattr(a, "dtype", a) for a, keep in zip(arguments, fixed, strict=False) if keep]
        self.builds.add((kernel.__name__, *kinds, *constants.items()))

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if not operator.is_view and "empty" not in operator.__name__:
            self.launches.append(operator.__name__)
        return operator(*args, **(kwargs or {}))


@pytest.mark.parametrize(("experts", "tokens"), [(2, 1), (64, 32), (8, 500)])
def test_experts_take_five_launches_and_no_call_to_torch(monkeypatch, experts, tokens):
    layer = random_layer([FORMATS["MXFP4"]], experts, 32, 32, F16, "gpt-oss", biased=True)
    mixture, inputs = layer.on(Products()), routed_tokens(layer, tokens, 2, F16)
    with Recorder(monkeypatch) as seen:
        mixture(*inputs)
    assert seen.launches == ["sort_by_expert", "multiply", "activate", "multiply", "add_experts"]


def test_the_first_call_builds_the_kernels_of_every_length(monkeypatch):
    monkeypatch.setattr("warmturn.ops.cuda.choice.mismatch", lambda *_: None)
    seen = Recorder(monkeypatch)
    backend = Products(checks=True)
    layer = random_layer([F16], 8, 16, 8, F16)
    mixture = layer.on(backend)
    matrices = [backend.projection(random_weight(FORMATS["int4"], 8, k), None) for k in (32, 1024)]

    def run(tokens):
        mixture(*routed_tokens(layer, tokens, 2, F16))
        for matrix, inputs in zip(matrices, (32, 1024), strict=True):
            matrix(torch.zeros(tokens, inputs, dtype=F16, device=DEVICE))

    run(0)
    built = set(seen.builds)
    for tokens in (1, 16, 17, 33, 65, 200, 256, 257, 1000):
        run(tokens)
    assert seen.builds == built and len(built) > 10


@pytest.mark.parametrize(
    ("form", "changes", "chosen"),
    [
        (BF16, {}, "grouped_mm"),
        (F16, {}, "Triton"),
        (FORMATS["int8"], {}, "Triton"),
        (BF16, {"biased": True}, "Triton"),
        (BF16, {"inner": 12}, "Triton"),
    ],
)
def test_the_library_gets_only_what_it_has_a_kernel_for(monkeypatch, form, changes, chosen):
    monkeypatch.setattr(products_experts, "has_grouped_kernel", lambda device: True)
    dtype = F16 if form == F16 else BF16
    layer = random_layer(
        [form], **{"experts": 2, "width": 16, "inner": 8, "dtype": dtype} | changes
    )
    backend = Products()
    layer.on(backend)(*routed_tokens(layer, 0, 2, dtype))
    assert backend.chooser.chosen["experts in a prefill"] == {chosen}


@pytest.mark.parametrize(
    ("capability", "hip", "has_kernel"),
    [((8, 0), None, False), ((9, 0), None, True), ((12, 0), None, False), ((9, 4), "7.0", False)],
)
def test_the_library_is_not_used_where_it_would_sync(monkeypatch, capability, hip, has_kernel):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    monkeypatch.setattr(torch.version, "hip", hip)
    assert products_experts.has_grouped_kernel(torch.device("cuda:0")) == has_kernel


def test_kernels_that_are_wrong_fall_back_to_torch(monkeypatch, caplog):
    def write_zeros(kernel, grid, arguments, **constants):
        given = dict(zip(kernel.arg_names, arguments, strict=False))
        if "out" in given:
            given["out"].zero_()

    monkeypatch.setattr(products_triton, "launch", write_zeros)
    backend = Products(checks=True)
    forms = [FORMATS["GPTQ"], F32]
    check_layer(random_layer(forms, 3, 40, 24, F32, biased=True), F32, [1, 40], backend=backend)
    check_matrix(mixed_weight(forms, 9, 40), F32, [1, 300], backend)
    table = random_weight(FORMATS["GPTQ"], 9, 40)
    rows = backend.embedding(table).rows(torch.arange(9, device=DEVICE))
    assert rows.cpu().equal(table.floats())
    for operator in ("experts in a decode", "experts in a prefill", "narrow product"):
        assert f"{operator} falls back to torch: Triton is wrong" in caplog.text
    assert "narrow embedding falls back to torch" in caplog.text


@pytest.mark.parametrize("form", FORMATS.values(), ids=FORMATS)
def test_offloaded_stacks_fit_their_room_and_have_the_same_bytes(form):
    link = CudaLink(DEVICE) if ON_GPU else LateLink(EagerStream())
    weight = mixed_weight([form, FORMATS["Q5_1"]], 1, 10, width_for(form, 97))
    resident = Products()
    host = link.pinned(room_for([weight]))
    prefetcher = Prefetcher(link, [host])
    offloaded = offloaded_backend(resident, host, prefetcher.place_of(0)).experts(weight, None)
    prefetcher.use(0)
    for own, right in zip(offloaded.stacks, resident.experts(weight, None).stacks, strict=True):
        assert own.codes.untyped_storage() is prefetcher.place_of(0).untyped_storage()
        torch.testing.assert_close(own.tensors(), right.tensors(), atol=0, rtol=0)


@needs_gpu
@pytest.mark.parametrize("name", ["int4", "Q4_K", "Q6_K", "NVFP4", "GPTQ", "FP8 blocks"])
def test_narrow_products_at_a_published_shape(name):
    backend = Products(checks=True)
    check_matrix(random_weight(FORMATS[name], 4096, 4096), BF16, [1, 32, 200, 2048], backend)
    assert backend.chooser.chosen == {"narrow product": {"Triton"}}


@needs_gpu
@pytest.mark.parametrize(
    ("name", "shape", "top_k", "options"),
    [
        pytest.param("bfloat16", (64, 2048, 512), 8, {}, id="Qwen3.5-35B"),
        pytest.param("Q4_K", (16, 2048, 768), 8, {}, id="Qwen3-30B"),
        pytest.param("MXFP4", (6, 2880, 2880), 4, {"activation": "gpt-oss", "biased": True}),
        pytest.param("NVFP4", (8, 2688, 1856), 6, {"activation": "gateless"}, id="Nemotron"),
    ],
)
def test_experts_of_published_widths_are_right_and_replay_in_a_graph(name, shape, top_k, options):
    """They have fewer experts than the models, which would take long to fill with numbers."""
    backend = Products(checks=True)
    layer = random_layer([FORMATS[name]], *shape, BF16, **options)
    mixture = check_layer(layer, BF16, [1, 40, 1024], top_k, backend)
    assert "torch" not in set().union(*backend.chooser.chosen.values())
    for tokens in (1, 256):
        static, later = (routed_tokens(layer, tokens, top_k, BF16) for _ in range(2))
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            out = mixture(*static)
        for buffer, values in zip(static, later, strict=True):
            buffer.copy_(values)
        graph.replay()
        assert out.equal(mixture(*later))
