"""Runs Triton kernels in Triton's interpreter. Tests ask for the fixture `interpreter`."""

from dataclasses import replace
from functools import cache


def interpret(monkeypatch):
    """torch may have imported Triton already, and TRITON_INTERPRET alone would come too late."""
    import triton
    from triton.runtime import interpreter

    interpreted = cache(interpreter.InterpretedFunction)
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    jitted = triton.JITFunction
    monkeypatch.setattr(jitted, "run", lambda f, *a, **k: interpreted(f.fn).run(*a, **k))
    monkeypatch.setattr(jitted, "__call__", lambda f, *a, **k: interpreted(f.fn)(*a, **k))
    # The checks for overflow take a third of the time, and only report in a debug build.
    builder = interpreter.interpreter_builder
    monkeypatch.setattr(builder, "options", replace(builder.options, sanitize_overflow=False))
    patch_tensor = interpreter._patch_lang_tensor

    def patch_index_too(tensor, scope):
        """Triton 3.6 makes a loop's bound an integer in a way that NumPy 2.4 refuses."""
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda bound: int(bound.handle.data.item()))

    monkeypatch.setattr(interpreter, "_patch_lang_tensor", patch_index_too)
