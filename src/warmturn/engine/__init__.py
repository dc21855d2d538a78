"""The step loop: the only place that joins the scheduler's decisions to tensors."""

from warmturn.engine.engine import Engine

__all__ = ["Engine"]
