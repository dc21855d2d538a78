"""Fuzzes each target in a process of its own: `PYTHONPATH=tests python -m fuzz [TARGET...]`."""

import argparse
import hashlib
import os
import random
import subprocess
import sys
import time
from importlib import import_module
from pathlib import Path

from fuzz import TARGETS

SECONDS_FOR_ONE_INPUT = 20
MEGABYTES = 2048


def main():
    parser = argparse.ArgumentParser(prog="python -m fuzz", description=__doc__)
    parser.add_argument("targets", nargs="*", metavar="TARGET", help=", ".join(TARGETS))
    parser.add_argument("--seconds", type=int, default=600, help="for each target")
    parser.add_argument(
        "--folder", type=Path, default=Path("build/fuzz"), help="keeps inputs between runs"
    )
    parser.add_argument("--child", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if unknown := set(options.targets) - set(TARGETS):
        parser.error(f"no target is named {min(unknown)}")
    for name in options.targets or TARGETS:
        folder = options.folder / name
        if options.child:
            fuzz(name, folder, options.seconds)
            continue
        # atheris ends the process in which it runs.
        flags = ["--child", f"--seconds={options.seconds}", f"--folder={options.folder}"]
        before = os.times()
        child = subprocess.run([sys.executable, "-m", "fuzz", name, *flags])
        after = os.times()
        if child.returncode:
            sys.exit(f"{name} failed. The input is in {folder}")
        used = after.children_user - before.children_user
        used += after.children_system - before.children_system
        print(f"{name}: nothing found in {used:.0f} CPU seconds", flush=True)
        time_kept_inputs(name, folder, options.seconds / 10)


def fuzz(name, folder, seconds):
    import atheris

    with atheris.instrument_imports(include=["warmturn"]):
        target = import_module(f"fuzz.{name}")
    corpus = folder / "corpus"
    corpus.mkdir(parents=True, exist_ok=True)
    for seed in target.seeds():
        (corpus / hashlib.sha1(seed).hexdigest()).write_bytes(seed)
    flags = [
        f"-max_total_time={seconds}",
        f"-max_len={getattr(target, 'MAX_BYTES', 4096)}",
        f"-timeout={SECONDS_FOR_ONE_INPUT}",
        f"-rss_limit_mb={MEGABYTES}",
        f"-artifact_prefix={folder}/",
        "-len_control=0",  # or inputs stay short for most of a run
        "-print_final_stats=1",
    ]
    if words := getattr(target, "WORDS", ()):
        escaped = ("".join(f"\\x{byte:02x}" for byte in word.encode()) for word in words)
        (folder / "words").write_text("".join(f'"{word}"\n' for word in escaped))
        flags.append(f"-dict={folder / 'words'}")
    atheris.Setup([sys.argv[0], *flags, str(corpus)], target.check)
    atheris.Fuzz()


def time_kept_inputs(name, folder, seconds):
    target = import_module(f"fuzz.{name}")
    if not hasattr(target, "time"):
        return
    paths = list((folder / "corpus").iterdir())
    random.shuffle(paths)
    deadline = time.monotonic() + seconds
    timed = 0
    while timed < len(paths) and time.monotonic() < deadline:
        try:
            target.time(paths[timed].read_bytes())
        except AssertionError as error:
            sys.exit(f"{name} is slow on {paths[timed]}: {error}")
        timed += 1
    print(f"{name}: time is in proportion to length for {timed} inputs", flush=True)


if __name__ == "__main__":
    main()
