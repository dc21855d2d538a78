"""Anthropic Messages."""

from warmturn.server.dialects.anthropic.reply import Messages, error_body
from warmturn.server.dialects.anthropic.request import Prompt

__all__ = ["Messages", "Prompt", "error_body"]
