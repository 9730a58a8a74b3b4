"""Lets a checkpoint's recomputation repeat its forward's choices between eager and compiled.

Non-reentrant `checkpoint` pairs recomputed tensors with saved ones by position alone. A plan saves other
tensors than eager does, so a swap between the two passes would give wrong gradients and no error.
"""

from __future__ import annotations

import inspect
import weakref
from collections.abc import Iterator
from typing import Any

from torch.utils.checkpoint import _CheckpointFrame


def choices(pack_hook: Any) -> list[object] | Iterator[object] | None:
    """For the innermost saved-tensor hook: a list to add to in a checkpoint's forward, an iterator over
    that list in its recomputation, and None outside a checkpoint."""
    if not inspect.isfunction(pack_hook):
        return None
    # Each pass has a hook of its own, so that is where its place in the list is kept.
    notes = vars(pack_hook)
    if "_stoker_choices" not in notes:
        notes["_stoker_choices"] = _find(inspect.unwrap(pack_hook))
    found: list[object] | Iterator[object] | None = notes["_stoker_choices"]
    return found


def _find(pack_hook: Any) -> list[object] | Iterator[object] | None:
    if getattr(pack_hook, "__module__", None) != _CheckpointFrame.__module__:
        return None
    for cell in pack_hook.__closure__ or ():
        held = cell.cell_contents
        if isinstance(held, _CheckpointFrame):
            return _made_under(held)
        if isinstance(held, weakref.ref) and isinstance(frame := held(), _CheckpointFrame):
            return iter(_made_under(frame))
    return None


def _made_under(frame: _CheckpointFrame) -> list[object]:
    made: list[object] = vars(frame).setdefault("_stoker_choices", [])
    return made
