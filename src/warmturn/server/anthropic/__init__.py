"""Anthropic Messages."""

from warmturn.server.anthropic.reply import Messages, error_body
from warmturn.server.anthropic.request import Prompt

__all__ = ["Messages", "Prompt", "error_body"]
