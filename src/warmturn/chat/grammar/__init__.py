"""Constrains a reply to a JSON schema, to a client's own grammar, or to calls of given tools.

`write_grammar` turns a request into a grammar, and a `Compiler` turns that into masks.

    writer.py      writes the grammar of a whole reply: reasoning, and then its answer or its calls
    guides.py      adds the choices, the pattern or the grammar that a client gave
    calls.py       writes calls in a model's notation
    arguments.py   writes the arguments of a call, in each style that is not JSON
    parameters.py  takes a tool's schema apart for that
    relaxing.py    takes out of a schema the patterns that llguidance cannot follow
    rules.py       names a grammar's rules, and limits its size
    terminals.py   writes literals and regular expressions
    masks.py       gives each reply its token masks, without blocking the engine
    budget.py      ends a reply's reasoning when that has had all its tokens
    matching/      runs llguidance, which computes the masks, in worker processes
"""
