"""Finds which ATen operators a call comes to, by making it on meta tensors."""

from __future__ import annotations

from typing import Any

import torch
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode


def example(shape: Any, strides: Any, dtype: torch.dtype, device: torch.device, needs_gradient: bool) -> torch.Tensor:
    if needs_gradient or device.type != "cpu" or torch.is_autocast_enabled("cpu"):
        raise ValueError("the call needs gradients or autocast, or is not on the CPU")
    return torch.empty_strided(shape, strides, dtype=dtype, device="meta")


class _Listener(TorchDispatchMode):
    def __init__(self, tensors: list[torch.Tensor]) -> None:
        super().__init__()
        self.tensors = tensors
        self.steps: list[Any] = []

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False

    def template(self, value: Any) -> Any:
        """The value with `slice(n)` for the nth tensor. No operator takes or gives a slice."""
        if isinstance(value, torch.Tensor):
            return slice([tensor is value for tensor in self.tensors].index(True))
        if type(value) in (tuple, list, torch.Size):
            return type(value)([self.template(item) for item in value])
        if isinstance(value, tuple) or (isinstance(value, torch.device) and value.type == "meta"):
            raise ValueError("the call names a device, or gives named results")
        return value

    def __torch_dispatch__(self, operator: Any, _kinds: Any, args: Any = (), kwargs: Any = None) -> Any:
        keywords = {name: self.template(value) for name, value in (kwargs or {}).items()}
        self.steps.append(([operator.namespace, *operator.__name__.split(".")], self.template(args), keywords))
        result = operator(*args, **kwargs or {})
        self.tensors += pytree.tree_leaves(result)
        return result


def rehearse(callee: Any, args: Any, keywords: dict[str, Any] | None, examples: list[torch.Tensor]) -> tuple[Any, Any]:
    """The operators with their arguments, and the result. Each operator's results are numbered after the examples."""
    listener = _Listener(examples)
    # Entering it with `with` would also set flags that the training thread reads.
    torch._C._push_on_torch_dispatch_stack(listener)
    try:
        result = callee(*args, **keywords or {})
    finally:
        torch._C._pop_torch_dispatch_stack(None)
    if not listener.steps and getattr(callee, "__name__", "") not in ("size", "dim", "numel", "stride", "contiguous"):
        raise ValueError("the call reaches no operator")
    return listener.steps, listener.template(result)
