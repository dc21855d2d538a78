"""Turns a batch's logits into tokens. A CPU does that row by row, and a GPU all at once.

work        what is to be done with each row, and what comes of it; start here
by_row      a CPU's way, which uses the definitions in `runner/sampler.py` and `runner/scoring.py`
batched     a GPU's way, with a fixed number of launches and one wait. It uses the next two
scores      applies penalties, biases, masks and bans
draws       applies temperature, top_k, top_p and min_p, and draws
"""
