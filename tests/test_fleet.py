"""Training against what `make fleet` starts. ops/cli/tests holds the fleet's faults and its load test."""

from __future__ import annotations

import json
import shutil
import socket
import subprocess
import sys
import time
import urllib.request
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from conftest import Processes

STEP = """
    import json, torch, stoker
    model, x = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.GELU(), torch.nn.LayerNorm(8)), torch.randn(4, 8)
    torch.testing.assert_close(stoker.compile(model, fullgraph=True, background=False)(x), model(x))
    stoker.wait()
    stats = stoker.stats()
    assert (stats.calls_compiled, stats.failures) == (1, 0), stats
    print(json.dumps({"traces": stats.traces, "local": stats.local_builds, "remote": stats.remote_builds}))
"""
STAGES = {"compile", "cache.lookup", "trace", "guards", "codegen", "cache.store", "install"}


@pytest.fixture
def fleet(processes: Processes) -> Iterator[tuple[dict[str, str], str]]:
    """The settings that it prints, and the address of Jaeger's page."""
    if not (shutil.which("valkey-server") and shutil.which("jaeger-all-in-one")):
        pytest.skip("needs valkey-server and jaeger-all-in-one on PATH")
    script = Path(__file__).parents[1] / "ops" / "fleet.py"
    environment = processes.environment | {"OTEL_BSP_SCHEDULE_DELAY": "100"}
    with subprocess.Popen([sys.executable, script], env=environment, stdout=subprocess.PIPE, text=True) as running:
        assert running.stdout
        settings = {}
        for line in running.stdout:
            if line.startswith("export "):
                name, _, value = line.split()[1].partition("=")
                settings[name] = value
            elif "Jaeger" in line:
                yield settings, line.split()[-1]
                break
        running.terminate()
    assert running.returncode == 0


def spans_of(trace: dict[str, Any]) -> set[tuple[str, str]]:
    return {(trace["processes"][span["processID"]]["serviceName"], span["operationName"]) for span in trace["spans"]}


def test_workers_build_for_one_machine_the_next_needs_nothing_and_jaeger_shows_both(
    processes: Processes, fleet: tuple[dict[str, str], str]
) -> None:
    settings, jaeger = fleet
    first = processes.run(STEP, **settings)
    assert (first["traces"], first["local"], first["stderr"]) == (1, 0, "") and first["remote"] > 0
    second = processes.run(STEP, **settings, STOKER_CACHE_DIR=str(processes.folder / "elsewhere"))
    assert second == {"traces": 0, "local": 0, "remote": 0, "stderr": ""}

    for _ in range(100):
        with urllib.request.urlopen(f"{jaeger}/api/traces?service=stoker&operation=compile") as reply:
            traces = json.load(reply)["data"]
        if len(traces) == 2:
            break
        time.sleep(0.1)
    hit, miss = sorted(map(spans_of, traces), key=len)
    assert miss >= {("stoker", stage) for stage in STAGES} | {("stoker-worker", "lower"), ("stoker-worker", "build")}
    assert not {name for _, name in hit} & {"trace", "build"}
    assert settings["STOKER_SECRET"] not in json.dumps(traces)


def test_a_collector_and_a_queue_that_never_answer_do_not_stop_training_or_exit(processes: Processes) -> None:
    with socket.create_server(("127.0.0.1", 0)) as silent:
        address = f"127.0.0.1:{silent.getsockname()[1]}"
        report = processes.run(
            STEP,
            OTEL_EXPORTER_OTLP_ENDPOINT=f"http://{address}",
            OTEL_EXPORTER_OTLP_TIMEOUT="3600000",
            STOKER_QUEUE_URL=f"redis://{address}",
            STOKER_SECRET="0123456789abcdef",
        )
    assert report["local"] > 0 and report["stderr"].count(f"the queue at {address} cannot be used") == 1
