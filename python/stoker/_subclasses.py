"""Wrapper subclasses: the twins that stand for them in a trace, and their gradients when a plan runs."""

from __future__ import annotations

import functools
import io
import pickle
from typing import Any, NoReturn

import torch
from torch import Tensor


class Twin(Tensor):
    """What torch is given in place of a wrapper of the user's, which a trace must leave as it is."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def __torch_dispatch__(cls, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> NoReturn:  # type: ignore[override]
        raise RuntimeError(f"stoker: {operator} was called on a twin outside its trace")


def twin(shape: Any, strides: Any, dtype: torch.dtype, device: torch.device) -> Tensor:
    with torch.inference_mode(False):
        return Tensor._make_wrapper_subclass(Twin, shape, strides, dtype=dtype, device=device)


def derive(derivation: Any) -> Any:
    """The wrapper for `(Ellipsis, operator's name, args, kwargs)`, in which wrappers may be given in the same way."""
    if type(derivation) not in (tuple, list):
        return derivation
    if not derivation or derivation[0] is not Ellipsis:
        return type(derivation)(map(derive, derivation))
    _, name, args, kwargs = derivation
    operator: Any = functools.reduce(getattr, name.split("."), torch.ops)
    with torch.no_grad():
        return operator(*derive(args), **kwargs)


class Wrap(torch.autograd.Function):
    """While tracing: makes the twin of one of torch's own wrappers. Only the inner tensor `name` gets a gradient."""

    @staticmethod
    def forward(ctx: Any, carrier: Tensor, name: str, kind: Any, parts: Any, layout: Any, seen: list[bytes]) -> Any:
        inner = {key: part.detach() if isinstance(part, Tensor) and part.requires_grad else part for key, part in parts}
        inner[name] = carrier.detach()
        ctx.name, ctx.kind, ctx.inner, ctx.seen = name, kind, inner, seen
        return kind.__tensor_unflatten__(inner, *layout).detach()

    @staticmethod
    def backward(ctx: Any, gradient: Any) -> Any:
        names, context = gradient.__tensor_flatten__() if type(gradient) is ctx.kind else ([], None)
        others = [name for name in names if name != ctx.name and name in ctx.inner]
        if ctx.name not in names or not all(_is_same(getattr(gradient, name), ctx.inner[name]) for name in others):
            raise NotImplementedError(f"the gradient of a {ctx.kind.__name__} is of another kind")
        carrier = getattr(gradient, ctx.name)
        if carrier.shape != ctx.inner[ctx.name].shape:
            raise NotImplementedError(f"the gradient of a {ctx.kind.__name__} is sharded in another way")
        strides = gradient.stride() if gradient.layout == torch.strided else None
        ctx.seen.append(_pickled((context, strides)))
        return carrier, None, None, None, None, None


def _is_same(left: Any, right: Any) -> bool:
    return left is right if isinstance(left, Tensor) else bool(left == right)


def _pickled(value: Any) -> bytes:
    """A mesh belongs to the process, so the gradient will take its tensor's."""

    class Pickler(pickle.Pickler):
        def persistent_id(self, part: Any) -> str | None:
            return "mesh" if type(part).__name__ == "DeviceMesh" else None

    Pickler(data := io.BytesIO()).dump(value)
    return data.getvalue()


@functools.lru_cache(maxsize=1024)
def _unpickled(data: bytes, mesh: Any) -> Any:
    class Unpickler(pickle.Unpickler):
        def persistent_load(self, _name: Any) -> Any:
            return mesh

    return Unpickler(io.BytesIO(data)).load()


class _Anchor(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, wrapper: Any, name: str, description: bytes) -> Any:
        ctx.wrapper, ctx.name, ctx.description = wrapper, name, description
        ctx.set_materialize_grads(False)
        return getattr(wrapper, name).detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> Any:
        if gradient is None:
            return None, None, None
        wrapper = ctx.wrapper
        context, strides = _unpickled(ctx.description, getattr(wrapper, "device_mesh", None))
        inner = {name: getattr(wrapper, name) for name in wrapper.__tensor_flatten__()[0]} | {ctx.name: gradient}
        return type(wrapper).__tensor_unflatten__(inner, context, wrapper.shape, strides), None, None


def anchor(wrapper: Tensor, name: str, description: bytes) -> Any:
    """When a plan runs: the inner tensor, with a history that wraps its gradient as `Wrap` saw it wrapped."""
    with torch.enable_grad():
        return _Anchor.apply(wrapper, name, description)
