"""Fuzz targets for the parsers that warmturn has of its own. `make fuzz` runs them with atheris.

A target is a module of this package with:

    check(data)   raises if the bytes `data` show a fault
    seeds()       inputs to start from. `make test` checks these, and needs no atheris
    WORDS         optional: strings for the fuzzer to put into its inputs
    MAX_BYTES     optional: the longest input
    time(data)    optional: raises if the time that `data` takes grows faster than its length.
                  It gets the inputs that fuzzing kept, in a process that atheris does not slow

Make an ordinary test of each fault that a target finds.
"""

import pkgutil

TARGETS = [
    module.name
    for module in pkgutil.iter_modules(__path__)
    if not module.name.startswith(("_", "test_"))
]
