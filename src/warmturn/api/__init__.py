"""The path from a conversation to generated text, shared by the HTTP server and the Python API.

A request passes through the modules in this order:

- `llm` is the Python API's entry point, and `keywords` reads its settings. The HTTP server has its
  own entry points, in `warmturn.server`.
- `preflight` checks the settings against the machine and the model, before the model is loaded.
- `messages` validates chat messages and tools, and makes a `Conversation` of them. `options`
  validates the sampling options, and `caller` says who sent the request.
- `entries` validates a history, but not again the messages that an earlier request had.
- `foreign_fields` renames or refuses other servers' options. `raw_guides` has the fields that
  constrain a raw completion, and `extensions` those that other servers add to a conversation.
- `chat_form` has the Chat Completions form of messages and tools, and `tools` the form of tools and
  calls that chat templates take.
- `content` reads each part of a message as text, with `attachments` for the files in it.
  `surrogates` parses JSON whose text is not whole Unicode.
- `image_parts` finds the image in a part, and leaves it unread.
- `service` owns the loaded model, and drives the next six steps.
- `image_loader` reads and checks the images, if the model sees. `image_fetcher` gets those that are
  given by URL, and `image_errors` names the field that holds a bad one.
- `prompts` renders the conversation with the chat template and tokenises it.
- `transcripts` records where each message lies in the prompt, so that the cache can explain a miss.
  `digests` has the digests of messages and tools that it needs.
- `blending` finds the chunks that the request marks, among the prompt's tokens.
- `reply` prepares each reply. `enforcement` compiles a grammar if the request or its `guides` need
  one, and `output` has the processor that turns the reply's tokens into chunks.
- `generation` submits the replies to the engine. It passes each token that comes back to its output
  processor, and delivers the chunks that come out. `prompt_logprobs` adds the prompt's to them.
- `results` has the types that the caller receives: `Chunk`, `Result` and `Usage`.

When a reply ends:

- `changes` finds the message in which the prompt differed from an earlier one.
- `report` is the summary that goes to the log, the metrics and the dashboard.
- `next_turn` predicts how the next prompt will begin, so that an idle engine can prefill it.

A *reply* is one generated sequence: a request with `n=3` has three. A *chunk* is a piece of one.
"""
