"""Compressed KV, as in DeepSeek V4: one *entry* stands for each group of `rate` tokens.

`pooling.py` makes the entries, and `entries.py` stores and reads them. Both run in torch on every
back end, and plan their work on the host.
"""
