"""Reads tool calls as models write them, and examines the JSON schemas that clients send.

notation.py      describes one way of writing calls
frames.py        the fixed text of a notation, with holes for the name and the like
syntax.py        the patterns by which a notation, and the usual slips in it, are recognised
quotes.py        tells which quote closes an argument, where quotes are not escaped
reader.py        reads one call as it arrives
calls.py         a call that has been read, and the rules that a request sets for calls
scanner.py       holds the text that has arrived, and lets a reader wait for more
literals.py      reads values in JSON, in Python's syntax or in Gemma's
tagged/          reads arguments that are written without quotes, each between two tags

schemas.py       refuses a schema that is too large to compile
references.py    follows and rewrites a schema's `$ref`s
alternatives.py  flattens `$ref`, `anyOf`, `oneOf` and `allOf` into a list of alternatives
json_types.py    which JSON types a schema, or a tool's parameter, allows
"""
