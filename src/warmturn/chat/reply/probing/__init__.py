"""Works out how a model writes its replies, from how its chat template renders made-up ones.

format.py      the entry: finds the markers of reasoning and text, and checks the notation
calls.py       finds the frames around a call's arguments
arguments.py   finds how the arguments are written
samples.py     renders the made-up replies
"""
