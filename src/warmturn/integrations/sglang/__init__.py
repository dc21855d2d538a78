"""Plug-ins for SGLang: `--radix-cache-backend warmturn`, and the public class `Storage`."""

from typing import Any

from warmturn.integrations.plugin import require_version


def register() -> None:
    """SGLang calls this at every start, and hides errors here. So the checks come later."""
    from sglang.srt.mem_cache.registry import register_radix_cache_backend

    register_radix_cache_backend("warmturn", _create)


def _create(context: Any) -> Any:
    require_version("sglang")
    from warmturn.integrations.sglang.radix import create

    return create(context)


def __getattr__(name: str) -> Any:
    if name != "Storage":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    require_version("sglang")
    from warmturn.integrations.sglang.storage import Storage

    return Storage
