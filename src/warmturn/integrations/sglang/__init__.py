"""Plug-ins for SGLang: `--radix-cache-backend warmturn`, and the public class `Storage`."""

from typing import Any

from warmturn.integrations.plugin import require_version


def register() -> None:
    """Add warmturn to SGLang's radix cache backends.

    SGLang calls this at every start, even if the backend is not chosen, and hides any error that
    it raises. So the checks wait until the cache is created.
    """
    from sglang.srt.mem_cache.registry import register_radix_cache_backend

    register_radix_cache_backend("warmturn", _create)


def _create(context: Any) -> Any:
    require_version("sglang")
    from warmturn.integrations.sglang.radix import create

    return create(context)


def __getattr__(name: str) -> Any:
    """Import `Storage` when it is first asked for, after checking SGLang's version."""
    if name != "Storage":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    require_version("sglang")
    from warmturn.integrations.sglang.storage import Storage

    return Storage
