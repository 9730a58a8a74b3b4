"""Runs `survey`, the program beside this file that lowers a cache's plans for a GPU and builds them."""

from __future__ import annotations

import json
import os
import re
import subprocess
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

PROGRAM = Path(os.environ.get("CARGO_TARGET_DIR", Path(__file__).parents[2] / "target")) / "debug/cuda-survey"
USAGE = re.compile(r"Function properties for (kernel_\w+)\n\D*(\d+) bytes stack frame.*\n.*Used (\d+) registers(.*)")


@dataclass(frozen=True)
class Usage:
    """What the assembler says of one function."""

    registers: int
    local_bytes: int
    shared_bytes: int


def survey(cache: Path, folder: Path, architectures: list[int], *flags: str) -> dict[str, Any]:
    packages = Path(torch.__file__).parents[1]
    command = [PROGRAM, cache, folder, packages, *map(str, architectures), *flags]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)


def usages(report: dict[str, Any], architecture: int) -> dict[str, Usage]:
    log = "".join(build["log"] for build in report["builds"] if build["architecture"] == architecture)
    return {
        name: Usage(int(registers), int(local), sum(map(int, re.findall(r"(\d+) bytes smem", rest))))
        for name, local, registers, rest in USAGE.findall(log)
    }
