"""Thinning a test's cases to those that still have every pair of its parameters' values."""

import collections
import itertools


def _pairs(item):
    values = [
        (name, repr(x) if isinstance(x, str | int | float | tuple) else id(x))
        for name, x in item.callspec.params.items()
    ]
    return set(itertools.combinations(values, 2))


def needless(items):
    """The cases that can go. Only a test with three parameters or more has any."""
    tests = collections.defaultdict(dict)
    for item in items:
        if hasattr(item, "callspec") and len(item.callspec.params) > 2:
            tests[item.parent, item.originalname][item] = _pairs(item)
    for cases in tests.values():
        missing = set().union(*cases.values())
        while missing:
            missing -= cases.pop(max(cases, key=lambda item: len(cases[item] & missing)))
        yield from cases
