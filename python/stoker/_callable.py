"""What the extension asks about the callables that it wraps."""

from __future__ import annotations

import copy
import dis
import functools
import inspect
import re
import sys
import types
from collections.abc import Callable
from typing import Any

from stoker import _native
from stoker._api import is_module, wrap_function


def identify(target: Any) -> tuple[types.CodeType | None, str]:
    """The code that stands for `target`, and the classes around it. Callables equal in both share plans.

    This only narrows down which plans are tried: their guards decide whether one applies.
    """
    if isinstance(target, types.FunctionType):
        inner = inspect.unwrap(target)
        return getattr(inner, "__code__", target.__code__), ""
    if isinstance(target, _native.Compiled):
        return identify(target.__wrapped__)
    if isinstance(target, functools.partial):
        return identify(target.func)
    if isinstance(target, types.MethodType):
        return identify(target.__func__)[0], _classes(target.__self__)
    method = inspect.getattr_static(type(target), "forward" if is_module(target) else "__call__", None)
    if isinstance(method, types.FunctionType | _native.Compiled):
        return identify(method)[0], _classes(target)
    return None, getattr(target, "__qualname__", type(target).__qualname__)


def _classes(owner: Any) -> str:
    # Every `Sequential` has the same code, so a module is told apart by what it holds.
    parts = owner.modules() if is_module(owner) else [owner]
    return " ".join(type(part).__qualname__ for part in parts)


def source(code: types.CodeType) -> str:
    try:
        return inspect.getsource(code)
    except OSError as error:
        return f"({error})"


def bytecode(code: types.CodeType) -> str:
    return dis.Bytecode(code).dis()


def advise_if_out_of_memory(error: BaseException) -> None:
    """Eager keeps more alive than a plan does, so some models fit only once they are compiled."""
    from_torch = isinstance(error, RuntimeError) and re.search("out of memory|can't allocate memory", str(error))
    if from_torch or isinstance(error, MemoryError):
        error.add_note(
            "This call ran eagerly while its plan was compiled. background=False waits for the plan instead."
        )


def deep_copy(compiled: _native.Compiled, memo: dict[int, Any]) -> _native.Compiled:
    target = copy.deepcopy(compiled.__wrapped__, memo)
    return compiled if target is compiled.__wrapped__ else wrap_function(target, _native.options_of(compiled))


def reduce(compiled: Any) -> str | tuple[Callable[..., Any], tuple[Any, ...]]:
    """A decorated function has taken its original's name, so it can be pickled only by that name."""
    name: str = getattr(compiled, "__qualname__", "")
    found: Any = sys.modules.get(compiled.__module__)
    for part in name.split("."):
        found = getattr(found, part, None)
    return name if found is compiled else (wrap_function, (compiled.__wrapped__, _native.options_of(compiled)))
