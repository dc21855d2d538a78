"""Runs the model. This package owns everything on the device.

model_runner    does one step's work; start here
sampler         defines the choice of a token, with history; scoring does that for a prompt's tokens
sampling/       applies those two to a batch, on a CPU or on a GPU
readback        waits for one step's results
backups         keeps the recurrent state from before a step that was planned ahead
scan_buffers    keeps the buffers of `use_replayssm` in step with the commands
blending        fills a span's pieces from their chunks' KV
speculation/    draft networks, and rolling back rejected drafts
loading         loads a model and its draft network, if they fit
free_memory     measures what is left for the cache
warmup          readies a GPU and profiles its memory, with made_up_steps and graph_capture
"""
