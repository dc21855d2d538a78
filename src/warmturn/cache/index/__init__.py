"""The prefix tree, which says what tokens are known, and the keys of stored objects."""
