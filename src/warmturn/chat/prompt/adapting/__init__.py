"""Changes a conversation as little as is needed for its template to accept it and show all of it.

What is done to a message depends on the messages before it, and not on later turns. So a history
that grows keeps its prefix, and still hits.

adapter.py         the entry: takes a conversation through the steps below
progress.py        the state of those steps, from which the history's next turn goes on
abilities.py       finds out with probes which histories the template accepts
notes.py           the sentences that tell a client what was changed
edits.py           joins and extends messages, and keeps track of the client's text in them
system_prompts.py  the system messages at the start
tool_rounds.py     an assistant's calls and their results
written_calls.py   writes calls into the text, for a template that leaves them out
turns.py           the order of the roles
tool_schemas.py    tools that the template fails on
loaded_tools.py    tools that a message makes available
effort.py          the reasoning effort, and the switch for reasoning
"""
