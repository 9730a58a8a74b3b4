"""The `stoker` command as the Python package installs it. ops/cli/tests covers each command in full."""

from __future__ import annotations

import json
import subprocess
import sys
from typing import TYPE_CHECKING

import torch

if TYPE_CHECKING:
    from conftest import Processes


def stoker(processes: Processes, *arguments: str) -> subprocess.CompletedProcess[str]:
    words = [sys.executable, "-X", "importtime", "-m", "stoker._cli", *arguments]
    return subprocess.run(words, cwd=processes.folder, env=processes.environment, capture_output=True, text=True)


def test_cache_commands_read_the_settings_file_and_never_import_torch(processes: Processes) -> None:
    processes.write("stoker.toml", 'cache_size = "3 MB"')
    done = stoker(processes, "cache", "stats", "--json")
    assert json.loads(done.stdout)["limit_bytes"] == 3_000_000
    assert "torch" not in [line.rpartition("|")[2].strip() for line in done.stderr.splitlines()]


def test_the_exit_status_tells_misuse_from_failure(processes: Processes) -> None:
    assert stoker(processes, "cache", "lss").returncode == 2
    processes.write("stoker.toml", "\ncache_sise = 1")
    done = stoker(processes, "cache", "ls")
    assert done.returncode == 1 and 'stoker.toml:2: there is no setting "cache_sise"' in done.stderr


def test_doctor_finds_torch_and_a_compiler(processes: Processes) -> None:
    done = stoker(processes, "doctor", "--json")
    checks = {check["subject"]: check for check in json.loads(done.stdout)}
    assert done.returncode == 0 and checks["compiler"]["status"] == "ok"
    assert checks["torch"]["finding"].startswith(torch.__version__)
