import pytest


def slow(*values):
    """These values of a test's parameter, left to `make test-slow`."""
    return [pytest.param(value, marks=pytest.mark.slow) for value in values]
