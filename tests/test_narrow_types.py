"""Half types and int8 run on stoker's own products, and are no further from float64 than eager is."""

import pytest
import stoker
import torch
import torch.nn.functional as F
from conftest import check

LAYERS = {
    "decoding": ([(1, 300), (70, 300), (70,)], F.linear),
    "linear": ([(3, 45, 130), (70, 130), (70,)], lambda *operands: F.gelu(F.linear(*operands))),
    "batched": ([(3, 20, 65), (3, 65, 17)], torch.bmm),
    "convolution": ([(2, 16, 9, 11), (24, 16, 3, 3)], lambda x, weight: F.conv2d(x, weight, padding=1)),
    "volume": ([(2, 8, 5, 6, 7), (16, 8, 3, 3, 3)], lambda x, weight: F.conv3d(x, weight, stride=(1, 2, 1))),
    "attention": ([(2, 3, 40, 16)] * 3, lambda *operands: F.scaled_dot_product_attention(*operands, is_causal=True)),
}


def results(function, operands):
    leaves = [operand.detach().requires_grad_() for operand in operands]
    output = function(*leaves)
    tangent = torch.randn(output.shape, generator=torch.Generator().manual_seed(0)).bfloat16().to(output.dtype)
    return [output.detach(), *torch.autograd.grad(output, leaves, tangent)]


def error(got, want):
    return (got.double() - want).norm() / want.norm()


def operators_on_aten(function, *args):
    return [step.name for step in stoker.explain(function)(*args).programs[0].steps if step.kind == "aten"]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("name", LAYERS)
def test_a_half_type_is_as_accurate_as_eagers(name, dtype):
    shapes, function = LAYERS[name]
    operands = [(torch.randn(shape) / 2).to(dtype) for shape in shapes]
    exact = results(function, [operand.double() for operand in operands])
    ours = results(stoker.compile(function, fullgraph=True, background=False), operands)
    for got, eagers, want in zip(ours, results(function, operands), exact, strict=True):
        assert got.dtype == dtype
        # Two roundings of one exact value differ by chance.
        assert error(got, want) <= 1.1 * error(eagers, want)


@pytest.mark.parametrize("rows", [1, 40])
def test_int8_weights_are_never_widened(rows):
    def layer(x, codes, scales):
        return F.linear(x, codes.to(x.dtype) * scales)

    operands = torch.randn(rows, 96), torch.randint(-128, 128, (50, 96), dtype=torch.int8), torch.rand(50, 1) / 100
    check(layer, *operands)
    assert operators_on_aten(layer, *operands) == []
    assert "float32[50, 96]" not in stoker.explain(layer)(*operands).schedules[0]


@pytest.mark.parametrize("rows", [1, 12, 40])
def test_an_integer_product_is_exact(rows):
    left, right = (torch.randint(-128, 128, shape, dtype=torch.int8) for shape in ((rows, 131), (37, 131)))
    left[0], right[0] = -128, -128
    product = check(lambda left, right: torch._int_mm(left, right.T), left, right)
    assert torch.equal(product, (left.long() @ right.long().T).int())
