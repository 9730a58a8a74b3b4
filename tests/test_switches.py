"""The switches that scripts written for `torch.compile` use. docs/torch-compile.md has the table."""

import functools
import io
import os
import warnings

import pytest
import stoker
import torch
import torch._dynamo
from conftest import assert_same, check
from torch import nn

blocking = functools.partial(stoker.compile, background=False, backend="eager")


@pytest.mark.parametrize("mode", ["default", "lite", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs"])
def test_every_mode_compiles(mode):
    check(lambda x: x.t(), torch.randn(3, 2), mode=mode)


@pytest.mark.parametrize("keywords", [{"options": {"shape_padding": True}}, {"dynamic_shapes": {"x": None}}])
def test_what_is_ignored_gets_one_notice_at_the_users_line(keywords):
    with warnings.catch_warnings(record=True, action="always") as caught:
        for _ in range(3):
            stoker.compile(torch.sin, **keywords)
    assert [(warning.category, warning.filename) for warning in caught] == [(stoker.StokerWarning, __file__)]


@pytest.mark.parametrize("recursive", [True, False])
def test_a_disabled_function_runs_for_real(recursive, counted):
    aside = torch.compiler.disable(lambda x: x + torch.compiler.is_compiling(), recursive=recursive)
    check(lambda x: aside(x.sin()).cos(), torch.randn(3), fullgraph=False, backend="eager")
    assert counted().graphs == 2


@pytest.mark.parametrize("target", [lambda x: x.sin(), torch.nn.Tanh()])
def test_disable_takes_a_compiled_callable_back(target, counted):
    x = torch.randn(3)
    assert torch.equal(torch.compiler.disable(blocking(target))(x), target(x))
    assert counted().calls_compiled == 0


def test_graph_break_breaks():
    def halves(x):
        y = x.sin()
        torch._dynamo.graph_break()
        return y.cos()

    assert [stop.code for stop in stoker.explain(blocking(halves))(torch.ones(2)).breaks] == ["B003"]


def test_hints_and_wrappers_inside_traced_code_break_nothing():
    allowed = torch.compiler.allow_in_graph(lambda x: x * 2)
    region = torch.compiler.nested_compile_region(torch._dynamo.dont_skip_tracing(lambda x: x - 1))

    def hinted(x):
        # Run for real, these would import and start torch's own compiler.
        if torch.compiler.is_compiling():
            torch.compiler.cudagraph_mark_step_begin()
            x = torch.compile(torch.positive)(x)
        torch._dynamo.mark_static(x, 0)
        torch._dynamo.mark_static_address(x)
        return region(allowed(x))

    check(hinted, torch.randn(3), backend="eager")


def test_a_constant_result_is_asked_for_once_and_never_comes_from_the_cache(counted):
    def make(answer, asked):
        @torch.compiler.assume_constant_result
        def width(name):
            asked.append(os.getppid() and name)
            return answer

        return blocking(lambda x: x * width("a") + width(name="b") + width("a"), fullgraph=True)

    for answer in (2, 3):
        compiled = make(answer, asked := [])
        assert [compiled(torch.ones(())).item() for _ in range(2)] == [3 * answer] * 2
        assert asked == ["a", "b"]
        stoker.wait()
        stoker.reset()
    assert counted().calls_compiled == 4


@pytest.mark.parametrize(
    ("mark", "graphs"),
    [
        (lambda x: None, 2),
        (lambda x: torch._dynamo.mark_dynamic(x, 1), 1),
        (lambda x: torch._dynamo.mark_dynamic(x, -1), 1),
        (lambda x: torch._dynamo.maybe_mark_dynamic(x, 1), 1),
        (lambda x: torch._dynamo.decorators.mark_unbacked(x, 1), 1),
        (lambda x: torch._dynamo.mark_static(x), 3),
    ],
)
def test_marks_choose_the_symbolic_sizes(mark, graphs, counted, request):
    # A function of its own, so that no case finds another's plans in the cache.
    compiled = blocking(eval(f"lambda x: x + len({request.node.name!r})"))
    for size in (3, 4, 5):
        mark(x := torch.zeros(2, size))
        assert compiled(x).shape == (2, size)
    assert (counted().graphs, counted().calls_compiled) == (graphs, 3)


def test_stances(counted):
    compiled, x = blocking(lambda x: x - 37), torch.ones(2)
    with torch.compiler.set_stance("eager_then_compile"):
        compiled(x)
    with torch.compiler.set_stance("force_eager"):
        compiled(x)
    assert (counted().calls_compiled, counted().calls_eager) == (1, 1)
    with torch.compiler.set_stance("eager_on_recompile"):
        compiled(x), compiled(x.double())
    assert (counted().calls_compiled, counted().calls_eager) == (2, 2)
    with torch.compiler.set_stance("fail_on_recompile"), pytest.raises(RuntimeError, match="f64|float64"):
        compiled(x), compiled(x.double())
    assert (counted().calls_compiled, counted().traces) == (3, 1)


@pytest.mark.parametrize("variable", ["TORCH_COMPILE_DISABLE", "TORCHDYNAMO_DISABLE"])
def test_the_environment_disables(variable, monkeypatch):
    monkeypatch.setenv(variable, "1")
    assert stoker.compile(torch.sin) is torch.sin


def test_dynamos_settings(counted):
    compiled, x = blocking(lambda x, name: getattr(x, name)() + 41), torch.ones(2)
    with torch._dynamo.config.patch(disable=True):
        compiled(x, "sin")
    assert (counted().calls_eager, counted().traces) == (1, 0)
    with torch._dynamo.config.patch(cache_size_limit=1), pytest.warns(stoker.StokerWarning, match="limit of 1"):
        compiled(x, "sin"), compiled(x, "cos")
    with torch._dynamo.config.patch(assume_static_by_default=False):
        compiled = blocking(lambda x: x + 43)
    compiled(torch.ones(2)), compiled(torch.ones(3))
    assert counted().traces == 2


def test_torchs_logs_print_stokers_topics(capfd):
    torch._logging.set_logs(graph_breaks=True, graph_code=True)
    try:
        blocking(lambda x: (x + 47).data_ptr())(torch.ones(2))
    finally:
        torch._logging.set_logs()
    log = capfd.readouterr().err
    assert "[stoker breaks]" in log and "[stoker graph]" in log and "[stoker guards]" not in log


def test_a_decorated_class_stays_a_class(counted):
    @blocking
    class Doubling(nn.Linear):
        def forward(self, x):
            return super().forward(x) * 2

    model, x = Doubling(2, 2), torch.randn(2)
    assert type(model) is Doubling
    assert_same(model(x), model.forward(x))
    assert counted().calls_compiled == 1


def test_a_module_may_keep_a_compiled_call_of_its_own(counted):
    model, x = nn.Linear(2, 2), torch.randn(2)
    model._compiled_call = blocking(model.__call__)
    compiled = blocking(model)
    compiled._compiled_call = None
    assert compiled._orig_mod is model
    assert_same(compiled(x), model(x))


def test_a_checkpoint_of_torchs_wrapper_loads():
    trained, fresh = nn.Linear(2, 2), nn.Linear(2, 2)
    torch.save({f"0._orig_mod.{key}": value for key, value in trained.state_dict().items()}, file := io.BytesIO())
    nn.Sequential(stoker.compile(fresh)).load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    assert torch.equal(fresh.weight, trained.weight)


SCRIPT = """
import json, os, subprocess, sys, warnings
facts = {"torch_before": "torch" in sys.modules, "argv": sys.argv, "own_site": os.environ.get("OWN_SITE")}
child = "import sys; print('stoker' in sys.modules)"
facts["child"] = subprocess.run([sys.executable, "-c", child], capture_output=True, text=True).stdout.strip()
import stoker, torch
model = torch.compile(torch.nn.Linear(2, 2), backend="eager").eval()
model.dynamo_ctx(model._orig_mod.forward)(model(torch.ones(2)))
facts |= {"dynamo_before": "torch._dynamo" in sys.modules, "keys": list(model.state_dict())}
facts["recognised"] = isinstance(model, torch._dynamo.OptimizedModule)
torch.compiler.reset()
before = stoker.stats()
facts["handed"] = []
stoker._handover.replaced_compile = lambda function, **_: facts["handed"].append(function.__module__) or function
with warnings.catch_warnings(record=True, action="always") as caught:
    facts["cond"] = torch.cond(torch.tensor(True), torch.sin, torch.cos, (torch.zeros(()),)).item()
    facts["other_backend"] = torch.compile(torch.cos, backend="eager_debug")(torch.zeros(())).item()
facts["notices"] = [str(warning.message) for warning in caught if warning.category is stoker.StokerWarning]
model(torch.ones(2))
after = stoker.stats()
facts |= {"compiled": after.calls_compiled, "looked_up": (after - before).cache_hits + (after - before).cache_misses}
print(json.dumps(facts))
"""


def test_run_routes_an_unchanged_script_and_the_pythons_that_it_starts(processes):
    processes.write("user.py", SCRIPT)
    (processes.folder / "site").mkdir()
    processes.write("site/sitecustomize.py", "import os; os.environ['OWN_SITE'] = str(os.getpid() and 'ran')")
    launcher = """
        import os, runpy, sys
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [os.path.abspath("site"), os.getenv("PYTHONPATH")]))
        sys.argv[1:] = ["run", "user.py", "--help"]
        runpy.run_module("stoker")
    """
    facts = processes.run(launcher, STOKER_BACKGROUND="0")
    del facts["stderr"]
    assert facts == {
        "torch_before": False,
        "argv": ["user.py", "--help"],
        "own_site": "ran",
        "child": "True",
        "dynamo_before": False,
        "keys": ["weight", "bias"],
        "recognised": True,
        "handed": ["torch._higher_order_ops.cond", "torch"],
        "cond": 0.0,
        "other_backend": 1.0,
        "notices": ["stoker has no backend 'eager_debug', so the original torch.compile handles it"],
        "compiled": 3,
        "looked_up": 1,
    }
