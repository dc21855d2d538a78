"""The flags of vLLM and llama.cpp: those that have an equal here, and advice for the others."""

import re
from collections.abc import Callable
from typing import NamedTuple, TypeVar

from warmturn.errors import ConfigError
from warmturn.settings import Settings

T = TypeVar("T")


class Alias(NamedTuple):
    """The flag that another engine's flag stands for, and how to write its value."""

    flag: str
    convert: Callable[[str], str] = str
    note: str = ""  # follows the spelling in the help


def _in_unit(flag: str, unit: str) -> Alias:
    """Return the alias of a flag whose value is a bare number of `unit`."""

    def convert(value: str) -> str:
        return value + unit if re.fullmatch(r"[\d.]+", value) else value

    return Alias(flag, convert, f" (in {unit})")


def _vllm_bytes(value: str) -> str:
    """To vLLM, a capital letter is a binary unit: `4G` is 4 GiB, and `4g` is 4 GB."""
    return value + "iB" if value.endswith(("K", "M", "G", "T")) else value


def _llama_slots(value: str) -> str:
    """To llama.cpp, -1 means the default."""
    return str(Settings.max_running) if value == "-1" else value


def _llama_name(value: str) -> str:
    """To llama.cpp, commas part several names."""
    if "," in value:
        raise ConfigError(f"a model has one name here, so give --alias one of {value!r}")
    return value


def _each(table: dict[str, T]) -> dict[str, T]:
    """Give each of the flags in a key, which has spaces between them, an entry of its own."""
    return {flag: value for flags, value in table.items() for flag in flags.split()}


ALIASES = _each(
    {
        "-m -hf -hfr --hf-repo": Alias("--model"),
        "-a --alias": Alias("--served-model-name", _llama_name),
        "--shutdown-timeout": Alias("--drain-seconds"),
        "--api-key-file": Alias("--api-keys-file"),
        "--chat-template-file": Alias("--chat-template"),
        "-q": Alias("--quantization"),
        "-c --ctx-size --max-model-len": Alias("--max-context"),
        "--offload-backend": Alias("--weight-offload"),
        "--cpu-offload-gb": _in_unit("--weight-offload-size", "GiB"),
        "-cmoe --cpu-moe": Alias("--cpu-experts"),
        "-mm": Alias("--mmproj"),
        "--no-mmproj": Alias("--language-model-only"),
        "-tp --tp --tp-size": Alias("--tensor-parallel-size"),
        "--disable-cuda-graph": Alias("--enforce-eager"),
        "--kv-cache-memory-bytes": Alias("--device-cache", _vllm_bytes),
        "-cram --cache-ram": _in_unit("--host-cache", "MiB"),
        "--spec-method": Alias("--speculate"),
        "-md --model-draft --spec-draft-model --spec-model": Alias("--draft-model"),
        "-hfd -hfrd --hf-repo-draft --spec-draft-hf": Alias("--draft-model"),
        "--spec-draft-n-max --draft-max --spec-tokens": Alias("--draft-tokens"),
        "-ub --ubatch-size --max-num-batched-tokens": Alias("--step-tokens"),
        "-np --parallel": Alias("--max-running", _llama_slots),
        "--max-num-seqs": Alias("--max-running"),
    }
)

# These flags ask for what an engine does anyway, and so are accepted. One that takes a value is
# accepted only with one of the values that are listed.
TRUE_OF_ENGINE: dict[str, tuple[str, ...]] = _each(
    {
        "--enable-prefix-caching --cache-prompt": (),
        "--enable-chunked-prefill -cb --cont-batching": (),
        "-kvu --kv-unified --no-context-shift": (),
        "-pp --pipeline-parallel-size -dp --data-parallel-size": ("1",),
        "-fa --flash-attn": ("auto",),
    }
)
# The same for warmturn's own HTTP server. A fleet's front end is Dynamo's.
TRUE_OF_SERVER: dict[str, tuple[str, ...]] = _each(
    {
        "--jinja --enable-auto-tool-choice --enable-prompt-tokens-details --metrics": (),
        "--reasoning-format": ("auto", "deepseek"),
    }
)

# What to do in the place of a flag that has no equal.
ADVICE = _each(
    {
        "-ngl --gpu-layers --n-gpu-layers -ngld --gpu-layers-draft": (
            "leave it out, since the whole model goes to the GPU if there is one. To save GPU "
            "memory, give --weight-offload-size SIZE or --cpu-experts. For no GPU, --device cpu"
        ),
        "-ncmoe --n-cpu-moe -ot --override-tensor": (
            "give --cpu-experts to keep all experts on the CPU, or --weight-offload-size SIZE"
        ),
        "-dev -mg --main-gpu": "give --device with torch's name, such as cpu or cuda:1",
        "--gpu-memory-utilization": (
            "leave it out, and the cache takes most of the free GPU memory. "
            "To limit it, give --device-cache SIZE"
        ),
        "-pp --pipeline-parallel-size -ts --tensor-split -sm --split-mode -ep "
        "--enable-expert-parallel": (
            "give --tensor-parallel-size N, which shares out the layers and experts among N GPUs"
        ),
        "--enable-dsa-cache-layer-split": "give --layer-split N, with the number of GPUs",
        "-dp --data-parallel-size": "for several copies of a model, run `warmturn fleet`",
        "--swap-space": "give --host-cache SIZE",
        "--slot-save-path": "state is saved without being asked. --cache-dir says where",
        "--no-enable-prefix-caching --no-cache-prompt": (
            "the cache is always on. A request with a new cache_salt gets no hit"
        ),
        "--cache-reuse --swa-full -ctxcp --ctx-checkpoints --swa-checkpoints --block-size "
        "--mamba-cache-mode": (
            "leave it out, since the cache manages its own pages and snapshots. "
            "--device-cache SIZE sets its size"
        ),
        "-ctk --cache-type-k -ctv --cache-type-v": (
            "leave it out to keep KV in the model's type. To round both keys and values to 8 bits, "
            "give --kv-cache-dtype int8"
        ),
        "--context-shift --keep": (
            "leave it out. A prompt that is too long gets the error on which agents compact"
        ),
        "-b --batch-size": "give --step-tokens (-ub), the most tokens in one forward pass",
        "-tb --threads-batch": "give --threads, which covers both prefill and decode",
        "-fa --flash-attn --attention-backend -cc --compilation-config": (
            "leave it out. --kernels chooses the kernels, and --enforce-eager uses no CUDA graphs"
        ),
        "--mlock --no-mmap -lm --load-mode --load-format --no-warmup": (
            "leave it out, since there is only one way to load a model"
        ),
        "--trust-remote-code": "leave it out, since a checkpoint's own code is never run",
        "--tokenizer --tokenizer-mode": "leave it out, since the model's own tokenizer is used",
        "-hff --hf-file": "name the file by its tag, as in OWNER/REPO:Q4_K_M",
        "-hft --hf-token": "set the variable HF_TOKEN, or run `hf auth login`",
        "--download-dir": "set the variable HF_HUB_CACHE",
        "--offline": "set the variable HF_HUB_OFFLINE=1",
        "--tool-call-parser --reasoning-parser --reasoning-format": (
            "leave it out, since calls and reasoning are read as the chat template writes them"
        ),
        "--no-jinja": "prompts always come from a Jinja template. --chat-template FILE replaces it",
        "--chat-template-kwargs --default-chat-template-kwargs -rea --reasoning "
        "--reasoning-effort --reasoning-budget": (
            "send reasoning_effort or chat_template_kwargs with each request"
        ),
        "--temp --temperature --top-k --top-p --min-p --repeat-penalty --presence-penalty "
        "--frequency-penalty -s --seed -n --predict --n-predict --generation-config "
        "--override-generation-config": (
            "send sampling options with each request. The defaults are the model's own"
        ),
        "-sc --speculative-config --spec-type": (
            "give --speculate ngram, --speculate mtp or --draft-model MODEL"
        ),
        "--rope-scaling --rope-scale --yarn-orig-ctx --hf-overrides --override-kv": (
            "change config.json in a copy of the model's folder, and serve that"
        ),
        "--lora --enable-lora --lora-modules": "merge the adapter into the model, and serve that",
        "-mmu --mmproj-url": "download the file, and give --mmproj FILE",
        "--limit-mm-per-prompt": "give --max-images, the most images in one request",
        "--kv-events-config": "give --kv-events ENDPOINT",
        "--kv-transfer-config": (
            "give --remote-cache URL. For an LMCache server, that is lmcache://HOST:PORT"
        ),
        "--allowed-origins --cors-origins": "give --allow-origin ORIGIN, once for each site",
        "--ssl-keyfile --ssl-certfile --ssl-key-file --ssl-cert-file": (
            "put a proxy that speaks TLS in front of the server"
        ),
    }
)
