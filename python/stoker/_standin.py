"""The class of the tensors that a trace computes with. The recorder, in Rust, gives them their behaviour."""

from typing import Any

import torch

# Importing it gives torch.SymInt and its kin their arithmetic.
import torch.fx.experimental.sym_node


class StandIn(torch.Tensor):
    """A tensor with sizes, strides, a dtype and a device, but no data."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def __torch_dispatch__(cls, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if any(kind is not cls for kind in types):
            return NotImplemented
        raise RuntimeError(f"stoker: {operator} was called on a stand-in tensor outside its trace")

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"StandIn({list(self.shape)}, {self.dtype})"
