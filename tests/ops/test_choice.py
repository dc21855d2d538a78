"""A kernel is used only if it equals torch, and one that does not is named in the log."""

import pytest
import torch

from warmturn.ops.cuda.choice import Candidate, Chooser, Unsupported

X = torch.tensor([1.0, 2.0, torch.nan])


def double(x):
    return 2 * x


def raising(error):
    def run(*_):
        raise error

    return run


def choose(chooser, *candidates, signature=0):
    return chooser.choose("doubling", signature, candidates, double, lambda f: [f(X)], X.dtype)


OURS = Candidate("Triton", lambda: lambda x: x + x)


@pytest.mark.parametrize(
    ("load", "cause"),
    [
        (raising(ImportError("no module")), "is missing (no module)"),
        (lambda: raising(RuntimeError("no nvcc")), "no nvcc"),
        (lambda: lambda x: 2.01 * x, "is wrong (off by 0.02"),
        (lambda: lambda x: 2 * x.nan_to_num(), "NaN"),
        (lambda: lambda x: 2 * x[:2], "the shape (2,)"),
    ],
)
def test_a_bad_kernel_falls_back_with_one_line(load, cause, caplog):
    chooser = Chooser()
    for signature in range(2):
        choose(chooser, Candidate("Library", load), OURS, signature=signature)
    assert chooser.chosen == {"doubling": {"Triton"}}
    [line] = caplog.messages
    assert line.startswith("doubling falls back to Triton: Library") and cause in line
    assert choose(Chooser(), Candidate("Library", load)) is double


def test_a_kernel_for_other_shapes_or_a_library_that_is_turned_off_gets_no_warning(caplog):
    chooser = Chooser(libraries=False)
    library = Candidate("Library", lambda: double, is_library=True)
    choose(chooser, library, Candidate("Narrow", raising(Unsupported())), OURS)
    assert chooser.chosen == {"doubling": {"Triton"}} and not caplog.messages


def test_trials_run_without_tf32_and_leave_it_on(request):
    products = torch.backends.cuda.matmul
    products.allow_tf32 = True
    request.addfinalizer(lambda: setattr(products, "allow_tf32", False))
    seen = []
    choose(Chooser(), Candidate("Triton", lambda: seen.append(products.allow_tf32) or double))
    assert seen == [False] and products.allow_tf32
