"""Reads tool calls as models write them, and examines the JSON schemas that clients send.

calls.py         the notations in which models write calls, and a reader for each
literals.py      reads one value: JSON, a Python literal, or Gemma's notation
schemas.py       refuses a schema that is too large to compile
references.py    follows and rewrites a schema's `$ref`s
alternatives.py  flattens `$ref`, `anyOf`, `oneOf` and `allOf` into a list of alternatives
json_types.py    which JSON types a schema, or a tool's parameter, allows
"""
