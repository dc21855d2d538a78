"""Which tier holds what, and the copies that bring each tier in line."""
