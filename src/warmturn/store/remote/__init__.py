"""The remote tier: stored objects in a key-value store that several servers share.

`client` talks to the store, through `redis` or `mooncake`. `objects` reads and writes one object,
`catalog` finds the objects of a prompt, and `tier` puts them together.
"""
