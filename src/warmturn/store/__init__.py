"""Holds and moves bytes. It knows no policy: the cache tells it what to do."""
