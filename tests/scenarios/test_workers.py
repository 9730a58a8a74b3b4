"""Builds on other machines, and what happens when a builder fails."""

import json
import time

import pytest

BLOCKING = ("--options", json.dumps({"background": False}))


def stuck_compiler(lab):
    """A C compiler that works until it is armed, then leaves a mark and hangs when given a kernel."""
    lab.write(
        "stuck-cc",
        f"""\
        #!/bin/sh
        [ -e {lab.folder}/armed ] || exec cc "$@"
        case " $* " in *" -shared "*|*" -c "*) touch {lab.folder}/building; exec sleep 100;; esac
        exec cc "$@"
        """,
    )
    (lab.folder / "stuck-cc").chmod(0o755)
    return str(lab.folder / "stuck-cc")


def await_build(lab):
    for _ in range(1200):
        if (lab.folder / "building").exists():
            return
        time.sleep(0.05)
    raise TimeoutError("no worker began to build")


def test_a_worker_builds_for_a_trainer(lab, eager_losses):
    _, fleet = lab.queue()
    lab.worker(**fleet)
    report = lab.job(**fleet)
    assert report["losses"] == eager_losses and report["calls_compiled"] >= 6
    assert report["remote_builds"] > 0 and report["local_builds"] == 0


def test_a_second_machine_neither_traces_nor_builds(lab, eager_losses):
    _, fleet = lab.queue()
    lab.job(**fleet)
    report = lab.job(**fleet, STOKER_CACHE_DIR=str(lab.folder / "elsewhere"))
    assert report["losses"] == eager_losses and report["calls_compiled"] >= 6
    assert report["traces"] == report["local_builds"] == report["remote_builds"] == 0


def test_a_killed_workers_jobs_go_to_another(lab, eager_losses):
    _, fleet = lab.queue()
    doomed = lab.worker(**fleet, CC=stuck_compiler(lab))
    lab.write("armed", "")
    job = lab.start_job(*BLOCKING, **fleet)
    await_build(lab)
    lab.worker(**fleet)
    doomed.kill()
    [report] = lab.finish(job)
    assert report["losses"] == eager_losses and report["calls_eager"] == 0
    assert report["remote_builds"] > 0 and report["local_builds"] == 0


def test_the_queue_dies_in_the_middle_of_a_build(lab, eager_losses):
    server, fleet = lab.queue()
    lab.worker(**fleet, CC=stuck_compiler(lab))
    lab.write("armed", "")
    job = lab.start_job(*BLOCKING, **fleet)
    await_build(lab)
    server.kill()
    [report] = lab.finish(job)
    assert report["losses"] == eager_losses and report["calls_eager"] == 0 and report["local_builds"] > 0


def test_nothing_made_under_another_secret_is_loaded(lab, eager_losses):
    _, fleet = lab.queue()
    other = {**fleet, "STOKER_SECRET": "fedcba9876543210" * 2}
    lab.worker(**other)
    lab.job(**other, STOKER_CACHE_DIR=str(lab.folder / "theirs"))
    report = lab.job(**fleet)
    assert report["losses"] == eager_losses
    assert report["remote_builds"] == 0 and report["local_builds"] > 0 and report["traces"] > 0


def test_a_worker_will_not_start_without_a_secret(lab):
    _, fleet = lab.queue()
    worker = lab.start("stoker", "worker", STOKER_QUEUE_URL=fleet["STOKER_QUEUE_URL"])
    _, message = worker.communicate(timeout=60)
    assert worker.returncode != 0 and "STOKER_SECRET" in message


@pytest.mark.parametrize("script", ["exit 1", "kill -9 $$"])
def test_a_broken_c_compiler_is_named_and_training_goes_on(lab, eager_losses, script):
    lab.write("broken-cc", f"#!/bin/sh\n{script}\n")
    (lab.folder / "broken-cc").chmod(0o755)
    report = lab.job(CC=str(lab.folder / "broken-cc"))
    assert report["losses"] == eager_losses and report["calls_compiled"] >= 6
    assert "broken-cc" in report["stderr"]
