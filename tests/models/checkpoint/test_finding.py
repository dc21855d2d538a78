"""What a model's name stands for, what is fetched for it, and what is refused first."""

import json
import math
import shutil
from types import SimpleNamespace

import gguf
import numpy as np
import psutil
import pytest
import tiny
import torch
from gguf import GGMLQuantizationType as Type
from gguf_files import small_llama
from hub import FakeHub

import warmturn
from warmturn.errors import ConfigError, ModelError
from warmturn.models import find_model, read_spec
from warmturn.models.checkpoint.tensors import FileTensor
from warmturn.models.footprint import Footprint
from warmturn.runner import free_memory
from warmturn.runner.fit import require_fit
from warmturn.runner.loading import find, load
from warmturn.scheduler.default_budget import shared_memory_budget
from warmturn.settings import Settings, format_size

GIB = 1 << 30


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    tiny.save("llama", folder)
    (folder / "README.md").write_text("not needed")
    return folder


@pytest.fixture
def repo(llama, tmp_path):
    return shutil.copytree(llama, tmp_path / "repo")


@pytest.fixture
def hub(repo, tmp_path, monkeypatch):
    return FakeHub(monkeypatch, tmp_path / "hub", {"main": repo})


@pytest.fixture
def memory(tmp_path, monkeypatch):
    """A machine without cgroups or swap, whose memory the test sets."""
    memory = SimpleNamespace(available=16 * GIB, total=32 * GIB)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: memory)
    monkeypatch.setattr(psutil, "swap_memory", lambda: SimpleNamespace(free=0))
    monkeypatch.setattr(free_memory, "_THIS_PROCESS", tmp_path / "proc")
    monkeypatch.setattr(free_memory.sys, "platform", "linux")
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1000 * GIB))
    return memory


def edit_config(folder, **fields):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


def write_gguf(path, layers=1):
    """Write a file that has a llama's settings, and only its embedding and head."""
    path.parent.mkdir(exist_ok=True)
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_block_count(layers)
    writer.add_context_length(64)
    writer.add_embedding_length(32)
    writer.add_feed_forward_length(32)
    writer.add_head_count(2)
    writer.add_layer_norm_rms_eps(1e-5)
    for name in ("token_embd.weight", "output.weight"):
        writer.add_tensor(name, torch.zeros(16, 32).numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def write_header(path, kind, weights, architecture="llama"):
    """Write the start of a file that has so many weights of one type, and a long vocabulary."""
    writer = gguf.GGUFWriter(path, architecture)
    writer.add_string("tokenizer.huggingface.json", " " * (3 << 20))
    shape = (weights // 256, 256)
    size = math.prod(gguf.quant_shape_to_byte_shape(shape, kind))
    writer.add_tensor_info("token_embd.weight", shape, np.dtype("float32"), size, kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.close()
    return size


@pytest.fixture
def gguf_repo(repo):
    (repo / "model.safetensors").unlink()  # its config.json stays, as in many such repositories
    for layers, name in enumerate(["m-Q2_K", "m-Q4_K_M", "Q8_0/m-Q8_0", "m-BF16", "mmproj-F16"], 1):
        write_gguf(repo / f"{name}.gguf", layers)
    return repo


def test_only_what_is_needed_is_fetched_and_it_then_loads_offline(hub):
    folder = find_model("owner/name")
    assert hub.fetched[0] == "config.json" and hub.fetched[-1] == "model.safetensors"
    assert "README.md" not in hub.fetched
    hub.reachable = False
    assert find_model("owner/name") == folder
    with pytest.raises(ModelError, match="no route to the hub"):
        find_model("owner/name", "never-fetched")


@pytest.mark.parametrize("name", ["chat_template.json", "processor_config.json"])
def test_a_chat_template_that_is_kept_with_the_processor_is_fetched(hub, repo, name):
    (repo / name).write_text('{"chat_template": "{{ messages }}"}')
    assert (find_model("owner/name") / name).is_file()


def test_an_unsupported_family_stops_at_the_config(hub, repo):
    edit_config(repo, model_type="zaya")
    with pytest.raises(ModelError, match="zaya"):
        find_model("owner/name")
    assert hub.fetched == ["config.json"]


def test_an_unsupported_quantisation_stops_before_the_weights(hub, repo):
    (repo / "hf_quant_config.json").write_text('{"quantization": {"quant_algo": "FP3"}}')
    with pytest.raises(ModelError, match="FP3"):
        find_model("owner/name")
    assert "model.safetensors" not in hub.fetched


def test_a_revision_chooses_the_files(hub, repo, tmp_path):
    hub.revisions["v2"] = shutil.copytree(repo, tmp_path / "v2")
    edit_config(tmp_path / "v2", num_hidden_layers=5)
    assert len(read_spec("owner/name", revision="v2").parts) == 2 * 5
    assert hub.fetched == ["config.json"]
    assert len(read_spec(str(find("owner/name", Settings(revision="v2")))).parts) == 2 * 5
    assert len(read_spec("owner/name").parts) == 2 * 2
    with pytest.raises(ConfigError, match="is on this machine"):
        warmturn.LLM(repo, revision="v2")


def test_a_tag_chooses_one_gguf(hub, gguf_repo):
    assert find_model("owner/name").name == "m-Q4_K_M.gguf"
    assert find_model("owner/name:q8_0").name == "m-Q8_0.gguf"
    assert find_model("owner/name:Q8_0/m-Q8_0.gguf").name == "m-Q8_0.gguf"
    assert hub.fetched == ["m-Q4_K_M.gguf", "Q8_0/m-Q8_0.gguf"]
    hub.reachable = False
    assert len(read_spec("owner/name:Q8_0").parts) == 2 * 3
    with pytest.raises(ModelError, match=r"downloaded part .* hub is not available.*'Q2_K'"):
        find_model("owner/name:Q2_K")


def test_a_repository_without_the_default_tag_lists_its_tags(hub, gguf_repo):
    (gguf_repo / "m-Q4_K_M.gguf").unlink()
    with pytest.raises(ModelError, match=r"owner/name.*BF16, Q2_K, Q8_0"):
        find_model("owner/name")
    assert not hub.fetched


def test_a_folder_stands_for_its_only_gguf_model(tmp_path, repo):
    model = write_gguf(tmp_path / "alone" / "a.gguf")
    write_gguf(model.with_name("mmproj-F16.gguf"))
    model.with_name("._a.gguf").write_bytes(b"attributes")
    assert find_model(str(model.parent)) == find_model(str(model)) == model
    write_gguf(model.with_name("b.gguf"))
    with pytest.raises(ModelError, match=r"several.*a\.gguf, b\.gguf"):
        find_model(str(model.parent))
    with pytest.raises(ModelError, match=r"no file .*c\.gguf"):
        find_model(str(model.with_name("c.gguf")))
    write_gguf(repo / "beside.gguf")
    assert find_model(str(repo)) == repo


def test_a_tag_chooses_in_a_folder_before_the_hub(hub, gguf_repo, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "owner/name").mkdir(parents=True)
    assert find_model("owner/name:Q2_K").name == "m-Q2_K.gguf"
    model = write_gguf(tmp_path / "owner/name/Q8_0/local-Q8_0.gguf")
    assert find_model("owner/name:q8_0").absolute() == model
    assert find_model(f"{tmp_path}/owner/name:Q8_0") == model
    with pytest.raises(ModelError, match=r"the folder owner/name: .* the tags are: Q8_0$"):
        find_model("owner/name:Q4_K_M")
    with pytest.raises(ConfigError, match="is on this machine"):
        find_model("owner/name:Q8_0", "v2")
    assert hub.fetched == ["m-Q2_K.gguf"]


def test_a_config_stands_for_its_folder(repo):
    assert find_model(str(repo / "config.json")) == repo


@pytest.mark.parametrize("name", ["model.safetensors", "model.gguf"])
@pytest.mark.parametrize("keep", [0, 5, 200, -1, None])
def test_a_truncated_or_foreign_file_is_named(repo, name, keep):
    path = write_gguf(repo / name) if name.endswith("gguf") else repo / name
    path.write_bytes(b"<html>Sign in</html>" * 9 if keep is None else path.read_bytes()[:keep])
    with pytest.raises(ModelError, match=str(path)):
        load(find_model(str(path if name.endswith("gguf") else repo)), Settings(disk_cache=0))


@pytest.mark.parametrize("name", ["model.safetensors", "model.gguf"])
@pytest.mark.parametrize(
    ("content", "cause"),
    [("", "is empty"), ("version https://git-lfs.github.com/spec/v1\n", "is only a Git LFS")],
)
def test_a_file_whose_weights_never_arrived_says_so(repo, name, content, cause):
    (repo / name).write_text(content)
    model = repo / name if name.endswith("gguf") else repo
    with pytest.raises(ModelError, match=f"{name} {cause}"):
        load(find_model(str(model)), Settings(disk_cache=0))


def test_a_float_model_that_cannot_fit_is_not_downloaded(hub, repo, memory):
    # Each of its 2 layers has 3 * 64 * 2**26 weights in its MLP: 48 GiB in all, as bfloat16.
    edit_config(repo, intermediate_size=1 << 26, dtype="bfloat16")
    message = (
        r"at least 48 GiB of memory.* room for 16 GiB\. Try --quantization int4 \(13\.5 GiB\)$"
    )
    with pytest.raises(ModelError, match=message):
        find("owner/name", Settings(device="cpu", disk_cache=0))
    assert "model.safetensors" not in hub.fetched
    with pytest.raises(ModelError, match="at least 96 GiB"):
        find("owner/name", Settings(device="cpu", dtype="float32"))
    find("owner/name", Settings(device="cpu", quantization="int4", disk_cache=0))


def test_a_gguf_that_cannot_fit_is_refused_with_the_tags_that_would(
    hub, gguf_repo, memory, tmp_path
):
    sizes = {"m-IQ1_S": 5, "m-Q2_K": 10, "m-Q4_K_M": 20, "Q8_0/m-Q8_0": 40, "m-BF16": 60}
    hub.sizes = {f"{name}.gguf": size * GIB for name, size in sizes.items()}
    for name in sizes:
        small_llama().quantise([Type.Q8_0]).write(gguf_repo / f"{name}.gguf")
    remedies = r"Try --packed-cache 20GiB, or owner/name:Q2_K \(9 GiB\)$"
    with pytest.raises(ModelError, match=f"name:Q4_K_M does not.* {remedies}"):
        find("owner/name", Settings(device="cpu", packed_cache=0))
    # Mapped weights may take all of the machine's memory, and not only what is free.
    mapped = {"device": "cpu", "cache_dir": tmp_path}
    with pytest.raises(ModelError, match=r"room for 32 GiB.*Q4_K_M.*Q2_K"):
        find("owner/name:Q8_0", Settings(**mapped))
    assert not hub.fetched
    find("owner/name", Settings(**mapped))


@pytest.mark.parametrize("kind", [Type.BF16, Type.IQ2_XXS])
def test_a_gguf_that_loads_as_floats_is_measured_as_floats(hub, gguf_repo, memory, kind):
    hub.sizes["m-Q4_K_M.gguf"] = write_header(gguf_repo / "m-Q4_K_M.gguf", kind, 20 * GIB)
    with pytest.raises(ModelError, match=r"at least 36 GiB.* Try --quantization int4 \(10"):
        find("owner/name", Settings(device="cpu", packed_cache=0))
    assert not hub.fetched


@pytest.mark.parametrize(
    ("kind", "architecture", "cause"),
    [(Type.Q4_K, "mamba", "the architecture 'mamba'"), (Type.Q8_K, "llama", "as Q8_K")],
)
def test_an_unsupported_gguf_is_not_downloaded(hub, gguf_repo, kind, architecture, cause):
    path = gguf_repo / "m-Q4_K_M.gguf"
    write_header(path, kind, 256, architecture)
    with pytest.raises(ModelError, match=f"{path.name}.*{cause}"):
        find_model("owner/name")
    path.write_bytes(path.read_bytes()[: 2 << 20])
    with pytest.raises(ModelError, match=f"{path.name} is damaged"):
        find_model("owner/name")
    assert not hub.fetched


def test_a_download_needs_room_on_the_disk_only_once(hub, repo, monkeypatch):
    disk = SimpleNamespace(free=1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: disk)
    size = format_size((repo / "model.safetensors").stat().st_size)
    with pytest.raises(ModelError, match=f"download of {size}.* 1000 B free"):
        find_model("owner/name")
    disk.free = GIB
    folder = find_model("owner/name")
    disk.free = 0
    assert find_model("owner/name") == folder


def test_a_cgroups_limit_refuses_a_local_model_before_any_matrix_is_read(
    llama, memory, tmp_path, monkeypatch
):
    settings = Settings(device="cpu", disk_cache=0)
    size = load(llama, settings).weight_bytes
    (tmp_path / "proc").mkdir()
    (tmp_path / "proc/cgroup").write_text("0::/")
    (tmp_path / "proc/mountinfo").write_text(f"30 20 0:26 / {tmp_path} rw - cgroup2 cgroup2 rw")
    (tmp_path / "memory.max").write_text(str(size))
    load(llama, settings)
    (tmp_path / "memory.max").write_text(str(size - 1))
    monkeypatch.setattr(FileTensor, "read_rows", None)
    with pytest.raises(ModelError, match=f"{llama} does not fit.*int8.*int4"):
        load(llama, settings)


def test_a_packed_cache_is_suggested_if_mapped_weights_would_fit(memory):
    sizes = dict.fromkeys([None, "int8", "int4"], 18 * GIB)
    footprint = Footprint("model", sizes, None, is_quantised=True)
    with pytest.raises(ModelError, match=r"Try --packed-cache 20GiB$"):
        require_fit(footprint, Settings(device="cpu", packed_cache=GIB))
    require_fit(footprint, Settings(device="cpu", packed_cache=20 * GIB))
    with pytest.raises(ModelError, match="Try a smaller model"):
        require_fit(footprint, Settings(device="cpu", kernels="torch"))


def test_mapped_weights_are_not_free_memory_for_state():
    assert shared_memory_budget(30 * GIB, 0, mapped=21 * GIB) == shared_memory_budget(9 * GIB, 0)
    assert shared_memory_budget(30 * GIB, 0, mapped=31 * GIB) == GIB // 4
