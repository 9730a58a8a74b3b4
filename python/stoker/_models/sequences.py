"""Searching and comparing lists, tuples and deques."""

from __future__ import annotations

import sys
from collections import deque
from collections.abc import Callable
from types import FunctionType, MethodType
from typing import Any

from stoker._models.base import MODELS, is_plain, model, native, refuse, same, special
from stoker._models.operators import OPERATORS, index

SEQUENCES = {"builtins.list": list, "builtins.tuple": tuple, "collections.deque": deque}
# These word their error with the repr of what they did not find, which runs the program's own code.
QUOTING = (list.index, deque.index, deque.remove) if sys.version_info < (3, 14) else ()


def search(items: Any, wanted: Any) -> bool:
    for item in items:
        if same(item, wanted):
            return True
    return False


@model("builtins.dict_items.__contains__")
def has_pair(pairs: Any, wanted: Any) -> bool:
    if not isinstance(wanted, tuple) or len(wanted) != 2:
        return False
    # The set raises for a key that cannot be hashed.
    return bool({wanted[0]}) and search(pairs, wanted)


def add_sequence_models(owner: str, base: Any) -> None:
    def searching(method: Any, by_hand: Callable[..., Any]) -> Callable[..., Any]:
        def search_model(sequence: Any, *args: Any) -> Any:
            items = list(base.__iter__(sequence))
            return native(method, base(items), *args) if is_plain(items, args) else by_hand(items, *args)

        return search_model

    def comparing(name: str) -> Callable[[Any, Any], Any]:
        def compare_model(left: Any, right: Any) -> Any:
            if not issubclass(type(right), base):
                return NotImplemented
            return compare_lists(name, list(base.__iter__(left)), list(base.__iter__(right)))

        return compare_model

    find, find_to_remove = finding(base.index in QUOTING), finding(getattr(base, "remove", None) in QUOTING)

    def remove(sequence: Any, wanted: Any) -> None:
        base.__delitem__(sequence, find_to_remove(list(base.__iter__(sequence)), wanted))

    MODELS[f"{owner}.__contains__"] = searching(base.__contains__, search)
    MODELS[f"{owner}.count"] = searching(base.count, lambda items, wanted: sum(same(item, wanted) for item in items))
    MODELS[f"{owner}.index"] = searching(base.index, find)
    MODELS[f"{owner}.remove"] = remove
    for name in ("__eq__", "__ne__", "__lt__", "__le__", "__gt__", "__ge__"):
        MODELS[f"{owner}.{name}"] = comparing(name)


def finding(quotes: bool) -> Callable[..., int]:
    def index_of(items: list[Any], wanted: Any, start: int = 0, stop: int = 1 << 62) -> int:
        for position in range(len(items))[index(start) : index(stop)]:
            if same(items[position], wanted):
                return position
        if quotes and type(type(wanted).__repr__) is FunctionType:
            repr(wanted)
        elif quotes and type(special(wanted, "__iter__")) is MethodType:
            refuse("a failed search quotes a container")
        raise ValueError("the value is not in the sequence")

    return index_of


def compare_lists(name: str, left: list[Any], right: list[Any]) -> Any:
    if is_plain(left, right):
        return native(getattr(list, name), left, right)
    if name in ("__eq__", "__ne__"):
        return (len(left) == len(right) and all(map(same, left, right))) == (name == "__eq__")
    for mine, theirs in zip(left, right):
        if not same(mine, theirs):
            return OPERATORS[name.strip("_")](mine, theirs)
    return OPERATORS[name.strip("_")](len(left), len(right))


for _owner, _base in SEQUENCES.items():
    add_sequence_models(_owner, _base)
