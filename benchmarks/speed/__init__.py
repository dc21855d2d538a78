"""Speed beside llama.cpp."""
