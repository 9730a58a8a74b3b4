"""What differs between CPython's versions. Each program is compared with the interpreter that runs the tests."""

import sys
import textwrap

import pytest
import stoker
import torch

PRELUDE = """
import contextlib, functools, gc, itertools, math, operator, os, types, typing
import torch

def broken(value):
    gc.isenabled()
    return value

def caught(function):
    try:
        return function()
    except (ValueError, KeyError) as error:
        return repr(error)
"""

# The first minor version that can run it, and a body with no graph break.
WHOLE = {
    "rounded sum": (11, "return sum([0.1] * 10), sum([1e100, 1.0, -1e100, x]), sum((n, 0.5, True), 2)"),
    "empty extreme": (11, "return caught(lambda: max([])), caught(lambda: min(()))"),
    "too many values": (11, "def two(values): a, b = values\nreturn caught(lambda: two([n] * 3))"),
    "comparing None": (11, "o = object()\nreturn None == o, None != o, o in (None, 1), None == None, None != None"),
    "inlined builtins": (11, "return all(v for v in (n, 1)), any(v for v in ()), tuple(-v for v in (n, -1)), ''"),
    "moved functions": (11, "return math.gcd(n, 6), math.comb(5, n), os.path.normpath('a/../b')"),
    "unions": (11, "return isinstance(n, str | None | int), isinstance(n, str | None), typing.Optional[int]"),
    "annotations": (11, "def scale(by: int = n, *, twice: bool = False) -> int: pass\nreturn scale"),
    "closing": (
        11,
        """
        def steps():
            try:
                yield 1
            except GeneratorExit:
                return 2
        running = steps()
        return next(running), running.close()
        """,
    ),
    "throwing through yield from": (
        11,
        """
        def inner():
            yield 1
        def outer():
            try:
                yield from inner()
            except KeyError:
                yield 2
        running = outer()
        return next(running), running.throw(KeyError()), list(running)
        """,
    ),
    "batches": (12, "return list(itertools.batched(range(5), n)), math.sumprod([1, n], [3, 4])"),
    "placeholders": (14, "return functools.partial(pow, functools.Placeholder, 3)(n), operator.is_none(n)"),
    "deferred annotations": (14, "def scale(by: Undefined): pass\nreturn [scale]"),
}

BROKEN = {
    "in a comprehension": (11, "v = 'kept'\nreturn [[broken(x + w) for w in range(v)] for v in range(n)], v"),
    "in a comprehension's closure": (11, "return [f() for f in [broken(lambda: v + x) for v in range(n)]]"),
    "in a loop that is left": (11, "for v in range(9):\n    x = broken(x) + 1\n    if v == n: break\nreturn x"),
    "in a comparison": (11, "return x * 2 if x.sum() > n else -x, x.sum() and n"),
    "before a frame is inspected": (11, "for v in (1, 2):\n    x = x + locals()['v']\nreturn x"),
    "in a handler": (
        11,
        """
        def fail():
            with contextlib.nullcontext():
                try:
                    raise KeyError(n)
                finally:
                    broken(x + 1)
        return caught(fail)
        """,
    ),
    "under super": (
        11,
        """
        class Base:
            size = property(lambda self: broken(x * 2))
        class Child(Base):
            def grown(self): return super().size + 1
        return Child().grown()
        """,
    ),
    "generic functions": (12, "def first[T](items: list[T]) -> T: return items[0]\nreturn first([x + 1])"),
    "templates": (14, "return t'{x + 1}'.values"),
}


def module_of(source: str) -> dict:
    module = {"__name__": "program"}
    exec(PRELUDE + textwrap.dedent(source), module)
    return module


def described(result) -> str:
    if isinstance(result, list) and callable(result[0]):
        return result[0].__qualname__
    return repr((result.__annotations__, result.__defaults__, result.__kwdefaults__) if callable(result) else result)


@pytest.mark.parametrize("name", WHOLE | BROKEN)
def test_a_program_behaves_as_in_this_python(name, counted):
    since, body = (WHOLE | BROKEN)[name]
    if sys.version_info < (3, since):
        pytest.skip(f"needs Python 3.{since}")
    program = module_of("def program(x, n):\n" + textwrap.indent(textwrap.dedent(body), "    "))["program"]
    fast = stoker.compile(program, fullgraph=name in WHOLE, background=False, backend="eager")
    for n in (2, 2, 3):
        assert described(fast(torch.ones(3), n)) == described(program(torch.ones(3), n))
    assert counted().failures == 0


def test_an_attribute_written_by_warm_bytecode_is_seen():
    class Settings:
        gain = None

    def assign(gain):
        settings.gain = gain

    settings = Settings()
    fast = stoker.compile(lambda x: x * len(settings.gain), background=False, backend="eager")
    for gain in "a", "bb", "ccc":
        for _ in range(100):
            assign(gain)
        assert [fast(torch.ones(1)).item() for _ in range(50)] == [len(gain)] * 50


def test_a_new_dict_at_the_address_of_an_old_one_is_seen():
    fast = stoker.compile(lambda tables, x: x * len(tables[0]["gain"]), background=False, backend="eager")
    tables = [None]
    for gain in "a", "bb", "ccc":
        tables[0] = None
        tables[0] = {"gain": gain}
        assert [fast(tables, torch.ones(1)).item() for _ in range(50)] == [len(gain)] * 50


@pytest.mark.skipif(sys.version_info < (3, 15), reason="needs Python 3.15")
def test_a_lazy_import_is_done_by_the_trace_and_by_the_guards(counted):
    source = """
    lazy from colorsys import ONE_THIRD
    def program(x):
        return x * ONE_THIRD
    """
    for _ in range(2):
        fast = stoker.compile(module_of(source)["program"], fullgraph=True, background=False, backend="eager")
        assert fast(torch.tensor(3.0)).item() == pytest.approx(1)
    assert counted().calls_compiled == 2
