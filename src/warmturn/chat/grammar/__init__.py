"""Constrains a reply to a grammar."""
