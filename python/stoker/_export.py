"""`export`: one call as a standalone `torch.fx.GraphModule`."""

from __future__ import annotations

import copy
import dataclasses
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import fx
from torch.utils import _pytree as pytree

from stoker import _native
from stoker._api import bound_native
from stoker._options import Options

NEEDS_REAL_CALLS = (
    "it needs real calls beside its graph, as torch.cond, NumPy, random and hooks do. So do an autograd.Function "
    "and a custom operator, unless they are exported under torch.no_grad()"
)


@dataclasses.dataclass
class _Run:
    module: fx.GraphModule
    inputs: tuple[Any, ...]
    outputs: tuple[Any, ...]
    histories: list[Any]


def _refuse(reason: object) -> _native.Unsupported:
    return _native.Unsupported(f"stoker.export cannot make one graph of this call: {reason}")


def export_call(target: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> fx.GraphModule:
    leaves, in_spec = pytree.tree_flatten((args, kwargs))
    tensors = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
    if len(set(map(id, tensors))) < len(tensors):
        raise ValueError("stoker.export is given one tensor twice, so it cannot tell the two apart; clone one of them")
    # The call may change them in place.
    facts = [(list(leaf.shape), leaf.dtype) if isinstance(leaf, torch.Tensor) else None for leaf in leaves]
    result, found, run = _observe(target, args, kwargs)
    results, out_spec = pytree.tree_flatten(result)

    graph = _Assembly(_names(target), found)
    graph.take(leaves, facts)
    if run is not None:
        graph.inline(run)
    graph.graph.output([graph.result(leaf, run) for leaf in results])
    names = [f"arg_{position}" for position in range(len(args))] + list(kwargs)
    graph.graph.set_codegen(fx.graph._PyTreeCodeGen(fx.graph._PyTreeInfo(names, in_spec, out_spec)))
    module = fx.GraphModule(graph.attributes, graph.graph)
    vars(module).update(in_spec=in_spec, out_spec=out_spec)
    return module


def _observe(target: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, list[Any], _Run | None]:
    """Makes the call. Returns its result, the objects that it took from the program, and the run of its graph."""
    runs = []

    def backend(module: fx.GraphModule, _arguments: object) -> Callable[..., Any]:
        def run(*inputs: Any) -> Any:
            outputs = module(*inputs)
            runs.append(_Run(module, inputs, outputs, [getattr(output, "grad_fn", None) for output in outputs]))
            return outputs

        return run

    compiled, args = bound_native(target, args)
    options = Options(dynamic=False, kernels=False, on_miss="compile", backend=backend)
    report = _native.explain(
        _native.Compiled(target if compiled is None else compiled.__wrapped__, options), args, kwargs
    )
    if reasons := report["breaks"] + report["eager_reasons"]:
        raise _refuse(reasons[0])
    was_attached_to = any(run.histories != [getattr(out, "grad_fn", None) for out in run.outputs] for run in runs)
    if len(report["graphs"]) > 1 or len(runs) > 1 or was_attached_to:
        raise _refuse(NEEDS_REAL_CALLS)
    return report["result"], report["found"], runs[0] if runs else None


def _names(target: Any) -> dict[int, str]:
    owner = getattr(target, "__self__", target)
    named = [*owner.named_parameters(), *owner.named_buffers()] if isinstance(owner, torch.nn.Module) else []
    return {id(tensor): name for name, tensor in named}


class _Assembly:
    """The exported graph. It knows each object of the observed call by its identity."""

    def __init__(self, names: dict[int, str], found: list[Any]) -> None:
        self.names, self.existing = names, set(map(id, found))
        self.graph = fx.Graph()
        self.attributes: dict[str, Any] = {}
        self.nodes: dict[int, Any] = {}

    def take(self, leaves: list[Any], facts: list[Any]) -> None:
        """The graph is right only for these sizes and these plain values, so it checks them."""
        inputs = [self.graph.placeholder(f"leaf_{position}") for position in range(len(leaves))]
        for leaf, fact, node in zip(leaves, facts, inputs, strict=True):
            if fact is not None:
                self.nodes[id(leaf)] = node
                self.graph.call_function(torch.ops.aten._assert_tensor_metadata.default, (node, fact[0], None, fact[1]))
            elif _is_plain(leaf):
                is_same = self.graph.call_function(operator.is_ if leaf is None else operator.eq, (node, leaf))
                self.graph.call_function(torch._assert, (is_same, f"the graph was exported for the argument {leaf!r}"))
            else:
                raise TypeError(
                    f"stoker.export takes tensors and plain values in pytrees, not a {type(leaf).__name__}; "
                    "register its class with torch.utils._pytree, or close over it"
                )

    def node(self, value: Any) -> Any:
        if isinstance(value, int | float):
            return value
        if id(value) not in self.nodes:
            if id(value) not in self.existing:
                raise _refuse(NEEDS_REAL_CALLS)
            self.nodes[id(value)] = self.attribute(self.names.get(id(value), f"_held_{len(self.attributes)}"), value)
        return self.nodes[id(value)]

    def attribute(self, name: str, value: Any) -> fx.Node:
        self.attributes[name] = value
        return self.graph.get_attr(name)

    def inline(self, run: _Run) -> None:
        inner = run.module.graph
        known = dict(zip(inner.find_nodes(op="placeholder"), map(self.node, run.inputs), strict=True))
        for node in inner.find_nodes(op="get_attr"):
            known[node] = self.attribute(f"_{node.target}", copy.copy(getattr(run.module, node.target)))
        outputs: Any = self.graph.graph_copy(inner, known)
        self.nodes |= {id(value): node for value, node in zip(run.outputs, outputs, strict=True)}

    def result(self, leaf: Any, run: _Run | None) -> Any:
        if isinstance(leaf, torch.Tensor):
            return self.node(leaf)
        if not _is_plain(leaf):
            raise _refuse(f"it returns a {type(leaf).__name__}, which is neither a tensor nor a registered pytree")
        if isinstance(leaf, int | float) and run and not all(isinstance(out, torch.Tensor) for out in run.outputs):
            raise _refuse("it returns a number that may depend on a tensor's data; return a tensor instead")
        return leaf


def _is_plain(value: object) -> bool:
    return value is None or type(value) in (bool, int, float, complex, str, torch.dtype, torch.device)
