"""Images: how a model wants them in a prompt, its vision tower, and its features in a pass."""
