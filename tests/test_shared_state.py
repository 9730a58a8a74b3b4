"""State that a plan reads and writes: large containers, lazy tables, locks, and other threads."""

import collections
import dataclasses
import functools
import threading
import warnings

import pytest
import stoker
import torch
from torch import nn

LONG = 70_000
beside = []


@torch.library.custom_op("shared_state::meanwhile", mutates_args=())
def meanwhile(x: torch.Tensor) -> torch.Tensor:
    """Stands for another thread, which runs while a graph does."""
    while beside:
        beside.pop()()
    return x.clone()


meanwhile.register_fake(torch.empty_like)


def whole(function):
    return stoker.compile(function, fullgraph=True, background=False)


@pytest.mark.parametrize(
    ("make", "use"),
    [
        (lambda: [1.5] * LONG, lambda table: (table[5], table[-1], table[2:6:2], len(table))),
        (lambda: [1.5] * LONG, lambda table: (table.__setitem__(-2, 7), table[LONG - 2], table.append(1), table[3])),
        (lambda: (1.5, 2.5) * LONG, lambda table: (table[5], table[-2], len(table), isinstance(table, tuple))),
        (lambda: dict.fromkeys(range(LONG), 0), lambda table: (table.__setitem__(3, 4), table[3], table.pop(5, 9))),
        (lambda: collections.deque(range(LONG), LONG), lambda table: (table.append(3), len(table))),
    ],
)
def test_items_of_a_large_container_are_used_without_copying_it(make, use):
    compiled, ours, theirs = whole(lambda x, table: (x + 1, use(table))), make(), make()
    assert [compiled(torch.ones(()), ours)[1] for _ in range(2)] == [use(theirs) for _ in range(2)]
    assert ours == theirs and len(stoker.explain(compiled)(torch.ones(()), ours).guards) < 100


@pytest.mark.parametrize("kind", [list, tuple, set])
def test_using_all_of_a_large_container_is_a_break(kind):
    compiled = stoker.compile(lambda x, table: x * sum(table), background=False)
    report = stoker.explain(compiled)(torch.ones((), dtype=torch.int64), kind(range(LONG)))
    assert report.result == sum(range(LONG)) and report.breaks[0].code == "B009"


def test_tables_that_fill_at_first_use_are_traced():
    class Base:
        loaded = {}

    class Doubler(Base):
        @functools.cached_property
        def factor(self):
            return torch.full((), 2.0)

    def forward(x):
        with lock:
            if not Base.loaded:
                Base.loaded.update({kind.__name__: kind() for kind in Base.__subclasses__()})
        return x * Base.loaded["Doubler"].factor

    compiled, lock = whole(forward), threading.Lock()
    assert [compiled(torch.ones(())) for _ in range(2)] == [2, 2]
    assert "factor" in vars(Base.loaded["Doubler"]) and not lock.locked()


def test_a_lock_is_held_while_the_tensor_work_under_it_runs():
    def forward(x):
        with lock:
            return meanwhile(x)

    compiled, lock, seen = whole(forward), threading.Lock(), []
    compiled(torch.ones(1))
    beside.append(lambda: seen.append(lock.locked()))
    compiled(torch.ones(1))
    assert seen == [True] and not lock.locked()


class Slots:
    __slots__ = ("calls",)
    made = 0


def test_counters_keep_what_others_add_while_a_graph_runs(counted):
    module, slots, table, cell = nn.Identity(), Slots(), {"calls": 0.0}, 0
    module.calls = slots.calls = 0

    def count():
        nonlocal cell
        module.calls += 1
        slots.calls += 2
        Slots.made -= 1
        table["calls"] += 0.5
        cell += 1

    compiled = whole(lambda x: (meanwhile(x), count()))
    for _ in range(3):
        compiled(torch.ones(1))
    beside.append(count)
    compiled(torch.ones(1))
    assert (module.calls, slots.calls, Slots.made, table["calls"], cell) == (5, 10, -5, 2.5, 5)
    assert counted().calls_eager == 0


@pytest.mark.parametrize("draws", [False, True])
def test_a_queue_keeps_what_others_append_while_a_graph_runs(draws):
    queue = collections.deque("ab")
    compiled = whole(lambda x: (meanwhile(x + torch.rand(1) if draws else x), queue.popleft())[1])
    assert compiled(torch.ones(1)) == "a"
    queue.append("c")
    beside.append(lambda: queue.append("d"))
    assert (compiled(torch.ones(1)), list(queue)) == ("b", ["c", "d"])


def test_threads_get_tickets_of_their_own(counted):
    class Served(nn.Module):
        def forward(self, x):
            y, ticket = x @ x, state.next
            state.next += 1
            return y, ticket

    state, tickets = dataclasses.make_dataclass("State", ["next"])(0), []
    model, x = whole(Served()), torch.ones(128, 128)
    serve = lambda: tickets.extend(model(x)[1] for _ in range(50))  # noqa: E731
    serve()
    threads = [threading.Thread(target=serve) for _ in range(3)]
    [thread.start() for thread in threads], [thread.join() for thread in threads]
    assert sorted(tickets) == list(range(200))


def test_a_warning_that_a_filter_makes_an_error_is_raised_in_its_place():
    def forward(x):
        try:
            warnings.warn("careful", RuntimeWarning, stacklevel=1)
        except RuntimeWarning:
            return x - 1
        return x + 1

    compiled = whole(forward)
    for action, want in (("ignore", 2), ("error", 0), ("ignore", 2)):
        with warnings.catch_warnings():
            warnings.simplefilter(action)
            assert compiled(torch.ones(())) == want


def test_a_cache_answers_for_a_key_that_the_call_makes():
    Key, state = dataclasses.make_dataclass("Key", ["name"], frozen=True), {"scale": 2}
    scale_for = functools.lru_cache(lambda key: state["scale"])
    compiled = whole(lambda x: x * scale_for(Key("a")))
    assert compiled(torch.ones(())) == 2
    state["scale"] = 3
    assert compiled(torch.ones(())) == 2
