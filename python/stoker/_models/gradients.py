"""Autograd's entry points, forward mode, and copies of tensors."""

from __future__ import annotations

from typing import Any

from stoker._models.base import primitive, refuse


@primitive
def leaves_of(outputs: Any, inputs: Any) -> Any:
    """The leaves that a backward reaches. Breaks the graph if it cannot be recorded for `inputs`, or for all leaves."""


@primitive
def differentiate(outputs: Any, seeds: Any, retain: Any, create: Any, inputs: Any, allow_unused: Any) -> Any:
    """The gradients of the inputs."""


@primitive
def in_forward_mode(grad_mode: bool, function: Any, args: Any) -> Any:
    """Calls the function of a `jvp` that was entered in this grad mode."""


@primitive
def memory_of(tensor: Any) -> Any:
    """A number that is equal for tensors that may share memory."""


def seeds_for(torch: Any, outputs: Any, given: Any, is_grads_batched: bool) -> Any:
    """Eager's version imports sympy. Whatever it would reject is left to it."""
    seeds = []
    for output, seed in zip(outputs, given, strict=False):
        if is_grads_batched or not isinstance(output, torch.Tensor):
            refuse("a backward starts from batched gradients, or from an edge")
        if seed is None and output.requires_grad and output.numel() == 1 and output.is_floating_point():
            seed = torch.ones_like(output)
        if not isinstance(seed, torch.Tensor) or (seed.shape, seed.is_complex()) != (output.shape, output.is_complex()):
            refuse("a backward is not given a gradient that fits its output")
        seeds.append(seed)
    return tuple(seeds)


def run_backward(
    torch: Any,
    outputs: Any,
    seeds: Any,
    retain: bool,
    create: bool,
    inputs: Any,
    allow_unreachable: bool,
    *,
    accumulate_grad: bool,
    **switches: bool,
) -> Any:
    if any(switches.values()):
        refuse("a backward is given an unusual option")
    leaves = leaves_of(outputs, inputs)
    if not accumulate_grad:
        return differentiate(outputs, seeds, retain, create, inputs, allow_unreachable)
    leaves = tuple({id(leaf): leaf for leaf in inputs or leaves}.values())
    if create or not leaves or not all(leaf.is_leaf for leaf in leaves):
        refuse("backward() builds a graph, or fills the grad of a tensor that is no leaf")
    gradients = differentiate(outputs, seeds, retain, create, leaves, True)
    with torch.no_grad():
        for leaf, gradient in zip(leaves, gradients, strict=True):
            if gradient is not None and leaf.grad is None:
                leaf.grad = torch.empty_like(leaf).copy_(gradient)
            elif gradient is not None:
                leaf.grad.add_(gradient)
    return None


def transform_gradients(
    torch: Any,
    outputs: Any,
    inputs: Any,
    grad_outputs: Any = None,
    retain_graph: bool = False,
    create_graph: bool = True,
) -> Any:
    """The backward of a `torch.func` transform, in which an absent gradient is zero. Eager's asks its own compiler."""
    seeds = [torch.ones_like(output) for output in outputs] if grad_outputs is None else grad_outputs
    live = [(output, seed) for output, seed in zip(outputs, seeds, strict=True) if output.requires_grad]
    found = [None] * len(inputs)
    if live:
        outputs, seeds = zip(*live, strict=True)
        found = torch.autograd.grad(outputs, inputs, seeds, retain_graph, create_graph, allow_unused=True)
    return tuple(torch.zeros_like(inputs[at]) if gradient is None else gradient for at, gradient in enumerate(found))


def push_forward(
    torch: Any, function: Any, primals: Any, tangents: Any, argnums: Any, *, strict: bool = False, has_aux: bool
) -> Any:
    """`jvp`, as the transpose of a `vjp`. Real forward mode has one level for the whole process, which eager may need
    while this is traced."""
    pytree, transforms = torch.utils._pytree, torch._functorch.eager_transforms
    if strict or not isinstance(primals, tuple):
        refuse("jvp is strict, or its primals are no tuple")
    points, structure = pytree.tree_flatten(primals if argnums is None else transforms._slice_argnums(primals, argnums))
    directions, other_structure = pytree.tree_flatten(tangents)
    if structure != other_structure or not are_inexact(torch, points) or not are_inexact(torch, directions):
        refuse("the tangents of jvp do not fit its primals")
    structures, grad_mode = [], torch.is_grad_enabled()

    def flat(*leaves: Any) -> Any:
        args = pytree.tree_unflatten(leaves, structure)
        args = args if argnums is None else transforms._replace_args(primals, args, argnums)
        result = in_forward_mode(grad_mode, function, args)
        if has_aux and not (isinstance(result, tuple) and len(result) == 2):
            refuse("the function of jvp gives no pair")
        outputs, output_structure = pytree.tree_flatten(result[0] if has_aux else result)
        if not are_inexact(torch, outputs):
            refuse("the function of jvp gives something that has no derivative")
        structures.append(output_structure)
        return tuple(outputs), result[1] if has_aux else ()

    outputs, pull, aux = torch.func.vjp(flat, *points, has_aux=True)
    _, push = torch.func.vjp(lambda *seeds: pull(seeds, create_graph=True), *map(torch.zeros_like, outputs))
    both = [pytree.tree_unflatten(leaves, structures[0]) for leaves in (outputs, push(tuple(directions)))]
    return (*both, aux) if has_aux else tuple(both)


def are_inexact(torch: Any, values: list[Any]) -> bool:
    tensors = [value for value in values if isinstance(value, torch.Tensor)]
    return 0 < len(values) == sum(tensor.is_floating_point() or tensor.is_complex() for tensor in tensors)


def copied_deeply(torch: Any, tensor: Any, memo: dict[Any, Any]) -> Any:
    """`Tensor.__deepcopy__`. Eager copies whole storages, so tensors that share one are left to it."""
    memory = ("memory", memory_of(tensor))
    if type(tensor) is not torch.Tensor or vars(tensor) or not tensor.is_leaf or memory in memo:
        refuse("a copy of a tensor that has a class, attributes or a history, or shares memory with another")
    memo[memory] = True
    made = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=tensor.device)
    made = made.copy_(tensor.detach()).requires_grad_(tensor.requires_grad)
    if tensor.grad is not None:
        made.grad = copied_deeply(torch, tensor.grad, memo)
    return made


def reduced(torch: Any, tensor: Any, _protocol: int) -> Any:
    """`Tensor.__reduce_ex__`, which in traced code only `copy.copy` calls."""
    if type(tensor) is not torch.Tensor or vars(tensor):
        refuse("a copy of a tensor that has a class or attributes")
    return lambda: tensor.data.requires_grad_(tensor.requires_grad), ()
