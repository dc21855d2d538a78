"""The engine's side of speculative decoding: which tokens to draft, and how many.

`runner/speculation/` has the device's side.
"""
