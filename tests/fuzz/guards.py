"""Guard soundness: one trace, and then each place that it could have read is changed in turn, and changed back.

The places come from the program's objects and not from its guards, so a read that has no guard is among them.
"""

from __future__ import annotations

import collections
import random
import re
import types
from dataclasses import replace
from typing import Any

import torch

from fuzz import control, models, values
from fuzz.case import Case
from fuzz.places import CONTAINERS, attributes_of, is_ours, places
from fuzz.run import Run

MOST_CHANGES = 150
SHADOWED_BUILTINS = ("len", "max", "sum", "sorted", "list", "isinstance", "range", "getattr")


def replacements(place: str, value: Any) -> list[str]:
    """Values near this one. Those that are equal to it but of another type are the easiest to miss."""
    if isinstance(value, torch.Tensor):
        forms = ["@ + 1", "@.double()", "@[1:]", "@[None]", "@.mT.contiguous().mT", "@.flip(0)", "@[:1].expand_as(@)"]
        forms = [f"({form}).detach().requires_grad_({value.requires_grad})" for form in forms]
        forms += [f"@.detach().requires_grad_({not value.requires_grad})"]
        wrapper = "torch.nn.Parameter({0}, {0}.requires_grad)" if isinstance(value, torch.nn.Parameter) else "{0}"
        return [wrapper.format(form.replace("@", place)) for form in forms]
    if isinstance(value, bool):
        return [repr(not value), repr(int(value))]
    if isinstance(value, int):
        return [repr(value + 1), repr(value - 1), repr(float(value)), repr(bool(value)), "0"]
    if isinstance(value, float):
        return [repr(value * 2 + 0.25), repr(-value), repr(int(value))]
    if isinstance(value, str):
        return [repr(value + "x"), repr(value[::-1]), "''"]
    if isinstance(value, tuple):
        return [f"{place}[::-1]", f"{place} + (1,)", f"list({place})", f"(7, *{place}[1:])", f"tuple({place})"]
    if isinstance(value, types.CodeType):
        return ["(lambda *args, **keywords: 2).__code__"]
    if isinstance(value, list):
        return [f"tuple({place})", f"list({place})"]
    if isinstance(value, dict):
        return [f"dict(reversed({place}.items()))", f"__import__('collections').OrderedDict({place})"]
    return ["lambda *args, **keywords: 2"] if callable(value) or isinstance(value, property) else ["1"]


def edits(place: str, value: Any) -> list[str]:
    """Changes that leave the object at its place."""
    if isinstance(value, list | collections.deque):
        return [f"{place}.append(2)", f"{place}.reverse()", f"{place}.clear()"]
    if isinstance(value, dict):
        added = "lambda *args: args[-1] * 2" if "hooks" in place else "2"
        moved = f"{place}.update({{key: {place}.pop(key) for key in list({place})[:1]}})"
        return [f"{place}[{key}] = {added}" for key in ("'z'", "'k'", "1")] + [moved]
    if isinstance(value, set):
        return [f"{place}.add(0)", f"{place}.discard(1)"]
    if not is_ours(value) or isinstance(value, types.FunctionType):
        return []
    bases = (value if isinstance(value, type) else type(value)).__mro__
    names = ["extra", *(name for base in bases for name in attributes_of(base) if not name.startswith("_"))]
    shadows = [f"{place}.{name} = 2" for name in names]
    return shadows if isinstance(value, type) else [*shadows, f"{place}.__class__ = {bases[1].__name__}"]


def generate(chance: random.Random) -> Case:
    kind = chance.choice([control, values, values, models])
    case = kind.program(chance)
    namespace = Run(replace(case, steps=[])).namespace
    named = set(re.findall(r"\w+", case.source.replace(kind.ARGUMENTS, ""))) | kind.ALWAYS_READ
    found = [(place, value) for place, value in places(namespace) if re.match(r"\w+", place)[0] in named]
    changes = [f"{name} = lambda *args, **keywords: 2" for name in SHADOWED_BUILTINS if name in named]
    for place, value in found:
        twins = [other for other, item in found if type(item) is type(value) and item is not value]
        is_shareable = isinstance(value, (*CONTAINERS, torch.Tensor)) or (is_ours(value) and not callable(value))
        options = [f"{place} = {new}" for new in replacements(place, value)] + [f"del {place}"]
        changes += [chance.choice(options), *chance.sample(edits(place, value), min(2, len(edits(place, value))))]
        changes += [f"{place} = {chance.choice(twins)}"] if twins and is_shareable else []
    chance.shuffle(changes)
    call, probe = f"restore(); call({kind.ARGUMENTS})", f"probe({kind.ARGUMENTS})"
    steps = ["remember()"]
    for position, change in enumerate(changes[:MOST_CHANGES]):
        # Guards stop trusting what they have seen change, so they start afresh now and then.
        steps += ["restart()", call, call, call] if position % 25 == 0 else []
        steps.append(f"restore(); {change}; {probe}")
    options = {"background": False, "backend": "eager", "dynamic": chance.choice([None, None, True])}
    return replace(case, steps=steps, options=options)
