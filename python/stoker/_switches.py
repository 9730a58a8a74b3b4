"""Reads what a program has set in `torch._dynamo.config` and torch's logging, and imports neither."""

from __future__ import annotations

import logging
import os
import sys
from typing import Any, NamedTuple

TORCHS_RECOMPILE_LIMIT = 8
LARGEST_COUNT = 2**31 - 1

TOPICS_BY_ARTIFACT = {
    "graph_breaks": "breaks",
    "recompiles": "recompiles",
    "recompiles_verbose": "recompiles",
    "bytecode": "bytecode",
    "trace_source": "source",
    "graph": "graph",
    "graph_code": "graph",
    "aot_graphs": "graph",
    "aot_joint_graph": "graph",
    "guards": "guards",
    "output_code": "kernels",
    "kernel_code": "kernels",
    "schedule": "kernels",
}


class Switches(NamedTuple):
    is_disabled: bool
    recompile_limit: int | None
    topics: list[str]


def _setting(name: str, default: Any) -> Any:
    return getattr(sys.modules.get("torch._dynamo.config"), name, default)


def read() -> Switches:
    """Called at each miss."""
    limit = _setting("recompile_limit", TORCHS_RECOMPILE_LIMIT)
    limit = None if limit == TORCHS_RECOMPILE_LIMIT else int(max(0, min(limit, LARGEST_COUNT)))
    return Switches(bool(_setting("disable", False)), limit, _log_topics())


def _log_topics() -> list[str]:
    """torch keeps `TORCH_LOGS` and `set_logs` in one place."""
    state = getattr(sys.modules.get("torch._logging._internal"), "log_state", None)
    if state is None:
        return []
    topics = [TOPICS_BY_ARTIFACT[name] for name in state.artifact_names & TOPICS_BY_ARTIFACT.keys()]
    if state.log_qname_to_level.get("torch._dynamo", logging.WARNING) <= logging.INFO:
        topics += ["compiles", "breaks", "recompiles"]
    return topics


def disabled_by_environment() -> bool:
    return "1" in (os.environ.get("TORCH_COMPILE_DISABLE"), os.environ.get("TORCHDYNAMO_DISABLE"))


def default_dynamic() -> bool | None:
    if not _setting("assume_static_by_default", True):
        return True
    return None if _setting("automatic_dynamic_shapes", True) else False
