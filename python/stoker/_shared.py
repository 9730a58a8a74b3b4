"""What a running plan calls for state that other threads may write too. None of it runs an override of the user's."""

from __future__ import annotations

from collections import deque
from operator import is_
from typing import Any

from stoker import _replay

_ABSENT = object()


class Entry:
    """An item of a list, or an entry of a dict."""

    @staticmethod
    def read(owner: Any, key: Any) -> Any:
        if isinstance(owner, dict):
            return dict.get(owner, key, _ABSENT)
        return list.__getitem__(owner, key) if key < list.__len__(owner) else _ABSENT

    write = staticmethod(_replay.set_entry)


class Field:
    """A slot, the contents of a cell, or an attribute of a class."""

    @staticmethod
    def read(owner: Any, name: str) -> Any:
        if issubclass(type(owner), type):
            return next((vars(base)[name] for base in owner.__mro__ if name in vars(base)), _ABSENT)
        try:
            return object.__getattribute__(owner, name)
        except AttributeError:
            return _ABSENT

    @staticmethod
    def write(owner: Any, name: str, value: Any) -> None:
        base: Any = type if issubclass(type(owner), type) else object
        base.__setattr__(owner, name, value)


def snapshot(container: Any) -> list[Any]:
    """A container's items, or a dict's keys and then its values."""
    if isinstance(container, dict):
        return [*dict.keys(container), *dict.values(container)]
    base: Any = list if isinstance(container, list) else set if isinstance(container, set) else deque
    return [*base.__iter__(container)]


def _are_same(left: list[Any], right: list[Any]) -> bool:
    return len(left) == len(right) and all(map(is_, left, right))


def untouched(*places: tuple[Any, Any, Any, Any]) -> bool:
    return all([kind.read(owner, key) is old for kind, owner, key, old in places])


def count(kind: Any, owner: Any, key: Any, old: Any, new: Any) -> None:
    now = kind.read(owner, key)
    kind.write(owner, key, new if now is old or type(now) not in (int, float) else now + (new - old))


def additions(container: Any, before: list[Any]) -> list[Any] | None:
    """The items or pairs that are new since a snapshot. `None` if nothing at all has changed."""
    now = snapshot(container)
    if _are_same(now, before):
        return None
    if isinstance(container, dict):
        known = set(map(id, before[: len(before) // 2]))
        return [pair for pair in dict.items(container) if id(pair[0]) not in known]
    if not isinstance(container, set) and _are_same(now[: len(before)], before):
        return now[len(before) :]
    known = set(map(id, before))
    return [item for item in now if id(item) not in known]


def refill(container: Any, items: list[Any], added: list[Any] | None) -> None:
    _replay.refill(container, items + added if added else items)
