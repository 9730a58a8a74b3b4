"""LSTM, GRU and RNN layers. torch's own code binds a trace to the length, so once that changes they run as one call."""

from __future__ import annotations

from typing import Any

from stoker._models.base import call_for_real, model, native, primitive


@primitive
def is_symbolic(number: Any) -> Any:
    """Whether the number changes from call to call."""


def _layers(name: str) -> None:
    @model(f"torch._C._VariableFunctionsClass.{name}")
    def run(*args: Any, **keywords: Any) -> Any:
        import torch

        function = getattr(torch._VF, name)
        # The form for packed sequences has its flags in other places.
        if len(args) != 9 or type(args[3]) is not bool or torch.is_autocast_enabled(args[0].device.type):
            return native(function, *args, **keywords)
        inputs, states, weights, *_, is_bidirectional, is_batch_first = args
        if not is_symbolic(inputs.shape[int(is_batch_first)]) and not inputs.is_cuda:
            return native(function, *args)
        each = list(states) if name == "lstm" else [states]
        if any((it.dtype, it.device) != (inputs.dtype, inputs.device) for it in (*each, *weights)):
            return native(function, *args)
        sizes = (*inputs.shape[:2], each[0].shape[2] * (1 + is_bidirectional))
        layouts = [(sizes, (1, 0, 2) if is_batch_first else (0, 1, 2)), *[(it.shape, (0, 1, 2)) for it in each]]
        is_tracked = torch.is_grad_enabled() and any(it.requires_grad for it in (inputs, *each, *weights))
        return call_for_real(function, layouts, inputs, is_tracked, *args)


for _name in ("lstm", "gru", "rnn_tanh", "rnn_relu"):
    _layers(_name)
