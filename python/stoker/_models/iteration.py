"""Builtins and `itertools` functions that walk an iterable."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from itertools import chain, groupby
from typing import Any

from stoker._models.base import ABSENT, is_plain, model, native, refuse, same, special


def iterate_by_index(sequence: Any) -> Iterator[Any]:
    position = 0
    while True:
        try:
            item = sequence[position]
        except (IndexError, StopIteration):
            return
        yield item
        position += 1


@model("builtins.iter")
def iterate_until(function: Callable[[], Any], sentinel: Any) -> Iterator[Any]:
    while not ((item := function()) is sentinel or item == sentinel):
        yield item


@model("builtins.reversed")
def reversed_(sequence: Any) -> Any:
    if method := special(sequence, "__reversed__"):
        return method()
    if type(sequence) in (tuple, str, bytes):
        return native(reversed, sequence)
    kind = type(sequence)
    if isinstance(sequence, tuple) and (kind.__len__, kind.__getitem__) == (tuple.__len__, tuple.__getitem__):
        if not hasattr(kind, "__reversed__"):
            return native(reversed, tuple(tuple.__iter__(sequence)))
    if hasattr(kind, "__reversed__") or not (item := special(sequence, "__getitem__")):
        raise TypeError("the object is not reversible")
    return map(item, range(len(sequence) - 1, -1, -1))


@model("builtins.any")
def any_(items: Any) -> bool:
    for item in items:
        if item:
            return True
    return False


@model("builtins.all")
def all_(items: Any) -> bool:
    for item in items:
        if not item:
            return False
    return True


@model("builtins.sum")
def sum_(items: Any, /, start: Any = 0) -> Any:
    """CPython adds a leading run of numbers itself, since from 3.12 on it makes up for their rounding."""
    items, numbers = iter(items), [start]
    if isinstance(start, (str, bytes, bytearray)):
        raise TypeError("sum() cannot sum strings or bytes")
    if is_number(start):
        for item in items:
            if not is_number(item):
                start = native(sum, numbers[1:], start) + item
                break
            numbers.append(item)
        else:
            return native(sum, numbers[1:], start)
    for item in items:
        start = start + item
    return start


def is_number(value: Any) -> Any:
    kind = type(value)
    return (kind is int or kind is float or kind is bool or kind is complex) and is_plain(value)


@model("math.prod")
def product(items: Any, /, *, start: Any = 1) -> Any:
    for item in items:
        start = start * item
    return start


@model("torch.Size.numel")
def numel(sizes: Any) -> Any:
    return product(sizes)


@model("_functools.reduce")
def reduce(function: Any, items: Any, *initial: Any) -> Any:
    items = chain(initial, items)
    for total in items:
        for item in items:
            total = function(total, item)
        return total
    raise TypeError("reduce() of empty iterable with no initial value")


def extreme(name: str, args: Any, key: Any, default: Any) -> Any:
    if not args or (len(args) > 1 and default is not ABSENT):
        raise TypeError(f"{name}() takes an iterable, or several values and no default")
    items = iter(args[0] if len(args) == 1 else args)
    for best in items:
        best_rank = best if key is None else key(best)
        for item in items:
            rank = item if key is None else key(item)
            if rank > best_rank if name == "max" else rank < best_rank:
                best, best_rank = item, rank
        return best
    if default is ABSENT:
        return native(max if name == "max" else min, ())
    return default


@model("builtins.min")
def min_(*args: Any, key: Any = None, default: Any = ABSENT) -> Any:
    return extreme("min", args, key, default)


@model("builtins.max")
def max_(*args: Any, key: Any = None, default: Any = ABSENT) -> Any:
    return extreme("max", args, key, default)


@model("itertools.chain.from_iterable")
def chain_from_iterable(_kind: type, iterables: Any) -> Iterator[Any]:
    return (item for items in iterables for item in items)


@model("itertools.starmap")
def starmap_(function: Any, rows: Any) -> Iterator[Any]:
    return map(lambda row: function(*row), rows)


@model("itertools.compress")
def compress(data: Any, selectors: Any) -> Iterator[Any]:
    return (item for item, selected in zip(data, selectors) if selected)


@model("itertools.accumulate")
def accumulate(iterable: Any, func: Any = None, *, initial: Any = None) -> Iterator[Any]:
    items = chain(() if initial is None else (initial,), iterable)
    for total in items:
        yield total
        for item in items:
            total = total + item if func is None else func(total, item)
            yield total


@model("itertools.groupby")
def groupby_(iterable: Any, key: Any = None) -> Any:
    """CPython groups the items by the number of their run, so the keys themselves may be anything."""
    keys: list[Any] = []

    def run_number(item: Any) -> int:
        own = item if key is None else key(item)
        if not (keys and same(keys[-1], own)):
            keys.append(own)
        return len(keys) - 1

    return map(lambda run: (keys[run[0]], run[1]), native(groupby, iterable, run_number))


@model("itertools.tee")
def tee(iterable: Any, n: int = 2) -> tuple[Iterator[Any], ...]:
    if type(n) is not int or n < 1:
        refuse("tee is given an unusual count")
    source = iter(iterable)
    seen: list[Any] = []

    def branch() -> Iterator[Any]:
        position = 0
        while True:
            if position == len(seen):
                for item in source:
                    seen.append(item)
                    break
                else:
                    return
            yield seen[position]
            position += 1

    return tuple(branch() for _ in range(n))
