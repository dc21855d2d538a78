"""Reads arguments that are written without quotes, each between two tags.

Nothing in such a value is escaped. So a tag may be the notation's, or part of the file that the
model is writing, and one that is needed may be missing.

reader.py    the entry: finds where the arguments end, as they arrive
split.py     divides the whole of the arguments into keys and texts
values.py    gives each text the type that its schema asks for
preview.py   passes the arguments on as they are written, for as long as they are plain
patterns.py  the patterns of one notation's tags
"""
