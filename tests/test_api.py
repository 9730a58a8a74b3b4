"""The Python contract: keywords, compiled callables and modules as objects, counters and `explain`."""

import copy
import functools
import gc
import inspect
import pickle
import weakref

import pytest
import stoker
import torch
from conftest import assert_same, check
from torch import nn
from torch.nn.utils import parametrize

blocking = functools.partial(stoker.compile, background=False)


def network():
    return nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 2))


def with_break(x):
    y = x.sin()
    total = float(y.numpy().sum())
    return y.cos() + total


@stoker.compile(background=False)
def decorated(x, scale=2):
    """Doubles."""
    return x * scale


@pytest.mark.parametrize("backend", [None, "stoker", "inductor", "eager", "aot_eager"])
def test_every_backend_gives_eagers_result_and_gradients(backend, counted):
    check(lambda x: (x.sin() * x).tanh().sum(1), torch.randn(5, 7, requires_grad=True), backend=backend)
    assert (counted().kernels > 0) == (backend not in ("eager", "aot_eager"))


@pytest.mark.parametrize(
    ("keywords", "error", "named"),
    [
        ({"backend": "tvm"}, ValueError, "backend.*'inductor'.*'tvm'"),
        ({"mode": "fastest"}, ValueError, "mode.*'fastest'"),
        ({"on_miss": "ignore"}, ValueError, "on_miss.*'eager'"),
        ({"dynamic": "yes"}, ValueError, "dynamic"),
        ({"swap_after": -1}, ValueError, "swap_after"),
        ({"swap_after": 1.5}, TypeError, "swap_after"),
        ({"swap_after": 2, "background": False}, ValueError, "background=False"),
        ({"stall_ms": float("nan")}, ValueError, "stall_ms"),
        ({"options": ["verify"]}, TypeError, "options"),
        ({"options": {"verify": "all"}}, TypeError, "verify"),
        ({"full_graph": True}, TypeError, "full_graph"),
    ],
)
def test_a_bad_keyword_is_named(keywords, error, named):
    with pytest.raises(error, match=named):
        stoker.compile(torch.sin, **keywords)


def test_only_callables_compile():
    with pytest.raises(TypeError, match="not int"):
        stoker.compile(3)


def test_inductors_options_are_accepted_with_a_notice():
    with pytest.warns(stoker.StokerWarning, match="epilogue_fusion"):
        stoker.compile(torch.sin, mode="max-autotune", options={"epilogue_fusion": True, "freezing": True})


def test_disable_returns_the_original():
    assert stoker.compile(with_break, disable=True) is with_break
    assert stoker.compile(disable=True)(with_break) is with_break


def test_a_decorated_function_keeps_its_identity_and_takes_keywords(counted):
    assert (decorated.__name__, decorated.__doc__) == ("decorated", "Doubles.")
    assert str(inspect.signature(decorated)) == "(x, scale=2)"
    assert pickle.loads(pickle.dumps(decorated)) is copy.deepcopy(decorated) is decorated
    x = torch.arange(3.0)
    calls = [decorated(x), decorated(x, 3), decorated(scale=4, x=x), decorated.__call__(x, scale=5)]
    assert_same(calls, [x * scale for scale in (2, 3, 4, 5)])
    assert (counted().calls_compiled, counted().calls_eager) == (4, 0)


def test_a_decorated_method_binds(counted):
    class Scaler:
        def __init__(self):
            self.weight = torch.randn(3)

        @blocking
        def apply(self, x):
            return x * self.weight

    x = torch.randn(3)
    for scaler in (Scaler(), Scaler()):
        assert_same([scaler.apply(x), Scaler.apply(scaler, x)], [x * scaler.weight] * 2)
    assert (counted().calls_compiled, counted().graphs) == (4, 1)


def test_a_compiled_module_is_still_the_module():
    model = network().eval()
    compiled = stoker.compile(model)
    assert isinstance(compiled, nn.Sequential) and compiled._orig_mod is model and len(compiled) == 3
    assert list(compiled.state_dict()) == list(model.state_dict()) and repr(compiled) == repr(model)
    assert list(inspect.signature(compiled.forward).parameters) == ["input"]
    assert compiled.train().double() is compiled
    assert model.training and model[0].weight.dtype == torch.float64
    assert stoker.compile(compiled)._orig_mod is model


def test_a_modules_hooks_and_forward_run_compiled(counted):
    model, x = network(), torch.randn(3, 4)
    compiled = blocking(model, fullgraph=True)
    compiled.register_forward_hook(lambda module, args, output: output * 2)
    assert_same([compiled(x), compiled.forward(x)], [model(x), model.forward(x)])
    assert (counted().calls_compiled, counted().calls_eager) == (2, 0)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_is_compiled_and_has_its_own_weights(duplicate, counted):
    model, x = network(), torch.randn(3, 4)
    want = model(x)
    twin = duplicate(blocking(model))
    nn.init.zeros_(model[2].weight)
    assert_same(twin(x), want)
    assert counted().calls_compiled == 1


def test_swapping_the_class_or_the_original_reaches_the_compiled_call():
    compiled, x = blocking(nn.Linear(4, 4)), torch.randn(3, 4)
    parametrize.register_parametrization(compiled, "weight", nn.Tanh())
    assert_same(compiled(x), x @ compiled.parametrizations.weight.original.tanh().T + compiled.bias)
    compiled._orig_mod = other = network()
    assert isinstance(compiled, nn.Sequential)
    assert_same(compiled(x), other(x))


def test_what_is_compiled_inside_is_inlined(counted):
    inner = stoker.compile(network())
    x = torch.randn(3, 4)
    assert_same(blocking(lambda x: decorated(inner(x)), fullgraph=True)(x), inner._orig_mod(x) * 2)
    assert (counted().calls_compiled, counted().calls_eager, counted().graphs) == (1, 0, 1)


def test_a_cycle_through_a_compiled_method_is_collected():
    model = network()
    model.forward = blocking(model.forward)
    model(torch.randn(3, 4)).sum().backward()
    watched = weakref.ref(model), weakref.ref(model[0].weight)
    del model
    gc.collect()
    assert [reference() for reference in watched] == [None, None]


def test_equal_blocks_and_repeated_wrapping_share_one_plan(counted):
    for _ in range(12):
        check(network(), torch.randn(3, 4))
    assert counted().traces + counted().cache_hits == counted().graphs == 1


def test_reset_forgets_plans_but_not_the_cache(counted):
    compiled = blocking(lambda x: x.exp() - 17)
    for _ in range(2):
        compiled(torch.ones(2))
        stoker.wait()
        stoker.reset()
    assert (counted().traces, counted().cache_hits, counted().calls_compiled) == (1, 1, 2)


def test_the_recompile_limit_belongs_to_each_callable_and_says_what_changed(counted):
    def apply(x, name):
        return getattr(x, name)()

    compiled, x = blocking(apply, recompile_limit=2), torch.rand(3)
    with pytest.warns(stoker.StokerWarning, match="recompile_limit of 2.*name was text with hash") as caught:
        for name in ("sin", "cos", "tan", "exp", "sin"):
            assert_same(compiled(x, name), apply(x, name))
    assert len(caught) == 1
    assert (counted().calls_compiled, counted().calls_eager, counted().recompiles) == (3, 2, 1)
    check(apply, x, "tan", recompile_limit=2)


def test_fullgraph_names_the_users_line():
    with pytest.raises(stoker.Unsupported, match=r"(?s)test_api\.py.*in with_break.*y\.numpy\(\)"):
        stoker.compile(with_break, fullgraph=True)(torch.ones(3))


def test_the_users_own_exception_comes_out_even_under_fullgraph(counted):
    def refuse(x):
        raise KeyError(x.dim())

    with pytest.raises(KeyError, match="1"):
        blocking(refuse, fullgraph=True)(torch.ones(3))
    assert (counted().calls_compiled, counted().calls_eager, counted().failures) == (0, 0, 0)


def test_a_break_is_compiled_only_if_it_captures_tensor_work(counted):
    def twice(x):
        y = x.sin()
        y.data_ptr()
        return y.cos()

    x = torch.ones(3)
    check(twice, x, fullgraph=False)
    assert counted().graph_breaks == 1 and counted().graphs == 2
    assert blocking(lambda x: x.data_ptr())(x) == x.data_ptr()
    assert (counted().calls_compiled, counted().calls_eager) == (1, 1)


def test_explain_reports_graphs_breaks_guards_kernels_and_recompiles():
    x = torch.ones(64, 64)
    report = stoker.explain(with_break)(x)
    assert_same(report.result, with_break(x))
    assert report.compiled and len(report.graphs) == 2 and report.guards
    assert (report.breaks[0].file, report.breaks[0].line) == (__file__, with_break.__code__.co_firstlineno + 2)
    explained = stoker.explain(lambda x: x.sin().cos() * 19)
    assert not explained(x).recompiles
    report = explained(x.double())
    assert len(report.kernels) == 1 and "64" in report.recompiles[0]
    assert all(title in str(report) for title in ("Compiled call", "Recompiles", "Graphs", "Kernels", "Guards"))


def test_explain_says_why_a_call_ran_eagerly():
    report = stoker.explain(stoker.compile(lambda x: x - 23, on_miss="raise"))(torch.ones(2))
    assert not report.compiled and "on_miss" in report.eager_reasons[0]


def test_verified_calls_run_compiled():
    check(network(), torch.randn(3, 4), options={"verify": 2})


def test_each_log_topic_prints(processes):
    topics = "bytecode,source,graph,guards,breaks,recompiles,kernels"
    script = """
        import torch, stoker
        @stoker.compile(background=False)
        def noisy(x):
            return (x.sin() + x).data_ptr()
        noisy(torch.ones(64)), noisy(torch.ones(64).double())
        print("{}")
    """
    log = processes.run(script, STOKER_LOG=topics)["stderr"]
    assert [topic for topic in topics.split(",") if f"[stoker {topic}] noisy" not in log] == []


def test_import_is_light_and_install_routes_torch_compile(processes):
    report = processes.run("""
        import json, os, sys, stoker
        at_import = {"torch": "torch" in sys.modules, "threads": len(os.listdir("/proc/self/task"))}
        import torch
        stoker.install()
        os.environ["STOKER_BACKGROUND"] = "0"
        model = torch.nn.Linear(2, 2)
        model.compile()
        torch.compile(lambda x: x + 1, mode="reduce-overhead")(model(torch.ones(2)))
        print(json.dumps({**at_import, "compiled": stoker.stats().calls_compiled, "eager": stoker.stats().calls_eager}))
    """)
    assert report == {"torch": False, "threads": 1, "compiled": 2, "eager": 0, "stderr": ""}


def test_a_collection_may_start_while_a_function_is_being_wrapped():
    threshold, kept = gc.get_threshold(), []
    options = stoker._native.options_of(stoker.compile(torch.sin))
    try:
        for allocations in range(1, 8):
            gc.set_threshold(allocations)
            for _ in range(300):
                # With no spare dict left, the wrapper's own is a new allocation, which can start a collection.
                kept += [[{} for _ in range(100)], stoker._native.Compiled(torch.sin, options)]
    finally:
        gc.set_threshold(*threshold)
    assert gc.isenabled() and kept[-1].__wrapped__ is torch.sin
