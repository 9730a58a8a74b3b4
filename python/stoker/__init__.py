"""A drop-in replacement for `torch.compile` that never stalls a training run."""

from stoker._api import Stats, compile, export, reset, stats, wait, warm
from stoker._breaks import Break
from stoker._explain import Explanation, explain
from stoker._install import install
from stoker._native import StokerWarning, Unsupported, __version__

__all__ = [
    "Break",
    "Explanation",
    "Stats",
    "StokerWarning",
    "Unsupported",
    "__version__",
    "compile",
    "explain",
    "export",
    "install",
    "reset",
    "stats",
    "wait",
    "warm",
]
