"""The step loop: the only place that joins the scheduler's decisions to tensors."""

from warmturn.engine.core import Engine

__all__ = ["Engine"]
