"""Turns text into tokens, so that a client's text never becomes a control token.

tokenizer.py  the entry: a checkpoint's tokenizer, with limits on a prompt's length
formats/      builds that tokenizer from a folder or a GGUF file
markers.py    which added tokens are control tokens, and how a template's own are stamped
plain.py      encodes text in which a client has spelled a control token
slices.py     encodes a long text a slice at a time
reuse.py      takes a slice's tokens from an earlier text that began in the same way
estimate.py   estimates a long text's count of tokens from samples
"""
