"""Operators of other libraries whose one kernel is a Python function made of other operators."""

from __future__ import annotations

import contextlib
import functools
import gc
import sys
import threading
from types import FrameType, FunctionType
from typing import Any, NoReturn

import torch

COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
OTHER_KERNELS = ("CPU", "CUDA", "Autograd", "AutogradCPU", "AutogradCUDA", "AutocastCPU", "AutocastCUDA")
EXAMPLES = {"int": 1, "float": 1.0, "bool": False, "number": 1, "str": "", "Device": "cpu"}


class _ReachedError(Exception):
    """Ends a call once it has shown what was wanted, which this holds."""


class _Listener:
    def __torch_dispatch__(self, operator: Any, _kinds: Any, args: Any = (), kwargs: Any = None) -> NoReturn:
        raise _ReachedError(operator, args, kwargs or {})


def normalised(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any] | None) -> tuple[Any, ...]:
    """The overload that a call comes to, with the arguments that its kernel would get. Nothing is run."""
    torch._C._push_on_torch_dispatch_stack(_Listener())  # type: ignore[arg-type]
    try:
        with torch._C.DisableTorchFunction(), torch._C._AutoDispatchBelowAutograd():
            operator(*args, **kwargs or {})
    except _ReachedError as reached:
        return reached.args
    finally:
        torch._C._pop_torch_dispatch_stack(None)
    raise RuntimeError(f"{operator} did not reach the dispatcher")


@functools.cache
def kernel_of(name: str) -> tuple[Any, FunctionType | None]:
    """The overload `library.name.overload`, and its kernel if that is such a function. Guards call this."""
    overload: Any = functools.reduce(getattr, name.split("."), torch.ops)
    has = functools.partial(torch._C._dispatch_has_kernel_for_dispatch_key, overload.name())
    found: list[FunctionType] = []
    if has(COMPOSITE) and not any(map(has, OTHER_KERNELS)):
        # Only C++ holds the function. A thread of its own leaves any profiler of the program's alone.
        probe = threading.Thread(target=_find_kernel, args=(overload, found))
        probe.start()
        probe.join()
    return overload, found[0] if len(found) == 1 else None


def has_autocast_rule(operator: Any) -> bool:
    overloads = (
        [getattr(operator, name) for name in operator.overloads()] if hasattr(operator, "overloads") else [operator]
    )
    has = torch._C._dispatch_has_kernel_for_dispatch_key
    return any(has(overload.name(), key) for overload in overloads for key in ("AutocastCPU", "AutocastCUDA"))


def _find_kernel(overload: Any, found: list[FunctionType]) -> None:
    """Calls the kernel on made-up arguments, and stops it before its first line."""

    def stop(frame: FrameType, event: str, _argument: Any) -> None:
        if event == "call":
            found.extend(it for it in gc.get_referrers(frame.f_code) if _is_running(it, frame))
            raise _ReachedError

    needed = [argument for argument in overload._schema.arguments if not argument.has_default_value()]
    arguments, call = {argument.name: _example(str(argument.type)) for argument in needed}, overload._op_dk
    with contextlib.suppress(Exception):
        sys.setprofile(stop)
        try:
            call(COMPOSITE, **arguments)
        finally:
            sys.setprofile(None)


def _is_running(function: object, frame: FrameType) -> bool:
    """A decorator's wrappers all share one code object, and differ in their closures."""
    if not isinstance(function, FunctionType) or function.__code__ is not frame.f_code:
        return False
    cells = zip(frame.f_code.co_freevars, function.__closure__ or (), strict=True)
    return all(frame.f_locals.get(name) is cell.cell_contents for name, cell in cells)


def _example(kind: str) -> object:
    if kind == "Tensor":
        return torch.empty(0)
    return [] if kind.startswith("List") else EXAMPLES.get(kind)
