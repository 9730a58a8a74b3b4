"""Every place in a generated module that a trace could read, and a way to put them all back as they were."""

from __future__ import annotations

import collections
import dataclasses
import enum
import functools
import types
from collections.abc import Iterator
from typing import Any

import torch

CONTAINERS = (collections.OrderedDict, dict, list, set, collections.deque)
FUNCTION_FIELDS = ("__defaults__", "__kwdefaults__", "__code__")
ABSENT = object()

# The tracer looks through this wrapper, as docs/tracing.md says.
DATACLASS_REPR = dataclasses.make_dataclass("Example", []).__repr__.__code__


def is_ours(value: Any) -> bool:
    return getattr(value, "__module__", None) == "generated" and not isinstance(value, enum.Enum | enum.EnumMeta)


def attributes_of(value: Any) -> dict[str, Any]:
    if isinstance(value, types.FunctionType) and is_ours(value):
        return {name: getattr(value, name) for name in FUNCTION_FIELDS}
    if isinstance(value, type):
        own = vars(value).items() if is_ours(value) else ()
        return {name: item for name, item in own if not name.startswith("_") or isinstance(item, types.FunctionType)}
    if isinstance(value, types.CellType):
        return {"cell_contents": value.cell_contents}
    if isinstance(value, collections.defaultdict):
        return {"default_factory": value.default_factory}
    if is_ours(value) or isinstance(value, types.SimpleNamespace | torch.nn.Module):
        slots = {name: getattr(value, name, ABSENT) for name in getattr(type(value), "__slots__", ())}
        return {name: item for name, item in (slots or getattr(value, "__dict__", {})).items() if item is not ABSENT}
    return {}


def walk(place: str, value: Any, seen: set[int]) -> Iterator[tuple[str, Any]]:
    """This place and those below it, each as an expression with its value."""
    yield place, value
    if id(value) in seen:
        return
    seen.add(id(value))
    below = {f"{place}.{name}": item for name, item in attributes_of(value).items()}
    if isinstance(value, dict):
        below |= {f"{place}[{key!r}]": item for key, item in value.items() if isinstance(key, str | int | tuple)}
    elif isinstance(value, list | tuple | collections.deque):
        below |= {f"{place}[{position}]": item for position, item in enumerate(value)}
    elif isinstance(value, functools.partial):
        below[f"{place}.keywords"] = value.keywords
    elif isinstance(value, types.FunctionType) and is_ours(value) and value.__code__ is not DATACLASS_REPR:
        below |= {f"{place}.__closure__[{at}]": cell for at, cell in enumerate(value.__closure__ or ())}
    for inner, item in below.items():
        yield from walk(inner, item, seen)


def places(namespace: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    seen: set[int] = set()
    for name, value in namespace.items():
        if not (name.startswith("__") or name == "state" or isinstance(value, types.ModuleType | types.MethodType)):
            yield from walk(name, value, seen)


def contents_of(value: Any) -> list[Any]:
    if isinstance(value, dict):
        return [part for pair in value.items() for part in pair]
    return list(value) if isinstance(value, CONTAINERS) else []


class Snapshot:
    """Writes only to what has changed, so that the rest keeps the version tags that guards remember."""

    def __init__(self, namespace: dict[str, Any]) -> None:
        objects = {id(value): value for _, value in [("", namespace), *places(namespace)]}.values()
        self.contents = [(each, contents_of(each)) for each in objects if isinstance(each, CONTAINERS)]
        self.attributes = [(each, type(each), held) for each in objects if (held := attributes_of(each))]

    def restore(self) -> None:
        for container, items in self.contents:
            if list(map(id, contents_of(container))) != list(map(id, items)):
                refill(container, items)
        for owner, kind, held in self.attributes:
            if type(owner) is not kind:
                owner.__class__ = kind
            now, base = attributes_of(owner), type if isinstance(owner, type) else object
            for name in now.keys() - held.keys():
                base.__delattr__(owner, name)
            for name, item in held.items():
                if now.get(name, ABSENT) is not item:
                    base.__setattr__(owner, name, item)


def refill(container: Any, items: list[Any]) -> None:
    base: Any = next(base for base in CONTAINERS if isinstance(container, base))
    base.clear(container)
    if issubclass(base, dict):
        base.update(container, zip(items[::2], items[1::2], strict=True))
    else:
        (base.update if base is set else base.extend)(container, items)
