"""The interpreter against CPython: the language, every kind of input, side effects and limits."""

import collections
import contextlib
import copy
import dataclasses
import enum
import functools
import io
import itertools
import logging
import operator
import random
import re
import threading
import types

import einops
import numpy as np
import pytest
import stoker
import torch
from conftest import assert_same, check, observe
from einops_exts import rearrange_many
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree
from torch.utils.checkpoint import CheckpointFunction, checkpoint

whole = functools.partial(stoker.compile, fullgraph=True, background=False)


def agrees(scenario, counted, compile=whole):
    """Runs a scenario with and without stoker. Every call must have run a plan."""
    results = []
    for wrap in (lambda target: target, compile):
        torch.manual_seed(0)
        random.seed(0)
        results.append(scenario(wrap))
    assert_same(results[1], results[0])
    stats = counted()
    assert stats.calls_compiled > 0 and stats.calls_eager == stats.failures == 0, stats


def test_a_decorators_generator_expression_in_a_module(counted):
    class Heads(nn.Module):
        def forward(self, x):
            q, k = rearrange_many(x.chunk(2, -1), "b n (h d) -> b h n d", h=2)
            return q @ k.mT

    check(nn.Sequential(nn.Linear(4, 8), Heads()), torch.randn(2, 3, 4))
    assert counted().graphs == 1


def test_rearrange_parses_its_pattern_with_unbound_set_methods(counted):
    check(lambda x: einops.rearrange(x.sin(), "rows (left right) -> right rows left", left=2), torch.randn(3, 4))
    assert counted().graphs == 1


def test_a_nested_function_given_to_checkpoint_function(counted):
    def make_stage(gain):
        return lambda t: (t * gain).cos()

    def scenario(compile):
        function = compile(lambda x: CheckpointFunction.apply(make_stage(3), True, x.tanh()).exp())
        x = torch.randn(5, requires_grad=True)
        (y := function(x)).sum().backward()
        return y, x.grad

    agrees(scenario, counted)
    assert counted().graph_breaks == 0


def test_pytrees_follow_a_registry_that_changes(counted):
    def scenario(compile):
        class Box:
            def __init__(self, item):
                self.item = item

        @compile
        def double(tree):
            leaves, spec = pytree.tree_flatten(tree)
            return spec.unflatten([leaf * 2 if isinstance(leaf, torch.Tensor) else leaf for leaf in leaves]), spec

        def call():
            (plain, box), spec = double([{"a": torch.ones(2)}, Box(torch.ones(2))])
            return plain, box.item, spec.num_leaves

        before = call()
        pytree.register_pytree_node(Box, lambda box: ([box.item], None), lambda items, _: Box(*items))
        return before, call()

    agrees(scenario, counted)
    assert counted().graph_breaks == 0


class Colour(enum.IntEnum):
    RED = 1
    BLUE = 2


@dataclasses.dataclass(frozen=True, order=True)
class Point:
    x: int
    y: int = 0


Pair = collections.namedtuple("Pair", "left right")

NAMES = {module.__name__: module for module in (collections, copy, functools, itertools, operator, re, types)}
NAMES |= {"Colour": Colour, "Point": Point, "Pair": Pair}
EXPRESSIONS = [
    "sorted({'b': 1, 'a': 2}.items(), key=operator.itemgetter(1), reverse=True)",
    "[p.x for p in sorted([Point(3), Point(1, 2), Point(1)])], {Point(1): 2}[Point(1)]",
    "max(names, key=len), min(3, 1.5), sum(range(5), 0.5), divmod(-7, 2), round(2.5), round(1.25, 1), pow(2, 5, 7)",
    "f'{1.5:>6.2f}|{names!r}|{Colour.RED}|{Colour.BLUE.name}|{Pair(1, 2)}|{Point(1)}|{x.dtype}|{x.shape}'",
    "'%s-%03d' % (names[0], 7), '{0[1]}{k}'.format(names, k=None), '-'.join(n.upper() for n in names)",
    "'%r %s %.1f' % (Point(1), Colour.RED, Colour.BLUE), '{0.x} {0!r} {c.name}'.format(Point(4), c=Colour.RED)",
    "list(itertools.islice(itertools.accumulate(itertools.count(1), operator.mul), 5))",
    "[(k, list(g)) for k, g in itertools.groupby('aabc')], list(itertools.chain.from_iterable([names, 'xy']))",
    "list(zip(names, reversed(names), strict=True)), list(enumerate(filter(None, [0, 1, [], [0]]), 5))",
    "dict.fromkeys(names, 0) | table, table.get('z', 1), list(table.keys() - {'a'}), ('a', 1) in table.items()",
    "collections.Counter('abca').most_common(1), dict(collections.ChainMap({'z': 0}, table))",
    "Colour(2) + 1, Colour['RED'] == 1, Colour.BLUE in (1, 2), names[Colour.RED]",
    "re.sub('[aeiou]', lambda m: m.group().upper(), names[1]), re.compile('(t)w', re.I).match('TWO').groups()",
    "copy.deepcopy([table, Pair(names, 1)]), copy.copy(Point(2)).x, vars(types.SimpleNamespace(a=1))",
    "isinstance(names, collections.abc.Sequence), isinstance(1, str | float), issubclass(Colour, int), callable(len)",
    "names.index('two'), names.count('x'), names < ['z'], (1, [2]) == (1, [2]), [*names, *table][::-2]",
    "functools.reduce(operator.sub, [9, 2, 3]), functools.partial(int, base=2)('101'), float('inf') > 1, b'a'.hex()",
]


@pytest.mark.parametrize("expression", EXPRESSIONS)
def test_builtins_give_cpythons_values(expression):
    function = eval(f"lambda x, names, table: (x + 1, {expression})", NAMES)
    check(function, torch.randn(2), ["one", "two"], {"a": 1, "b": [2]})


def test_generators_handle_throw_close_and_delegation(counted):
    def scenario(compile):
        log = []

        def inner(x):
            try:
                x = x + (yield x)
                yield x
            except KeyError:
                return x * 3
            finally:
                log.append("inner closed")

        def outer(x):
            yield (yield from inner(x))

        @compile
        def function(x):
            first, second = outer(x), outer(-x)
            seen = [next(first), first.send(2), first.throw(KeyError()), next(second)]
            second.close()
            return seen

        return function(torch.randn(2)), log

    agrees(scenario, counted)


def test_a_generator_dropped_inside_try_still_runs_its_finally(counted):
    log = []

    def rows(x):
        try:
            yield from x
        finally:
            log.append("closed")

    def function(x):
        first = next(rows(x * 2))
        return first + len(log)

    x = torch.randn(2, 2)
    assert_same(stoker.compile(function, background=False)(x), x[0] * 2 + 1)
    assert log == ["closed"]


def test_writes_are_replayed_and_new_objects_escape(counted):
    def scenario(compile):
        class State:
            __slots__ = ("last", "__dict__")
            calls = 0

        state, history, seen = State(), collections.deque(maxlen=2), set()

        @compile
        def function(x, table):
            State.calls += 1
            state.last = table[State.calls] = x.exp()
            state.read = lambda: x + State.calls
            history.append(Pair(x.sum(), len(seen)))
            seen.add(table.pop("key", None))
            return table

        table = {"key": 5}
        assert all(function(torch.randn(2), table) is table for _ in range(3))
        return table, state.last, state.read(), list(history), sorted(map(str, seen))

    agrees(scenario, counted)


def test_reports_are_replayed_in_order_without_a_break(counted, caplog):
    logger = logging.getLogger("tracing")
    warn_once = functools.cache(lambda text: logger.warning(text))

    @whole
    def function(x):
        shape = [*x.shape]
        print("shape", shape)
        shape.clear()
        warn_once("once")
        logger.error("rows: %d", len(x))
        return x + 1

    with contextlib.redirect_stdout(io.StringIO()) as output:
        for _ in range(2):
            function(torch.ones(3))
    assert output.getvalue() == "shape [3]\n" * 2
    assert caplog.messages == ["once", "rows: 3", "rows: 3"]
    assert caplog.records[-1].funcName == "function"


def test_python_random_draws_anew_at_each_call(counted):
    def scenario(compile):
        source = random.Random(1)
        function = compile(lambda x: x * source.uniform(1, 2) + random.randint(0, 9) + source.gauss(0, 1))
        return [function(torch.ones(2)) for _ in range(3)], source.random(), random.random()

    agrees(scenario, counted)
    assert counted().traces == 1


def test_numpy_runs_between_graphs_and_shares_memory(counted):
    def scenario(compile):
        @compile
        def function(x, array, gain):
            shared = torch.from_numpy(array)
            shared.add_(x * gain)
            array *= np.sqrt(array.shape[0])
            return shared + 1, torch.from_numpy(np.maximum(x.exp().numpy(), array).T)

        array = np.ones((2, 3), np.float32)
        return [function(torch.randn(2, 3), array, np.float32(gain)) for gain in (1, 1, 2)], torch.from_numpy(array)

    agrees(scenario, counted)


def test_numpy_results_whose_size_depends_on_data_break_the_graph():
    function = stoker.compile(lambda x: torch.from_numpy(np.unique((x * 2).numpy())) + 1, background=False)
    assert [len(function(torch.tensor(values))) for values in ([1, 1, 2], [1, 2, 3])] == [2, 3]


def test_overrides_see_the_functions_that_eager_reports(counted):
    def scenario(compile):
        seen = []

        class Watch(TorchFunctionMode):
            def __torch_function__(self, function, kinds, args=(), kwargs=None):
                seen.append(function.__name__)
                return function(*args, **kwargs or {})

        @compile
        def function(x):
            y = 2 * (x + 1) * x - x / 3 % 2
            y += x @ x
            y *= (x < 0) | (x >= 1) & (x != 2) ^ (x == 0)
            return nn.functional.relu(-y)[0] ** 2

        x = torch.randn(3)
        with Watch():
            result = function(x)
        return result, " ".join(seen)

    agrees(scenario, counted)


def test_a_subclass_spreads_to_results_and_gets_gradients(counted):
    class Tagged(torch.Tensor):
        pass

    def scenario(compile):
        x = torch.randn(3, requires_grad=True)
        y = compile(lambda x: torch.cat([x.sin(), torch.ones(1)]) * 2)(x.as_subclass(Tagged))
        return type(y) is Tagged, y.tolist(), torch.autograd.grad(y.sum(), x)[0].tolist()

    agrees(scenario, counted)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpoint_inside(counted, reentrant):
    def scenario(compile):
        block, x = nn.Sequential(nn.Linear(4, 4), nn.Dropout(), nn.Tanh()), torch.randn(3, 4, requires_grad=True)
        compile(lambda x: checkpoint(block, x.cos(), use_reentrant=reentrant).sum())(x).backward()
        return x.grad, block[0].weight.grad, torch.rand(1)

    agrees(scenario, counted)


def test_an_optimizer_step_is_one_graph_with_a_changing_rate(counted):
    def scenario(compile):
        weight = nn.Parameter(torch.randn(5))
        optimizer = torch.optim.AdamW([weight], 0.1)
        step = compile(optimizer.step)
        for turn in range(6):
            weight.grad, optimizer.param_groups[0]["lr"] = torch.randn(5), 0.1 / (turn + 1)
            step()
        return weight.detach(), optimizer.state[weight]

    agrees(scenario, counted)
    assert counted().traces <= 3


def test_a_tensor_assertion_stays_in_the_graph_and_raises_as_eager_does(counted):
    @whole
    def function(x):
        if not x.isfinite().all():
            raise ValueError("bad batch")
        return x * 2

    assert_same(function(torch.ones(2)), torch.full((2,), 2.0))
    with pytest.raises(ValueError, match="bad batch"):
        function(torch.tensor([1.0, torch.inf]))
    assert counted().traces == 1


def test_a_layer_that_is_never_skipped_is_no_branch():
    def function(x, rate):
        for _ in range(6):
            x = x if torch.rand([]) < rate else x.cos()
        return x, torch.rand(2)

    check(function, torch.randn(3), 0.0)
    compiled, x = stoker.compile(function, background=False), torch.randn(3)
    for rate in (0.0, 0.5, 0, 0.9):
        assert_same(observe(compiled, x, rate), observe(function, x, rate))


def test_thread_locals_are_read_on_the_calling_thread(counted):
    local = threading.local()
    function = whole(lambda x: x * local.gain)
    for local.gain in (2, "three", 2):
        with pytest.raises(TypeError) if local.gain == "three" else contextlib.nullcontext():
            assert_same(function(torch.ones(1)), torch.full((1,), 2.0))


def test_a_break_names_its_code_and_the_users_line():
    def function(x):
        return x.sin().data_ptr()

    with pytest.raises(stoker.Unsupported, match=r"(?s)B002.*data_ptr.*test_tracing.py.*return x.sin\(\)"):
        whole(function)(torch.ones(2))


def test_runaway_recursion_ends_at_the_limit_and_runs_eagerly(counted):
    def descend(x, depth):
        return descend(x, depth - 1) if depth else x + 1

    report = stoker.explain(descend)(torch.ones(1), 600)
    assert_same(report.result, torch.full((1,), 2.0))
    assert "B009" in str(report) and counted().failures == 0


def test_a_very_long_loop_ends_at_the_limit_and_runs_eagerly():
    def function(x):
        for turn in range(3_000_000):
            pass
        return x + turn

    report = stoker.explain(function)(torch.zeros(1))
    assert report.result.item() == 2_999_999 and "B009" in str(report)


def test_a_memoised_random_table_is_made_once_across_the_swap(counted):
    made = []

    @functools.cache
    def table(width):
        made.append(torch.randn(width, 2))
        return made[-1]

    function, x = stoker.compile(lambda x: (x @ table(x.shape[-1])).cos(), swap_after=1), torch.randn(3, 4)
    results = [function(x) for _ in range(4)]
    assert len(made) == 1 and counted().calls_compiled >= 1
    assert_same(results, [(x @ made[0]).cos()] * 4, tolerance=1e-6)
