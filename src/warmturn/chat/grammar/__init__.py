"""Constrains a reply to a JSON schema, or to calls of given tools.

`write_grammar` turns a request's schemas into a grammar, and a `Compiler` turns that into masks.

    writer.py      writes the grammar of a whole reply: reasoning, and then JSON or calls
    parameters.py  writes calls in the notations that spell out each parameter: XML and Python
    rules.py       names a grammar's rules, and limits its size
    terminals.py   writes literals and regular expressions
    masks.py       gives each reply its token masks, without blocking the engine
    matching/      runs llguidance, which computes the masks, in worker processes
"""
