"""torch's higher-order operators, which eager runs through its own compiler."""

from __future__ import annotations

from typing import Any

from stoker._models.base import primitive, refuse, repeat
from stoker._models.flex import flex_on_cpu


@primitive
def branch(predicate: Any, first: Any, second: Any, operands: Any) -> Any:
    """The list of tensors that one of two functions returns, chosen while the plan runs."""


@primitive
def known(number: Any) -> Any:
    """The number under a guard, or None if it comes from a tensor's data."""


def higher_order(torch: Any, operator: Any, *args: Any, **keywords: Any) -> Any:
    if operator._name not in OPERATORS or torch._C._are_functorch_transforms_active():
        refuse(f"the higher-order operator {operator._name}, or its use inside a torch.func transform")
    keywords.pop("mutated_arg_indices", None)
    return OPERATORS[operator._name](torch, *args, **keywords)


def pack(torch: Any, mould: dict[str, Any], leaves: list[Any]) -> list[Any]:
    """Turns values into new tensors. The first that meet an empty `mould` decide the layout of all later ones."""
    if any(type(leaf) not in (int, bool, torch.Tensor, torch.nn.Parameter, type(None)) for leaf in leaves):
        refuse("a branch or a loop gives something other than plain tensors and ints")
    kinds = [leaf if leaf is None else isinstance(leaf, torch.Tensor) for leaf in leaves]
    present = [leaf for leaf in leaves if leaf is not None]
    tensors = [leaf if isinstance(leaf, torch.Tensor) else torch.tensor(leaf, device="cpu") for leaf in present]
    if not mould:
        tensors = [tensor.clone() for tensor in tensors]
        mould["kinds"] = kinds
        mould["layouts"] = [(tensor.shape, tensor.stride(), tensor.dtype, tensor.device) for tensor in tensors]
        return tensors
    if kinds != mould["kinds"]:
        refuse("the branches or turns give different kinds of value")
    return [conformed(torch, tensor, *layout) for tensor, layout in zip(tensors, mould["layouts"], strict=True)]


def unpack(mould: dict[str, Any], tensors: list[Any]) -> list[Any]:
    rest = iter(tensors)
    return [kind if kind is None else next(rest) if kind else next(rest).item() for kind in mould["kinds"]]


def conformed(torch: Any, tensor: Any, shape: Any, strides: Any, dtype: Any, device: Any) -> Any:
    if (tensor.shape, tensor.dtype, tensor.device) != (shape, dtype, device):
        refuse("the branches or turns give tensors of different sizes or dtypes")
    return torch.empty_strided(shape, strides, dtype=dtype, device=device).copy_(tensor)


def as_condition(torch: Any, value: Any) -> Any:
    if isinstance(value, torch.Tensor) and value.numel() != 1:
        refuse("a condition does not have exactly one element")
    return value


def cond(torch: Any, predicate: Any, if_true: Any, if_false: Any, operands: Any) -> Any:
    if not isinstance(predicate, torch.Tensor) and known(predicate) is not None:
        return if_true(*operands) if predicate else if_false(*operands)
    pytree, structures = torch.utils._pytree, []
    mould: dict[str, Any] = {}

    def run(function: Any) -> list[Any]:
        leaves, structure = pytree.tree_flatten(function(*operands))
        structures.append(structure)
        return pack(torch, mould, leaves)

    chosen = branch(as_condition(torch, predicate), lambda: run(if_true), lambda: run(if_false), operands)
    if structures[0] != structures[1]:
        refuse("the branches give different structures")
    return pytree.tree_unflatten(unpack(mould, chosen), structures[0])


def while_loop(torch: Any, test: Any, body: Any, start: Any, others: Any) -> Any:
    pytree, structures = torch.utils._pytree, []
    mould: dict[str, Any] = {}

    def turn(carried: list[Any]) -> list[Any]:
        leaves, structure = pytree.tree_flatten(body(*unpack(mould, carried), *others))
        structures.append(structure)
        return pack(torch, mould, leaves)

    def goes_on(carried: list[Any]) -> Any:
        return as_condition(torch, test(*unpack(mould, carried), *others))

    last = repeat(goes_on, turn, pack(torch, mould, list(start)))
    return pytree.tree_unflatten(unpack(mould, last), structures[0])


def rows_of(tensors: Any) -> list[Any]:
    if tensors[0].shape[0] == 0:
        refuse("a scan or a map has no rows")
    return list(zip(*[tensor.unbind(0) for tensor in tensors], strict=True))


def stacked(torch: Any, results: list[Any]) -> Any:
    return torch.utils._pytree.tree_map(lambda *rows: None if rows[0] is None else torch.stack(rows), *results)


def scan(torch: Any, combine: Any, start: Any, tensors: Any, others: Any) -> Any:
    carried, results = start, []
    for row in rows_of(tensors):
        carried, result = combine(*torch.utils._pytree.tree_leaves(carried), *row, *others)
        results.append(result)
    return carried, stacked(torch, results)


def map_rows(torch: Any, function: Any, tensors: Any, others: Any) -> Any:
    return stacked(torch, [function(*row, *others) for row in rows_of(tensors)])


def associative_scan(torch: Any, combine: Any, tensors: Any, others: Any) -> Any:
    """After the turn for `reach`, each row has combined that many rows before it. The function is pointwise."""
    pytree, reach = torch.utils._pytree, 1
    _, structure = pytree.tree_flatten(combine(*tensors, *tensors, *others))
    while reach < tensors[0].shape[0]:
        earlier, later = [tensor[:-reach] for tensor in tensors], [tensor[reach:] for tensor in tensors]
        combined = pytree.tree_leaves(combine(*earlier, *later, *others))
        tensors = [torch.cat([tensor[:reach], rest]) for tensor, rest in zip(tensors, combined, strict=True)]
        reach *= 2
    return pytree.tree_unflatten([tensor.clone() for tensor in tensors], structure)


def unchanged_call(_torch: Any, _mode: Any, function: Any, _types: Any, args: Any = (), keywords: Any = None) -> Any:
    """The mode under which flex_attention's masks are made only respells indexing for torch's own compiler."""
    return function(*args, **(keywords or {}))


OPERATORS: dict[str, Any] = {
    "cond": cond,
    "flex_attention": flex_on_cpu,
    "while_loop": while_loop,
    "scan": scan,
    "map_impl": map_rows,
    "associative_scan": associative_scan,
}
