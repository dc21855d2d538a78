"""C compilers that behave like those of other systems."""

import os


def script(path, body):
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)
    return str(path)


def without_openmp(folder, last_flags=""):
    """Return a compiler that, like Apple's, refuses -fopenmp and has no omp.h."""
    (folder / "omp.h").write_text("#error there is no omp.h\n")
    real = os.environ.get("CC") or "cc"
    return script(
        folder / "cc-without-openmp",
        f"""case " $* " in *" -fopenmp "*) echo "error: unsupported option" >&2; exit 1;; esac
exec {real} -I{folder} "$@" {last_flags}""",
    )
