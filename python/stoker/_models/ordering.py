"""Sorting, heaps and bisection."""

from __future__ import annotations

import _heapq
from collections.abc import Callable
from functools import cmp_to_key
from types import MappingProxyType
from typing import Any

from stoker._models.base import MODELS, is_plain, model, native, refuse
from stoker._models.operators import index


def merge_sorted(order: list[int], ranks: list[Any]) -> list[int]:
    if len(order) < 2:
        return order
    left, right = merge_sorted(order[: len(order) // 2], ranks), merge_sorted(order[len(order) // 2 :], ranks)
    merged = []
    while left and right:
        merged.append((right if ranks[right[0]] < ranks[left[0]] else left).pop(0))
    return merged + left + right


@model("builtins.sorted")
def sorted_(iterable: Any, /, *, key: Any = None, reverse: Any = False) -> list[Any]:
    items, reverse = list(iterable), bool(index(reverse))
    ranks = items if key is None else [key(item) for item in items]
    order = list(range(len(items)))
    if is_plain(ranks):
        order = native(sorted, order, key=ranks.__getitem__, reverse=reverse)
    else:
        order = merge_sorted(order[::-1], ranks)[::-1] if reverse else merge_sorted(order, ranks)
    return [items[position] for position in order]


@model("builtins.list.sort")
def sort(items: list[Any], *, key: Any = None, reverse: Any = False) -> None:
    try:
        ordered = sorted_(list.__iter__(items), key=key, reverse=reverse)
    except Exception:
        refuse("a sort fails, and leaves its list partly sorted")
    list.__setitem__(items, slice(None), ordered)


def precedence(left: Any, right: Any) -> int:
    """A heap asks only whether one item is less than another."""
    return -1 if left < right else 0


def heap_model(function: Any) -> Callable[..., Any]:
    """CPython rearranges the heap, and asks the interpreter for each comparison."""

    def rearrange(heap: list[Any], *items: Any) -> Any:
        rank = cmp_to_key(precedence)
        ranked: list[Any] = [rank(item) for item in list.__iter__(heap)]
        try:
            taken = native(function, ranked, *[rank(item) for item in items])
        finally:
            list.__setitem__(heap, slice(None), [entry.obj for entry in ranked])
        return None if taken is None else taken.obj

    return rearrange


for _name, _function in vars(_heapq).items():
    if _name.lstrip("_").startswith("heap"):
        MODELS[f"_heapq.{_name}"] = heap_model(_function)


def bisecting(goes_before: Callable[[Any, Any], Any]) -> Callable[..., int]:
    def bisect(a: Any, x: Any, lo: int = 0, hi: int | None = None, *, key: Any = None) -> int:
        if isinstance(a, (dict, MappingProxyType)):
            refuse("a mapping is bisected")
        low: int = index(lo)
        high: int = -1 if hi is None else index(hi)
        if low < 0:
            raise ValueError("lo must be non-negative")
        high = len(a) if high == -1 else high
        while low < high:
            middle = (low + high) // 2
            before = goes_before(x, a[middle] if key is None else key(a[middle]))
            low, high = (low, middle) if before else (middle + 1, high)
        return low

    return bisect


def inserting(bisect: Callable[..., int]) -> Callable[..., None]:
    def insort(a: Any, x: Any, lo: int = 0, hi: int | None = None, *, key: Any = None) -> None:
        position = bisect(a, x if key is None else key(x), lo, hi, key=key)
        a.insert(position, x)

    return insort


for _side, _goes_before in {"left": lambda new, old: not old < new, "right": lambda new, old: new < old}.items():
    MODELS[f"_bisect.bisect_{_side}"] = bisecting(_goes_before)
    MODELS[f"_bisect.insort_{_side}"] = inserting(bisecting(_goes_before))
