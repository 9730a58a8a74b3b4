"""Runs a trainer under faults, and then with its kernels under AddressSanitizer. It fails on a hang, a wrong
result, a fault that was not planted, or anything that keeps growing."""

from __future__ import annotations

import argparse
import contextlib
import json
import os
import random
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from saboteur import Saboteur

HERE = Path(__file__).resolve().parent
LONGEST_ROUND = 180
SANITIZED_SHARE = 0.3
# How far the last quarter's median may lie above the second's. The first is left for pools and caches to fill.
ALLOWED_GROWTH = {"mebibytes": 16, "threads": 4, "files": 6, "libraries": 0}

Sample = dict[str, int]


def watch(
    folder: Path, environment: dict[str, str], seed: int, seconds: float, strike: Callable[[], None]
) -> list[Sample]:
    """Runs the trainer to its end, and returns what it measured after each round."""
    samples, log = folder / "samples", folder / "log"
    command = [sys.executable, str(HERE / "trainer.py"), str(seed), str(seconds)]
    with samples.open("w") as out, log.open("w") as errors:
        trainer = subprocess.Popen(command, cwd=folder, env=environment, stdout=out, stderr=errors, process_group=0)
    try:
        while trainer.poll() is None and time.time() - samples.stat().st_mtime < LONGEST_ROUND:
            strike()
            time.sleep(0.25)
        if hangs := trainer.returncode is None:
            os.killpg(trainer.pid, signal.SIGUSR1)
            time.sleep(2)
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(trainer.pid, signal.SIGKILL)
    if status := trainer.wait():
        outcome = "hung" if hangs else f"ended with status {status}"
        raise SystemExit(f"{log.read_text()[-12_000:]}\nThe trainer {outcome}.")
    measured = [json.loads(line) for line in samples.read_text().splitlines()]
    print(f"  {len(measured)} rounds: {measured[-1]}", flush=True)
    if not (measured[-1]["calls_compiled"] and measured[-1]["local_builds"] + measured[-1]["remote_builds"]):
        raise SystemExit("No machine code ran.")
    return measured


def check_flat(samples: list[Sample]) -> None:
    if not (quarter := len(samples) // 4):
        raise SystemExit("There were too few rounds to tell whether anything grows. Give it more minutes.")
    for name, allowed in ALLOWED_GROWTH.items():
        values = [sample[name] for sample in samples]
        early, late = statistics.median(values[quarter : 2 * quarter]), statistics.median(values[-quarter:])
        print(f"  {name}: {early} early, {late} late", flush=True)
        if late - early > allowed:
            raise SystemExit(f"The trainer's {name} grew: {values}")


def environment_in(folder: Path) -> dict[str, str]:
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(("STOKER_", "OTEL_"))}
    own = {
        "STOKER_CONFIG": os.devnull,
        "STOKER_CACHE_DIR": str(folder / "cache"),
        "STOKER_CACHE_SIZE": "2 MB",
        "STOKER_BUILD_JOBS": "2",
        # Otherwise glibc keeps up to 64 MiB of freed memory in each thread's arena, out of `malloc_trim`'s reach.
        "MALLOC_TRIM_THRESHOLD_": str(1 << 17),
    }
    search = os.pathsep.join([str(HERE.parent), *filter(None, [os.environ.get("PYTHONPATH")])])
    return inherited | own | {"TMPDIR": str(folder), "PYTHONPATH": search}


def under_faults(folder: Path, seed: int, seconds: float) -> None:
    with Saboteur(folder, environment_in(folder), seed) as saboteur:
        fleet = "a fleet" if saboteur.servers else "no fleet, since valkey-server is not on PATH"
        print(f"Under faults, with {fleet}:", flush=True)
        samples = watch(folder, saboteur.environment, seed, seconds, saboteur.strike)
        print(f"  {dict(saboteur.done)}")
    check_flat(samples)


def under_the_sanitizer(folder: Path, seed: int, seconds: float) -> None:
    print("Under AddressSanitizer:", flush=True)
    # Its runtime must be loaded first, and must find C++'s to pass torch's exceptions on.
    found = [subprocess.getoutput(f"gcc -print-file-name={name}") for name in ("libasan.so", "libstdc++.so.6")]
    if not all(map(os.path.exists, found)):
        raise SystemExit("This needs GCC with its libasan.")
    sanitizer = {"LD_PRELOAD": " ".join(found), "ASAN_OPTIONS": "detect_leaks=0", "CC": "gcc -fsanitize=address"}
    watch(folder, environment_in(folder) | sanitizer, seed, seconds, lambda: None)
    if not any(b"__asan_report" in path.read_bytes() for path in folder.glob("cache/*/libraries/*")):
        raise SystemExit("The kernels were not instrumented.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=5)
    parser.add_argument("--seed", type=int, default=random.randrange(10**6))
    arguments = parser.parse_args()
    print(f"Seed {arguments.seed}.")
    for part, share in (under_faults, 1 - SANITIZED_SHARE), (under_the_sanitizer, SANITIZED_SHARE):
        with tempfile.TemporaryDirectory(prefix="stoker-soak-", ignore_cleanup_errors=True) as folder:
            part(Path(folder), arguments.seed, arguments.minutes * 60 * share)
    print("It held.")


if __name__ == "__main__":
    main()
