"""What torch keeps for itself, changed under a plan or under a trace: operators' definitions and settings."""

import threading

import pytest
import stoker
import torch
from conftest import assert_same, check


@pytest.mark.parametrize("spelling", ["packet", "overload"])
def test_an_operator_that_is_defined_anew_is_traced_anew(spelling, counted):
    def define(copies):
        operator = torch.library.custom_op(
            f"state_test::{spelling}", lambda x: x.repeat(copies), mutates_args=(), schema="(Tensor x) -> Tensor"
        )
        operator.register_fake(FAKES[copies])
        return operator

    def through(x):
        packet = getattr(torch.ops.state_test, spelling)
        return (packet if spelling == "packet" else packet.default)(x + 1).sum()

    compiled = stoker.compile(through, fullgraph=True, background=False)
    for copies in (2, 3, 2):
        _alive = define(copies)
        assert compiled(torch.ones(4)).item() == 8 * copies
    assert (counted().traces, counted().calls_compiled) == (2, 3)


def test_operators_are_called_by_name_under_a_default_device():
    with torch.device("cpu"):
        check(lambda x: torch.ops.aten.sin(x) * torch.ops.aten.cos.default(x), torch.randn(4, requires_grad=True))


def test_a_set_of_operators_is_guarded():
    chosen = {torch.ops.aten.sin, torch.ops.aten.cos.default}
    compiled = stoker.compile(lambda op, x: op(x) * (2 if op in chosen else 3), fullgraph=True, background=False)
    x = torch.randn(4)
    for _ in range(2):
        for op in (torch.ops.aten.sin, torch.ops.aten.cos, torch.ops.aten.cos.default):
            assert_same(compiled(op, x), op(x) * (2 if op in chosen else 3))
        chosen.discard(torch.ops.aten.sin)
        chosen.add(torch.ops.aten.cos)


FAKES = {2: lambda x: x.new_empty(2 * len(x)), 3: lambda x: x.new_empty(3 * len(x))}


def test_autocast_inside_follows_the_cache_switch_outside():
    def inside(x):
        with torch.autocast("cpu"):
            return x + torch.is_autocast_cache_enabled()

    check(inside, torch.ones(2))
    with torch.autocast("cpu", enabled=False, cache_enabled=False):
        check(inside, torch.ones(2))


def test_a_default_dtype_that_changes_beside_a_trace_does_not_get_into_its_plan(counted):
    is_tracing, has_changed = threading.Event(), threading.Event()

    @torch.compiler.assume_constant_result
    def pause():
        if threading.current_thread() is not threading.main_thread():
            is_tracing.set()
            has_changed.wait(60)

    def halved(x):
        pause()
        return (x / 2).sum()

    compiled, x = stoker.compile(halved, stall_ms=0), torch.arange(4)
    compiled(x)
    assert is_tracing.wait(60)
    torch.set_default_dtype(torch.float64)
    try:
        has_changed.set()
        stoker.wait()
    finally:
        torch.set_default_dtype(torch.float32)
    for _ in range(3):
        assert_same(compiled(x), halved(x))
        stoker.wait()
    assert counted().calls_compiled and not counted().failures
