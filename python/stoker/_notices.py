"""Tells the user once what stoker does differently from what was asked."""

from __future__ import annotations

import functools
import sys
import traceback
import warnings

from stoker._native import StokerWarning


@functools.cache
def notice(text: str) -> None:
    packages = (frame.f_globals.get("__package__") or "" for frame, _ in traceback.walk_stack(sys._getframe()))
    outside = (level for level, package in enumerate(packages, 1) if package.split(".")[0] not in ("stoker", "torch"))
    warnings.warn(text, StokerWarning, stacklevel=next(outside, 1))
