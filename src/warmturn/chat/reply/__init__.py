"""Turns a reply's tokens into reasoning, visible text and tool calls, as they arrive.

text.py        turns tokens into text
stops.py       ends a reply at a stop string
formats.py     describes how one model writes a reply
probing/       works that description out from the chat template
parsing.py     the base of all parsers
markers.py     the parser for most formats: reasoning between two markers, then text and calls
answer.py      its second half, which tells calls from text
sections.py    strips the white space that a template puts around reasoning and text
code_spans.py  follows Markdown's code fences, in which a call is only an example
harmony.py     the parser for gpt-oss
declared.py    the parser for any other format that the tokenizer describes in `response_template`
"""
