"""An inference server on which an agent's history is computed once."""
