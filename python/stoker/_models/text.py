"""`repr`, `str` and `format`."""

from __future__ import annotations

from types import SimpleNamespace
from typing import Any

from stoker._models.base import model, returned, special
from stoker._models.operators import index


def format_part(value: Any, method: str, *args: Any) -> Any:
    """What `%` and `str.format` ask of an object that is not plain."""
    if method == "getattr":
        return getattr(value, *args)
    if method == "__int__" and issubclass(type(value), int):
        return int.__index__(value)
    if bound := special(value, method):
        return bound(*args)
    if method in ("__int__", "__float__") and special(value, "__index__"):
        return index(value) if method == "__int__" else float(index(value))
    raise TypeError(f"a {type(value).__name__} cannot be formatted in this way")


@model("builtins.repr")
def repr_(value: Any) -> Any:
    return returned(special(value, "__repr__")(), str)


@model("builtins.object.__str__")
def default_str(value: Any) -> str:
    return repr(value)


@model("builtins.object.__format__")
def default_format(value: Any, spec: str) -> str:
    if str.__len__(spec):
        raise TypeError(f"unsupported format string passed to {type(value).__name__}.__format__")
    return str(value)


@model("builtins.format")
def format_(value: Any, spec: str = "") -> Any:
    if not issubclass(type(spec), str):
        raise TypeError("format() takes its specification as a string")
    return returned(special(value, "__format__")(spec), str)


@model("builtins.type.__repr__")
def class_repr(kind: type) -> str:
    return f"<class '{'' if kind.__module__ == 'builtins' else kind.__module__ + '.'}{kind.__qualname__}'>"


@model("builtins.list.__repr__")
def list_repr(items: Any) -> str:
    return f"[{', '.join(map(repr, list.__iter__(items)))}]"


@model("builtins.tuple.__repr__")
def tuple_repr(items: Any) -> str:
    return f"({', '.join(map(repr, tuple.__iter__(items)))}{',' * (tuple.__len__(items) == 1)})"


@model("builtins.dict.__repr__")
def dict_repr(items: Any) -> str:
    return "{" + ", ".join([f"{key!r}: {value!r}" for key, value in dict.items(items)]) + "}"


@model("builtins.dict_values.__repr__", "builtins.dict_items.__repr__")
def view_repr(view: Any) -> str:
    return f"{type(view).__name__}({list(view)!r})"


@model("collections.deque.__repr__")
def deque_repr(items: Any) -> str:
    return f"{type(items).__name__}({list(items)!r}{'' if items.maxlen is None else f', maxlen={items.maxlen}'})"


@model("collections.defaultdict.__repr__")
def default_dict_repr(items: Any) -> str:
    return f"{type(items).__name__}({items.default_factory!r}, {dict_repr(items)})"


@model("types.SimpleNamespace.__repr__")
def namespace_repr(value: Any) -> str:
    name = "namespace" if type(value) is SimpleNamespace else type(value).__name__
    return f"{name}({', '.join([f'{key}={item!r}' for key, item in vars(value).items()])})"


@model("builtins.ImportError.__str__")
def import_error_str(error: ImportError) -> str:
    return error.msg if type(error.msg) is str else exception_str(error)


@model("builtins.BaseException.__str__", "builtins.AttributeError.__str__", "builtins.NameError.__str__")
def exception_str(error: BaseException) -> str:
    return str(error.args[0] if len(error.args) == 1 else error.args or "")


@model("builtins.KeyError.__str__")
def key_error_str(error: KeyError) -> str:
    return repr(error.args[0]) if len(error.args) == 1 else exception_str(error)


@model("builtins.BaseException.__repr__")
def exception_repr(error: BaseException) -> str:
    return f"{type(error).__name__}({', '.join(map(repr, error.args))})"
