"""Plug-ins for vLLM. These three names are public."""

from warmturn.integrations.plugin import require_version

require_version("vllm")  # before any import from it can fail less clearly

from warmturn.integrations.vllm.policy import CachePolicy  # noqa: E402
from warmturn.integrations.vllm.scheduler import Scheduler  # noqa: E402
from warmturn.integrations.vllm.tier import SecondaryTier  # noqa: E402

__all__ = ["CachePolicy", "Scheduler", "SecondaryTier"]
