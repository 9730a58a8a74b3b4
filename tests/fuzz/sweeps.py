"""Any builtin, method of a builtin class or operator, on objects that bend a protocol. Each notes what it is asked."""

from __future__ import annotations

import builtins
import collections
import functools
import itertools
import math
import operator
import random
from typing import Any

from fuzz.case import Case, swap_options

PRELUDE = """
import collections, functools, itertools, math, operator

ASKED = []

def answering(name, answer):
    def method(self, *args):
        # Python does not say how often a container hashes and compares.
        if name not in ("hash", "eq"):
            ASKED.append(name)
        if isinstance(answer, type):
            raise answer(name)
        return answer() if callable(answer) else answer
    return method

def odd(base=object, *args, **answers):
    methods = {f"__{name}__": answering(name, answer) for name, answer in answers.items()}
    own = {"__repr__": lambda self: "Odd", "__hash__": lambda self: 1} if base is object else {}
    return type(f"Odd{base.__name__}", (base,), own | methods)(*args)

class Cells:
    def __getitem__(self, at):
        ASKED.append("getitem")
        return [4, 5][at]

    def __repr__(self):
        return "Cells"

    def __hash__(self):
        return 2

class Keyed(Cells):
    def keys(self):
        ASKED.append("keys")
        return [0, 1]

def noted(*args):
    ASKED.append(len(args))
    return args[0] if args else 0

ODD = [
    odd(index=1), odd(index=-1, int=5, float=2.5), odd(index="1"), odd(index=KeyError), odd(int=2), odd(float=0.5),
    odd(bool=False), odd(bool=ValueError), odd(bool=1), odd(len=0), odd(len=-1), odd(len=2, iter=lambda: iter([1])),
    odd(iter=lambda: iter([2, 1])), odd(iter=3), odd(iter=StopIteration), odd(reversed=lambda: iter("ab")),
    odd(eq=True, hash=1), odd(eq=NotImplemented, hash=1), odd(eq=KeyError, hash=1), odd(hash=TypeError),
    odd(lt=True, gt=True), odd(lt=[], le=0, ge="yes"), odd(contains=[0]), odd(call=1), odd(str="s", format="f"),
    odd(str=1), odd(radd=7, rsub=8, ror=9, rand=NotImplemented), odd(add=1, iadd=NotImplemented, neg=2, abs=3),
    odd(round=1, trunc=2, floor=3, ceil=4), odd(pow=1, rpow=2, divmod=3, rdivmod=4),
    odd(int, 2), odd(int, 1, index=0, int=0, bool=False), odd(int, 3, radd=0, lt=True, eq=False, hash=3),
    odd(float, 1.5), odd(float, 2.0, float=9.0, round=0), odd(str, "a"), odd(str, "ab", str="x", len=0, format="y"),
    odd(str, "k", eq=False, hash=1), odd(tuple, (1, 2)), odd(tuple, (2, 1), iter=lambda: iter([9]), len=1),
    odd(list, [2, 1]), odd(list, [1, 2], iter=lambda: iter([9]), getitem=8, len=5), odd(list, [1], eq=True, radd=0),
    odd(dict, {"k": 1}, missing=0), odd(dict, {"k": 1}, getitem=7, iter=lambda: iter(["k"]), contains=False),
    odd(set, {1, 2}), odd(set, {1}, iter=lambda: iter([2]), contains=True, len=3), Cells(), Keyed(), noted,
]

def state(result, args):
    return {"result": result, "asked": list(ASKED), "odd": ODD}
"""

SAMPLES = {
    int: ["0", "1", "2", "-1", "True"],
    float: ["1.5", "-0.0"],
    str: ["'a'", "'k'", "'a b'", "'{}'"],
    bytes: ["b'ab'"],
    tuple: ["(1, 2)", "()", "(ODD[16], 1)", "(('k', 1),)"],
    list: ["[2, 1]", "[]", "[ODD[18], 1]", "[ODD[20], ODD[21]]", "['a', ODD[36]]"],
    dict: ["{'k': 1, 1: 2}", "{}", "{ODD[16]: 0}"],
    set: ["{1, 2}"],
    frozenset: ["frozenset({1})"],
    range: ["range(3)"],
    collections.deque: ["collections.deque([1, 2], 3)"],
    collections.OrderedDict: ["collections.OrderedDict(k=1, m=2)"],
    collections.defaultdict: ["collections.defaultdict(noted, k=1)"],
    object: ["None", "slice(1)", "slice(ODD[0], None)", "iter([1, 2])"],
}
# These read the frame, the terminal, files or addresses, or end the process.
UNREPEATABLE = """
    breakpoint copyright credits dir eval exec exit globals help id input license locals open print quit super vars
    __class__ __dir__ __init_subclass__ __sizeof__ __subclasshook__
"""


@functools.cache
def names_in(owner: object, with_special: bool = False) -> list[str]:
    names = [name for name in dir(owner) if callable(getattr(owner, name)) and name not in UNREPEATABLE.split()]
    return [name for name in names if name.islower() and (with_special or not name.startswith("_"))]


@functools.cache
def prelude() -> dict[str, Any]:
    made: dict[str, Any] = {}
    exec(PRELUDE, made)
    return made


def operand(chance: random.Random) -> str:
    if chance.random() < 0.55:
        return f"ODD[{chance.randrange(len(prelude()['ODD']))}]"
    return chance.choice(chance.choice(list(SAMPLES.values())))


def use(chance: random.Random) -> list[str]:
    """What is done to `own`, and that object itself, which the case returns too."""
    args = [operand(chance) for _ in range(chance.choice([0, 0, 1, 1, 1, 1, 2]))]
    if chance.random() < 0.45:
        kind = chance.choice(list(SAMPLES))
        method = chance.choice(names_in(kind, with_special=kind is object or chance.random() < 0.5))
        return [f"own.{method}({', '.join(args)})", chance.choice(SAMPLES[kind])]
    module = chance.choice([builtins, builtins, builtins, operator, operator, math, itertools])
    prefix = "" if module is builtins else f"{module.__name__}."
    return [f"{prefix}{chance.choice(names_in(module))}({', '.join(['own', *args])})", operand(chance)]


def is_well_typed(done: str, own: str) -> bool:
    names: dict[str, Any] = {}
    try:
        exec(f"{PRELUDE}\nown = {own}\n{done}", names)
    except Exception as error:
        return not isinstance(error, TypeError | AttributeError)
    return True


def likely_use(chance: random.Random) -> list[str]:
    """Most uses are of the wrong type, and those mostly break the graph."""
    while not is_well_typed(*(found := use(chance))) and chance.random() > 0.04:
        pass
    return found


def generate(chance: random.Random) -> Case:
    lines = ["def main():", "out = []"]
    for done, own in (likely_use(chance) for _ in range(2)):
        lines += [f"out.append(own := {own})", "try:", f"    out.append({done})"]
        lines += ["except Exception as error:", "    out.append(type(error))"]
    source = "\n    ".join([*lines, "return out"])
    return Case(source, ["call()", "call()"], {**swap_options(chance), "backend": "eager"}, prelude="sweeps")
