"""Lets a checkpoint's recomputation repeat its forward's choices between eager and compiled.

Non-reentrant `checkpoint` pairs recomputed tensors with saved ones by position alone. A plan saves other
tensors than eager does, so a swap between the two passes would give wrong gradients and no error.
"""

from __future__ import annotations

import inspect
import itertools
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils.checkpoint import _CheckpointFrame

from stoker._autograd import run_backward

Choices = list[object] | Iterator[object] | bool

_own_backwards = itertools.count()


def backwards_so_far() -> int | None:
    """How many the process has begun, or None inside one. Torch numbers them, but tells only one that runs."""
    if torch._C._current_graph_task_id() >= 0:
        return None
    numbers = []
    leaf = torch.empty(0, device="cpu", requires_grad=True)
    result = leaf.clone()
    result.register_hook(lambda _: numbers.append(torch._C._current_graph_task_id()))
    run_backward([result], [leaf.detach()], [leaf], False)
    return numbers[0] - next(_own_backwards)


def choices(pack_hook: Any) -> Choices:
    """For the innermost saved-tensor hook: a list to add to in a checkpoint's forward, and an iterator over
    that list in its recomputation. For any other hook, whether it could be some library's checkpoint."""
    if not inspect.isfunction(pack_hook):
        return True
    # Each pass has a hook of its own, so that is where its place in the list is kept.
    notes = vars(pack_hook)
    if "_stoker_choices" not in notes:
        notes["_stoker_choices"] = _find(inspect.unwrap(pack_hook))
    found: Choices = notes["_stoker_choices"]
    return found


def _find(pack_hook: Any) -> Choices:
    module = getattr(pack_hook, "__module__", None)
    if module != _CheckpointFrame.__module__:
        return module != torch.autograd.graph.__name__
    for cell in pack_hook.__closure__ or ():
        held = cell.cell_contents
        if isinstance(held, _CheckpointFrame):
            return _made_under(held)
        if isinstance(held, weakref.ref) and isinstance(frame := held(), _CheckpointFrame):
            return iter(_made_under(frame))
    return True


def _made_under(frame: _CheckpointFrame) -> list[object]:
    made: list[object] = vars(frame).setdefault("_stoker_choices", [])
    return made
