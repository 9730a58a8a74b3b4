"""Real processes among things that misbehave. faults.c gives the file system its faults."""

import signal
import subprocess
import sys

import pytest

STEP = """
    import json, os, torch, stoker
    function, x = eval(f"lambda x: x.sin() * {os.environ.get('SCALE', 2)} + x"), torch.randn(9)
    torch.testing.assert_close(stoker.compile(function, background=False)(x), function(x))
    stoker.wait()
    stats = stoker.stats()
    assert (stats.calls_compiled, stats.failures) == (1, 0), stats
    print(json.dumps({"traces": stats.traces, "builds": stats.local_builds}))
"""
SILENT_HIT = {"traces": 0, "builds": 0, "stderr": ""}


def contents(quick):
    files = [path for path in (quick.folder / "cache").rglob("*") if path.is_file()]
    return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in files}


def assert_sound(quick):
    subprocess.run([sys.executable, "-m", "stoker._cli", "cache", "verify"], env=quick.environment, check=True)


def test_a_read_only_or_full_cache_serves_hits_and_warns_once_of_what_it_cannot_store(quick):
    quick.run(STEP)
    before = contents(quick)
    for fault, cause in ("read-only", "Read-only file system"), ("full", "No space left on device"):
        assert quick.run(STEP, FAULT=fault) == SILENT_HIT
        warnings = quick.run(STEP, FAULT=fault, SCALE="3")["stderr"]
        assert warnings.count("StokerWarning") == 1 and cause in warnings
        assert fault == "full" or contents(quick) == before
    assert not list((quick.folder / "cache/v1/tmp").iterdir())
    assert_sound(quick)


@pytest.mark.parametrize("fault", ["", "idle-locks", "no-locks"])
def test_processes_that_start_together_build_once_or_without_locks_still_agree(quick, fault):
    reports = [child.report() for child in [quick.start(STEP, FAULT=fault) for _ in range(3)]]
    assert [report["stderr"] for report in reports] == [""] * 3
    assert fault or sum(report["builds"] for report in reports) == 1
    assert quick.run(STEP, FAULT=fault) == SILENT_HIT
    assert_sound(quick)


def test_a_process_killed_at_any_change_to_the_cache_leaves_it_sound(quick):
    # Each process starts on what the last one left. Exit is skipped, since it would start the index's helper.
    for moment in range(1, 100):
        code = quick.start(STEP + "    os._exit(0)", FAULT="kill", FAULT_AT=str(moment), SCALE=str(moment)).wait()
        if code != -signal.SIGKILL:
            break
    assert code == 0 and moment > 10
    assert_sound(quick)
    assert quick.run(STEP, SCALE=str(moment)) == SILENT_HIT
    assert quick.run(STEP, SCALE=str(moment // 2))["stderr"] == ""
