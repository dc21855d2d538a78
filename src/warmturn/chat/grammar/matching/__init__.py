"""Runs llguidance in other processes, so that no grammar can crash or stall the server.

A grammar can overflow llguidance's stack, or take any amount of memory or time, both while it is
compiled and at any later token. So each one gets a worker process, with limits on those.

    compile_cache.py  compiles each grammar once, and forks a worker for each reply from the result
    workers.py        the server's side: starts workers, and talks to them
    supervisor.py     a small process that holds the vocabulary, and forks and kills the workers
    matcher.py        what a worker does
    vocabulary.py     a model's tokens, in the form that llguidance takes

The last three run in the other processes, which must start quickly. So they import neither torch
nor transformers.
"""
