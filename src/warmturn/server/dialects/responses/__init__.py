"""OpenAI's Responses API. No responses are stored, so each request brings its whole history.

- `translator` starts the generation, and formats the response. `output` writes the reply's items.
- `request` validates the body, and makes a `Conversation` of it.
- `items` validates the history's items, and `history` puts them together into messages. `hosted`
  reads the items of tools that only another server runs.
- `declarations` validates tools, and defines a plain function for each. `client_tools` has those
  for the tools that the API defines, and `custom_tools` has what is special to custom tools.
- `tools` keeps track of which tools may be called, and converts the model's calls to items.
"""

from warmturn.server.dialects.responses.translator import FailedStream, Responses

__all__ = ["FailedStream", "Responses"]
