"""Flattens objects into facts that two runs can be compared by."""

from __future__ import annotations

import collections
import functools
import itertools
import re
import types
from collections.abc import Iterator
from typing import Any

import torch

ATOMS = (type(None), bool, int, float, complex, str, bytes, range, torch.dtype, torch.Size, type(...))
ADDRESS = re.compile(r"0x[0-9a-f]{6,}")
DEEPEST = 12

# A place, and a text or a tensor's values.
Fact = tuple[str, Any]


class Description:
    """A mutable object that is met again is described by its first place, so aliases are compared too."""

    def __init__(self) -> None:
        self.facts: list[Fact] = []
        self.first_places: dict[Any, tuple[str, Any]] = {}

    def add(self, place: str, value: Any, depth: int = 0) -> None:
        kind = type(value)
        if kind in ATOMS:
            self.facts.append((place, ADDRESS.sub("0x", hex(value) if kind is int and value > 1e99 else repr(value))))
        elif isinstance(value, type | types.FunctionType | types.BuiltinFunctionType | types.ModuleType):
            self.facts.append((place, f"<{value.__name__}>"))
        elif has_identity(value) and (first := self.first_place(id(value), place, value)) != place:
            self.facts.append((place, f"is {first}"))
        elif isinstance(value, torch.Tensor):
            self.add_tensor(place, value)
        elif isinstance(value, Iterator):
            self.add(f"{place}, drained", drained(value), depth + 1)
        else:
            parts = parts_of(value) if depth < DEEPEST else []
            self.facts.append((place, f"a {kind.__name__} of {len(parts)} parts"))
            for step, part in parts:
                self.add(place + step, part, depth + 1)

    def first_place(self, key: Any, place: str, owner: Any) -> str:
        return self.first_places.setdefault(key, (place, owner))[0]

    def add_tensor(self, place: str, tensor: torch.Tensor) -> None:
        layout = f"{tensor.dtype}{list(tensor.shape)}, requires_grad={tensor.requires_grad}"
        if tensor.numel():
            strides = [stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if size > 1]
            owner = self.first_place(("storage", tensor.untyped_storage().data_ptr()), place, tensor)
            layout += f", strides {strides}, in the memory of {owner}"
        self.facts += [(place, layout), (place, values_of(tensor))]


def values_of(tensor: torch.Tensor) -> torch.Tensor:
    with torch._C._DisableTorchDispatch():
        return tensor.detach().clone()


def drained(iterator: Iterator[Any]) -> Any:
    """An iterator is compared by what it yields, and not by its class."""
    try:
        return list(itertools.islice(iterator, 8))
    except Exception as error:
        return type(error)


def has_identity(value: Any) -> bool:
    return not isinstance(value, tuple | frozenset | slice | types.MethodType)


def parts_of(value: Any) -> list[tuple[str, Any]]:
    parts: list[tuple[str, Any]] = []
    if isinstance(value, dict):
        pairs = (collections.OrderedDict if isinstance(value, collections.OrderedDict) else dict).items(value)
        for position, (key, item) in enumerate(pairs):
            parts += [(f".keys()[{position}]", key), (f".values()[{position}]", item)]
    elif isinstance(value, set | frozenset):
        parts += [(".sorted()", ", ".join(sorted(map(summary, value))))]
    elif isinstance(value, list | tuple | collections.deque | type({}.keys()) | type({}.values()) | type({}.items())):
        parts += [(f"[{position}]", item) for position, item in enumerate(value)]
    for kinds, names in FIELDS.items():
        if isinstance(value, kinds):
            parts += [(f".{name}", getattr(value, name)) for name in names]
    slots = getattr(type(value), "__slots__", ())
    parts += [(f".{name}", getattr(value, name, "unset")) for name in slots if not name.startswith("__")]
    if type(value).__dictoffset__:
        parts += [(f".{name}", item) for name, item in object.__getattribute__(value, "__dict__").items()]
    return parts


FIELDS: dict[Any, tuple[str, ...]] = {
    BaseException: ("args", "__context__", "__cause__", "__suppress_context__"),
    collections.deque: ("maxlen",),
    collections.defaultdict: ("default_factory",),
    functools.partial: ("func", "args", "keywords"),
    slice: ("start", "stop", "step"),
    types.MethodType: ("__func__", "__self__"),
}


def summary(value: Any) -> str:
    description = Description()
    description.add("", value)
    return " ".join(fact for _, fact in description.facts if isinstance(fact, str))
