"""The process under test. In each round threads call, compile, fork and drop models, and then it measures itself."""

from __future__ import annotations

import argparse
import builtins
import contextlib
import ctypes
import faulthandler
import gc
import json
import multiprocessing
import os
import random
import resource
import signal
import threading
import time
import traceback
import warnings
import weakref
from collections.abc import Callable
from typing import Any

import psutil
import stoker
import torch
from conftest import assert_same
from tensor_programs import Program, generate
from torch import nn

ROUND_SECONDS = 4
PANIC_CHANCE = 0.002
# Every fault that the soak causes has this word in its message.
PLANTED = "planted"
KEYWORDS: list[dict[str, Any]] = [
    {},
    {"stall_ms": 0},
    {"stall_ms": 5, "dynamic": True},
    {"swap_after": 2},
    {"background": False},
    {"backend": "eager"},
    {"on_miss": "eager"},
]

local = threading.local()


def square_linear(width: int) -> nn.Module:
    return nn.Linear(width, width)


class Model(nn.Module):
    def __init__(self, chance: random.Random, mixing: Callable[[int], nn.Module] = square_linear) -> None:
        super().__init__()
        self.width, self.shift = chance.choice([5, 16, 40]), chance.randrange(4)
        self.breaks, self.reads_local = chance.random() < 0.3, chance.random() < 0.2
        self.mix, self.norm = mixing(self.width), nn.LayerNorm(self.width)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = self.norm(self.mix(x).tanh() + self.shift)
        if self.breaks:
            os.stat(".")
        return x.softmax(-1) * (local.scale if self.reads_local else 3)


def outcome(function: Callable[..., Any], inputs: list[torch.Tensor], weights: list[Any]) -> Any:
    """It draws no random numbers, since all threads share the generator."""
    inputs = [tensor.detach().clone().requires_grad_(tensor.requires_grad) for tensor in inputs]
    sources = [tensor for tensor in inputs + weights if tensor.requires_grad]
    results = function(*inputs)
    tracked = [part for part in (results if isinstance(results, list) else [results]) if part.requires_grad]
    tangents = [torch.arange(part.numel(), dtype=part.dtype).cos().view(part.shape) for part in tracked]
    return results, inputs, torch.autograd.grad(tracked, sources, tangents, allow_unused=True) if tracked else ()


class Round:
    def __init__(self, seed: int) -> None:
        self.chance, self.dropped = random.Random(seed), list[weakref.ref[Any]]()
        programs = (generate(self.chance.getrandbits(32)) for _ in range(6))
        self.programs = [program for program in programs if "dropout" not in program.source]
        self.shared = Model(self.chance)
        # A fork while any thread allocates in MKL leaves the child a held lock, with or without stoker. So children
        # run a model that has no product.
        self.inherited = Model(self.chance, nn.PReLU)
        self.compiled = {model: stoker.compile(model) for model in (self.shared, self.inherited)}
        self.forks, self.deadline = 0, time.monotonic() + ROUND_SECONDS

    def repeat(self, job: Callable[[random.Random], None]) -> None:
        chance = random.Random(self.chance.random())
        local.scale = chance.choice([1, 2])
        job(chance)
        while time.monotonic() < self.deadline:
            job(chance)

    def step(self, model: Model, compiled: nn.Module, rows: int) -> None:
        x, weights = torch.randn(rows, model.width, requires_grad=True), list(model.parameters())
        assert_same(outcome(compiled, [x], weights), outcome(model, [x], weights), 2e-3)
        self.dropped.append(weakref.ref(x))

    def train_and_drop(self, chance: random.Random) -> None:
        model = Model(chance)
        compiled = stoker.compile(model, **chance.choice(KEYWORDS))
        for _ in range(chance.randrange(1, 20)):
            with torch.set_grad_enabled(chance.random() < 0.9):
                self.step(model, compiled, chance.choice([4, 4, 4, 9, 300]))
            self.step(*chance.choice(list(self.compiled.items())), 6)
            time.sleep(chance.random() / 50)
        self.dropped += [weakref.ref(model), weakref.ref(model.mix.weight)]

    def run_program(self, chance: random.Random) -> None:
        if self.programs:
            check_program(chance.choice(self.programs), dynamic=chance.choice([None, True]))

    def fork(self, chance: random.Random) -> None:
        time.sleep(chance.random())
        child = multiprocessing.get_context("fork").Process(target=self.in_child, args=(chance.randrange(50),))
        child.start()
        child.join()
        assert child.exitcode == 0, f"a forked child ended with {child.exitcode}"
        self.forks += 1

    def in_child(self, number: int) -> None:
        # Another thread may have held the lock of torch's generator, or been in its thread pool.
        torch.set_num_threads(1)
        torch.set_grad_enabled(False)
        x, function = torch.ones(6, self.inherited.width), eval(f"lambda x: x.cos() * {number} + x")
        before = stoker.stats()
        assert_same(self.compiled[self.inherited](x), self.inherited(x), 2e-3)
        assert_same(stoker.compile(function, swap_after=number % 2)(x), function(x))
        change = stoker.stats() - before
        assert change.cache_hits + change.cache_misses + change.failures > 0, "the child looked for no plan"

    def meddle(self, chance: random.Random) -> None:
        time.sleep(chance.random())
        name = f"SOAK_{chance.randrange(100)}"
        os.environ[name] = "1"
        chance.choice([gc.collect, lambda: stoker.wait(0.05), lambda: stoker.wait(0), stoker.reset])()
        del os.environ[name]

    def run(self, sanitized: bool) -> None:
        jobs = [self.train_and_drop, self.train_and_drop, self.run_program]
        # The sanitizer's own allocator does not survive a fork.
        jobs += [self.run_program] if sanitized else [self.fork, self.meddle]
        # A child of multiprocessing cannot exit cleanly if it was forked from an executor's thread.
        threads = [threading.Thread(target=self.repeat, args=(job,)) for job in jobs]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        stoker.wait()
        gc.collect()
        alive = [type(thing).__name__ for reference in self.dropped if (thing := reference()) is not None]
        assert not alive, f"these were dropped and not freed: {alive}"


def check_program(program: Program, **keywords: Any) -> None:
    function = program.function()
    try:
        got = outcome(stoker.compile(function, background=False, **keywords), program.inputs, [])
        assert_same(got, outcome(function, program.inputs, []), 2e-3)
    except Exception as error:
        error.add_note(f"on {[tensor.shape for tensor in program.inputs]} with {keywords}:\n{program.source}")
        raise


def plant_panics(chance: random.Random) -> None:
    """Stages import modules, and pyo3 turns its own exception back into a real panic."""
    with contextlib.suppress(TypeError):
        stoker._native.wait("not a number, so that pyo3 makes its exception types")
    [panic] = [kind for kind in BaseException.__subclasses__() if kind.__name__ == "PanicException"]
    real_import = builtins.__import__

    def risky_import(*args: Any, **kwargs: Any) -> Any:
        if chance.random() < PANIC_CHANCE:
            with open("/proc/thread-self/comm") as name:
                if name.read().startswith("stoker-"):
                    raise panic(PLANTED)
        return real_import(*args, **kwargs)

    builtins.__import__ = risky_import


def measure() -> dict[str, int]:
    stoker.reset()
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    process = psutil.Process()
    with open("/proc/self/maps") as maps:
        libraries = len({line.split()[4] for line in maps if "stoker-kernels" in line})
    memory = process.memory_info()
    held = {"threads": process.num_threads(), "files": process.num_fds(), "libraries": libraries}
    return {"mebibytes": (memory.rss - memory.shared) >> 20, **held}


def fail(failure: threading.ExceptHookArgs) -> None:
    traceback.print_exception(failure.exc_value)
    os._exit(1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("seed", type=int)
    parser.add_argument("seconds", type=float)
    arguments = parser.parse_args()
    faulthandler.enable()
    faulthandler.register(signal.SIGUSR1)
    threading.excepthook = fail
    if sanitized := bool(os.environ.pop("LD_PRELOAD", None)):
        # Under any such limit stoker keeps no heap of its own, so the sanitizer sees where each tensor ends.
        resource.setrlimit(resource.RLIMIT_AS, (1 << 62, 1 << 62))

    bugs = list[str]()
    warnings.showwarning = lambda text, *_: bugs.append(str(text)) if "bug in stoker" in str(text) else None
    chance, deadline = random.Random(arguments.seed), time.monotonic() + arguments.seconds
    # torch imports much at first use, and a child that is forked meanwhile would wait for those modules for ever.
    assert_same(*(outcome(torch.sin, [torch.ones(1, requires_grad=True)], []) for _ in range(2)))
    plant_panics(random.Random(arguments.seed))
    forks = 0
    while time.monotonic() < deadline:
        current = Round(chance.getrandbits(32))
        current.run(sanitized)
        forks += current.forks
        del current
        unplanned = [bug for bug in bugs if PLANTED not in bug]
        assert not unplanned, unplanned
        print(json.dumps({**measure(), "forks": forks, **vars(stoker.stats())}), flush=True)


if __name__ == "__main__":
    main()
