"""Describes the machine and its libraries, for a bug report. It names no user, host or path."""

import os
import platform
import shutil
import subprocess
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

import psutil
import torch

_PACKAGES = ("torch", "triton", "transformers", "flashinfer-python", "fla-core")
_GIB = 2**30


def describe_machine() -> list[str]:
    commit = _output_of("git", "-C", str(Path(__file__).parent), "describe", "--always", "--dirty")
    toolkit = f"ROCm {torch.version.hip}" if torch.version.hip else f"CUDA {torch.version.cuda}"
    drivers = _output_of("nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader")
    ram = psutil.virtual_memory().total / _GIB
    lines = [
        f"warmturn {commit or 'at an unknown commit'}, Python {platform.python_version()}",
        f"{platform.platform()}, {os.cpu_count()} CPUs, {ram:.0f} GiB of RAM",
        ", ".join(f"{name} {_version(name)}" for name in _PACKAGES),
    ]
    if torch.cuda.is_available():
        lines.append(f"{toolkit}, driver {drivers.splitlines()[0] if drivers else 'unknown'}")
    for index in range(torch.cuda.device_count()):
        gpu = torch.cuda.get_device_properties(index)
        chip = gpu.gcnArchName if torch.version.hip else f"sm_{gpu.major}{gpu.minor}"
        lines.append(f"GPU {index}: {gpu.name}, {chip}, {gpu.total_memory / _GIB:.0f} GiB")
    return lines


def _version(package: str) -> str:
    try:
        return version(package)
    except PackageNotFoundError:
        return "missing"


def _output_of(*command: str) -> str:
    """Return what a program prints, or nothing if it is missing or fails."""
    if not shutil.which(command[0]):
        return ""
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    return done.stdout.strip() if done.returncode == 0 else ""
