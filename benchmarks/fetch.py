"""Put the public traces into data/traces, from GitHub or from a copy that you have.

    python -m benchmarks.fetch
    python -m benchmarks.fetch --weka ../kv-cache-tester/traces --mooncake conversation.jsonl.gz

Each source is a path or an http(s) address. A path may be a file, a folder or an archive. An
address is that of the folder which holds the files. With one source given, only that is fetched.

The WEKA traces are WEKA's. The Mooncake trace is Moonshot AI's and Tsinghua University's. Both
repositories are under Apache-2.0.
"""

import hashlib
import shutil
import tempfile
from dataclasses import dataclass
from pathlib import Path, PurePath

import httpx
from rich.progress import track

from benchmarks.common import paths
from benchmarks.common.cli import argument_parser
from warmturn.errors import ConfigError
from warmturn.sim.traces.files import texts
from warmturn.sim.traces.limits import Allowances

_GITHUB = "https://raw.githubusercontent.com"
_WEKA_COMMIT = "94f6046dfd9c0c8bc0cdb24a5aa6579bac8669bf"
_MOONCAKE_COMMIT = "3cca71daccf2a7afb8fe3f0295358f70e3a69fdb"
# The figures use 355 of WEKA's 739 sessions: every second number from each first to its last.
_WEKA_RANGES = (
    (1, 3), (6, 24), (27, 29), (32, 86), (89, 167), (170, 202), (205, 239), (242, 284),
    (287, 369), (372, 376), (380, 382), (386, 388), (392, 394), (397, 399), (402, 404),
    (408, 416), (419, 423), (427, 427), (430, 430), (434, 438), (441, 441), (445, 449),
    (452, 738),
)  # fmt: skip


class FetchError(Exception):
    pass


@dataclass(frozen=True)
class Dataset:
    name: str  # of its folder under data/traces
    address: str
    files: tuple[str, ...]
    sha256: str  # of the files' bytes, one file after another


WEKA = Dataset(
    "weka",
    f"{_GITHUB}/callanjfox/kv-cache-tester/{_WEKA_COMMIT}/traces",
    tuple(
        f"trace_{number:04}.json"
        for first, last in _WEKA_RANGES
        for number in range(first, last + 1, 2)
    ),
    "cce49906bac543edd6b9eb509e129d54d37bb5db4c1d1d955575ea0f5b7790a2",
)
MOONCAKE = Dataset(
    "mooncake",
    f"{_GITHUB}/kvcache-ai/Mooncake/{_MOONCAKE_COMMIT}/FAST25-release/traces",
    ("conversation_trace.jsonl",),
    "b8cbb061a85206d729d91cdc2981f43c9e0d99209dce588d3af5f7934408b9df",
)
DATASETS = (WEKA, MOONCAKE)


def fetch(dataset: Dataset, source: str, folder: Path) -> None:
    """Put the dataset's files into `folder`, unless it has the right ones already.

    Nothing is written there until every file has arrived. Files whose checksum is wrong are kept,
    since they may still be worth replaying, but that is an error.
    """
    if _has_checksum(dataset, folder):
        return
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".fetch-", dir=folder.parent) as name:
        scratch = Path(name)
        if source.startswith(("http://", "https://")):
            _download(dataset, source, scratch)
        else:
            _copy(dataset, Path(source), scratch)
        if missing := [file for file in dataset.files if not (scratch / file).exists()]:
            raise FetchError(f"{source} lacks {len(missing)} of the files, such as {missing[0]}")
        folder.mkdir(exist_ok=True)
        for file in dataset.files:
            shutil.move(scratch / file, folder / file)
    if not _has_checksum(dataset, folder):
        raise FetchError(
            f"the files in {folder} are not those that docs/benchmarks.md was measured on, "
            "so they will give other figures"
        )


def _download(dataset: Dataset, address: str, folder: Path) -> None:
    with httpx.Client(timeout=60, follow_redirects=True) as http:
        for file in track(dataset.files, dataset.name, transient=True):
            url = f"{address.rstrip('/')}/{file}"
            try:
                response = http.get(url)
            except (httpx.HTTPError, httpx.InvalidURL) as error:
                raise FetchError(f"cannot download {url}: {error}") from error
            if not response.is_success:
                raise FetchError(f"cannot download {url}: HTTP {response.status_code}")
            (folder / file).write_bytes(response.content)


def _copy(dataset: Dataset, source: Path, folder: Path) -> None:
    """Unpack the dataset's files from `source`, and pass over any others."""
    for text in texts(source, Allowances()):
        file = PurePath(text.name).name
        if len(dataset.files) == 1 and text.name == str(source):
            file = dataset.files[0]  # a file that was given by itself may have any name
        if file in dataset.files:
            with (folder / file).open("wb") as copy:
                copy.writelines(text.chunks)


def _has_checksum(dataset: Dataset, folder: Path) -> bool:
    digest = hashlib.sha256()
    for file in dataset.files:
        if not (folder / file).is_file():
            return False
        digest.update((folder / file).read_bytes())
    return digest.hexdigest() == dataset.sha256


def main(arguments: list[str] | None = None) -> None:
    parser = argument_parser(__doc__)
    for dataset in DATASETS:
        parser.add_argument(f"--{dataset.name}", metavar="SOURCE")
    parser.add_argument("--dir", type=Path, default=paths.TRACES, help="holds the traces' folders")
    args = parser.parse_args(arguments)
    sources = {dataset: source for dataset in DATASETS if (source := getattr(args, dataset.name))}
    if not sources:
        sources = {dataset: dataset.address for dataset in DATASETS}
    for dataset, source in sources.items():
        folder = args.dir / dataset.name
        try:
            fetch(dataset, source, folder)
        except (FetchError, ConfigError, OSError) as error:
            raise SystemExit(str(error)) from None
        print(folder)


if __name__ == "__main__":
    main()
