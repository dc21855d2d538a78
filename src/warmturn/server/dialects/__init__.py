"""The HTTP APIs that the server speaks. Each is called a dialect.

A dialect is a subclass of `base.Translator`, and one instance serves one request. It validates the
body, starts the generation, and formats the chunks as JSON or as server-sent events. The dialects
build on `warmturn.api`, and import nothing else from the server.

- `base` has `Translator`, and the helpers that all dialects use.
- `chat_completions` and `completions` are OpenAI's two APIs that answer with choices. `openai` has
  what they share, and OpenAI's error format.
- `responses` is OpenAI's Responses API.
- `anthropic` is Anthropic's Messages API.
- `prompt_logprobs` formats vLLM's field of that name. `tokenizing` has vLLM's /tokenize and the
  routes that go with it, which generate nothing and so have no translator.
- `call_stream` works out which pieces of its tool calls a stream has yet to send.
- `sizes` limits the free-form JSON in a conversation, once a dialect has read the request.
- `errors` picks the format of an error response, if a request fails before its reply has begun.

/openapi.json takes names from here: its schemas from the pydantic models (with their module's path,
if two share a name), and its operation ids from the translators.
"""
