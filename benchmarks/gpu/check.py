"""Check warmturn on this machine's GPU, offline, and print a report to paste into a bug report.

It runs the tests that are marked `gpu`, and then measures rates beside the GPU's own ceilings. It
ends within --minutes. Compiled kernels are kept, so if a first run is cut short, run it again.
To use another GPU than the first, set CUDA_VISIBLE_DEVICES.
"""

import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

import torch

from benchmarks.common.cli import argument_parser
from benchmarks.gpu.machine import describe_machine

_ROOT = Path(__file__).parents[2]
_GPU_MARK = "pytest.mark.gpu"
# The oracle and tier tests go first, so that a run that is cut short has done them. The others have
# far more to compile.
_FIRST_TESTS = ("cache", "store", "engine")
_TESTS_SHARE = 0.6  # of the time. The rates get the rest, and whatever the tests leave.
_GRACE_SECONDS = 10  # for a part that is stopped to print what it has
_LARGE_MODEL_BYTES = 20 * 2**30  # the least memory on which the larger model is measured
_WORKER_BYTES = 8 * 2**30  # of the GPU's memory, for each process of tests
_MOST_WORKERS = 8
_MOST_LINES = 120  # of one part's output


def main(argv: Sequence[str] | None = None) -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("--minutes", type=float, default=9.5, help="the limit for the whole check")
    parser.add_argument(
        "--all", action="store_true", help="the slow tests too: give more --minutes"
    )
    parser.add_argument("--only", choices=["tests", "rates"])
    parser.add_argument("--cpu", action="store_true", help="try the check itself, without a GPU")
    parser.add_argument("--folder", type=Path, help="on the drive to measure, with 15 GiB free")
    arguments = parser.parse_args(argv)
    seconds = 60 * arguments.minutes
    started = time.monotonic()

    print("### Machine\n", *(f"- {line}" for line in describe_machine()), sep="\n", flush=True)
    if not (arguments.cpu or torch.cuda.is_available()):
        sys.exit(
            f"\nFAILED: torch {torch.__version__} finds no GPU. It needs a driver, and a build of "
            "torch for CUDA or ROCm. To use another environment, give PYTHON=PATH/bin/python"
        )
    memory = 0 if arguments.cpu else torch.cuda.get_device_properties(0).total_memory
    verdicts = {}
    with tempfile.TemporaryDirectory(dir=arguments.folder) as folder:
        if arguments.only != "rates":
            share = 1 if arguments.only else _TESTS_SHARE
            command = _tests(memory, folder, arguments.all)
            verdicts["Tests"] = run_part("Tests", command, share * seconds)
        if arguments.only != "tests":
            left = started + seconds - time.monotonic()
            verdicts["Rates"] = run_part("Rates", _rates(memory, folder), left)

    print(f"\n### Result\n\nAfter {time.monotonic() - started:.0f} s:")
    for part, verdict in verdicts.items():
        print(f"- {part}: {verdict or 'passed'}")
    sys.exit(1 if any(verdicts.values()) else 0)


def gpu_test_files() -> list[str]:
    """Collecting the other files would take time, and need libraries that a user may lack."""
    files = sorted(_ROOT.glob("tests/**/test_*.py"))
    marked = [path for path in files if _GPU_MARK in path.read_text()]
    marked.sort(key=lambda path: path.parent.name not in _FIRST_TESTS)
    return [str(path.relative_to(_ROOT)) for path in marked]


def _tests(memory: int, folder: str, with_slow: bool) -> list[str]:
    # The slow ones have every family and format, which takes hundreds of compiles.
    marks = "gpu" if with_slow else "gpu and not slow"
    command = ["-m", "pytest", "-m", marks, "--quiet", "--tb=line", "--disable-warnings"]
    command += ["-p", "no:cacheprovider", f"--basetemp={folder}/tests"]
    # Most of the time goes to compiling kernels, on the CPU.
    workers = min(_MOST_WORKERS, os.cpu_count() or 1, memory // _WORKER_BYTES)
    if workers > 1 and find_spec("xdist"):
        command.append(f"--numprocesses={workers}")
    return command + gpu_test_files()


def _rates(memory: int, folder: str) -> list[str]:
    command = ["-m", "benchmarks.gpu", "--engines", "default", "no-graphs", "--folder", folder]
    if not memory:
        return [*command, "--device", "cpu", "--models", "tiny"]
    return [*command, "--models", "Qwen3.5-4B" if memory >= _LARGE_MODEL_BYTES else "Qwen3.5-0.8B"]


def run_part(title: str, arguments: list[str], seconds: float) -> str | None:
    """Run Python with these arguments, and print its output. Return what went wrong, if anything.

    Each part is a process, so that one that crashes the GPU's context or hangs spares the other.
    """
    print(f"\n### {title}\n", flush=True)
    paths = [str(_ROOT / "src"), *filter(None, [os.environ.get("PYTHONPATH")])]
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "PYTHONPATH": os.pathsep.join(paths)}
    # NVIDIA's containers set this. It rounds float32 products, which the tests hold to 1e-4.
    environment.pop("TORCH_ALLOW_TF32_CUBLAS_OVERRIDE", None)
    with tempfile.TemporaryFile("w+", errors="replace") as output:
        process = subprocess.Popen(
            [sys.executable, "-u", *arguments],
            cwd=_ROOT,
            env=environment,
            stdout=output,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        try:
            status = process.wait(max(0.0, seconds - _GRACE_SECONDS))
            problem = f"FAILED with status {status}" if status else None
        except subprocess.TimeoutExpired:
            problem = "NOT FINISHED in time. Run it again, or give FLAGS=--minutes=30"
        finally:
            _stop(process)
        output.seek(0)
        print(f"```\n{_for_pasting(output.read())}\n```", flush=True)
    return problem


def _stop(process: subprocess.Popen[bytes]) -> None:
    """End the process and those that it started. After an interrupt it prints what it has."""
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGINT)
        with suppress(subprocess.TimeoutExpired):
            process.wait(_GRACE_SECONDS)
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()


def _for_pasting(output: str) -> str:
    """Leave out the user's own folders, and the middle of a long output."""
    lines = output.replace(f"{_ROOT}/", "").replace(f"{Path.home()}/", "~/").strip().splitlines()
    if len(lines) > _MOST_LINES:
        half = _MOST_LINES // 2
        lines[half:-half] = [f"... {len(lines) - _MOST_LINES} more lines ..."]
    return "\n".join(lines)


if __name__ == "__main__":
    main()
