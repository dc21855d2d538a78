"""The keyed store: the disk and remote tiers as the plug-ins for vLLM and SGLang use them.

There the engine chooses each value's name and the layout of its bytes, and warmturn only keeps the
value under a key. Start with `store.KeyedStore`.
"""
