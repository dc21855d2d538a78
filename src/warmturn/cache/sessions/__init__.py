"""Links each request to the earlier ones that it continues, edits or forks from."""
