"""The table of models, and what the interpreter offers to them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NoReturn, TypeVar

Function = TypeVar("Function", bound=Callable[..., Any])

MODELS: dict[str, Callable[..., Any]] = {}
ABSENT: Any = object()


def model(*names: str) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        MODELS.update(dict.fromkeys(names, function))
        return function

    return register


# What the interpreter offers to models. It does the work itself, so these have no bodies.


def native(function: Any, /, *args: Any, **keywords: Any) -> Any:
    """Call a C function itself rather than its model."""


def is_plain(*values: Any) -> Any:
    """Whether the values hold only literals and builtin containers."""


def special(owner: Any, name: str) -> Any:
    """A method looked up on the class alone, or None."""


def refuse(reason: str) -> NoReturn:  # type: ignore[empty-body]
    """Break the graph."""


PRIMITIVES = (native, is_plain, special, refuse)


def same(left: Any, right: Any) -> bool:
    return left is right or bool(left == right)
