"""Runs one model on several ranks, under the engine's one scheduler and cache.

Rank 0 is in the engine's process. Each other rank is a *follower*, in a child process.

team         starts the ranks, and has them all do each stage of the start; start here
member       one rank's model, pool, tiers and runner. An engine with one rank has one too
team_runner  has every rank do each step
answers      joins the ranks' answers to a command into one
followers    rank 0's connections to the others. It notices one that dies or hangs
follower     what each other rank does
messages     what passes between the two
processes    starts a follower's process, which begins in __main__
"""
