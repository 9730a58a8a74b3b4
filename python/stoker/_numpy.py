"""Which NumPy calls can stay in a plan, and examples on which the tracer learns the layout of their results."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

# The shape of each result follows from the shapes of the arrays and from the other arguments.
_STATIC = frozenset(
    """
    all amax amin any arange argmax argmin argsort around array asarray ascontiguousarray astype broadcast_to clip
    concatenate copy cumprod cumsum diag diagonal diff dot einsum empty empty_like expand_dims eye fill flatten flip
    full full_like hstack identity isclose item linspace logspace max mean median meshgrid min moveaxis nan_to_num norm
    ones ones_like outer prod ravel reshape roll round sort squeeze stack std sum swapaxes take tensordot trace
    transpose tril triu var vstack where zeros zeros_like
    """.split()
)
_TAKE_INTEGER_DATA = frozenset("clip dot maximum minimum take where".split())


def holds_numbers(value: object) -> bool:
    if isinstance(value, np.dtype):
        return value.kind in "biufc"
    return isinstance(value, np.ndarray | np.generic) and holds_numbers(value.dtype)


def is_static(callee: Any) -> bool:
    """Whether this is a function of NumPy's that has no effect but on arrays, and a result of fixed shape."""
    if isinstance(callee, np.ufunc):
        return True
    if isinstance(callee, type):
        return callee is np.dtype or issubclass(callee, np.number | np.bool_)
    owner = getattr(callee, "__objclass__", None)
    if isinstance(owner, type) and issubclass(owner, np.ndarray | np.generic | np.dtype):
        return callee.__name__ in _STATIC or callee.__name__.startswith("__")
    known_kind = type(callee).__module__ in ("builtins", "numpy")
    return known_kind and getattr(callee, "__module__", "") in ("numpy", "numpy.linalg") and callee.__name__ in _STATIC


def example_like(array: np.ndarray[Any, Any]) -> np.ndarray[Any, Any]:
    """Zeros with the array's shape, strides and dtype. They are not touched, so they take no memory."""
    reach = [stride * (size - 1) for size, stride in zip(array.shape, array.strides, strict=True) if size]
    before, after = -sum(step for step in reach if step < 0), sum(step for step in reach if step > 0)
    memory = np.zeros(before + after + array.itemsize, np.uint8)
    return np.ndarray(array.shape, array.dtype, memory, before, array.strides)


def example_of_tensor(shape: Any, strides: Any, dtype: torch.dtype, device: torch.device, requires_grad: bool) -> Any:
    tensor = torch.empty_strided(shape, strides, dtype=dtype, device=device, requires_grad=requires_grad)
    return example_like(tensor.numpy())


def call_on_examples(
    callee: Any, args: tuple[Any, ...], keywords: dict[str, Any] | None, examples: tuple[Any, ...]
) -> Any:
    """The call's result on examples. Raises where the real one could have another shape, or is a Python value."""
    name = callee.__name__
    others = [example for example in examples if not (args and example is args[0])]
    if name in ("__getitem__", "__setitem__"):
        if any(example.dtype.kind == "b" for example in others) and name == "__getitem__":
            raise ValueError("a mask decides the size of the result")
    elif not (isinstance(callee, np.ufunc) or name.startswith("__") or name in _TAKE_INTEGER_DATA):
        makes_sizes = name in ("arange", "empty", "eye", "full", "identity", "linspace", "logspace", "ones", "zeros")
        if (makes_sizes and examples) or any(example.dtype.kind in "iu" and example.ndim < 2 for example in others):
            raise ValueError(f"the values in an array may decide the shape of {name}")
    if name == "where" and len(args) < 3:
        raise ValueError("a mask decides the size of the result")
    if not examples:
        return callee(*args, **keywords or {})
    with np.errstate(all="ignore"):
        result = callee(*args, **keywords or {})
    if name != "__len__" and not (
        result is None or result is NotImplemented or isinstance(result, list | tuple) or holds_numbers(result)
    ):
        raise ValueError("Python needs a value that is inside an array")
    return result
