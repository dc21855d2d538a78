"""Anthropic's Messages API.

- `request` validates the body, and makes a `Conversation` of it.
- `blocks` has the types of content block and makes messages of them, and `history` puts those
  together. `hosted` reads the blocks of Anthropic's hosted tools as text.
- `tools` decides where each tool is shown, and `client_tools` describes the ones that Anthropic
  defines, such as bash.
- `context_edits` applies `context_management`.
- `translator` starts the generation, and formats the reply as content blocks.
"""

from warmturn.server.dialects.anthropic.request import Prompt
from warmturn.server.dialects.anthropic.translator import Messages, error_body

__all__ = ["COUNT_TOKENS_PATH", "PATH", "Messages", "Prompt", "error_body"]

PATH = "/v1/messages"
COUNT_TOKENS_PATH = "/v1/messages/count_tokens"
