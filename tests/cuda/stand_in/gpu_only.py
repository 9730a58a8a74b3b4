"""Operators that the CPU lacks, or whose results have other types on a GPU."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

aten = torch.ops.aten


def widened(*values: Any) -> list[Any]:
    return [value.float() if isinstance(value, Tensor) and value.element_size() < 4 else value for value in values]


def layer_norm(x: Tensor, *rest: Any) -> Any:
    y, mean, scale = aten.native_layer_norm(*widened(x, *rest))
    return y.to(x.dtype), mean, scale


def layer_norm_backward(gradient: Tensor, *rest: Any) -> Any:
    gradients = aten.native_layer_norm_backward(*widened(gradient, *rest))
    return tuple(None if each is None else each.to(gradient.dtype) for each in gradients)


def rms_norm(x: Tensor, shape: list[int], weight: Any, epsilon: float | None) -> Any:
    wide, gain = widened(x, 1 if weight is None else weight)
    squares = wide.square().mean(tuple(range(-len(shape), 0)), keepdim=True)
    scale = (squares + (torch.finfo(wide.dtype).eps if epsilon is None else epsilon)).rsqrt()
    return (wide * scale * gain).to(x.dtype).contiguous(), scale.contiguous()


def rms_norm_backward(gradient: Tensor, x: Tensor, shape: list[int], scale: Tensor, weight: Any, mask: Any) -> Any:
    gradient, wide, gain = widened(gradient, x, 1 if weight is None else weight)
    through_scale = (gradient * gain * wide).mean(tuple(range(-len(shape), 0)), keepdim=True) * scale**3
    gradients = gradient * gain * scale - wide * through_scale, (gradient * wide * scale).sum_to_size(shape)
    return tuple(it.to(x.dtype).contiguous() if wanted else None for it, wanted in zip(gradients, mask, strict=True))


def softmax(x: Tensor, dim: int, to_float: bool) -> Tensor:
    return aten._softmax(x.float() if to_float else x, dim, False)


def softmax_backward(gradient: Tensor, y: Tensor, dim: int, dtype: torch.dtype) -> Tensor:
    return aten._softmax_backward_data(gradient, y, dim, y.dtype).to(dtype)


def batch_norm(x: Tensor, weight: Any, bias: Any, mean: Any, variance: Any, training: bool, *rest: float) -> Any:
    y, *statistics = aten.native_batch_norm(x, weight, bias, mean, variance, training, *rest)
    return y, *widened(*(statistics if training else (mean.clone(), (variance + rest[1]).rsqrt())))


def cudnn_batch_norm_backward(x: Tensor, gradient: Tensor, *rest: Any) -> Any:
    *statistics, epsilon, _reserve = rest
    return aten.native_batch_norm_backward(gradient, x, *statistics, True, epsilon, [True] * 3)


def weights(q: Tensor, k: Tensor, bias: Any, dropout: float, causal: bool, scale: Any, seed: Tensor) -> Any:
    """Attention's probabilities, what dropout multiplies them by, and the scale."""
    scale = q.shape[-1] ** -0.5 if scale is None else scale
    scores = q.float() @ k.float().repeat_interleave(q.shape[1] // k.shape[1], 1).mT * scale + (
        0 if bias is None else bias
    )
    if causal:
        scores = scores.masked_fill(torch.ones(scores.shape[-2:]).triu(1).bool(), -torch.inf)
    drawn = torch.rand(scores.shape, generator=torch.Generator().manual_seed(int(seed.flatten()[0]) % 2**32))
    return scores.softmax(-1), (drawn >= dropout) / (1 - dropout), scale


def by_position(result: Tensor, model: Tensor) -> Tensor:
    """The fused kernels keep a position's heads together."""
    return result.to(model.dtype).transpose(1, 2).contiguous().transpose(1, 2)


def attend(q: Tensor, k: Tensor, v: Tensor, bias: Any, dropout: float, causal: bool, scale: Any) -> Any:
    seed = torch.randint(2**31, ()) if dropout else torch.tensor(0)
    probabilities, kept, _ = weights(q, k, bias, dropout, causal, scale, seed)
    return by_position(probabilities * kept @ v.float().repeat_interleave(q.shape[1] // v.shape[1], 1), q), seed


def attend_backward(gradient: Tensor, q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> Any:
    probabilities, kept, scale = weights(q, k, *rest)
    group, gradient = q.shape[1] // k.shape[1], gradient.float()
    inner = gradient @ v.float().repeat_interleave(group, 1).mT * kept
    scores = probabilities * (inner - (inner * probabilities).sum(-1, keepdim=True)) * scale
    shared = (scores.mT @ q.float(), (probabilities * kept).mT @ gradient)
    each = scores @ k.float().repeat_interleave(group, 1), *(it.unflatten(1, (-1, group)).sum(2) for it in shared)
    return tuple(by_position(it, q) for it in each)


def efficient(q, k, v, bias, with_sums, dropout=0.0, causal=False, *, scale=None):
    y, seed = attend(q, k, v, bias, dropout, causal, scale)
    offset = torch.tensor(0)
    seed.stays_on_host = offset.stays_on_host = not torch.cuda.is_current_stream_capturing()
    return y, torch.zeros(*q.shape[:2], -(-q.shape[2] // 32) * 32 * with_sums), seed, offset


def efficient_backward(
    gradient, q, k, v, bias, _y, _sums, seed, _offset, dropout, _wanted, causal=False, *, scale=None
):
    return *attend_backward(gradient, q, k, v, bias, dropout, causal, scale, seed), None


def flash(q, k, v, dropout=0.0, causal=False, _debug=False, *, scale=None):
    y, seed = attend(q, k, v, None, dropout, causal, scale)
    state, unused = seed.repeat(2).to(torch.uint64), torch.zeros((), dtype=torch.uint64)
    return y, torch.zeros(q.shape[:3]), None, None, q.shape[2], k.shape[2], state, unused, q.new_empty(0)


def flash_backward(gradient, q, k, v, _y, _sums, _a, _b, rows, columns, dropout, causal, state, _unused, *, scale=None):
    assert (rows, columns) == (q.shape[2], k.shape[2])
    return attend_backward(gradient, q, k, v, None, dropout, causal, scale, state)


def cudnn(q, k, v, bias, with_sums, dropout=0.0, causal=False, _debug=False, *, scale=None):
    y, seed = attend(q, k, v, bias, dropout, causal, scale)
    sums = torch.zeros(*q.shape[:3], 1) if with_sums else None
    return y, sums, None, None, q.shape[2], k.shape[2], seed, torch.tensor(0), None


def cudnn_backward(gradient, q, k, v, _y, _sums, seed, _offset, bias, *rest, scale=None):
    *_, dropout, causal = rest
    return attend_backward(gradient, q, k, v, bias, dropout, causal, scale, seed)


GPU_ONLY = {
    "_softmax": softmax,
    "_softmax_backward_data": softmax_backward,
    "native_layer_norm": layer_norm,
    "native_layer_norm_backward": layer_norm_backward,
    "_fused_rms_norm": rms_norm,
    "_fused_rms_norm_backward": rms_norm_backward,
    "native_batch_norm": batch_norm,
    "cudnn_batch_norm": lambda *args: (*batch_norm(*args), torch.empty(0, dtype=torch.uint8)),
    "cudnn_batch_norm_backward": cudnn_batch_norm_backward,
    "_scaled_dot_product_efficient_attention": efficient,
    "_scaled_dot_product_efficient_attention_backward": efficient_backward,
    "_scaled_dot_product_flash_attention": flash,
    "_scaled_dot_product_flash_attention_backward": flash_backward,
    "_scaled_dot_product_cudnn_attention": cudnn,
    "_scaled_dot_product_cudnn_attention_backward": cudnn_backward,
}
