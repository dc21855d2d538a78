"""What is worth keeping: the scores by which eviction ranks resume points."""
