"""Joins the scheduler's decisions to the runner, and the runner's tokens to the requests.

engine          the engine's thread, and the thread-safe way in; start here
loop            one step: schedule, run, update
passes          runs one forward pass, and hands out its tokens
overlap         gives the device the next step before this one's tokens are read
replies         hands each sampled token to its request's listener
runner_client   the loop's side of `ModelRunner.execute`
drafting/       decides which tokens to draft for speculative decoding
failures        finds out whether one request or the model made a forward pass fail
progress        logs how far a long prefill has come
build           turns settings into a cache, a scheduler and a runner
ranks/          runs the model on several ranks, each with a runner
tiers           opens the tiers below the device, and recovers what they hold
"""

from warmturn.engine.engine import Engine

__all__ = ["Engine"]
