"""Decides who runs in each step, under one token budget. It never touches a tensor."""

from warmturn.scheduler.budget import Capacity, divide
from warmturn.scheduler.scheduler import Scheduler, SchedulerConfig, Work

__all__ = ["Capacity", "Scheduler", "SchedulerConfig", "Work", "divide"]
