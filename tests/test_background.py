"""Compiling beside a running job: the swap, raced traces, threads, forks, Ctrl-C and exit."""

import contextlib
import contextvars
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import stoker
import torch
from conftest import assert_same
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

# A compiler that answers questions, and hangs when it is given something to build.
HUNG_COMPILER = """\
    #!/bin/sh
    case " $* " in *" -shared "*|*" -c "*) touch "$(dirname "$0")/building"; exec sleep 200;; esac
    exec cc "$@"
"""


def engines(compiled, calls, *args):
    """How each call ran, as a string of `e` and `c`."""
    ran = ""
    for _ in range(calls):
        before = stoker.stats().calls_compiled
        assert_same(compiled(*args), compiled.__wrapped__(*args))
        ran += "c" if stoker.stats().calls_compiled > before else "e"
    return ran


@pytest.mark.parametrize("stall_ms", [0, 60_000])
def test_a_miss_runs_eagerly_and_the_plan_takes_over(stall_ms, counted):
    shift = str(stall_ms)
    compiled, x = stoker.compile(lambda x: x.sin() * len(shift), stall_ms=stall_ms), torch.randn(8)
    assert engines(compiled, 1, x) == "e"
    assert stoker.wait()
    assert engines(compiled, 2, x) == "cc"
    stoker.wait()
    stoker.reset()
    assert engines(stoker.compile(compiled, on_miss="raise"), 1, x) == "c"
    assert (counted().traces, counted().failures) == (1, 0)


def test_swap_after_counts_the_same_with_and_without_the_cache(counted):
    compiled = stoker.compile(lambda x: x.cos() * 3, swap_after=3)
    for _ in range(2):
        assert engines(compiled, 5, torch.randn(8)) == "eeecc"
        stoker.wait()
        stoker.reset()
    assert (counted().traces, counted().cache_hits) == (1, 1)


def test_deterministic_algorithms_turn_the_background_off():
    torch._C._set_deterministic_algorithms(True)
    try:
        assert engines(stoker.compile(lambda x: x.tanh() * 5), 1, torch.randn(8)) == "c"
    finally:
        torch._C._set_deterministic_algorithms(False)


def test_a_raced_trace_that_no_call_matches_is_not_stored(counted):
    def function(x, words):
        return x * len(words[0])

    compiled, x = stoker.compile(function, stall_ms=0), torch.randn(4)
    for word in ("raced", "real"):
        compiled(x, [word])
        stoker.wait()
    assert (counted().traces, counted().graphs) == (2, 0)
    assert engines(compiled, 1, x, ["real"]) == "c"
    assert (counted().graphs, counted().recompiles) == (1, 0)
    stoker.reset()
    assert engines(stoker.compile(function, on_miss="eager", background=False), 1, x, ["raced"]) == "e"


def test_a_trace_that_outlasts_its_caller_sees_the_state_of_the_call(quick):
    # The tracer really imports this module, which holds the trace until the eager call has emptied the queue.
    quick.write("gate.py", "import __main__; __main__.called.wait(60)")
    report = quick.run("""
        import json, threading, torch, stoker
        called, local = threading.Event(), threading.local()
        local.scale = 3
        def step(queue, weight):
            if torch.compiler.is_compiling():
                import gate
            gradient, weight.grad = weight.grad, None
            return queue.pop() * gradient * local.scale
        compiled, weight, values = stoker.compile(step, stall_ms=0), torch.ones(2, requires_grad=True), []
        for _ in range(3):
            weight.grad = torch.ones(2)
            values.append(compiled([torch.ones(2)], weight).sum().item())
            called.set(), stoker.wait()
        print(json.dumps({"values": values, **vars(stoker.stats())}))
    """)
    assert (report["values"], report["traces"], report["calls_compiled"]) == ([6] * 3, 2, 1)


VIEW_IN_USE = """
    import faulthandler, json, threading, time, torch, stoker
    renewing = threading.Event()
    class Hook:
        # It is dropped with the view's old node, while torch holds the view's lock.
        def __call__(self, gradients): pass
        def __del__(self): renewing.set(), time.sleep(0.5)
    def step(x):
        if not torch.compiler.is_compiling():
            x.detach().zero_(), x.grad_fn.register_prehook(Hook())
            x.detach().zero_(), x * 2
        {rest}
    faulthandler.dump_traceback_later(30, exit=True)
    stoker.compile(torch.neg, background=False)(torch.ones(1))
    view = torch.ones(3, requires_grad=True, dtype=torch.complex64).clone(){view}
    stoker.compile(step, {option})(view), stoker.wait()
    print(json.dumps(vars(stoker.stats())))
"""


@pytest.mark.parametrize("view", ["[:]", ".conj()"])
@pytest.mark.parametrize("read", ["x.is_leaf", "x.grad_fn is None"])
def test_a_trace_does_not_wait_for_the_lock_of_a_view_that_the_eager_call_uses(quick, view, read):
    quick.write("gate.py", "import __main__; __main__.renewing.wait(60)")
    report = quick.run(VIEW_IN_USE.format(view=view, rest=f"else: import gate; return {read}", option="stall_ms=0"))
    assert (report["traces"], report["failures"]) == (2, 0)


def test_a_cache_lookup_does_not_wait_for_that_lock(quick):
    quick.run(VIEW_IN_USE.format(view="[:]", rest="return x.add_(1) * 2", option="background=False"))
    report = quick.run(VIEW_IN_USE.format(view="[:]", rest="return x.add_(1) * 2", option="stall_ms=0"))
    assert (report["traces"], report["failures"]) == (0, 0)


def test_a_trace_whose_sizes_are_out_of_date_is_started_again(quick):
    quick.write("gate.py", "import __main__; __main__.called.wait(60)")
    report = quick.run("""
        import json, threading, torch, stoker
        called = threading.Event()
        def step(batch):
            if torch.compiler.is_compiling():
                import gate
            return batch["x"].sin()
        compiled = stoker.compile(step, stall_ms=0)
        for size in (5, 6):
            compiled({"x": torch.ones(size)})
        called.set(), stoker.wait()
        compiled({"x": torch.ones(7)})
        print(json.dumps(vars(stoker.stats())))
    """)
    assert (report["graphs"], report["calls_compiled"], report["failures"]) == (1, 1, 0)


def test_running_out_of_memory_before_the_swap_names_the_way_out():
    with pytest.raises(RuntimeError) as caught:
        stoker.compile(lambda x: x.new_empty(2**60), swap_after=1)(torch.ones(1))
    assert "background=False" in caught.value.__notes__[0]


def test_warm_runs_nothing_and_lets_a_server_refuse_other_calls(counted):
    calls = []

    def function(x):
        calls.append(x)
        return x.exp() * 7

    stoker.warm(stoker.compile(function), torch.ones(3))
    stoker.wait()
    assert not calls and (counted().graphs, counted().calls_compiled, counted().calls_eager) == (1, 0, 0)
    strict, lenient = (stoker.compile(function, on_miss=choice) for choice in ("raise", "eager"))
    assert engines(strict, 1, torch.ones(3)) + engines(lenient, 2, torch.ones(3, 3)) == "cee"
    with pytest.raises(stoker.Unsupported, match="on_miss"):
        strict(torch.ones(3, 3))
    assert counted().traces == 1


def test_a_checkpoint_recomputes_as_its_forward_ran_and_is_not_a_call(counted):
    weight = torch.randn(6, requires_grad=True)

    def block(x):
        return ((x * weight).sin() * x.exp()).tanh() * x

    def gradients(function, x):
        hidden = checkpoint(lambda x: function(function(function(x))), x, use_reentrant=False)
        return torch.autograd.grad(hidden.sum(), (x, weight))

    compiled, x = stoker.compile(block, swap_after=2), torch.rand(6, requires_grad=True)
    for _ in range(2):
        assert_same(gradients(compiled, x), gradients(block, x))
    assert (counted().calls_eager, counted().calls_compiled) == (2, 4)


def test_a_dispatch_mode_around_only_one_pass_of_a_checkpoint_changes_no_gradient():
    class Watching(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            return operator(*args, **kwargs or {})

        @classmethod
        def _should_skip_dynamo(cls):
            return False

    def block(x):
        return (x.sin() * x.exp()).tanh() * x

    compiled, x = stoker.compile(block, background=False), torch.rand(6, requires_grad=True)
    for forward, backward in (Watching, contextlib.nullcontext), (contextlib.nullcontext, Watching):
        with forward():
            loss = checkpoint(compiled, x, use_reentrant=False).sum()
        with backward():
            got = torch.autograd.grad(loss, x)
        assert_same(got, torch.autograd.grad(block(x).sum(), x))


def test_threads_keep_their_own_locals_context_and_grad_mode(counted):
    local, shift, start = threading.local(), contextvars.ContextVar("shift"), threading.Barrier(4)
    weight = torch.randn(4, requires_grad=True)
    compiled = stoker.compile(lambda x: x * weight * local.scale + shift.get(), background=False)

    def work(index):
        local.scale = 1 + index % 2
        shift.set(3)
        start.wait()
        with torch.set_grad_enabled(index < 2):
            return engines(compiled, 3, torch.randn(4))

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(work, range(4))) == ["ccc"] * 4
    assert counted().failures == 0


def test_a_forked_child_keeps_installed_plans_and_compiles_the_rest(quick):
    report = quick.run("""
        import json, os, torch, stoker
        x = torch.zeros(3)
        installed = stoker.compile(lambda x: x.sin() + 1, background=False)
        in_flight = stoker.compile(lambda x: x.cos() + 1, swap_after=1)
        installed(x), in_flight(x)
        if child := os.fork():
            os._exit(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
        before = stoker.stats()
        values = [(installed(x) + in_flight(x)).tolist() for _ in range(2)]
        print(json.dumps({"values": values, **vars(stoker.stats() - before)}))
    """)
    assert report["values"] == [[3.0] * 3] * 2 and report["calls_compiled"] >= 3 and report["failures"] == 0


def test_a_hung_build_can_be_interrupted_and_holds_up_neither_calls_nor_exit(quick):
    compiler = quick.write("hung-cc", HUNG_COMPILER)
    compiler.chmod(0o755)
    script = """
        import json, os, signal, threading, time, torch, stoker
        def interrupt():
            while not os.path.exists("building"):
                time.sleep(0.01)
            os.kill(os.getpid(), signal.SIGINT)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        threading.Thread(target=interrupt, daemon=True).start()
        function, x, interrupted = lambda x: x.sin().exp() + 1, torch.zeros(64), False
        try:
            stoker.compile(function, background=False)(x)
        except KeyboardInterrupt:
            interrupted = True
        value = stoker.compile(function)(x)[0].item()
        print(json.dumps({"interrupted": interrupted, "value": value, "finished": stoker.wait(0.01)}))
    """
    assert quick.run(script, CC=str(compiler)) == {"interrupted": True, "value": 2, "finished": False, "stderr": ""}


def test_exit_in_the_middle_of_a_trace_is_silent(quick):
    report = quick.run("""
        import torch, stoker
        model = torch.nn.Sequential(*(torch.nn.Linear(2, 2) for _ in range(500)))
        stoker.compile(model, stall_ms=20)(torch.ones(2))
        print("{}")
    """)
    assert report == {"stderr": ""}


@pytest.mark.parametrize("compiler", [None, "#!/bin/sh\nexit 1\n"])
def test_without_a_working_c_compiler_kernels_are_interpreted_after_one_warning(quick, compiler):
    if compiler:
        quick.write("odd-cc", compiler).chmod(0o755)
    script = """
        import json, torch, stoker
        x = torch.randn(64, 64)
        for function in (lambda x: x.sin().exp().sum(1), lambda x: (x * x).tanh() + 1):
            torch.testing.assert_close(stoker.compile(function, background=False)(x), function(x))
        print(json.dumps(vars(stoker.stats())))
    """
    report = quick.run(script, CC=str(quick.folder / "odd-cc"))
    assert (report["calls_compiled"], report["failures"], report["local_builds"]) == (2, 0, 0)
    assert report["kernels"] >= 2 and report["stderr"].count("StokerWarning") == 1 and "odd-cc" in report["stderr"]


def test_deep_recursion_fits_the_small_stack_of_a_callers_thread(quick):
    report = quick.run("""
        import json, sys, threading, torch, stoker
        local, results = threading.local(), []
        def descend(x, depth):
            return x * local.scale if depth == 0 else descend(x, depth - 1) + 1
        def work(depth):
            local.scale = 2.0
            results.append(stoker.compile(descend, background=False)(torch.ones(()), depth).item())
        sys.setrecursionlimit(100_000)
        for kibibytes, depth in (256, 100), (1024, 350), (1024, 20_000):
            threading.stack_size(kibibytes << 10)
            thread = threading.Thread(target=work, args=(depth,))
            thread.start()
            thread.join()
        print(json.dumps({"results": results, "failures": stoker.stats().failures}))
    """)
    assert (report["results"], report["failures"]) == ([102, 352, 20_002], 0)


def test_a_signal_handler_may_wait_or_interrupt_while_its_thread_waits_for_a_trace(quick):
    # The tracer really imports this module, which holds the first trace until the handler has run beside it.
    quick.write("gate.py", "import __main__; __main__.refused.wait(60)")
    report = quick.run("""
        import json, signal, threading, torch, stoker
        local, refused = threading.local(), threading.Event()
        local.scale = 2
        def long(x):
            import gate
            for _ in range(2000):
                x = x.sin()
            return x * local.scale
        def handle(*_):
            if not stoker.wait() and not refused.is_set():
                refused.set()
            if (stoker.stats() - before).traces == 2:
                signal.setitimer(signal.ITIMER_REAL, 0)
                raise KeyboardInterrupt
        compiled, x = stoker.compile(long, background=False, backend="eager"), torch.ones(3)
        stoker.compile(torch.cos, background=False, backend="eager")(x)
        stoker.wait()
        before = stoker.stats()
        signal.signal(signal.SIGALRM, handle)
        signal.setitimer(signal.ITIMER_REAL, 0.002, 0.002)
        try:
            compiled(x)
            interrupted = False
        except KeyboardInterrupt:
            interrupted = True
        signal.setitimer(signal.ITIMER_REAL, 0)
        # On a busy machine the plan may have run before the last signal came.
        early = (stoker.stats() - before).calls_compiled
        assert torch.equal(compiled(x), long(x))
        change = stoker.stats() - before
        print(json.dumps({"interrupted": interrupted, "refused": refused.is_set(), "early": early, **vars(change)}))
    """)
    assert report["interrupted"] and report["refused"]
    assert (report["calls_compiled"] - report["early"], report["failures"]) == (1, 0)


def test_stall_ms_is_one_budget_for_all_the_sites_of_a_call(quick):
    # The tracer really imports these, which holds each trace until the caller has gone on, or for half a budget.
    quick.write("first.py", "import __main__; __main__.opened[0].wait()")
    quick.write("second.py", "import __main__; __main__.in_time.append(__main__.opened[1].wait(1))")
    report = quick.run("""
        import json, os, threading, torch, stoker
        opened, in_time = [threading.Event(), threading.Event()], []
        def go_on(gate):
            if not torch.compiler.is_compiling():
                opened[gate].set()
        def inner(x):
            x = x + 1
            os.stat(".")
            go_on(0)
            import first
            return x
        def outer(x):
            x = inner(x * 2)
            go_on(1)
            import second
            return x
        compiled = stoker.compile(outer, backend="eager", stall_ms=2000)
        stoker.warm(compiled, torch.ones(1))
        stoker.wait()
        print(json.dumps({"value": compiled(torch.ones(1)).item(), "in_time": in_time}))
    """)
    assert (report["value"], report["in_time"]) == (3, [True])


def test_no_collection_eats_into_the_wait_for_a_trace(quick):
    # The tracer really imports this module.
    quick.write("littering.py", "import __main__ as m; m.busy = True; [[] for _ in range(50_000)]; m.busy = False")
    report = quick.run("""
        import gc, json, torch, stoker
        def function(x):
            import littering
            return x + 1
        busy, collections = False, []
        gc.set_threshold(500, 9, 8)
        compiled, x = stoker.compile(function, stall_ms=60_000), torch.ones(2)
        gc.collect()
        gc.callbacks.append(lambda phase, info: collections.append(phase) if busy or info["generation"] else None)
        compiled(x)
        print(json.dumps({"collections": collections, "threshold": gc.get_threshold()[:2]}))
    """)
    assert report == {"collections": [], "threshold": [500, 9], "stderr": ""}


def test_a_trace_leaves_no_openmp_thread_behind(quick):
    # The tracer really imports this module.
    quick.write("busy.py", "import __main__, torch; torch.ones(1 << 20).sum(); __main__.during = __main__.tracers()")
    report = quick.run("""
        import json, os, subprocess, time, torch, stoker
        def tracers():
            names = subprocess.getoutput(f"cat /proc/{os.getpid()}/task/*/comm")
            return names.split().count("stoker-tracer")
        def function(x):
            import busy
            return x + 1
        torch.set_num_threads(2)
        stoker.compile(function, background=False)(torch.ones(2))
        deadline = time.monotonic() + 20
        while tracers() >= during and time.monotonic() < deadline:
            time.sleep(0.01)
        print(json.dumps({"ended": during - tracers()}))
    """)
    assert report["ended"] >= 1


@pytest.mark.parametrize("wrap", [iter, enumerate])
def test_a_trace_in_the_background_keeps_no_generator_open(wrap):
    closed = []

    def batches():
        try:
            yield 1
        finally:
            closed.append(threading.current_thread())

    def step(x):
        for _ in wrap(batches()):
            if x.sum() > 0:
                for _ in range(300):
                    x = x + 1
                return x

    compiled = stoker.compile(step, stall_ms=0, backend="eager")
    for calls in range(1, 7):
        assert compiled(torch.ones(1)) == 301
        assert closed == [threading.current_thread()] * calls
        stoker.wait()
