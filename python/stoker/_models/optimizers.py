"""The parts of `torch.optim` that would keep a step from being one graph that serves every learning rate."""

from __future__ import annotations

from typing import Any

from stoker._models.base import model, primitive


@primitive
def as_written(function: Any, /, *args: Any, **keywords: Any) -> Any:
    """Interprets a Python function itself rather than its model."""


def step_count(torch: Any, step: Any) -> Any:
    """As eager has it. Its branch for compilers would work out the bias corrections in float32."""
    return step.item() if isinstance(step, torch.Tensor) else step


def unstacked(_torch: Any, numbers: Any) -> Any:
    return numbers


def unfused(torch: Any, fused: Any, params: Any, *args: Any, **keywords: Any) -> Any:
    """A fused operator takes its rate as a constant. The plain loop fuses too, but rounds half precision more."""
    scaling = [*args[-2:]] if "grad_scale" not in keywords else [keywords["grad_scale"], keywords["found_inf"]]
    if all(tensor is None for tensor in scaling) and all(p.dtype in (torch.float32, torch.float64) for p in params):
        fused = fused.__globals__[fused.__name__.replace("_fused_", "_single_tensor_")]
    return as_written(fused, params, *args, **keywords)


def without_branches(torch: Any, function: Any, params: Any, *args: Any, **keywords: Any) -> Any:
    """RAdam and ASGD branch on their state, except in the form for CUDA graphs. That gets its numbers in float64."""
    if keywords["capturable"] or any(param.dtype not in (torch.float32, torch.float64) for param in params):
        return as_written(function, params, *args, **keywords)
    # The counts come last, and before them ASGD's two rates.
    first = -3 if "asgd" in function.__name__ else -1
    precise = [[number.to(torch.float64, copy=True) for number in numbers] for numbers in args[first:]]
    loop = function.__globals__[function.__name__.replace("_multi_", "_single_")]
    as_written(loop, params, *args[:first], *precise, **keywords | {"capturable": True})
    for numbers, advanced in zip(args[first:], precise, strict=True):
        for number, new in zip(numbers, advanced, strict=True):
            number.copy_(new)
    return None


@model("torch._C._group_tensors_by_device_and_dtype")
def grouped(columns: Any, with_indices: bool) -> Any:
    groups: dict[Any, Any] = {}
    for index, first in enumerate(columns[0]):
        own, indices = groups.setdefault((first.device, first.dtype), ([[] for _ in columns], []))
        for column, kept in zip(columns, own, strict=True):
            kept += column[index : index + 1]
        indices += [index] if with_indices else []
    return groups
