"""The device's side of speculative decoding: draft networks, and rolling back rejected drafts."""
