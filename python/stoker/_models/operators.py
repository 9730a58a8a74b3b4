"""Conversions of numbers, and the `operator` module."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from stoker._models.base import MODELS, model, native, refuse, returned, special
from stoker._models.iteration import reduce


def converting(kind: Any, *methods: str) -> Callable[..., Any]:
    def convert(*args: Any, **keywords: Any) -> Any:
        if len(args) == 1 and not keywords:
            for name in methods:
                if method := special(args[0], name):
                    return returned(method(), kind)
        return native(kind, *args, **keywords)

    return convert


MODELS["builtins.str"] = converting(str, "__str__")
MODELS["builtins.int"] = converting(int, "__int__", "__index__")
MODELS["builtins.float"] = converting(float, "__float__")


@model("builtins.abs", "_operator.abs")
def abs_(value: Any) -> Any:
    return special(value, "__abs__")()


@model("builtins.round")
def round_(number: Any, ndigits: Any = None) -> Any:
    method = special(number, "__round__")
    return method() if ndigits is None else method(ndigits)


def rounding(function: Any, name: str) -> Callable[[Any], Any]:
    def round_model(number: Any) -> Any:
        method = special(number, name)
        return native(function, number) if method is None else method()

    return round_model


for _function in (math.floor, math.ceil, math.trunc):
    MODELS[f"math.{_function.__name__}"] = rounding(_function, f"__{_function.__name__}__")


@model("builtins.divmod")
def divmod_(left: Any, right: Any) -> Any:
    mine, theirs = type(left), type(right)
    if mine in (int, float, bool) and theirs in (int, float, bool):
        return left // right, left % right
    attempts = [(left, "__divmod__", right)]
    if mine is not theirs:
        overrides = getattr(theirs, "__rdivmod__", None) is not getattr(mine, "__rdivmod__", None)
        attempts.insert(0 if overrides and issubclass(theirs, mine) else 1, (right, "__rdivmod__", left))
    for owner, name, other in attempts:
        if (method := special(owner, name)) and (result := method(other)) is not NotImplemented:
            return result
    raise TypeError("the operands do not support divmod")


@model("builtins.pow")
def pow_(base: Any, exp: Any, mod: Any = None) -> Any:
    return base**exp if mod is None else native(pow, base, exp, mod)


@model("_operator.index")
def index(value: Any) -> Any:
    if type(value) is int:
        return value
    if issubclass(type(value), int) and type(value) is not bool:
        return int.__index__(value)
    if method := special(value, "__index__"):
        return returned(method(), int)
    raise TypeError(f"'{type(value).__name__}' object cannot be interpreted as an integer")


def concat(left: Any, right: Any) -> Any:
    if type(left) is not type(right) or not isinstance(left, (list, tuple, str, bytes)):
        refuse("concat is given other than two builtin sequences of one class")
    return left + right


def length_hint(sized: Any, default: int = 0, /) -> int:
    return len(sized) if type(default) is int and special(sized, "__len__") else refuse("a length is guessed")


def set_item(target: Any, key: Any, value: Any, /) -> None:
    target[key] = value


def delete_item(target: Any, key: Any, /) -> None:
    del target[key]


OPERATORS: dict[str, Callable[..., Any]] = {
    "lt": lambda a, b: a < b,
    "le": lambda a, b: a <= b,
    "eq": lambda a, b: a == b,
    "ne": lambda a, b: a != b,
    "gt": lambda a, b: a > b,
    "ge": lambda a, b: a >= b,
    "is_": lambda a, b: a is b,
    "is_not": lambda a, b: a is not b,
    "is_none": lambda a: a is None,
    "is_not_none": lambda a: a is not None,
    "not_": lambda a: not a,
    "truth": lambda a: bool(a),
    "neg": lambda a: -a,
    "pos": lambda a: +a,
    "invert": lambda a: ~a,
    "inv": lambda a: ~a,
    "concat": concat,
    "iconcat": lambda a, b: a.__iadd__(b) if isinstance(a, list) else concat(a, b),
    "countOf": lambda a, b: list(a).count(b),
    "indexOf": lambda a, b: list(a).index(b) if special(a, "__len__") else refuse("indexOf is given an iterator"),
    "length_hint": length_hint,
    "contains": lambda a, b: b in a,
    "getitem": lambda a, b: a[b],
    "setitem": set_item,
    "delitem": delete_item,
    "call": lambda function, /, *args, **keywords: function(*args, **keywords),
}
MODELS.update({f"_operator.{name}": function for name, function in OPERATORS.items()})


def apply_itemgetter(_maker: Any, keys: tuple[Any, ...], target: Any) -> Any:
    return target[keys[0]] if len(keys) == 1 else tuple([target[key] for key in keys])


def apply_attrgetter(_maker: Any, names: tuple[str, ...], target: Any) -> Any:
    found = tuple([reduce(getattr, name.split("."), target) for name in names])
    return found[0] if len(names) == 1 else found


def apply_methodcaller(maker: Any, args: tuple[Any, ...], target: Any) -> Any:
    """With keywords, a methodcaller pickles its name and those into a partial."""
    name, *rest = args if isinstance(maker, type) else (*maker.args, *args)
    return getattr(target, name)(*rest, **({} if isinstance(maker, type) else maker.keywords))
