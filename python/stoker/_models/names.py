"""`dir`, and the methods behind it."""

from __future__ import annotations

from typing import Any

from stoker._models.base import model, special


@model("builtins.dir")
def dir_(value: Any, /) -> list[Any]:
    return sorted(special(value, "__dir__")())


@model("builtins.type.__dir__")
def class_names(kind: Any) -> list[Any]:
    inherited = [name for base in kind.__bases__ for name in class_names(base)]
    return list(dict.fromkeys([*kind.__dict__, *inherited]))


@model("builtins.object.__dir__")
def instance_names(value: Any) -> list[Any]:
    own = getattr(value, "__dict__", None)
    return list(dict.fromkeys([*(own if isinstance(own, dict) else ()), *class_names(value.__class__)]))


@model("builtins.module.__dir__")
def module_names(module: Any) -> Any:
    members = module.__dict__
    return members["__dir__"]() if "__dir__" in members else list(members)
