"""The standard library's C functions and objects against CPython, while the state that they read changes."""

import bisect
import collections
import contextlib
import contextvars
import copy
import enum
import fractions
import functools
import heapq
import io
import logging
import math
import operator
import os
import types
import warnings
import weakref
from itertools import groupby

import pytest
import stoker
import torch
from conftest import assert_same
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import linear, scaled_dot_product_attention
from torch.utils import _pytree as pytree

whole = functools.partial(stoker.compile, fullgraph=True, background=False, backend="eager")
partly = functools.partial(stoker.compile, background=False, backend="eager")


def agrees(scenario, counted, compile=whole):
    results = []
    for wrap in (lambda target: target, compile):
        torch.manual_seed(0)
        results.append(scenario(wrap))
    assert_same(results[1], results[0])
    stats = counted()
    assert stats.calls_compiled > 0 and stats.failures == 0, stats


class Count(int):
    pass


class Level(enum.IntEnum):
    HIGH = 4


class Node:
    pass


@functools.singledispatch
def kind_of(_value):
    return "other"


kind_of.register(int, lambda _value: "int")


def fibonacci(n):
    @functools.cache
    def step(n):
        return n if n < 2 else step(n - 1) + step(n - 2)

    return step(n)


def edited_bytes(d):
    data = bytearray(b"ab")
    data.append(d["a"])
    data += b"z"
    return data, bytes(data), len(data)


def heap_of(d):
    heap = [(value, key) for key, value in d.items()]
    heapq.heapify(heap)
    heapq.heappush(heap, (0, "z"))
    bisect.insort(ordered := [1, 5], d["a"])
    return heapq.heappop(heap), heap, ordered


def tally(d):
    counts = {}
    counts.update((key, counts.get(key, 0) + 1) for key in [*d, *d])
    return counts


EXPRESSIONS = {
    "item_views": lambda d: (d.items() == {("a", 1), ("b", 2)}, d.items() & {("a", 1)}, repr(d.values())),
    "reflected_merge": lambda d: (d | collections.OrderedDict(c=1), d | collections.defaultdict(list)),
    "copies": lambda d: copy.deepcopy(
        [collections.deque(d, 4), collections.defaultdict(list, d), types.SimpleNamespace(**d)]
    ),
    "reprs": lambda d: f"{collections.deque(d, 4)} {collections.defaultdict(list, d)} {types.SimpleNamespace(**d)}",
    "errors": lambda d: [str(kind(*d)) for kind in (AttributeError, NameError, ImportError)],
    "most_common": lambda d: collections.Counter(d).most_common(2),
    "heaps": heap_of,
    "cmp_to_key": lambda d: sorted(d, key=functools.cmp_to_key(lambda left, right: d[right] - d[left])),
    "tuple_keys": lambda d: sorted(d.items(), key=lambda pair: (-pair[1], pair[0])),
    "groupby": lambda d: [(kind.__name__, len(list(run))) for kind, run in groupby([Node(), Node(), *d], type)],
    "operator": lambda d: (operator.countOf(d.values(), 1), operator.iconcat([0], d), operator.length_hint(d)),
    "singledispatch": lambda d: (kind_of(d["a"]), kind_of(d)),
    "local_cache": lambda d: fibonacci(20 + len(d)),
    "bytearray": edited_bytes,
    "number_subclasses": lambda d: (Count(d["a"]), math.sqrt(Level.HIGH), math.ceil(fractions.Fraction(d["a"], 2))),
    "lazy_update": tally,
    "sentinels": lambda d: (max([], default=NotImplemented), dict(d).pop("z", NotImplemented)),
    "paths": lambda d: os.path.join(*d),
    "dir": lambda d: (dir(types.SimpleNamespace(**d)), dir(Node()), dir(Node), dir(bisect)),
}


@pytest.mark.parametrize("name", EXPRESSIONS)
def test_an_expression_gives_what_cpython_gives(name):
    function = whole(EXPRESSIONS[name])
    for table in ({"a": 1, "b": 2}, {"b": 1, "a": 3, "c": 2}):
        assert repr(function(table)) == repr(EXPRESSIONS[name](table))


@pytest.mark.parametrize("kind", [dict, collections.OrderedDict])
def test_views_and_iterators_of_a_dict_follow_it(counted, kind):
    def scenario(compile):
        table = kind(a=1, b=2, c=3)
        keys, values, pairs = table.keys(), table.values(), iter(table.items())
        function = compile(lambda x: (x * len(keys) + sum(values), "d" in keys))
        advance = compile(lambda x: x * next(pairs)[1])
        seen = [function(torch.ones(2)), advance(torch.ones(2)), advance(torch.ones(2)), list(pairs)]
        table["d"] = 4
        return seen, function(torch.ones(2))

    agrees(scenario, counted)


def test_calls_share_the_object_that_a_cache_holds(counted):
    def scenario(compile):
        settings = {"gain": 2}
        registry = functools.cache(lambda name: [settings["gain"]])

        @compile
        def function(x):
            registry("gains").append(3)
            return x * registry("gains")[0] * len(registry("gains"))

        seen = [function(torch.ones(2))]
        settings["gain"] = 5
        return seen, function(torch.ones(2)), registry("gains")

    agrees(scenario, counted)


def test_print_goes_to_the_stream_of_its_moment(counted):
    def scenario(compile):
        outer, inner = io.StringIO(), io.StringIO()

        @compile
        def function(x):
            print("before")
            with contextlib.redirect_stdout(inner):
                print("inside")
            print("after")
            return x + 1

        with contextlib.redirect_stdout(outer):
            function(torch.ones(2))
        return outer.getvalue(), inner.getvalue()

    agrees(scenario, counted)


def test_a_warning_names_the_line_that_eager_names(counted):
    def helper(x):
        warnings.warn("old", DeprecationWarning, stacklevel=2)
        warnings.warn(UserWarning("own"), stacklevel=1)
        return x + 1

    def scenario(compile):
        function = compile(lambda x: helper(x) * 2)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            function(torch.ones(2)), function(torch.ones(2))
        return [(str(warning.message), warning.category, warning.filename, warning.lineno) for warning in caught]

    agrees(scenario, counted)


def test_weak_references_made_in_the_trace(counted):
    def scenario(compile):
        first, second = Node(), Node()
        gains = weakref.WeakKeyDictionary({first: 2})
        function = compile(lambda x, node: (x * gains.get(node, 7), weakref.ref(node)))
        seen = [(function(torch.ones(2), node), node) for node in (first, second, first)]
        return [(y, reference() is node) for (y, reference), node in seen]

    agrees(scenario, counted)


@pytest.mark.parametrize("resets", [True, False])
def test_a_context_variable_is_set_in_the_trace(counted, resets):
    def scenario(compile):
        gain = contextvars.ContextVar("gain", default=1)

        @compile
        def function(x):
            token = gain.set(gain.get() + 2)
            x = x * gain.get()
            if resets:
                gain.reset(token)
            return x + gain.get()

        return function(torch.ones(2)), function(torch.ones(2)), gain.get()

    agrees(scenario, counted, whole if resets else partly)


@pytest.mark.parametrize("backend", [SDPBackend.MATH, SDPBackend.FLASH_ATTENTION])
def test_sdpa_kernel_chooses_a_backend(counted, backend):
    def scenario(compile):
        @compile
        def function(q, mask):
            with sdpa_kernel(backend):
                return scaled_dot_product_attention(q, q, q, mask, scale=0.3), torch.backends.cuda.math_sdp_enabled()

        q = torch.randn(1, 2, 3, 4, requires_grad=True)
        y, math_inside = function(q, torch.ones(3, 3).tril().bool())
        return y, math_inside, torch.autograd.grad(y.square().sum(), q), torch.backends.cuda.flash_sdp_enabled()

    agrees(scenario, counted)


@pytest.mark.parametrize("kind", [dict, collections.OrderedDict])
def test_a_loop_over_a_dict_sees_values_written_after_a_break(counted, kind):
    def walk(x, table):
        seen = [x + 1]
        for key, value in table.items():
            os.getpid()
            table[2] += key
            seen.append(value)
        return seen, table

    agrees(lambda compile: compile(walk)(torch.ones(2), kind({1: 1, 2: 2, 3: 3})), counted, partly)


def test_a_returned_exception_keeps_its_fields_and_context(counted):
    def caught():
        try:
            try:
                {}["key"]
            except KeyError:
                raise OSError(2, "lost", "name") from None
        except OSError as error:
            return error, ImportError("absent", name="module")

    def scenario(compile):
        error, other = compile(caught)()
        return str(error), error.args, repr(error.__context__), error.__suppress_context__, str(other), other.name

    agrees(scenario, counted)


def test_keys_are_compared_and_hashed_as_they_are_now(counted):
    class Key:
        def __init__(self, value):
            self.value = value

        def __hash__(self):
            return 0

        def __eq__(self, other):
            return self is other or self.value == other.value

    def after_a_write(key):
        key.value = 2
        return key in {Key(2)}

    def scenario(compile):
        table = {Key(1): "found"}
        find = compile(lambda key: table.get(key))
        return find(Key(1)), find(Key(2)), compile(after_a_write)(Key(1))

    agrees(scenario, counted, partly)


def test_a_class_namespace_shows_a_write(counted):
    def scenario(compile):
        class Counter:
            calls = 0

        def count(x):
            Counter.calls += 1
            return x.sin() * vars(Counter)["calls"]

        function = compile(count)
        return function(torch.ones(2)), function(torch.ones(2))

    agrees(scenario, counted, partly)


def test_a_log_record_holds_the_exception_being_handled(counted):
    def scenario(compile):
        logger, stream = logging.Logger("builtins"), io.StringIO()
        logger.addHandler(logging.StreamHandler(stream))

        def function(x):
            x = x.sin()
            try:
                return {}["key"]
            except KeyError:
                logger.exception("lost")
            return x + 1

        return compile(function)(torch.ones(2)), stream.getvalue().splitlines()[-1]

    agrees(scenario, counted, partly)


class Offset(torch.Tensor):
    """Stands for `inner + shift`."""

    @staticmethod
    def __new__(cls, inner, shift):
        return torch.Tensor._make_wrapper_subclass(cls, inner.shape, strides=inner.stride(), dtype=inner.dtype)

    def __init__(self, inner, shift):
        self.inner, self.shift = inner, shift

    def __tensor_flatten__(self):
        return ["inner"], self.shift

    @classmethod
    def __torch_dispatch__(cls, operator, _kinds, args=(), kwargs=None):
        if operator is torch.ops.aten.t.default:
            return Offset(args[0].inner.t(), args[0].shift)
        args = pytree.tree_map_only(Offset, lambda tensor: tensor.inner + tensor.shift, args)
        return operator(*args, **kwargs or {})


@pytest.mark.parametrize("requires_grad", [False, True])
def test_a_wrapper_subclass_is_computed_through_its_dispatch(counted, requires_grad):
    def scenario(compile):
        function = compile(lambda x, weight: (linear(x.sin(), weight) * weight.size(0), weight.t()))
        x = torch.randn(2, 3, requires_grad=requires_grad)
        seen = [function(x, Offset(torch.randn(rows, 3), shift)) for rows, shift in ((4, 1), (4, 2), (5, 2))]
        return [(y, type(turned), turned.shape, turned.inner, turned.shift) for y, turned in seen]

    agrees(scenario, counted, functools.partial(whole, backend="stoker") if requires_grad else whole)


def test_a_restart_fills_namespaces_and_imports_for_the_guards(processes):
    source = """
        import json, stoker, torch

        def function(x):
            import colorsys
            return torch.ops.aten.sinc.default(x) * colorsys.ONE_THIRD

        stoker.compile(function, fullgraph=True, background=False, backend="eager")(torch.ones(2))
        stoker.wait()
        print(json.dumps({"traces": stoker.stats().traces}))
    """
    assert [processes.run(source)["traces"] for _ in range(2)] == [1, 0]
