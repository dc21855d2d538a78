"""How a real server copes with input that is past its limits."""
