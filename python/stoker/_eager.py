"""Stands in for the extension on an interpreter that it does not know: one warning, and every call runs eagerly."""

from __future__ import annotations

import dataclasses
import importlib.metadata
import sys
import threading
import types
import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from stoker._interpreter import refusal

if TYPE_CHECKING:
    from stoker._options import Options

NOTICE = f"stoker compiles nothing, and every call runs eagerly: {refusal()}"

try:
    __version__ = importlib.metadata.version("stoker")
except importlib.metadata.PackageNotFoundError:
    __version__ = "0+uninstalled"


class Unsupported(RuntimeError):
    """A call could not be compiled as its keywords demand."""

    __module__ = "stoker"


class StokerWarning(UserWarning):
    """stoker worked around a problem; results are unaffected."""

    __module__ = "stoker"


_lock = threading.Lock()
_has_warned = False
_calls = 0


class Compiled:
    def __init__(self, target: Callable[..., Any], options: Options) -> None:
        self.__wrapped__, self._stoker_options = target, options

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        global _calls
        _warn_once()
        result = self.__wrapped__(*args, **kwargs)
        with _lock:
            _calls += 1
        return result

    def __get__(self, instance: object, owner: type | None = None, /) -> Any:
        binds = instance is not None and isinstance(self.__wrapped__, types.FunctionType)
        return types.MethodType(self, instance) if binds else self

    def __getattr__(self, name: str, /) -> Any:
        return getattr(self.__wrapped__, name)

    def __repr__(self) -> str:
        return f"<compiled {self.__wrapped__!r}>"

    def __copy__(self) -> Compiled:
        return self

    def __deepcopy__(self: Any, memo: dict[int, Any]) -> Any:
        from stoker._callable import deep_copy

        return deep_copy(self, memo)

    def __reduce__(self) -> Any:
        from stoker._callable import reduce

        return reduce(self)


def _warn_once() -> None:
    global _has_warned
    with _lock:
        is_first, _has_warned = not _has_warned, True
    if is_first:
        warnings.warn(NOTICE, StokerWarning, stacklevel=3)


def options_of(compiled: Compiled) -> Options:
    return compiled._stoker_options


def warm(compiled: Compiled, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
    _warn_once()
    return []


def wait(timeout: float | None) -> bool:
    return True


def reset() -> None:
    """There are no plans to forget."""


def counters() -> dict[str, int]:
    from stoker._api import Stats

    return {field.name: 0 for field in dataclasses.fields(Stats)} | {"calls_eager": _calls}


def command(arguments: list[str]) -> int:
    print(f"{NOTICE}. Only `stoker run` works here.", file=sys.stderr)
    return 1


def __getattr__(name: str) -> Any:
    """The rest of the extension, such as `explain`, has no meaning without the compiler."""
    if name.startswith("__"):
        raise AttributeError(name)

    def refuse(*_args: object) -> None:
        raise Unsupported(NOTICE)

    return refuse
