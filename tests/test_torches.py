"""What differs between releases of torch. `make test-matrix` runs this on each."""

import pytest
import stoker
import torch
from conftest import assert_same, observe
from torch.nn.functional import linear
from torch.utils.checkpoint import checkpoint

PRODUCTS = {
    "batches": (torch.matmul, "b n 4", "b 4 m"),
    "broadcast batches": (torch.matmul, "b 1 n 4", "3 4 m"),
    "batch by matrix": (torch.matmul, "b n 4", "4 m"),
    "batch by vector": (torch.matmul, "b n 4", "4"),
    "matrix by batch": (torch.matmul, "n 4", "b 4 m"),
    "vector by batch": (torch.matmul, "4", "b 4 m"),
    "linear": (linear, "b n 4", "m 4"),
}


@pytest.mark.parametrize("name", PRODUCTS)
def test_one_graph_serves_a_product_of_any_size(name, counted):
    product, *shapes = PRODUCTS[name]
    fast = stoker.compile(lambda a, b: product(a, b), dynamic=True, fullgraph=True, background=False, backend="eager")
    for sizes in {"b": 2, "n": 5, "m": 6}, {"b": 7, "n": 8, "m": 9}:
        operands = [torch.randn([int(sizes.get(dim, dim)) for dim in shape.split()]) for shape in shapes]
        operands = [operand.requires_grad_() for operand in operands]
        assert_same(observe(fast, *operands), observe(product, *operands))
    assert counted().graphs == 1


def test_a_recomputation_inside_a_plans_backward_runs_the_plan():
    def block(x):
        return (x.sin() * x.exp()).tanh() * x

    fast, x = stoker.compile(block, background=False, backend="eager"), torch.rand(6, requires_grad=True)
    assert_same(observe(lambda x: checkpoint(fast, x, use_reentrant=False), x), observe(block, x))


def test_a_generator_is_followed_through_the_dispatcher(counted):
    fast = stoker.compile(lambda source: torch.rand(3, generator=source), fullgraph=True, background=False)
    for seed in 1, 2:
        want = torch.rand(3, generator=torch.Generator().manual_seed(seed))
        assert_same(fast(torch.Generator().manual_seed(seed)), want)
    assert counted().graphs == 1
