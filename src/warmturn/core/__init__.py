"""The plain types that all layers share. Nothing here imports torch."""
