"""What a cached plan depends on, beside the extension's own build."""

from __future__ import annotations

import hashlib
import sys
from pathlib import Path

import torch


def fingerprint() -> str:
    """The package's Python files count, because the tracer inlines some of them."""
    files = sorted(Path(__file__).parent.rglob("*.py"))
    package = hashlib.sha256(b"\0".join(file.read_bytes() for file in files)).hexdigest()
    return f"{package} torch {torch.__version__} {torch.version.git_version} python {sys.hexversion:x}"
