"""Reads traces of requests, and generates synthetic ones.

Reading goes through three stages: `files` unpacks a path into texts, `objects` splits a text into
JSON objects, and `formats` turns those into a `trace.Trace`. Each stage enforces `limits`.
`prefixes` finds which earlier prompt each prompt extends.
"""
