"""Speculative decoding: drafts are verified in one pass, and rejected ones leave no trace."""
