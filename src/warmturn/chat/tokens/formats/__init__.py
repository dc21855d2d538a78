"""Builds a transformers tokenizer from whatever form a model's own is stored in.

loading.py  the entry: chooses among tokenizer.json, a GGUF file and Kimi's tiktoken.model
gguf.py     the tokenizer, chat templates and end tokens in a GGUF file's metadata
kimi.py     Kimi's tiktoken.model
schemes.py  how each family of byte-level tokenizers splits a text into words
bpe.py      assembles byte-level and SentencePiece tokenizers from their tokens and merges
"""
