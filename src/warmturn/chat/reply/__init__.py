"""Turns a reply's tokens into reasoning, visible text and tool calls, as they arrive.

text.py      turns tokens into text, and ends the text at a stop string
formats.py   learns from the chat template how the model writes reasoning and calls
parsing.py   the base of all parsers, and the parser for formats with a pair of think markers
sections.py  strips the white space that a template puts around reasoning and text
harmony.py   the parser for gpt-oss
declared.py  the parser for any other format that the tokenizer describes in `response_template`
"""
