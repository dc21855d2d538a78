"""Runs Triton kernels in Triton's interpreter. Tests ask for the fixture `interpreter`."""

from functools import cache


def interpret(monkeypatch):
    """torch may have imported Triton already, and TRITON_INTERPRET alone would come too late."""
    import triton
    from triton.runtime.interpreter import InterpretedFunction

    interpreted = cache(InterpretedFunction)
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    jitted = triton.JITFunction
    monkeypatch.setattr(jitted, "run", lambda f, *a, **k: interpreted(f.fn).run(*a, **k))
    monkeypatch.setattr(jitted, "__call__", lambda f, *a, **k: interpreted(f.fn)(*a, **k))
