"""The nodes that stand for a user's `autograd.Function`, whose forward a graph has already computed."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from stoker import _native
from stoker._options import Options


class Context(torch.autograd.function.FunctionCtx):
    """The `ctx` that a Function sees while it is traced."""


class _BackwardContext(Context):
    """What a compiled backward is given. Autograd's own would unpack its tensors whenever a guard looked at them."""

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_stoker_node"), name)


# What `apply` is to save and return goes beside its arguments, whose positions `needs_input_grad` must keep.
_pending = threading.local()


class _Attached(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *_inputs: Any) -> Any:
        ctx._stoker_backward, outputs, saved, inert = _pending.call
        _pending.call, ctx._stoker_saves, ctx._stoker_attributes = ctx, bool(saved), {}
        ctx._stoker_is_passed_by = [False]
        ctx.save_for_backward(*saved)
        ctx.mark_non_differentiable(*inert)
        return outputs

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        if ctx._stoker_is_passed_by[0]:
            return (None,) * len(ctx.needs_input_grad)
        return ctx._stoker_backward(ctx, gradients)


def _attach(backward: Callable[..., Any], inputs: Any, outputs: Any, saved: Any, inert: Any) -> tuple[Any, ...]:
    """The real `ctx`, then the outputs."""
    _pending.call = backward, tuple(outputs), saved, inert
    try:
        with torch.enable_grad():
            attached = _Attached.apply(*inputs)
        return _pending.call, *attached
    finally:
        del _pending.call


def _own_backward(function: Any, options: Options | None) -> Callable[..., Any]:
    """Calls the Function's backward, compiled with these options if there are any."""

    def run(ctx: Any, gradients: tuple[Any, ...]) -> Any:
        backward = function.backward if function.vjp is torch.autograd.Function.vjp else function.vjp
        if options is not None and options.kernels:
            backward = _native.Compiled(backward, options.for_backward())
        given = {"_stoker_node": ctx, "needs_input_grad": ctx.needs_input_grad}
        given["saved_tensors"] = ctx.saved_tensors if ctx._stoker_saves else ()
        context = _BackwardContext()
        vars(context).update(ctx._stoker_attributes, **given)
        try:
            return backward(
                context, *([list(gradients)] if getattr(function, "boxed_grads_call", False) else gradients)
            )
        finally:
            ctx._stoker_attributes = {name: value for name, value in vars(context).items() if name not in given}

    return run


def attach(function: type, inputs: Any, outputs: Any, saved: Any, inert: Any) -> tuple[Any, ...]:
    """For a backward that has not joined the graph. The script calls `fill_context` once it can."""
    return _attach(_own_backward(function, _native.running_options()), inputs, outputs, saved, inert)


def fill_context(ctx: Any, attributes: dict[str, Any]) -> None:
    ctx._stoker_attributes = attributes
    ctx.set_materialize_grads(bool(attributes.get("materialize_grads", True)))


def attach_again(description: tuple[Any, ...], operands: list[Any], outputs: list[Any]) -> list[Tensor]:
    """For the unfolding of one that has. Gives the outputs that are tensors."""
    function, attributes, inputs, saved, is_inert = description
    tensors = operands + outputs
    saved = [None if place is None else tensors[place] for place in saved]
    inert = [output for output, marked in zip(outputs, is_inert, strict=True) if marked]
    ctx, *attached = _attach(_own_backward(function, None), operands[:inputs], outputs, saved, inert)
    fill_context(ctx, attributes)
    return [output for output in attached if output is not None]


def join(template: Callable[..., Any], inputs: Any, outputs: Any, saved: Any, inert: Any) -> list[Any]:
    """While tracing: gives stand-ins a node whose backward copies the template into the graph."""

    def backward(ctx: Any, gradients: tuple[Any, ...]) -> Any:
        if ctx._stoker_saves:
            ctx.saved_tensors  # noqa: B018 - it raises where the Function's own backward would
        return tuple(template(torch._C._get_dispatch_stack_at(torch._C._len_torch_dispatch_stack() - 1), gradients))

    ctx, *attached = _attach(backward, [tensor for tensor in inputs if tensor is not None], outputs, saved, inert)
    ctx.set_materialize_grads(False)
    return attached
