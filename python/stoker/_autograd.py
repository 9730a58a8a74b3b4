"""The autograd nodes of a plan. PyTorch lets only a Python class be one; the work is done in Rust."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor


class Stoker(torch.autograd.Function):
    """Gives results that are already computed their place in the autograd graph."""

    @staticmethod
    def forward(ctx: Any, call: tuple[Any, tuple[Tensor, ...], tuple[Tensor, ...]], *_inputs: Tensor) -> Any:
        ctx.node, saved, results = call
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*saved)
        return results

    @staticmethod
    def backward(ctx: Any, *tangents: Tensor | None) -> Any:
        return ctx.node.backward(ctx, tangents)


# `Function.apply` only prepares for functorch, under which no plan runs.
attach = super(torch.autograd.Function, Stoker).apply


def hollow_out(result: Any, count: int) -> None:
    """Of the last tensors that a result's node has saved, keeps only the history. Writes to them then go unchecked."""
    for saved in result.grad_fn._raw_saved_tensors[-count:]:
        # It refuses a tensor that has hooks, and so no checks.
        with contextlib.suppress(RuntimeError):
            saved.register_hooks(lambda tensor: tensor.new_empty(()).expand(tensor.shape), lambda packed: packed)


def raise_freed() -> None:
    """Has torch raise its own error for a second backward, which programs may know by its words."""
    with torch.enable_grad():
        leaf = torch.empty(0, requires_grad=True)
        result = leaf.exp()
        run_backward([result], [leaf.detach()], [leaf], False)
    result.grad_fn._saved_result  # type: ignore[union-attr]  # noqa: B018


def raise_modified(tensor: Tensor, saved_version: int) -> None:
    """Likewise for a tensor that has been written since it was saved."""
    set_version, version = torch._C._autograd._unsafe_set_version_counter, tensor._version
    set_version((tensor,), (saved_version,))
    try:
        with torch.enable_grad():
            (holder,) = attach((None, (tensor,), (torch.empty(0),)), torch.empty(0, requires_grad=True))
    finally:
        set_version((tensor,), (version,))
    holder.grad_fn.saved_tensors  # noqa: B018
    raise RuntimeError("a tensor needed for gradient computation has been modified by an inplace operation")


def standing_for(contents: Tensor, original: Tensor) -> Tensor:
    """`contents` on the version counter of `original`, so that a node which saves it notices a write to that."""
    alias = original.detach()
    alias.data = contents
    return alias


def becoming(contents: Tensor, result: Tensor) -> Tensor:
    """The same for what is about to be written in place. The counter is set back by that one write."""
    target = standing_for(contents, result)
    torch._C._autograd._unsafe_set_version_counter((target,), ((result._version - 1) % 2**32,))
    return target


class Rerun:
    """What unfolded nodes under checkpoints have saved. As in eager, each later backward computes it again."""

    def __init__(self, node: Any, sources: list[Tensor], watched: list[list[Tensor | None]]) -> None:
        self.node, self.sources = node, [source.detach() for source in sources]
        self.watched = [[None if tensor is None else tensor.detach() for tensor in own] for own in watched]
        self.saved: list[Tensor] = []
        # The backward that `saved` serves. None until the one that made the nodes has ended.
        self.backward: int | None = None

    def add(self, tensor: Tensor) -> int:
        self.saved.append(tensor.detach())
        return len(self.saved) - 1

    def expire(self) -> None:
        self.saved, self.backward = [], -1

    def get(self, position: int) -> Tensor:
        running = torch._C._current_graph_task_id()
        if self.backward is not None and (self.backward != running or not self.saved):
            self.saved, self.backward = [], running
            self.node.unfold_again(self, self.sources, self.watched)
        return self.saved[position]


class Saving:
    """The saved-tensor hooks of one unfolded node."""

    def __init__(self, rerun: Rerun | None) -> None:
        self.rerun = rerun
        self.prehooks: list[Callable[[object], None]] = []

    def start(self) -> None:
        torch._C._autograd._push_saved_tensors_default_hooks(self.rerun.add if self.rerun else Tensor.detach, self._get)

    def stop(self) -> None:
        torch._C._autograd._pop_saved_tensors_default_hooks()

    def register_prehook(self, hook: Callable[[object], None]) -> None:
        """It is called when the node asks for what it saved, unless the node of a write through a view runs it."""
        self.prehooks.append(hook)

    def _get(self, packed: Any) -> Any:
        if self.prehooks and type(torch._C._current_autograd_node()).__name__ != "CopySlices":
            for hook in self.prehooks:
                hook(packed)
        return self.rerun.get(packed) if self.rerun else packed


class Detour:
    """Sends what a second derivative gives to an unfolded node's results on to the real ones, which the caller has."""

    def __init__(self, results: list[Tensor | None], view: Tensor | None) -> None:
        """With `view`, the node is that of a write through it, and it takes the place of the result."""
        self.results = results if view is None else [view]
        self.is_for_view = view is not None
        # The unfolded view that was written. What the node has saved leads to that one's node only while it lives.
        self.written: Any = None
        self.taken: list[Tensor | None] = []

    def around(self, operand: Tensor) -> Any:
        """An operand for the unfolded node, through which that leads to the real results too."""
        return _Fork.apply(self.taken, operand, *self.results)

    def open(self, unfolded: Sequence[Tensor]) -> None:
        if self.is_for_view:
            unfolded = [self.written]
        numbers, taken = [result.output_nr for result in unfolded], self.taken
        is_real = [result is not None for result in self.results]
        # An `autograd.Function` runs even if nothing arrives. Its real node will, so the unfolded one must not.
        is_passed_by = getattr(unfolded[0].grad_fn, "_stoker_is_passed_by", [False])

        def take(gradients: tuple[Tensor | None, ...]) -> tuple[Tensor | None, ...]:
            taken[:] = [gradients[number] if real else None for number, real in zip(numbers, is_real, strict=True)]
            moved = {number for number, real in zip(numbers, is_real, strict=True) if real}
            left = tuple(None if number in moved else gradient for number, gradient in enumerate(gradients))
            is_passed_by[0] = all(gradient is None for gradient in left)
            return left

        unfolded[0].grad_fn.register_prehook(take)  # type: ignore[union-attr]
        _stop_checking_versions(unfolded[0].grad_fn)


def _stop_checking_versions(node: Any) -> None:
    """An unfolded node also runs when only its results' gradients are wanted. The real one checks where eager would."""
    for name in dir(node):
        found = getattr(node, name) if name.startswith("_raw_saved_") else ()
        for saved in found if isinstance(found, tuple) else (found,):
            # It refuses an absent tensor, and one that has hooks and so no checks.
            with contextlib.suppress(RuntimeError):
                saved.register_hooks(Tensor.detach, lambda packed: packed)


class _Fork(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, taken: list[Tensor | None], operand: Tensor, *results: Tensor | None) -> Tensor:
        ctx.taken, ctx.count = taken, len(results)
        ctx.set_materialize_grads(False)
        return operand.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> Any:
        taken = ctx.taken[:] or [None] * ctx.count
        ctx.taken.clear()
        return None, gradient, *taken


class _Nothing(torch.autograd.Function):
    """Starts a backward in which no gradient arrives."""

    @staticmethod
    def forward(ctx: Any, *roots: Tensor) -> Tensor:
        ctx.count = len(roots)
        return torch.empty(0)

    @staticmethod
    def backward(ctx: Any, _seed: Tensor) -> Any:
        return (None,) * ctx.count


def run_backward(roots: Sequence[Tensor], seeds: Sequence[Tensor], ends: Sequence[Tensor], create_graph: bool) -> Any:
    """`torch.autograd.grad` would import sympy."""
    engine: Any = torch.autograd.Variable._execution_engine
    return engine.run_backward(tuple(roots), tuple(seeds), create_graph, create_graph, tuple(ends), True, False)


def differentiate(
    roots: list[Tensor],
    seeds: list[Tensor | None],
    stops: list[Tensor | None],
    create_graph: bool,
    detour: Detour | None,
) -> list[Tensor | None]:
    """The backward of unfolded nodes. An absent seed does not arrive, and an absent stop is not wanted."""
    starts = [(root, seed) for root, seed in zip(roots, seeds, strict=True) if seed is not None]
    if not starts:
        with torch.enable_grad():
            starts = [(_Nothing.apply(*roots), torch.empty(0))]
    wanted = [stop for stop in stops if stop is not None]
    found = iter(run_backward([root for root, _ in starts], [seed for _, seed in starts], wanted, create_graph))
    if detour is not None:
        detour.open(roots)
    return [None if stop is None else next(found) for stop in stops]
