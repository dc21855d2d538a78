"""Holds and moves the bytes of cached state. It has no policy: the cache tells it what to do."""
