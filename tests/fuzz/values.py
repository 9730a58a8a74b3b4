"""Builtins, operators and the standard library on values of many types, which now and then are the wrong ones."""

from __future__ import annotations

import random
import re
from dataclasses import replace

from fuzz.case import Case, swap_options, with_pauses
from fuzz.expressions import CHANGES, FORMS, LIBRARY, NAMES, RESULTS, STATEMENTS

ARGUMENTS = "n, m, r, xs, ys, d, obj"
ALWAYS_READ = {"Point", "Thing"}
PRELUDE = """
import base64, bisect, calendar, collections, colorsys, contextlib, copy, dataclasses, difflib, enum, fnmatch, fractions
import functools, graphlib, heapq, html, io, itertools, json, math, operator, posixpath, pprint, re, shlex, statistics
import string, sys, textwrap, types, urllib.parse

@dataclasses.dataclass(order=True, unsafe_hash=True)
class Point:
    x: int
    y: int = 0

    def __add__(self, other):
        return Point(self.x + other, self.y) if isinstance(other, int) else NotImplemented

    __radd__ = __add__

    def __index__(self):
        return self.x

class Thing:
    rate = 2

    def __init__(self, value):
        self.value = value

    def scaled(self, by=3, *, plus=1):
        return self.rate * by + plus

    @property
    def held(self):
        return self.value

    @held.setter
    def held(self, value):
        self.value = [value]

    @functools.cached_property
    def once(self):
        return [self.rate]

    def __repr__(self):
        return "Thing"

class Slots:
    __slots__ = ("value", "extra")

    def __repr__(self):
        return "Slots"

class Row:
    def __init__(self, *cells):
        self.cells = cells

    def __len__(self):
        return len(self.cells)

    def __getitem__(self, at):
        return self.cells[at]

    def __repr__(self):
        return "Row"

class Bag(list):
    pass

class Lookup(dict):
    def __missing__(self, key):
        return 0

class Level(enum.IntEnum):
    LOW = 1
    HIGH = 2

Pair = collections.namedtuple("Pair", "left right")

def adder(amount):
    def add(value):
        return value + amount
    return add

@functools.lru_cache
def cached(key, scale=1):
    return scale * GAIN

def produce(items):
    for item in items:
        yield item

def opaque(value):
    SINK.write(".")
    return value

n, m, r, xs, ys, d, obj = 2, 3, 1.5, [3, 1, 2], [0, "b", (1, 2), [4]], {"k": 1, "m": [5], 2: 3}, Thing(4)
GAIN, SINK, text, pair, point, other, slots = 2, io.StringIO(), "a b,c", Pair(1, 2), Point(1, 2), Thing([1]), Slots()
ordered, default = collections.OrderedDict(a=1, b=2), collections.defaultdict(list, k=[1])
queue, group, bag, lookup, row = collections.deque([1, 2, 3], 4), {1, 2, 5}, Bag([2, 1]), Lookup(k=2), Row(1, 2)
space, add, bound, feed = types.SimpleNamespace(value=1), adder(1), functools.partial(max, 2), iter([5, 6, 7] * 3)
slots.value, address = 3, id(obj)
# CPython merges nested partials only until one's attributes are looked at, as describing it would do midway.
vars(bound)

def state(result, args):
    names = "GAIN point other slots ordered default queue group bag lookup space".split()
    seen = {name: globals().get(name) for name in names}
    return {"result": result, "arguments": args, **seen, "SINK": SINK.getvalue(), "feed": operator.length_hint(feed)}
"""

# How often an operand may be of any type.
MISFITS = 0.07


def fill(chance: random.Random, form: str, depth: int) -> str:
    return re.sub(r"\$(\w)", lambda match: expression(chance, match[1], depth), form)


def expression(chance: random.Random, kind: str, depth: int) -> str:
    if kind == "a" or (kind.islower() and chance.random() < MISFITS):
        kind = chance.choice("nnrbsltdovvq")
    if depth == 0 or kind not in FORMS or chance.random() < 0.5:
        return chance.choice(NAMES[kind])
    made = fill(chance, chance.choice(FORMS[kind]), depth - 1)
    return f"opaque({made})" if chance.random() < 0.03 else f"({made})"


def statement(chance: random.Random) -> str:
    kind = chance.choice([kind for kind in FORMS if kind.islower()])
    forms = [
        *[f"out.append({chance.choice(FORMS[kind])})", f"out.append({chance.choice(RESULTS)})"] * 2,
        *[chance.choice(STATEMENTS)] * 4,
        f"out.append({chance.choice(LIBRARY)})",
    ]
    body = fill(chance, chance.choice(forms), chance.choice([0, 1, 1, 2])).replace("\n", "\n        ")
    noted = chance.choice(["type(error)", "type(error)", "str(error)", "error"])
    return f"    try:\n        {body}\n    except Exception as error:\n        out.append({noted})\n"


def program(chance: random.Random) -> Case:
    body = "".join(statement(chance) for _ in range(chance.randint(2, 6)))
    start = "    global GAIN\n    out, p, own, table, mine = [], 1, [2, 0], {'k': 4}, Thing(0)\n"
    return Case(f"def main({ARGUMENTS}):\n{start}{body}    return out, own, table, mine\n", prelude="values")


def generate(chance: random.Random) -> Case:
    case, call = program(chance), f"call({ARGUMENTS})"
    named = set(re.findall(r"\w+", case.source.replace(ARGUMENTS, ""))) | ALWAYS_READ
    relevant = [change for change in CHANGES if re.match(r"\w+", change)[0] in named]
    steps = [f"remember(); {call}", call]
    steps += [f"restore(); {fill(chance, change, 0)}; {call}" for change in chance.choices(relevant, k=3)]
    return replace(case, steps=with_pauses(chance, steps), options={**swap_options(chance), "backend": "eager"})
