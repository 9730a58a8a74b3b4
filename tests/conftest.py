"""Fixtures for every test: a cache of the test run's own, and comparison with eager PyTorch."""

from __future__ import annotations

import copy
import json
import os
import subprocess
import sys
import textwrap
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import pytest
import stoker
import torch
from nursery import Child, Nursery
from torch.utils import _pytree as pytree


@pytest.fixture(scope="session", autouse=True)
def isolated_settings(tmp_path_factory: pytest.TempPathFactory) -> Iterator[None]:
    """Settings are read once, at first use, so all tests of one process share this cache."""
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith(("STOKER_", "OTEL_")) and name != "STOKER_LOG"]:
            patch.delenv(name)
        patch.setenv("STOKER_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(autouse=True)
def counted() -> Iterator[Callable[[], stoker.Stats]]:
    """Starts each test seeded and with no plans. `counted()` gives the counters since then."""
    stoker.reset()
    torch.manual_seed(0)
    before = stoker.stats()
    yield lambda: stoker.stats() - before
    stoker.wait()


def observe(function: Callable[..., Any], *args: Any) -> dict[str, Any]:
    """Calls `function` on copies of the arguments. Returns its result, their final state and all gradients."""
    args = copy.deepcopy(args)
    inputs = [leaf for leaf in pytree.tree_leaves(args) if isinstance(leaf, torch.Tensor)]
    weights = list(function.parameters()) if isinstance(function, torch.nn.Module) else []
    sources = [tensor for tensor in inputs + weights if tensor.requires_grad]
    torch.manual_seed(1)
    result = function(*args)
    outputs = [leaf for leaf in pytree.tree_leaves(result) if isinstance(leaf, torch.Tensor) and leaf.requires_grad]
    gradients: Any = []
    if outputs and sources:
        tangents = [torch.randn(output.shape, dtype=output.dtype) for output in outputs]
        gradients = torch.autograd.grad(outputs, sources, tangents, allow_unused=True)
    return {"result": result, "inputs": inputs, "gradients": gradients}


def assert_same(got: Any, want: Any, tolerance: float = 1e-4) -> None:
    """Equal structure, and leaves that are equal or, for floating point, close."""
    (got_leaves, got_tree), (want_leaves, want_tree) = pytree.tree_flatten(got), pytree.tree_flatten(want)
    assert got_tree == want_tree
    for left, right in zip(got_leaves, want_leaves, strict=True):
        assert type(left) is type(right)
        if isinstance(right, torch.Tensor):
            assert left.requires_grad == right.requires_grad
            bound = tolerance if right.is_floating_point() or right.is_complex() else 0
            torch.testing.assert_close(left, right, rtol=bound, atol=bound, equal_nan=True)
        elif isinstance(right, float):
            assert left == pytest.approx(right, rel=tolerance, abs=tolerance, nan_ok=True)
        else:
            assert left == right


def check(function: Callable[..., Any], *args: Any, tolerance: float = 1e-4, **keywords: Any) -> Any:
    """Asserts that one compiled call gives eager's result, input writes and gradients, and that a plan ran it.

    `keywords` go to `stoker.compile`; `fullgraph` defaults to True. Returns the compiled result.
    """
    compiled = stoker.compile(function, **{"fullgraph": True, "background": False, **keywords})
    before = stoker.stats()
    # Compiled first, so that eager has not filled any library's lazy tables.
    got = observe(compiled, *args)
    change = stoker.stats() - before
    assert_same(got, observe(function, *args), tolerance)
    assert (change.calls_compiled, change.calls_eager, change.failures) == (1, 0, 0), change
    return got["result"]


class Processes:
    """Runs scripts in new processes that share one empty cache."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.environment = {**os.environ, "STOKER_CACHE_DIR": str(folder / "cache"), "PYTHONDONTWRITEBYTECODE": "1"}

    def write(self, name: str, source: str) -> Path:
        (self.folder / name).write_text(textwrap.dedent(source))
        return self.folder / name

    def run(self, source: str, **environment: str) -> dict[str, Any]:
        """The JSON object on the script's last line of output, with its `stderr` added."""
        command = [sys.executable, self.write("script.py", source)]
        variables = {**self.environment, **environment}
        done = subprocess.run(command, cwd=self.folder, env=variables, capture_output=True, text=True, timeout=300)
        assert done.returncode == 0, done.stderr
        return {**json.loads(done.stdout.splitlines()[-1]), "stderr": done.stderr}


@pytest.fixture
def processes(tmp_path: Path) -> Processes:
    return Processes(tmp_path)


class QuickProcesses(Processes):
    """Its processes start with torch already imported, and can be given the file faults of `faults.c`."""

    def __init__(self, folder: Path, nursery: Nursery) -> None:
        super().__init__(folder)
        self.nursery = nursery

    def start(self, source: str, **environment: str) -> Child:
        return self.nursery.start(textwrap.dedent(source), self.folder, {**self.environment, **environment})

    def run(self, source: str, **environment: str) -> dict[str, Any]:
        return self.start(source, **environment).report()


@pytest.fixture(scope="session")
def nursery(tmp_path_factory: pytest.TempPathFactory) -> Iterator[Nursery]:
    with Nursery(tmp_path_factory.mktemp("nursery")) as running:
        yield running


@pytest.fixture
def quick(tmp_path: Path, nursery: Nursery) -> Iterator[QuickProcesses]:
    yield QuickProcesses(tmp_path, nursery)
    nursery.kill_children()
