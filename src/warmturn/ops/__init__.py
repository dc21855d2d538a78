"""Stateful and hot operators. They know tensors and spans, and no model family."""
