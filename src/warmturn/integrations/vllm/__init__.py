"""Plug-ins for vLLM. Users give these three names, and this module's path, in vLLM's flags."""

from warmturn.integrations.plugin import require_version

# This comes first, since with another version of vLLM the imports below could fail less clearly.
require_version("vllm")

from warmturn.integrations.vllm.policy import CachePolicy  # noqa: E402
from warmturn.integrations.vllm.scheduler import Scheduler  # noqa: E402
from warmturn.integrations.vllm.tier import SecondaryTier  # noqa: E402

__all__ = ["CachePolicy", "Scheduler", "SecondaryTier"]
