"""Checks the keywords of `compile`."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

from stoker._backend import Backend
from stoker._notices import notice
from stoker._switches import LARGEST_COUNT, default_dynamic

BACKEND_USES_KERNELS = {None: True, "stoker": True, "inductor": True, "eager": False, "aot_eager": False}
MODES = (None, "default", "lite", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs")


class Options(NamedTuple):
    """What the extension reads. `None` leaves the choice to the settings.

    A pickled module holds these by position, so new ones go last.
    """

    fullgraph: bool = False
    dynamic: bool | None = None
    kernels: bool = True
    verify: int | None = None
    background: bool | None = None
    swap_after: int | None = None
    stall_ms: float | None = None
    on_miss: str | None = None
    recompile_limit: int | None = None
    name: str | None = None
    from_torch_compile: bool = False
    freezing: bool = False
    autotune: bool = False
    cuda_graphs: bool = False
    backend: Callable[..., Any] | None = None
    is_backward: bool = False

    def for_backward(self) -> Options:
        """For the backward of an `autograd.Function`, which is no call of the user's: it is not counted or refused."""
        on_miss = "eager" if self.on_miss == "raise" else self.on_miss
        return self._replace(fullgraph=False, on_miss=on_miss, name=None, is_backward=True)


def check_options(
    *, backend: Any, mode: Any, options: Any, dynamic_shapes: Any, background: Any, swap_after: Any, **rest: Any
) -> Options:
    if callable(backend):
        given = {"mode": None if mode == "default" else mode, "options": options}
        rest["backend"] = Backend(backend, {name: value for name, value in given.items() if value})
        # It expects its graph at the first call, and may build for the sizes of its examples alone.
        background = background if background is not None or swap_after is not None else False
        rest["dynamic"] = False if rest["dynamic"] is None else rest["dynamic"]
        backend, mode, options = "eager", None, None
    if rest["dynamic"] is None:
        rest["dynamic"] = default_dynamic()
    if dynamic_shapes is not None:
        notice("stoker ignores dynamic_shapes; a size becomes symbolic once it changes, or at once with dynamic=True")
    _one_of("backend", backend, BACKEND_USES_KERNELS)
    _one_of("mode", mode, MODES)
    _one_of("on_miss", rest["on_miss"], (None, "compile", "eager", "raise"))
    _one_of("fullgraph", rest["fullgraph"], (False, True, None))
    _one_of("dynamic", rest["dynamic"], (None, False, True))
    _one_of("background", background, (None, False, True))
    _count("swap_after", swap_after)
    _count("recompile_limit", rest["recompile_limit"])
    _milliseconds("stall_ms", rest["stall_ms"])
    if background is False and swap_after:
        raise ValueError(f"background=False means swap_after=0, so it cannot go with swap_after={swap_after}")
    if not isinstance(rest["name"], str | None):
        raise TypeError(f"name must be a str, not {rest['name']!r}")
    rest["fullgraph"] = bool(rest["fullgraph"])
    kernels, verify = BACKEND_USES_KERNELS[backend], _verified_calls({} if options is None else options)
    rest["freezing"] = bool(options and options.get("freezing"))
    rest["autotune"] = mode in ("max-autotune", "max-autotune-no-cudagraphs")
    rest["cuda_graphs"] = mode in ("reduce-overhead", "max-autotune")
    return Options(kernels=kernels, verify=verify, background=background, swap_after=swap_after, **rest)


def _verified_calls(options: Any) -> int | None:
    if not isinstance(options, Mapping):
        raise TypeError(f"options must be a dict, not {type(options).__name__}")
    _one_of('options["freezing"]', options.get("freezing", False), (False, True))
    _count('options["verify"]', options.get("verify"))
    if ignored := sorted(map(str, options.keys() - {"freezing", "verify"})):
        notice(f"stoker ignores the options {', '.join(ignored)}; its own are freezing and verify")
    return options.get("verify")


def _one_of(keyword: str, value: object, choices: Collection[object]) -> None:
    if not any(isinstance(value, type(choice)) and value == choice for choice in choices):
        raise ValueError(f"{keyword} must be one of {', '.join(map(repr, choices))}, not {value!r}")


def _count(keyword: str, value: object) -> None:
    if value is None:
        return
    if isinstance(value, bool) or not isinstance(value, int):
        raise TypeError(f"{keyword} must be an int, not {value!r}")
    if not 0 <= value <= LARGEST_COUNT:
        raise ValueError(f"{keyword} must be between 0 and {LARGEST_COUNT}, not {value}")


def _milliseconds(keyword: str, value: object) -> None:
    if value is None:
        return
    if isinstance(value, bool) or not isinstance(value, int | float):
        raise TypeError(f"{keyword} must be a number of milliseconds, not {value!r}")
    if value < 0 or math.isnan(value):
        raise ValueError(f"{keyword} must be 0 or more, not {value}")
