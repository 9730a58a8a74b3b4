"""Makes small random Python programs that always end, and that may raise."""

from __future__ import annotations

import random
import re
import textwrap
from collections.abc import Callable
from dataclasses import dataclass, replace

PRELUDE = """
import io

GAIN, TABLE, LOG, SINK = 2, {"k": 1, "m": 5}, [], io.StringIO()

def opaque(value):
    SINK.write(".")
    return value

class Base:
    offset = 1

    def __init__(self, value):
        self.value = value

    def add(self, amount, times=1):
        self.value = (self.value + amount * times + self.offset) % 50
        return self.value

class Box(Base):
    @property
    def double(self):
        return self.value * 2

    def add(self, amount, times=1):
        return super().add(amount, times=times) + 1

    def __getitem__(self, key):
        return self.value - key

class Span:
    def __init__(self, swallows):
        self.swallows = swallows

    def __enter__(self):
        LOG.append("enter")
        return 3

    def __exit__(self, kind, error, traceback):
        LOG.append(kind and kind.__name__)
        return self.swallows
"""

PARAMETERS = "a, b, items, box, x"
VARIABLES = ("a", "b", "c")
ERRORS = ("ValueError", "ArithmeticError", "LookupError", "(KeyError, ZeroDivisionError)", "Exception")

# `N` stands for a random int.
CHANGES = (
    "a = N",
    "b = N",
    "x = x + N",
    "items = [N, 1, 2]",
    "items[:] = [N]",
    "items.insert(0, N)",
    "box = Box(N)",
    "box.value = N",
    "box.offset = N",
    "box.extra = N",
    "Base.offset = N",
    "Base.add.__defaults__ = (N,)",
    "Box.double = N",
    "Box.add = lambda self, amount, times=0: amount - N",
    "GAIN = N",
    "GAIN = True",
    "TABLE['z'] = N",
    "TABLE = {'m': N, 'k': 2}",
    "first = lambda a, b, items, box, x: a * N",
    "max = min",
)

# Where a program has changed these, putting them back lets an earlier plan match again.
RESTORE = "items[:], box.value, GAIN = [3, 0, 4], 5, 2; TABLE.update(k=1, m=5)"
START = "a, b, items, box, x = 4, 7, [3, 0, 4], Box(5), torch.arange(3)"


@dataclass(frozen=True)
class Scope:
    """What a statement may use where it stands."""

    depth: int
    in_loop: bool = False
    is_generator: bool = False
    is_closure: bool = False


class Writer:
    """Every function has the ints `a`, `b` and `c`, the list `items`, the `Box` `box` and the tensor `x`."""

    def __init__(self, seed: int, breaks: bool) -> None:
        self.random = random.Random(seed)
        self.breaks = breaks
        self.functions: list[str] = []
        self.generators: list[str] = []
        self.names = 0

    def program(self) -> str:
        """The source of a module whose `main` takes `PARAMETERS`."""
        parts = [PRELUDE, self.function("stream", Scope(1, is_generator=True))]
        self.generators.append("stream")
        for name in ("first", "second"):
            parts.append(self.function(name, Scope(1)))
            self.functions.append(name)
        return "\n".join([*parts, self.function("main", Scope(2), length=5, result="a, b, c, x, items")])

    def function(self, name: str, scope: Scope, length: int = 3, result: str = "a + c") -> str:
        start = "global GAIN\nc = 1" + ("\nyield a" if scope.is_generator else "")
        return f"def {name}({PARAMETERS}):\n{indent(start, *self.statements(scope, length), f'return {result}')}\n"

    def pick(self, *choices: Callable[[], str]) -> str:
        return self.random.choice(choices)()

    def fresh(self, stem: str) -> str:
        self.names += 1
        return f"{stem}{self.names}"

    def variable(self) -> str:
        return self.random.choice(VARIABLES)

    def atom(self) -> str:
        places = ("GAIN", "box.value", "box.offset", "box.double", "len(items)", "TABLE['k']", "items[-1]")
        return self.pick(
            self.variable, self.variable, lambda: str(self.random.randint(-2, 6)), lambda: self.random.choice(places)
        )

    def number(self, depth: int = 2) -> str:
        if depth == 0 or self.random.random() < 0.3:
            return self.atom()

        def n() -> str:
            return self.number(depth - 1)

        choices = [
            lambda: f"({n()} {self.random.choice(['+', '-', '*', '+', '-', '//', '&', '^'])} {n()})",
            lambda: f"({n()} if {self.condition(depth - 1)} else {n()})",
            lambda: f"({n()} {self.random.choice(['and', 'or'])} {n()})",
            lambda: f"{self.random.choice(['min', 'max'])}({n()}, {n()})",
            lambda: f"items[{n()} % 3]",
            lambda: f"box[{n()}]",
            lambda: f"box.add({n()}, times={n()})",
            lambda: f"Box({n()}).add(*[{n()}], **{{'times': {n()}}})",
            lambda: f"TABLE.get('kmz'[{n()} % 3], {n()})",
            lambda: f"sum(item * {n()} for item in items[:3] if item != {n()})",
            lambda: f"len({{item % 3: {n()} for item in items[:3]}})",
            lambda: f"sorted([{n()}, *items[:2]], key=lambda item: -item)[0]",
            lambda: f"(lambda u, v={n()}: u - v + a)({n()})",
            lambda: f"len(f'{{{self.variable()}:>3}}{{items[:1]!r}}')",
        ]
        if self.functions:
            choices += [lambda: self.call(self.functions, depth - 1)] * 2
        if self.generators:
            choices += [
                lambda: f"{self.random.choice(['sum', 'next', 'max'])}({self.call(self.generators, depth - 1)})"
            ]
        if self.breaks:
            choices += [lambda: f"opaque({n()})"] * 3
        return self.pick(*choices)

    def call(self, names: list[str], depth: int) -> str:
        return f"{self.random.choice(names)}({self.number(depth)} % 50, {self.atom()}, items, box=box, x=x)"

    def condition(self, depth: int = 1) -> str:
        def n() -> str:
            return self.number(depth)

        choices = [
            lambda: f"{n()} {self.random.choice(['<', '>=', '==', '!='])} {n()}",
            lambda: f"0 <= {n()} < {n()}",
            lambda: f"{n()} in items",
            lambda: f"not {n()} % 2",
            lambda: "'z' in TABLE",
            lambda: "hasattr(box, 'extra')",
        ]
        if self.breaks:
            choices += [lambda: f"x.sum() % 3 > {self.variable()} % 2"] * 2
        return self.pick(*choices)

    def statements(self, scope: Scope, most: int = 2) -> list[str]:
        return [self.statement(scope) for _ in range(self.random.randint(1 + most // 2, most))]

    def block(self, head: str, scope: Scope, *before: str) -> str:
        return f"{head}:\n{indent(*before, *self.statements(replace(scope, depth=scope.depth - 1)))}"

    def statement(self, scope: Scope) -> str:
        if scope.depth > 0 and self.random.random() < 0.55:
            return self.compound(scope)

        def n() -> str:
            return f"{self.number()} % 50"

        choices = [
            lambda: f"{self.variable()} = {n()}",
            lambda: f"{self.variable()} += {n()}",
            lambda: f"a, (b, *_) = {n()}, [{n()}, *items]",
            lambda: f"x = (x * 2 + {n()}) % 7",
            lambda: f"items.append({n()})",
            lambda: f"items[0] = {n()}",
            lambda: f"box.{self.random.choice(['value', 'offset', 'extra'])} = {n()}",
            lambda: f"TABLE['{self.random.choice('kmz')}'] = {n()}",
            lambda: f"LOG.append(({n()}, x + 1))",
            lambda: f"if {self.condition()} and {n()} % 3 == 0: raise ValueError({n()})",
        ]
        if not scope.is_closure:
            choices += [lambda: f"GAIN = {n()}", lambda: f"if {self.condition()} and {n()} % 2: return {n()}"]
        if scope.in_loop:
            choices += [lambda: f"if {self.condition()}: {self.random.choice(['break', 'continue'])}"] * 2
        if scope.is_generator:
            choices += [lambda: f"yield {n()}", lambda: "yield from items[:2]"]
        return self.pick(*choices)

    def compound(self, scope: Scope) -> str:
        name, loop = self.fresh("v"), replace(scope, in_loop=True)
        closure = Scope(scope.depth, is_closure=True)

        def maybe(head: str) -> str:
            return f"\n{self.block(head, scope)}" if self.random.random() < 0.5 else ""

        def iterable() -> str:
            plain = ("items[:3]", "range(a % 3)", "list(TABLE.values())", "reversed(items[:2])")
            return (
                self.call(self.generators, 0)
                if self.generators and self.random.random() < 0.3
                else self.random.choice(plain)
            )

        def handler() -> str:
            head = f"except {self.random.choice(ERRORS)} as {name}"
            return self.block(head, scope, f"LOG.append(repr({name}))")

        return self.pick(
            lambda: self.block(f"if {self.condition()}", scope) + maybe("else"),
            lambda: self.block(f"for {name} in {iterable()}", loop, f"c = {name} % 50") + maybe("else"),
            lambda: f"{name} = 0\n" + self.block(f"while {name} < 2 and {self.condition()}", loop, f"{name} += 1"),
            lambda: f"{self.block('try', scope)}\n{handler()}{maybe('else')}{maybe('finally')}",
            lambda: f"{self.block('try', scope)}\n{self.block('finally', scope)}",
            lambda: self.block(f"with Span({self.random.random() < 0.5}) as c", scope),
            lambda: self.block(f"def {name}(b)", closure, "nonlocal a, x", "c = b") + f"\n{name}(b), {name}(c)",
            lambda: (
                f"match [{self.number()} % 3, *items[:1]]:\n"
                + indent(self.block("case [0, c]", scope), self.block("case [1 | 2, *_] if a > b", scope))
            ),
        )


def changes(chance: random.Random, rounds: int) -> list[str]:
    """A statement to run before each call."""
    steps = ["pass"]
    for _ in range(rounds):
        change = re.sub(r"\bN\b", str(chance.randint(-1, 6)), chance.choice(CHANGES))
        steps += [RESTORE, f"{RESTORE}; {change}"]
    return steps


def indent(*lines: str) -> str:
    return textwrap.indent("\n".join(lines), "    ")
