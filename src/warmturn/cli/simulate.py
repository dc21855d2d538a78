"""`warmturn simulate`: its flags and their checks. `simulation.py` does the work."""

from dataclasses import replace
from math import inf
from pathlib import Path
from typing import Annotated, Any

import typer

from warmturn.cli import closed_loop, options
from warmturn.cli.command import Config
from warmturn.cli.flags import flag_of
from warmturn.cli.options import option
from warmturn.core.routing import ROUTINGS
from warmturn.errors import ConfigError
from warmturn.settings import POLICIES, SCHEDULINGS, Settings, naming, parse_size

_MOST_OVERHEAD = 60  # seconds
_LEAST_PACK_RATIO = 0.01
# Without traces, only these parameters have an effect.
_FOR_A_PLAN = (
    *("config", "as_json", "model", "revision", "dtype", "kv_cache_dtype", "snapshot_dtype"),
    *("gpu", "tensor_parallel_size", "layer_split", "gpu_memory_utilization"),
)


def _rate(text: str, default: str) -> Any:
    return option("Machine", text, metavar="SIZE", show_default=default)


def simulate(
    context: typer.Context,
    traces: options.Traces = None,
    config: Config = None,
    model: Annotated[
        str | None, option("Model", "A Hugging Face id, a folder, a GGUF or a config.json.")
    ] = None,
    revision: options.Revision = None,
    dtype: options.Dtype = Settings.dtype,
    kv_cache_dtype: Annotated[
        str | None, option("Model", "auto, fp8, int8, or a type of vLLM's or SGLang's.")
    ] = None,
    snapshot_dtype: Annotated[str | None, option("Model", "auto or int8.")] = None,
    device_cache: options.DeviceCache = None,
    host_cache: options.HostCache = None,
    kv_offloading_size: options.KvOffloadingSize = None,
    disk_cache: options.DiskCache = None,
    policy: Annotated[str | None, option("Cache", "default, lru, oracle, vllm or sglang.")] = None,
    pack: Annotated[str | None, options.PACK] = None,
    pack_ratio: Annotated[
        float | None,
        option("Cache", "Packed over raw size.", show_default="as measured", metavar="RATIO"),
    ] = None,
    block_size: Annotated[
        int | None, option("Engines", "vLLM's.", show_default="64", metavar="TOKENS")
    ] = None,
    mamba_full_memory_ratio: Annotated[
        float | None, option("Engines", "SGLang's.", show_default="0.11", metavar="RATIO")
    ] = None,
    swa_full_tokens_ratio: Annotated[
        float | None, option("Engines", "SGLang's.", show_default="0.8", metavar="RATIO")
    ] = None,
    mamba_ssm_dtype: Annotated[
        str | None,
        option(
            "Engines",
            "The type of their recurrent state.",
            "--mamba-ssm-dtype",
            "--mamba-ssm-cache-dtype",
            show_default="float32",
        ),
    ] = None,
    spread: options.Spread = "0s",
    serial: Annotated[
        bool, option("Workload", "Serve each request alone and at once.", "--serial")
    ] = False,
    subagents: options.Subagents = True,
    generate: options.Generate = 0,
    seed: options.Seed = 0,
    copies: Annotated[
        int, option("Workload", "Replay each trace this many times.", min=1, max=1000)
    ] = 1,
    is_closed: closed_loop.IsClosed = False,
    active_sessions: closed_loop.ActiveSessions = None,
    duration: closed_loop.Duration = None,
    max_think: closed_loop.MaxThink = None,
    workers: Annotated[int, option("Fleet", "Each has the budgets.", min=1, max=1024)] = 1,
    routing: Annotated[
        str | None, option("Fleet", ", ".join(ROUTINGS) + ".", show_default="all of them")
    ] = None,
    scheduling: Annotated[str | None, option("Scheduling", "sessions, or fcfs.")] = None,
    step_tokens: options.StepTokens = None,
    decode_interval: Annotated[int | None, options.DECODE_INTERVAL] = None,
    max_running: Annotated[int | None, options.MAX_RUNNING] = None,
    max_queue: options.MaxQueue = Settings.max_queue,
    queue_timeout: options.QueueTimeout = Settings.queue_timeout,
    gpu: Annotated[
        str | None,
        option("Machine", "Such as H100. Sets the rates and the device budget.", metavar="NAME"),
    ] = None,
    tensor_parallel_size: Annotated[
        int,
        option(
            "Machine",
            "The GPUs that share each layer's weights.",
            "--tensor-parallel-size",
            "--tp-size",
            "--tp",
            "-tp",
            min=1,
            max=1024,
        ),
    ] = 1,
    layer_split: Annotated[
        int, option("Machine", "Copies of those GPUs, with 1/N of the layers' KV.", min=1, max=64)
    ] = 1,
    gpu_memory_utilization: Annotated[
        float | None,
        option("Machine", "The share of a --gpu's memory in use.", show_default="0.92"),
    ] = None,
    tflops: Annotated[
        float | None, option("Machine", "Each GPU's sustained compute.", show_default="400")
    ] = None,
    memory_rate: Annotated[
        str | None, _rate("Memory that a GPU reads in a second.", "2.5TB")
    ] = None,
    host_rate: Annotated[
        str | None, _rate("Copied between a GPU and RAM in a second.", "25GB")
    ] = None,
    disk_rate: Annotated[
        str, option("Machine", "Read or written on disk in a second.", metavar="SIZE")
    ] = "3GB",
    unpack_rate: Annotated[str | None, _rate("Unpacked by a GPU in a second.", "250GB")] = None,
    cpu_unpack_rate: Annotated[
        str, option("Machine", "Unpacked by the CPU in a second.", metavar="SIZE")
    ] = "6GB",
    step_overhead: Annotated[
        float, option("Machine", "A fixed cost of each step.", metavar="SECONDS")
    ] = 0,
    sequence_overhead: Annotated[
        float, option("Machine", "A fixed cost of each sequence in a step.", metavar="SECONDS")
    ] = 0,
    as_json: options.AsJson = False,
    report: Annotated[
        Path | None, option("Output", "Write an HTML page with plots.", metavar="FILE")
    ] = None,
    target_hit_rate: Annotated[
        str | None,
        option("Output", "Find the budgets for a hit rate, such as 95%.", metavar="RATE"),
    ] = None,
    write_trace: Annotated[
        Path | None, option("Output", "Save the sessions that are made up.", metavar="FILE")
    ] = None,
) -> None:
    """Replay traces through the server's cache, without weights.

    Give several budgets, policies or schedulings, with commas between them, for a sweep.
    Without traces, it prints only what the model's weights and state take.
    """
    from warmturn.cli.simulation import (
        ModelFlags,
        Sweep,
        load_trace,
        run,
        save_generated,
        show_plan,
    )
    from warmturn.plan.gpus import find_gpu
    from warmturn.sim.engines.setups import check_flags
    from warmturn.sim.machine import Machine
    from warmturn.sim.setup import ENGINES, EngineOptions

    has_workload = bool(traces or generate)
    if (traces and generate) or not (has_workload or model):
        raise ConfigError("give either traces, or --generate with a number of sessions")
    if write_trace and not generate:
        raise ConfigError("--write-trace saves made-up sessions, so it needs --generate")
    if not has_workload:
        _check_only_planning(context)
    if routing and workers == 1:
        raise ConfigError("--routing needs --workers of 2 or more")
    if model is None and (report or target_hit_rate or not write_trace):
        raise ConfigError("--model is missing: give a Hugging Face id, a folder or a config.json")
    sizes = {
        "memory_rate": memory_rate,
        "host_rate": host_rate,
        "disk_rate": disk_rate,
        "unpack_rate": unpack_rate,
        "cpu_unpack_rate": cpu_unpack_rate,
    }
    rates: dict[str, Any] = {
        name: options.size_of(name, size) or 0 for name, size in sizes.items() if size is not None
    }
    if tflops is not None:
        rates["flops"] = tflops * 1e12
    if not all(0 < rate < inf for rate in rates.values()):
        raise ConfigError("--tflops and the machine's rates must be above 0")
    if pack_ratio is not None and not _LEAST_PACK_RATIO <= pack_ratio <= 1:
        raise ConfigError(f"--pack-ratio must be from {_LEAST_PACK_RATIO} to 1, not {pack_ratio}")
    if not (0 <= step_overhead <= _MOST_OVERHEAD and 0 <= sequence_overhead <= _MOST_OVERHEAD):
        raise ConfigError(
            f"--step-overhead and --sequence-overhead must be from 0 to {_MOST_OVERHEAD} seconds"
        )
    card = None if gpu is None else find_gpu(gpu)
    one_gpu = replace(
        card.machine if card else Machine(),
        **rates,
        step_overhead=step_overhead,
        sequence_overhead=sequence_overhead,
    )
    limits = {
        "step_tokens": options.tokens_of("step_tokens", step_tokens),
        "decode_interval": decode_interval,
        "max_running": max_running,
        "max_queue": max_queue,
        "queue_timeout": queue_timeout,
    }
    policies = (*POLICIES, "oracle", *ENGINES)
    sweep = Sweep(
        device=_parse_sizes("device_cache", device_cache),
        host=_parse_sizes("host_cache", options.host_budget(host_cache, kv_offloading_size)),
        disk=_parse_sizes("disk_cache", disk_cache),
        policies=[] if policy is None else _parse_names(policy, "policy", policies),
        scheduling={name: value for name, value in limits.items() if value is not None},
        serial=serial,
        machine=one_gpu.with_gpus(tensor_parallel_size * layer_split),
        target=None if target_hit_rate is None else _parse_hit_rate(target_hit_rate),
        workers=workers,
        routings=_parse_routings(routing, workers),
        schedulings=(
            [] if scheduling is None else _parse_names(scheduling, "scheduling", SCHEDULINGS)
        ),
        pack=pack,
        pack_ratio=pack_ratio,
        closed_loop=closed_loop.parse(is_closed, active_sessions, duration, max_think),
        engine=EngineOptions(
            block_size, mamba_full_memory_ratio, swa_full_tokens_ratio, mamba_ssm_dtype
        ),
    )
    only_ours = {
        "pack": pack,
        "pack_ratio": pack_ratio,
        "unpack_rate": unpack_rate,
        "scheduling": scheduling,
        "decode_interval": decode_interval,
        "snapshot_dtype": snapshot_dtype,
    }
    check_flags(sweep.policies, sweep.engine, only_ours)
    spread_seconds = options.seconds_of("spread", spread)
    if report and (report.is_dir() or not report.parent.is_dir()):
        raise ConfigError(f"cannot write {report}: name a file, in a folder that exists")
    if report and report.resolve() in [path.resolve() for path in traces or ()]:
        raise ConfigError(f"the report would overwrite the trace {report}: name another file")
    if write_trace:
        save_generated(write_trace, generate, seed)
    if model is None:
        return
    flags = ModelFlags(
        model,
        revision,
        dtype,
        kv_cache_dtype,
        snapshot_dtype,
        tensor_parallel_size,
        card,
        gpu_memory_utilization,
        layer_split,
    )
    plan = flags.plan()  # a model that cannot be planned is refused before any trace is read
    if not has_workload:
        show_plan(plan, as_json)
        return
    trace = load_trace(
        traces or [], generate, seed, spread_seconds, subagents, copies, flags.model, flags.revision
    )
    if trace.server:
        plan = flags.plan(trace.server)
    run(trace, plan, sweep, as_json, report)


def _check_only_planning(context: typer.Context) -> None:
    """Refuse a flag that only a replay would heed. A file or a variable may be meant for both."""
    for parameter in context.command.params:
        source = context.get_parameter_source(parameter.name or "")
        is_typed = source is not None and source.name == "COMMANDLINE"
        if is_typed and parameter.name not in _FOR_A_PLAN:
            raise ConfigError(
                f"{flag_of(parameter)} is for a replay: "
                "give either traces, or --generate with a number of sessions"
            )


def _parse_sizes(name: str, text: str | None) -> list[int]:
    """Return the distinct sizes in a comma-separated list, from the smallest."""
    with naming(name):
        return [] if text is None else sorted({parse_size(size) for size in text.split(",")})


def _parse_routings(text: str | None, workers: int) -> list[str]:
    if workers == 1:
        return ["cache-aware"]  # with one worker, every routing gives the same result
    return _parse_names(text, "routing", ROUTINGS) if text else list(ROUTINGS)


def _parse_names(text: str, flag: str, known: tuple[str, ...]) -> list[str]:
    """Return the distinct names in a comma-separated list, in order. All must be `known`."""
    names = list(dict.fromkeys(name.strip().lower() for name in text.split(",")))
    for name in names:
        if name not in known:
            raise ConfigError(
                f"{flag} must be {', '.join(known[:-1])} or {known[-1]}, not {name!r}"
            )
    return names


def _parse_hit_rate(text: str) -> float:
    try:
        value = float(text[:-1]) / 100 if text.endswith("%") else float(text)
    except ValueError:
        value = inf  # refused below
    if not 0 < value <= 1:
        raise ConfigError(f"{text!r} is not a hit rate: write one such as 0.95 or 95%")
    return value
