"""A `class` statement inside compiled code."""

from __future__ import annotations

from collections.abc import Callable

import stoker
import torch
from conftest import assert_same, check
from torch import Tensor


def test_an_unused_class_does_not_break_the_graph() -> None:
    check(lambda x: torch.masked.sum(x, 0, mask=x > 0), torch.randn(3, 4, requires_grad=True))


def test_a_class_that_is_used_is_really_made(counted: Callable[[], stoker.Stats]) -> None:
    def scaled(x: Tensor, use: bool, pause: bool) -> tuple[Tensor, bool]:
        y = x + 1

        class Scale:
            @staticmethod
            def by():  # type: ignore[no-untyped-def]
                return 3

        if pause and y.sum() > 0:
            y = y * 2
        return (y * Scale.by(), isinstance(Scale, type)) if use else (y, False)

    x, compiled = torch.ones(3), stoker.compile(scaled, background=False)
    for flags in [(False, False), (True, False), (True, True), (False, True)]:
        assert_same(compiled(x, *flags), scaled(x, *flags))
    assert (counted().calls_compiled >= 4, counted().failures) == (True, 0)


def test_a_class_that_runs_code_as_it_is_made_still_does() -> None:
    seen: list[str] = []

    class Registered:
        def __init_subclass__(cls) -> None:
            seen.append("subclass")

    def declare(x: Tensor) -> Tensor:
        class First(Registered):
            pass

        class Second:
            seen.append("body")

        return x + 1

    compiled = stoker.compile(declare, background=False)
    for _ in range(2):
        compiled(torch.ones(2))
    assert seen == ["subclass", "body"] * 2
