"""The table of models, and what the interpreter offers to them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NoReturn, TypeVar

Function = TypeVar("Function", bound=Callable[..., Any])

MODELS: dict[str, Callable[..., Any]] = {}
PRIMITIVES: list[Callable[..., Any]] = []
ABSENT: Any = object()


def model(*names: str) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        MODELS.update(dict.fromkeys(names, function))
        return function

    return register


def primitive(function: Function) -> Function:
    """Marks what the interpreter offers to models. It knows each by name and does the work, so there is no body."""
    PRIMITIVES.append(function)
    return function


@primitive
def native(function: Any, /, *args: Any, **keywords: Any) -> Any:
    """Call a C function itself rather than its model."""


@primitive
def is_plain(*values: Any) -> Any:
    """Whether the values hold only literals and builtin containers."""


@primitive
def special(owner: Any, name: str) -> Any:
    """A method looked up on the class alone, or None."""


@primitive
def refuse(reason: str) -> NoReturn:  # type: ignore[empty-body]
    """Break the graph."""


@primitive
def repeat(test: Any, body: Any, start: list[Any]) -> Any:
    """The list of tensors after `body` has replaced it for as long as `test` holds of it."""


@primitive
def adopt_results(likes: Any, is_tracked: bool, function: Any, /, *args: Any) -> Any:
    """Calls a function between two graphs. It gives tensors laid out as these are."""


def call_for_real(function: Any, layouts: Any, like: Any, is_tracked: bool, /, *args: Any) -> Any:
    """Each layout is a result's sizes, with its dims from the outermost in memory. `like` gives dtype and device."""
    import torch

    from stoker._replay import call_and_lay_out

    blanks = [
        like.new_empty([sizes[dim] for dim in order]).permute([order.index(dim) for dim in range(len(order))])
        for sizes, order in layouts
    ]
    orders = tuple(tuple(order) for _, order in layouts)
    return adopt_results(blanks, is_tracked, call_and_lay_out, function, orders, torch.is_grad_enabled(), *args)


def returned(value: Any, kind: type) -> Any:
    """What a special method gave, if CPython takes it as it is."""
    if type(value) is not kind:
        if not issubclass(type(value), kind):
            raise TypeError(f"a special method returned no {kind.__name__}")
        if kind is not str:
            refuse(f"a special method returned a subclass of {kind.__name__}")
    return value


def same(left: Any, right: Any) -> bool:
    return left is right or bool(left == right)
