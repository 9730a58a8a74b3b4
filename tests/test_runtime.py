"""Running a plan: memory, threads, products, random numbers, writes and failures."""

from __future__ import annotations

import resource
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import pytest
import stoker
import torch
import torch.nn.functional as F
from conftest import Processes, check
from torch import Tensor

Counted = Callable[[], stoker.Stats]


def compiled(function: Callable[..., Any], **keywords: Any) -> Any:
    return stoker.compile(function, fullgraph=True, background=False, **keywords)


def laid_out(rows: int, columns: int, layout: str, dtype: torch.dtype) -> Tensor:
    makers = {
        "rows": lambda: torch.randn(rows, columns, dtype=dtype),
        "columns": lambda: torch.randn(columns, rows, dtype=dtype).T,
        "stepped": lambda: torch.randn(rows, 2 * columns + 1, dtype=dtype)[:, 1::2],
        "repeated": lambda: torch.randn(columns, dtype=dtype).expand(rows, columns),
    }
    return makers[layout]()


@pytest.mark.parametrize("layout", ["rows", "columns", "stepped", "repeated"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_products_of_any_layout_and_size(layout: str, dtype: torch.dtype) -> None:
    sizes = [(2, 8, 8), (1, 70, 33), (65, 1, 40), (37, 129, 1), (3, 0, 4), (0, 5, 2), (96, 130, 70)]
    operands = [
        (
            torch.randn(columns, dtype=dtype),
            laid_out(rows, depth, layout, dtype),
            laid_out(depth, columns, layout, dtype),
        )
        for rows, depth, columns in sizes
    ]

    def multiply(operands: list[tuple[Tensor, Tensor, Tensor]]) -> list[Tensor]:
        return [torch.addmm(*triple) for triple in operands]

    torch.testing.assert_close(compiled(multiply)(operands), multiply(operands), rtol=1e-4, atol=1e-4)


def test_batched_products() -> None:
    left, right = torch.randn(5, 70, 60, requires_grad=True), torch.randn(5, 50, 60, requires_grad=True)
    check(lambda left, right: left @ right.mT, left, right)


def test_results_do_not_depend_on_the_thread_count() -> None:
    function, x = compiled(lambda x: ((x * x).sum(), x.exp().mean(0), x.softmax(1))), torch.randn(1000, 300)
    before, results = torch.get_num_threads(), []
    try:
        for threads in (1, 3, 16):
            torch.set_num_threads(threads)
            results.append(function(x))
    finally:
        torch.set_num_threads(before)
    for other in results[1:]:
        torch.testing.assert_close(other, results[0], rtol=0, atol=0)


def test_threads_run_one_plan_at_once(counted: Counted) -> None:
    def function(x: Tensor, weight: Tensor) -> Tensor:
        return ((x @ weight).tanh() @ weight).sum(1)

    fast, weight = compiled(function), torch.randn(200, 200) / 14
    batches = list(torch.randn(24, 150, 200))
    fast(batches[0], weight)
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda x: fast(x, weight), batches))
    torch.testing.assert_close(results, [function(x, weight) for x in batches], rtol=1e-3, atol=1e-3)
    assert counted().calls_compiled == 25


def test_a_forked_child_runs_a_large_kernel_after_its_parent_used_the_pool(processes: Processes) -> None:
    report = processes.run("""
        import json, os, signal, torch, stoker
        torch.set_num_threads(2)
        function, x = stoker.compile(lambda x: (x + 1).square().sum(), background=False), torch.ones(1 << 20)
        function(x)
        if (child := os.fork()) == 0:
            signal.alarm(60)
            os._exit(0 if function(x).item() == 4 << 20 else 1)
        print(json.dumps({"status": os.waitpid(child, 0)[1]}))
    """)
    assert report["status"] == 0


def test_a_steady_step_faults_in_no_fresh_pages() -> None:
    # malloc always maps a block of this size anew.
    function, x = compiled(lambda x: x * 2), torch.ones(9 << 20)
    for _ in range(3):
        function(x)
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    for _ in range(3):
        function(x)
    assert resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before < 1000


def test_large_outputs_are_ordinary_tensors() -> None:
    function, x = compiled(lambda x: x + 1), torch.arange(50_000.0)
    grown, shared, kept = function(x), function(x), function(x)
    grown.resize_(200_000)
    shared.share_memory_()
    later = [function(-x) for _ in range(3)]
    assert shared.is_shared()
    assert all(torch.equal(output[:50_000], x + 1) for output in (grown, shared, kept))
    assert all(torch.equal(output, 1 - x) for output in later)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
def test_dropout_draws_eagers_masks_and_leaves_eagers_generator(dtype: torch.dtype) -> None:
    def drop(x: Tensor) -> list[Tensor]:
        return [F.dropout(x, 0.1) != 0, torch.rand(3), F.dropout(x.permute(2, 0, 1), 0.7) != 0, torch.randn(1)]

    x, seen = torch.ones(7, 33, 19, dtype=dtype), []
    for function in (drop, compiled(drop)):
        torch.manual_seed(3)
        seen.append([function(x), function(x), torch.get_rng_state()])
    torch.testing.assert_close(seen[1], seen[0], rtol=0, atol=0)


def test_a_failed_check_leaves_inputs_and_generator_as_eager_does() -> None:
    def look_up(counter: Tensor, table: Tensor, index: Tensor) -> Tensor:
        counter.add_(torch.rand(1))
        return table[index] + torch.rand(1)

    seen = []
    for function in (look_up, compiled(look_up)):
        torch.manual_seed(2)
        counter, table = torch.zeros(1), torch.arange(4.0)
        function(counter, table, torch.tensor([3]))
        with pytest.raises(IndexError, match="index 4 is out of bounds"):
            function(counter, table, torch.tensor([4]))
        seen.append([counter, torch.get_rng_state()])
    torch.testing.assert_close(seen[1], seen[0])


def test_a_failure_after_an_effect_does_not_repeat_it() -> None:
    calls = []

    @torch.library.custom_op("test_runtime::announce", mutates_args=())
    def announce(x: Tensor) -> Tensor:
        calls.append(x.tolist())
        return x + 1

    announce.register_fake(torch.empty_like)
    function, table = compiled(lambda table, index: table[announce(index)] * 2), torch.arange(4.0)
    assert function(table, torch.tensor([1])).tolist() == [4]
    with pytest.raises(IndexError):
        function(table, torch.tensor([9]))
    assert calls == [[1], [9]]


def test_a_write_is_seen_by_version_checks_and_spares_a_lazy_clone() -> None:
    weight, x = torch.ones(3, requires_grad=True), torch.ones(3)
    loss, twin = (weight * x).sum(), torch._lazy_clone(x)
    compiled(lambda x: x.mul_(2))(x)
    assert (x.tolist(), twin.tolist()) == ([2, 2, 2], [1, 1, 1])
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_outputs_alias_as_in_eager() -> None:
    def views(x: Tensor) -> tuple[Tensor, ...]:
        y = x.exp()
        return y, y[1:].T, x[0], y.view(torch.int32)

    x = torch.zeros(5, 3)[2:]
    whole, corner, row, bits = compiled(views)(x)
    corner.zero_()
    row.fill_(7)
    assert whole.sum(1).tolist() == [3, 0, 0] and bits[2].tolist() == [0, 0, 0] and x[0].tolist() == [7, 7, 7]


def test_sizes_that_depend_on_data() -> None:
    function = compiled(lambda x: (x[x > 0] * 2).exp())
    for x in (torch.randn(40), torch.randn(40), -torch.ones(40)):
        torch.testing.assert_close(function(x), (x[x > 0] * 2).exp())


def test_inference_mode_gives_inference_tensors() -> None:
    with torch.inference_mode():
        x = torch.ones(3)
        assert compiled(lambda x: x.add_(1) * 2)(x).is_inference()
    assert x.tolist() == [2, 2, 2]


def test_verify_changes_neither_results_nor_writes_nor_draws() -> None:
    def step(x: Tensor, total: Tensor) -> Tensor:
        total.add_(x.detach().sum(0))
        return F.dropout(x.softmax(1), 0.5)

    check(step, torch.randn(6, 9, requires_grad=True), torch.ones(9), options={"verify": 2})
