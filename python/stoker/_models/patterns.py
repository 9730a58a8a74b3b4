"""The mapping and class patterns of `match`."""

from __future__ import annotations

from typing import Any

from stoker._models.base import ABSENT

SELF_MATCHING = (bool, bytearray, bytes, dict, float, frozenset, int, list, set, str, tuple)


def match_keys(subject: Any, keys: tuple[Any, ...]) -> tuple[Any, ...] | None:
    values = tuple([subject.get(key, ABSENT) for key in keys])
    return None if any([value is ABSENT for value in values]) else values


def match_class(subject: Any, kind: Any, positional: int, names: tuple[str, ...]) -> tuple[Any, ...] | None:
    if not isinstance(subject, kind):
        return None
    values = []
    if positional == 1 and not hasattr(kind, "__match_args__") and issubclass(kind, SELF_MATCHING):
        values.append(subject)
    elif positional:
        if positional > len(getattr(kind, "__match_args__", ())):
            raise TypeError(f"{kind.__name__}() accepts fewer positional sub-patterns ({positional} given)")
        names = kind.__match_args__[:positional] + names
    for name in names:
        if (value := getattr(subject, name, ABSENT)) is ABSENT:
            return None
        values.append(value)
    return tuple(values)
