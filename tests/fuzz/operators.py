"""Tensor programs over a wide choice of operators, dtypes and modes, each at odd layouts and changing sizes."""

from __future__ import annotations

import random

import tensor_programs

from fuzz import tensors
from fuzz.case import Case


def each(template: str, choices: str) -> list[str]:
    return [template.replace("?", choice) for choice in choices.split()]


# The letters are those of `tensor_programs`.
POINTWISE = [
    *each("{a}.?()", "abs neg sign sgn sin cos erf expm1 square logical_not bitwise_not isnan isfinite nan_to_num"),
    *each("({a} * 1.013).?()", "floor ceil round trunc frac atan asinh sinc signbit deg2rad"),
    *each("({a}.abs() + 1).?()", "sqrt log1p log2 reciprocal lgamma"),
    *each("F.?({a} + 0.013)", "elu selu celu mish softplus softsign logsigmoid leaky_relu relu6 hardtanh hardswish"),
    *each("F.?({a} + 0.013)", "hardsigmoid hardshrink softshrink tanhshrink"),
    *each("torch.?({a}, {b})", "minimum fmax logical_and logical_xor bitwise_and bitwise_or eq le logaddexp"),
    *each("torch.?({a}, {b}.abs() + 1)", "remainder fmod floor_divide xlogy atan2 hypot true_divide copysign"),
    *each("{a} ? {n}", "// % ** / & | ^ << >> == >="),
    *each("{a} ? -{n}", "// % *"),
    *each("{k} ? {a}", "- + <"),
    *each("{a}.div({b}.abs() + 2, rounding_mode=?)", "'floor' 'trunc'"),
    *each("{a}.?({b}, {c} * {c} + 1, value={k})", "addcmul addcdiv"),
    *each("{a}.?({b}, alpha={k})", "add sub"),
    *each("{a}.lerp({b}, ?)", "0.3 0.8 {c}.sigmoid()"),
    *each("({a}.abs() + 1) ** ?", "0.5 -0.5 -1 -2 1.7 {b}.tanh()"),
    *each("{a}.clamp(?)", "min={b} max={b} {k},{n} -0.513,0.513"),
    *each("torch.where({a} > 0.013, ?)", "{b},{k} 0.5,{b} {n},0.5"),
    *each("F.?({a}, {b}, reduction='none')", "mse_loss huber_loss smooth_l1_loss soft_margin_loss"),
    "F.gelu({a}, approximate='tanh')",
    "F.threshold({a}, 0.013, {k})",
    "F.glu({a}, {d})",
    "1.5 ** {a}.tanh()",
]
CASTS = [
    *each("{a}.?()", "half bfloat16 float double bool"),
    *each("({a} * 1.013).clamp(-99, 99).?()", "int short char long"),
    *each("{a}.?({b})", "to type_as"),
    *each("{a}.sum({d}, dtype=torch.?)", "float64 int32"),
    "{a}.softmax({d}, dtype=torch.float64)",
    "{a} * torch.tensor(0.5, dtype=torch.float64)",
    *each("mixed(lambda: ?)", "{a}@{b}.mT ({a}@{b}.mT).softmax(-1) F.mse_loss({a},{b}) torch.cat([{a},{b}])"),
]
NUMBERS = [
    *each("{a} * ?", "{a}.shape[{d}]**-0.5 ({a}.numel()%3) min({a}.shape[{d}],3) (-{a}.shape[{d}]//2)"),
    *each("{a} + ?", "({b}>0.013).sum().item()%3 ({b}>0.013).any().item() len({b})/{n}"),
    *each("{a}[..., ?]", ":{a}.shape[-1]//2 -{b}.shape[0]: {b}.shape[0]%3::2 :{b}.numel() {a}.shape[-1]//2"),
    *each("torch.?_like({a})", "zeros ones rand randn"),
    *each("{a}.new_?({b}.shape)", "zeros ones"),
    *each("torch.arange(?)", "{k},{a}.shape[{d}],{n} {a}.shape[{d}],0,-{n} 0,{a}.shape[{d}],0.75"),
    "torch.full_like({a}, {b}.shape[0])",
    "torch.eye({a}.shape[{d}], {a}.shape[{e}])",
    "torch.linspace(0, 1, {a}.shape[-1]) * {a}",
    "torch.bernoulli({a}.sigmoid())",
]
REDUCTIONS = [
    *each("{a}.?({d})", "argmax argmin amin all count_nonzero nansum std norm argsort"),
    *each("{a}.?()", "argmax max min sum any var norm"),
    *each("{a}.?({d})[{k}]", "max min sort cummax median"),
    *each("torch.?({a}, {d}, correction={n} - 1, keepdim=True)[{k}]", "var_mean std_mean"),
    *each("{a}.tanh().?({d})", "prod cumprod logcumsumexp"),
    *each("torch.linalg.vector_norm({a}, ?, ({d}, {e}))", "1 2 3 torch.inf"),
    *each("{a}.?(({d}, {e}))", "sum amax logsumexp"),
    "{a}.topk({n}, {d})[{k}]",
    "{a}.aminmax(dim={d})[{k}]",
    "F.cosine_similarity({a}, {b}, {d})",
    "{a}.diff(dim={d})",
]
POSITIONS = "torch.arange({n}) * 2 % {a}.shape[{d}]"
CHOSEN = "({a} > 0.013).long()"
INDEXING = [
    *each("{a}[?]", "{b}>0.013 ...,[0,-1] [0,-1],...,[0,0] None,...,None :,[[0],[-1]] [0],:,[-1] ...,True"),
    f"{{a}}.scatter_add({{d}}, {CHOSEN}, {{b}})",
    *each(f"{{a}}.scatter_reduce({{d}}, {CHOSEN}, {{b}}, ?)", "'amax' 'mean'"),
    f"{{a}}.scatter({{d}}, {CHOSEN}, {{n}})",
    f"{{a}}.index_fill({{d}}, {POSITIONS}, {{k}})",
    f"{{a}}.index_add({{d}}, {POSITIONS}, {{b}}.narrow({{d}}, 0, {{n}}))",
    f"{{a}}.take_along_dim({CHOSEN}, {{d}})",
    f"F.one_hot({CHOSEN}, 3)",
    f"F.embedding({CHOSEN}, {{b}}.flatten(1))",
    "({a} > 0.013).nonzero()",
    "{a}.masked_select({b} > 0.013)",
    "{a}.masked_scatter({a} > 0.013, {b})",
    "{a}.slice_scatter({b}.narrow({d}, 0, 1), {d}, 0, 1)",
    "torch.bucketize({a}.contiguous(), torch.tensor([-0.513, 0.013, 0.513]))",
]
SHAPES = [
    *each("{a}.?({d}, {e})", "movedim swapaxes"),
    *each("{a}.?({n}, {d})[{k}]", "split chunk tensor_split"),
    *each("{a}.?()", "squeeze ravel detach diag_embed triu"),
    *each("{a}.?({b})", "expand_as view_as"),
    *each("F.pad({a}, ?)", "({k},{n}) (1,{k},{k},0) (1,1),'reflect' (0,{n}),'replicate'"),
    *each("F.?({a}, 2)", "pixel_shuffle pixel_unshuffle max_pool1d avg_pool1d adaptive_avg_pool1d"),
    *each("torch.?([{a}, {b}])", "hstack vstack dstack"),
    "{a}.unbind({d})[{k}]",
    "{a}.unfold({d}, {n}, 2)",
    "{a}.diagonal({k}, {d}, {e})",
    "{a}.squeeze({d})",
    "{a}.roll(({k}, {n}), ({d}, {e}))",
    "{a}.repeat({n}, *[2] * {a}.dim())",
    "{a}.rot90({k}, ({d}, {e}))",
    "{a}.contiguous(memory_format=torch.channels_last)",
    "F.interpolate({a}, scale_factor={n} * 0.7)",
    "torch.view_as_real(torch.complex({a}, {b}) * (1 + 2j))",
]
WRITES = [
    *each("{a}.?()", "relu_ neg_ sigmoid_ abs_ zero_ tril_ normal_"),
    *each("{a}.?({b})", "sub_ mul_ clamp_min_ logical_or_ gt_"),
    *each("{a}.?.add_({k})", "diagonal(0,{d},{e}) flatten() unsqueeze({d}) detach() data chunk(2,{d})[-1]"),
    *each("assigned({a}, ?)", "{b}>0.013,{n} [0,-1],{b}[0] (...,0),{b}[...,-1] (...,slice({k},None)),0.5"),
    *each("{a}.?", "unsqueeze_({d}) transpose_({d},{e}) squeeze_()"),
    f"{{a}}.scatter_add_({{d}}, {CHOSEN}, {{b}} + 0)",
    "{a}.masked_fill_({b} > 0.013, {k})",
    "{a}.addcmul_({b}, {c}, value=0.5)",
    "{a}.lerp_({b}, 0.25)",
    "torch.add({b}, {c}, out={a})",
]
FAMILIES = [POINTWISE, POINTWISE, CASTS, NUMBERS, REDUCTIONS, INDEXING, SHAPES, WRITES]
FAMILIES += [tensor_programs.ELEMENTWISE, tensor_programs.VIEWS]


def generate(chance: random.Random) -> Case | None:
    return tensors.generate(chance, FAMILIES)
