"""Parts of torch that are written in C but decide in ways that the interpreter must follow."""

from __future__ import annotations

from typing import Any

from stoker._models.base import model, native, refuse


def run_forward(function: Any, base: Any, context_class: Any, needs_input_grad: Any, inputs: Any) -> Any:
    """An autograd.Function's forward: its result, saved tensors, non-differentiable outputs and other `ctx` state."""
    context = context_class()
    context.needs_input_grad = needs_input_grad
    if function.setup_context is base.setup_context:
        result = function.forward(context, *inputs)
    else:
        defaults = function.forward.__defaults__ or ()
        if defaults and len(inputs) < function.forward.__code__.co_argcount:
            refuse("an autograd.Function with setup_context is given fewer arguments than it has")
        result = function.forward(*inputs)
        function.setup_context(context, inputs, result)
    state = dict(vars(context))
    del state["needs_input_grad"]
    if state.pop("dirty_tensors", ()):
        refuse("an autograd.Function changes its input in place")
    state.pop("saved_for_forward", None)
    return result, tuple(state.pop("to_save", ())), tuple(state.pop("non_differentiable", ())), state


def run_backward_of(
    function: Any, base: Any, context_class: Any, needs: Any, attributes: Any, inputs: Any, saved: Any, arrived: Any
) -> Any:
    """An autograd.Function's backward: the gradients of those inputs that are tensors, as the others are `None`."""
    context = context_class()
    given = {**attributes, "needs_input_grad": needs, "saved_tensors": saved}
    vars(context).update(given)
    if function.vjp is not base.vjp or getattr(function, "boxed_grads_call", False):
        refuse("an autograd.Function has an unusual backward")
    found = function.backward(context, *arrived)
    found = found if type(found) is tuple else (found,)
    is_unchanged = len(vars(context)) == len(given) and all(vars(context)[name] is given[name] for name in given)
    is_spare = [position >= len(inputs) or inputs[position] is None for position in range(len(found))]
    if (
        not is_unchanged
        or len(found) < len(inputs)
        or any(it is not None for it, spare in zip(found, is_spare) if spare)
    ):
        refuse("the backward of an autograd.Function changes its context, or gives gradients that do not fit")
    return [gradient for gradient, spare in zip(found, is_spare) if not spare]


def switched_attention(
    torch: Any,
    function: Any,
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    flash: bool,
    flash_at_entry: bool,
    math: bool,
    math_at_entry: bool,
    **options: Any,
) -> Any:
    """`scaled_dot_product_attention` under other backends than those of the call, which the recorder would use."""
    if query.device.type != "cpu" or torch.is_autocast_enabled("cpu"):
        refuse("attention backends are switched under autocast, or not on the CPU")
    suits_flash = query.dim() == 4 and query.shape[-1] == value.shape[-1] and query.shape[:2] == key.shape[:2]
    suits_flash = suits_flash and dropout_p == 0 and not (attn_mask is not None and attn_mask.requires_grad)
    if flash and flash_at_entry and (suits_flash or (math and math_at_entry)):
        return native(function, query, key, value, attn_mask, dropout_p, is_causal, **options)
    if flash or not math:
        refuse("the attention backends that are switched on may not take these inputs")
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        attn_mask = torch.where(attn_mask, 0.0, -torch.inf).to(query.dtype)
    operator = torch.ops.aten._scaled_dot_product_attention_math
    return operator(query, key, value, attn_mask, dropout_p, is_causal, **options)[0]


def call_region(torch: Any, function: Any, /, *args: Any, **keywords: Any) -> Any:
    """`nested_compile_region` saves compiling equal layers twice, as sharing equal kernels already does."""
    return function(*args, **keywords)


@model("torch._C._VariableFunctionsClass._nested_tensor_from_mask_left_aligned")
def is_padded_on_the_right(_source: Any, kept: Any) -> bool:
    """Checked in the graph, as an assertion is. Any other batch is left to eager."""
    if (kept[:, 1:] > kept[:, :-1]).any():
        raise ValueError("a sequence is padded on the left")
    return True


@model("torch._C._cuda_exchangeDevice", "torch._C._cuda_maybeExchangeDevice")
def exchange_gpu(index: int) -> int:
    """Kernels' wrappers enter `torch.cuda.device`, mostly for the GPU that is current already."""
    import torch

    if index >= 0 and index != torch._C._cuda_getDevice():
        refuse("it makes another GPU the current one")
    return max(index, -1)


@model("torch._C._VariableFunctionsClass.ctc_loss")
def ctc_loss(log_probs: Any, targets: Any, input_lengths: Any, target_lengths: Any, *args: Any, **keywords: Any) -> Any:
    """Given lists of lengths, torch would fill a tensor with them itself."""
    import torch

    lengths = [input_lengths, target_lengths]
    if log_probs.is_cpu and all(type(each) in (list, tuple) for each in lengths):
        lengths = [torch.tensor(each, dtype=torch.int64, device="cpu") for each in lengths]
    return native(torch.ctc_loss, log_probs, targets, *lengths, *args, **keywords)
