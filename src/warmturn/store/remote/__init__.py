"""The remote tier: objects in a key-value store that several servers share."""
