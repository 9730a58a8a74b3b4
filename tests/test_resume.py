"""A call goes on after a graph break as if it had never stopped."""

from __future__ import annotations

import io
import queue
import sys
import traceback
import warnings
import weakref
from collections.abc import Callable
from typing import Any

import pytest
import stoker
import torch
from conftest import assert_same

Counted = Callable[[], stoker.Stats]
SINK = io.StringIO()
SIGNED = (torch.ones(3), -torch.ones(3), torch.ones(3))


def opaque(value: Any) -> Any:
    """The identity, with a graph break inside."""
    SINK.write("")
    return value


def compiled(function: Callable[..., Any]) -> Any:
    return stoker.compile(function, backend="eager", background=False)


def check_each(function: Callable[..., Any], counted: Counted, inputs: tuple[Any, ...] = SIGNED) -> None:
    fast = compiled(function)
    for value in inputs:
        assert_same(fast(value), function(value))
    assert (counted().calls_compiled, counted().failures) == (len(inputs), 0)
    assert counted().graph_breaks > 0


def test_both_sides_of_a_break_inside_an_inlined_call_are_compiled(counted: Counted) -> None:
    def inner(x: torch.Tensor) -> torch.Tensor:
        hidden = x.sin()
        return hidden.exp() if hidden.sum() > 0 else hidden.neg()

    def outer(x: torch.Tensor) -> torch.Tensor:
        kept = x * 2
        return kept.add(inner(x + kept), alpha=3) * kept

    check_each(outer, counted)
    # Up to the branch, each of its sides, and the rest of `outer`.
    assert counted().graphs == 4


def test_a_long_loop_with_a_break_costs_neither_stack_nor_plans(counted: Counted) -> None:
    def loop(rows: list[torch.Tensor]) -> torch.Tensor:
        total = rows[0] * 0
        for row in rows:
            total = opaque(total + row) * 0.5
        return total

    check_each(loop, counted, (list(torch.randn(3 * sys.getrecursionlimit(), 2)),))
    assert counted().traces <= 6


def test_an_exception_after_a_break_reaches_the_handler_of_an_outer_frame(counted: Counted) -> None:
    def inner(x: torch.Tensor) -> torch.Tensor:
        if x.sum() < 0:
            SINK.write(x)  # type: ignore[arg-type]
        return x * 2

    def outer(x: torch.Tensor) -> Any:
        before = x + 1
        try:
            return inner(x)
        except TypeError as error:
            return before * 5, str(error)
        finally:
            before.add_(1)

    check_each(outer, counted)


def test_a_break_in_an_except_block_keeps_the_exception_being_handled(counted: Counted) -> None:
    def handler(x: torch.Tensor) -> Any:
        try:
            try:
                raise KeyError("first")
            except KeyError:
                x = opaque(x * 2)
                raise ValueError(repr(sys.exception()))  # noqa: B904
        except ValueError as error:
            return x + 1, repr(error), repr(error.__context__)

    check_each(handler, counted)
    assert sys.exception() is None


def test_super_cells_and_locals_work_in_the_eager_rest_of_a_frame(counted: Counted) -> None:
    class Base:
        def scale(self, x: torch.Tensor) -> Any:
            return x * 3

    class Child(Base):
        def scale(self, x: torch.Tensor, *rest: int, shift: int = 1) -> Any:
            shared = x + shift
            read = lambda: shared  # noqa: E731
            names = sorted(locals())
            shared = shared * 2
            return super().scale(read()), names

    check_each(Child().scale, counted)


def test_a_traceback_and_a_warning_point_at_the_users_lines() -> None:
    def inner(x: torch.Tensor) -> None:
        if x.sum() > 0:
            warnings.warn("careful", stacklevel=1, source=SINK)  # The stream makes this call a graph break.
        SINK.write(x)  # type: ignore[arg-type]

    def outer(x: torch.Tensor) -> torch.Tensor:
        inner(x + 1)
        return x

    def places(function: Callable[..., Any]) -> Any:
        with pytest.warns(UserWarning, match="careful") as caught, pytest.raises(TypeError) as raised:
            function(torch.ones(2))
        frames = [(frame.name, frame.lineno) for frame in traceback.extract_tb(raised.tb) if frame.filename == __file__]
        return frames, [(warning.filename, warning.lineno) for warning in caught]

    assert places(compiled(outer)) == places(outer)


def test_a_local_that_is_never_read_again_lives_until_its_frame_ends() -> None:
    class Lease:
        pass

    pool: queue.SimpleQueue[Lease] = queue.SimpleQueue()
    pool.put(lease := Lease())
    alive = weakref.ref(lease)
    del lease

    def hold(x: torch.Tensor) -> tuple[torch.Tensor, bool]:
        _lease = pool.get()
        x = opaque(x + 1)
        return x * 2, alive() is not None

    assert compiled(hold)(torch.ones(2))[1]
    assert alive() is None


def test_callees_of_a_frame_that_cannot_be_captured_are_compiled(counted: Counted) -> None:
    def callee(x: torch.Tensor) -> torch.Tensor:
        return x.sin() * 2

    def inspects_itself(x: torch.Tensor) -> torch.Tensor:
        return callee(locals()["x"])

    fast = compiled(inspects_itself)
    assert_same(fast(SIGNED[0]), inspects_itself(SIGNED[0]))
    assert (counted().graphs, counted().failures) == (1, 0)

    traces = counted().traces
    callee(torch.ones(7, 7))
    assert counted().traces == traces
