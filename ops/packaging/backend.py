"""The build back end: maturin, or a wheel of plain Python for an interpreter on which stoker only runs eagerly."""

from __future__ import annotations

import os
import runpy
from typing import Any

import hatchling.build
import maturin

os.environ["MATURIN_NO_MISSING_BUILD_BACKEND_WARNING"] = "1"

has_extension = runpy.run_path("python/stoker/_interpreter.py")["refusal"]() is None


def __getattr__(hook: str) -> Any:
    return getattr(maturin if has_extension or "sdist" in hook else hatchling.build, hook)
