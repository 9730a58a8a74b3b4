"""What a compile costs a training run: how it grows with depth, and how much it slows the steps beside it.

Each figure comes from a new process with an empty cache. Run it on an idle machine.
"""

import multiprocessing
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from typing import Any

import stoker
import torch
from torch import nn


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm, self.qkv = nn.LayerNorm(width), nn.Linear(width, 3 * width)
        self.mlp = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, width), nn.GELU(), nn.Linear(width, width))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        q, k, v = self.qkv(self.norm(x)).chunk(3, -1)
        x = x + (q @ k.mT / 8).softmax(-1) @ v
        return x + self.mlp(x)


def transformer(layers: int, width: int) -> nn.Module:
    return nn.Sequential(*(Block(width) for _ in range(layers)))


def peak_mebibytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def cost_of_depth(layers: int) -> tuple[float, float]:
    """Seconds from the miss until the plan is stored, and the MiB that this added to the peak."""
    model, x = transformer(layers, 16), torch.randn(2, 8, 16)
    model(x).sum().backward()
    memory, start = peak_mebibytes(), time.perf_counter()
    stoker.compile(model, background=False)(x)
    stoker.wait()
    return time.perf_counter() - start, peak_mebibytes() - memory


def timed_step() -> tuple[nn.Module, Callable[[nn.Module], float], float]:
    """A model, a function that gives the milliseconds of a step, and their median with nothing beside them."""
    torch.set_num_threads(max(1, len(os.sched_getaffinity(0)) - 1))
    model, x = transformer(6, 64), torch.randn(4, 32, 64)

    def step(function: nn.Module) -> float:
        start = time.perf_counter()
        function(x).sum().backward()
        return (time.perf_counter() - start) * 1000

    return model, step, statistics.median(step(model) for _ in range(100))


def steps_beside_a_compile(stall_ms: float | None) -> tuple[float, list[float]]:
    model, step, before = timed_step()
    compiled, during = stoker.compile(model, stall_ms=stall_ms), []
    while not stoker.stats().calls_compiled and len(during) < 10_000:
        during.append(step(compiled))
    return before, during


def steps_beside_another_program() -> tuple[float, list[float]]:
    """What any use of the free core costs, as when it shares its execution units with the busy one."""
    model, step, before = timed_step()
    with subprocess.Popen(["nice", sys.executable, "-c", "while True: sorted(map(str, range(9999)))"]) as other:
        during = [step(model) for _ in range(200)]
        other.kill()
    return before, during


def show(beside: str, before: float, times: list[float]) -> None:
    during, steps = statistics.median(times), len(times)
    print(f"a step: {before:.2f} ms, and {during:.2f} ms for the {steps} beside {beside} ({during / before:.2f}x)")
    fifths = [times[part * steps // 5 : (part + 1) * steps // 5] for part in range(5)]
    print("  by fifths:", *(f"{statistics.median(part) / before:.2f}x" for part in fifths if part))


def in_new_process(function: Callable[..., Any], *args: Any) -> Any:
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as cache:
        os.environ["STOKER_CACHE_DIR"] = cache
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            return pool.apply(function, args)


def main() -> None:
    for layers in (12, 120):
        seconds, memory = in_new_process(cost_of_depth, layers)
        print(f"{layers:3} layers: {seconds:.2f} s and {memory:.0f} MiB to compile")
    # By default this small trace ends while its caller waits, so only the build runs beside the steps.
    show("a compile", *in_new_process(steps_beside_a_compile, None))
    show("a compile with stall_ms=0", *in_new_process(steps_beside_a_compile, 0))
    show("another program", *in_new_process(steps_beside_another_program))


if __name__ == "__main__":
    main()
