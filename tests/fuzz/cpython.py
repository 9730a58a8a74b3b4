"""CPython's own tests of the language and its library, from where they are installed, each compiled as a function.

A test that passes eagerly must pass under the tracer. Some distributions leave the suite out, and then there are none.
"""

from __future__ import annotations

import functools
import importlib
import importlib.util
import inspect
import itertools
import random
import re
import sys
import unittest
import warnings

from fuzz.case import Case
from fuzz.run import Run

# Calls and returns. A longer test mostly repeats itself.
MOST_EVENTS = 800

MODULES = """
    augassign binop bisect bool class collections compare contains contextlib copy dataclasses decorators defaultdict
    deque dict dictcomps dictviews enumerate exception_variations fractions functools generators graphlib heapq index
    isinstance iter iterlen itertools keywordonlyarg list named_expressions operator ordered_dict patma
    positional_only_arg pow property raise range richcmp scope set slice sort string super textwrap tuple unary userdict
    userlist with yield_from
""".split()

# Tests of when objects die, of frames and of the machine, and those that are slow or random by design.
UNSUITABLE = re.compile(
    r"gc\b|gc_collect|refcount|weakref|__del__|getsizeof|sizeof|_getframe|settrace|[rR]ecursion|thread|subprocess|TESTFN"
    r"|bigmem|cpython_only|impl_detail|random|randrange|shuffle|pickle|maxsize|\d{4}|\*\* ?\d"
    r"|free_after|BadHash|async|unraisable"
)

# These do what docs/tracing.md lists as differences: they change a container under its iterator or a key's hash under
# its dict, damage an OrderedDict, print a set that holds itself, replace a builtin that stoker's own code calls, or
# rely on the class of a reversed sequence.
DIFFERING = re.compile(
    r"\.test_(mutating_iteration_delete|dict_(delitem|pop|popitem|clear)$|cyclical_repr|lru_reentrancy_with_len)"
    r"|TestReversed\.test_len"
)

PRELUDE = """
import importlib, inspect

def prepared(module, name, method):
    test = getattr(importlib.import_module(module), name)(method)
    test.setUp()
    return test

def state(result, args):
    args[0].tearDown()
    args[0].doCleanups()
    return {"outcome": f"{type(result).__name__}: {result}" if isinstance(result, Exception) else "passed"}
"""


@functools.cache
def tests_of(module: str) -> list[tuple[str, str]]:
    if not (importlib.util.find_spec("test") and importlib.util.find_spec(module)):
        return []
    found = []
    for name, suite in vars(importlib.import_module(module)).items():
        if isinstance(suite, type) and issubclass(suite, unittest.TestCase) and suite.__module__ == module:
            if suite.setUpClass.__func__ is unittest.TestCase.setUpClass.__func__:
                found += [(name, method) for method in unittest.defaultTestLoader.getTestCaseNames(suite)]
    return found


def case_of(module: str, name: str, method: str) -> Case | None:
    function = getattr(getattr(importlib.import_module(module), name), method)
    if not inspect.isfunction(function) or DIFFERING.search(f"{name}.{method}"):
        return None
    if UNSUITABLE.search(method + inspect.getsource(function)):
        return None
    source = f"main = importlib.import_module({module!r}).{name}.{method}"
    options = {"background": False, "backend": "eager", "recompile_limit": 2}
    case = Case(source, [f"call(prepared({module!r}, {name!r}, {method!r}))"], options, prelude="cpython")
    return case if is_short(case) else None


def is_short(case: Case) -> bool:
    events = itertools.count()

    def count(*_: object) -> None:
        if next(events) > MOST_EVENTS:
            sys.setprofile(None)

    sys.setprofile(count)
    try:
        with warnings.catch_warnings(action="ignore"):
            Run(case)
    finally:
        sys.setprofile(None)
    return next(events) <= MOST_EVENTS


def generate(chance: random.Random) -> Case | None:
    module = f"test.test_{chance.choice(MODULES)}"
    return case_of(module, *chance.choice(tests_of(module))) if tests_of(module) else None
