"""Stands in for Redis or Mooncake, in tests that need no real store."""


class MemoryStore:
    """A remote store's client that keeps the values itself."""

    def __init__(self):
        self.values = {}

    def present(self, keys):
        return [key in self.values for key in keys]

    def get(self, keys):
        return [self.values.get(key) for key in keys]

    def put(self, key, value):
        self.values.setdefault(key, bytes(value))

    def delete(self, keys):
        for key in keys:
            self.values.pop(key, None)

    def close(self):
        pass
