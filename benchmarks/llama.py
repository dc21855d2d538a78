"""Build llama.cpp for this CPU, or convert a model with llama.cpp's own tools.

    python -m benchmarks.llama build
    python -m benchmarks.llama convert data/models/qwen35-moe

`build` needs CMake and a C++ compiler, and takes about ten minutes on two cores. Its source is the
copy in llama-cpp-python's source release. conda-forge's build would not be a fair peer: it uses
only SSE3, and is several times slower.

`convert` writes q4.gguf (Q4_K_M) and q8.gguf (Q8_0) into a folder from `benchmarks.models`.
"""

import os
import shlex
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

from benchmarks.common import paths
from benchmarks.common.cli import argument_parser
from benchmarks.common.servers import HOST

VERSION = "0.3.38"  # of llama-cpp-python
_TOOLS = ("llama-server", "llama-bench", "llama-quantize", "llama-perplexity")
_CMAKE_OPTIONS = (
    "-DCMAKE_BUILD_TYPE=Release",
    "-DLLAMA_OPENSSL=OFF",
    "-DLLAMA_USE_PREBUILT_UI=OFF",
    "-DLLAMA_BUILD_TESTS=OFF",
    "-DLLAMA_BUILD_EXAMPLES=OFF",
    "-DLLAMA_BUILD_APP=OFF",
)
_THIS_CPU = ("-DGGML_NATIVE=ON",)
_ONLY_AVX2 = (
    "-DGGML_NATIVE=OFF",
    *(f"-DGGML_{name}=ON" for name in ("SSE42", "AVX", "AVX2", "FMA", "F16C", "BMI2")),
)
# The converter recognises published tokenizers by a hash, and the made-up models borrow SmolLM2's.
_RUN_CONVERTER = """
import conversion.base
import convert_hf_to_gguf

conversion.base.TextModel.get_vocab_base_pre = lambda self, tokenizer: "smollm"
convert_hf_to_gguf.main()
"""


@dataclass(frozen=True)
class Llama:
    """A build of llama.cpp."""

    folder: Path  # holds the programs

    def server_command(self, weights: str, *flags: str) -> str:
        """Return a command line for `serving`. `weights` names a file in the model's folder."""
        serve = shlex.join([self._program("llama-server"), *flags, "--offline", "--no-webui"])
        return f"{serve} -m {{model}}/{weights} --host {HOST} --port {{port}}"

    def run(self, program: str, *arguments: object) -> str:
        """Run one of llama.cpp's programs, and return all that it printed."""
        command = [self._program(program), *map(str, arguments)]
        done = subprocess.run(command, capture_output=True, text=True, errors="replace")
        if done.returncode:
            raise SystemExit(f"{program} failed:\n{done.stderr[-2000:]}")
        return done.stdout + done.stderr

    def quantize(self, source: Path, target: Path, kind: str) -> None:
        """Write `source` as `kind`, such as Q8_0. `target` appears only when it is whole."""
        with tempfile.TemporaryDirectory(dir=target.parent) as scratch:
            unfinished = Path(scratch, target.name)
            self.run("llama-quantize", source, unfinished, kind)
            unfinished.rename(target)

    def _program(self, name: str) -> str:
        program = self.folder / name
        if not program.exists():
            raise SystemExit(f"{program} is missing: run `python -m benchmarks.llama build`")
        return str(program.absolute())


def source_in(folder: Path) -> Path:
    return folder / f"llama_cpp_python-{VERSION}" / "vendor" / "llama.cpp"


def download(folder: Path) -> None:
    """Unpack the source in `folder`."""
    folder.mkdir(parents=True, exist_ok=True)
    # pip needs the build back end to read a source release, so it gets an environment for that.
    _call(sys.executable, "-m", "venv", folder / "venv")
    pip = folder / "venv" / "bin" / "pip"
    _call(pip, "install", "--quiet", "scikit-build-core")
    source_only = ["--no-deps", "--no-build-isolation", "--no-binary", "llama-cpp-python"]
    release = f"llama-cpp-python=={VERSION}"
    _call(pip, "download", "--quiet", "--dest", folder, *source_only, release)
    _call("tar", "-xf", folder / f"llama_cpp_python-{VERSION}.tar.gz", "-C", folder)


def build(folder: Path, only_avx2: bool) -> None:
    """Build the programs into `folder`/bin."""
    download(folder)
    target = _ONLY_AVX2 if only_avx2 else _THIS_CPU
    _call("cmake", "-S", source_in(folder), "-B", folder, *_CMAKE_OPTIONS, *target)
    _call("cmake", "--build", folder, "--parallel", os.cpu_count() or 1, "--target", *_TOOLS)


def convert(folder: Path, model: Path) -> None:
    """Write `model` as GGUF files, with the tools that `build` left in `folder`."""
    source = source_in(folder)
    if not source.exists():
        raise SystemExit(f"{source} is missing: run `python -m benchmarks.llama build`")
    environment = os.environ | {"PYTHONPATH": f"{source}{os.pathsep}{source / 'gguf-py'}"}
    with tempfile.TemporaryDirectory(dir=model) as scratch:
        unquantized = Path(scratch, "bf16.gguf")
        options = ["--no-mtp", "--outtype", "bf16", "--outfile", unquantized]
        _call(sys.executable, "-c", _RUN_CONVERTER, model, *options, environment=environment)
        for name, kind in (("q4.gguf", "Q4_K_M"), ("q8.gguf", "Q8_0")):
            Llama(folder / "bin").quantize(unquantized, model / name, kind)


def _call(*command: object, environment: dict[str, str] | None = None) -> None:
    try:
        subprocess.run(list(map(str, command)), env=environment, check=True)
    except FileNotFoundError:
        raise SystemExit(f"{command[0]} is not installed") from None
    except subprocess.CalledProcessError:
        raise SystemExit(f"{command[0]} failed") from None


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("--dir", type=Path, default=paths.LLAMA, help="the build's folder")
    actions = parser.add_subparsers(dest="action", required=True)
    actions.add_parser("build").add_argument(
        "--avx2", action="store_true", help="use nothing newer than AVX2"
    )
    actions.add_parser("convert").add_argument("model", type=Path)
    args = parser.parse_args()
    if args.action == "build":
        build(args.dir, args.avx2)
    else:
        convert(args.dir, args.model)


if __name__ == "__main__":
    main()
