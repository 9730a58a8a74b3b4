"""Forks, exits, moves and resumed runs."""

import gc
import shutil
import weakref
from pathlib import Path

import stoker
import torch


def test_a_fork_waits_for_a_lock_that_the_tracer_holds(quick):
    # The tracer really imports this module, and so holds its lock when the fork is asked for.
    quick.write("slow.py", "import __main__, time; __main__.inside.set(); __main__.forking.wait(); time.sleep(0.1)")
    report = quick.run("""
        import json, os, signal, threading, torch, stoker
        inside, forking = threading.Event(), threading.Event()
        def function(x):
            import slow
            return x + 1
        compiled, x = stoker.compile(function, backend="eager", background=False), torch.zeros(1)
        stoker.compile(torch.cos, backend="eager", background=False)(x)
        os.register_at_fork(before=forking.set)
        threading.Thread(target=stoker.warm, args=(compiled, x)).start()
        inside.wait()
        if child := os.fork():
            os._exit(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
        signal.alarm(120)
        print(json.dumps({"value": compiled(x).item(), "compiled": stoker.stats().calls_compiled}))
    """)
    assert (report["value"], report["compiled"]) == (1, 2)


def test_children_forked_all_through_a_first_compile_can_compile(quick):
    report = quick.run("""
        import json, os, signal, torch, stoker
        x, children = torch.zeros(3), []
        stoker.compile(lambda x: x.sin() + 1)(x)
        for _ in range(6):
            if not (child := os.fork()):
                signal.alarm(120)
                value = stoker.compile(lambda x: x.cos() * 2, background=False)(x)
                os._exit(0 if value.tolist() == [2] * 3 and stoker.stats().calls_compiled == 1 else 1)
            children.append(child)
        print(json.dumps({"statuses": [os.waitpid(child, 0)[1] for child in children]}))
    """)
    assert report["statuses"] == [0] * 6


def test_a_multiprocessing_child_that_ends_during_a_build_leaves_no_process_or_file(quick):
    compiler = quick.write("hangs", f'#!/bin/sh\ncd "{quick.folder}"; echo $$ > new; mv new pid\nexec sleep 300\n')
    compiler.chmod(0o755)
    (scratch := quick.folder / "scratch").mkdir()
    script = """
        import multiprocessing, os, time, torch, stoker
        def work():
            stoker.compile(lambda x: x.sin() + 1)(torch.ones(3))
            while not os.path.exists("pid"):
                time.sleep(0.01)
        multiprocessing.get_context("fork").Process(target=work).start()
        print("{}")
    """
    assert quick.run(script, CC=str(compiler), TMPDIR=str(scratch))["stderr"].count("stoker") == 0
    assert not Path("/proc", (quick.folder / "pid").read_text().strip()).exists()
    assert not [*scratch.iterdir(), *(quick.folder / "cache").glob("v1/leases/*")]


def test_a_dropped_model_and_its_inputs_are_freed(counted):
    model, x = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.ReLU()), torch.randn(4, 8)
    compiled = stoker.compile(model, backend="eager")
    for _ in range(2):
        compiled(x).sum().backward()
        stoker.wait()
    watched = [weakref.ref(thing) for thing in (model, model[0].weight, x)]
    del model, compiled, x
    gc.collect()
    assert [reference() for reference in watched] == [None] * 3 and counted().calls_compiled >= 1


TRAINING = """
    import json, os, torch, stoker, library
    torch.manual_seed(0)
    model = library.Model()
    first = int(os.environ.get("FIRST", 0))
    if first:
        weights, generator = torch.load("checkpoint")
        model.load_state_dict(weights), torch.set_rng_state(generator)
    compiled = stoker.compile(model, background=False)
    for step in range(first, 5):
        if step == 3 and not first:
            torch.save((model.state_dict(), torch.get_rng_state()), "checkpoint")
        model.zero_grad()
        compiled(torch.randn([7, 130, 19, 70, 33][step], 24)).backward()
        for weight in model.parameters():
            weight.data -= weight.grad
    bits = torch.cat([weight.data.flatten() for weight in model.parameters()]).numpy().tobytes().hex()
    stats = stoker.stats()
    print(json.dumps({"bits": bits, "traces": stats.traces, "eager": stats.calls_eager}))
"""
MODEL = """
    import torch

    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.linear, self.norm = torch.nn.Linear(24, 40), torch.nn.LayerNorm(40)

        def forward(self, x):
            hidden = torch.nn.functional.dropout(self.norm(self.linear(x)).tanh(), 0.1)
            return (hidden.softmax(0) * hidden).mean()
"""


def test_a_resumed_run_matches_bit_for_bit_whatever_the_cache_holds_and_wherever_the_code_lies(quick):
    quick.write("library.py", MODEL)
    unbroken = quick.run(TRAINING)
    # Its first size is static to it, where the unbroken run had a symbol by then.
    cold = quick.run(TRAINING, FIRST="3", STOKER_CACHE_DIR=str(quick.folder / "empty"))

    (moved := quick.folder / "moved").mkdir()
    for name in ("library.py", "checkpoint", "cache"):
        shutil.move(quick.folder / name, moved)
    quick.folder = moved
    warm = quick.run(TRAINING, FIRST="3", STOKER_CACHE_DIR=str(moved / "cache"))
    assert unbroken["bits"] == cold["bits"] == warm["bits"]
    assert (cold["traces"], warm["traces"], cold["eager"], warm["eager"]) == (2, 0, 0, 0)
