"""A new process takes its plans from the cache, and never a stale one."""

LIBRARY = """
    import torch

    SHIFT = 1.0

    def finish(x, power=2):
        return x.tanh() ** power + SHIFT

    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.linear = torch.nn.Linear(16, 16)

        def forward(self, x):
            return finish(self.linear(x)).sum()
"""
JOB = """
    import json, sys, torch, stoker, library
    model = library.Model()
    compiled = stoker.compile(model, background=False)
    for rows in (4, 6, 9):
        x = torch.randn(rows, 16, requires_grad=True)
        got, want = compiled(x), model(x)
        (got - want).backward()
        assert torch.allclose(got, want) and x.grad.abs().max() < 1e-5
    peers = [name for name in ("torch._dynamo", "torch._inductor", "triton", "sympy") if name in sys.modules]
    print(json.dumps({"peers": peers, **vars(stoker.stats())}))
"""


def test_a_restart_neither_traces_nor_builds_until_the_code_changes(processes):
    processes.write("library.py", LIBRARY)
    cold, warm = processes.run(JOB), processes.run(JOB)
    assert cold["traces"] == 2 and cold["local_builds"] > 0
    assert (warm["traces"], warm["local_builds"], warm["cache_hits"]) == (0, 0, 2)
    assert warm["kernels"] == cold["kernels"]

    processes.write("library.py", LIBRARY.replace("power=2", "power=3"))
    edited = processes.run(JOB)
    assert edited["traces"] > 0 and edited["cache_hits"] == 0
    for report in (cold, warm, edited):
        assert (report["calls_compiled"], report["failures"], report["peers"], report["stderr"]) == (3, 0, [], "")


def test_a_plan_is_not_shared_with_another_version(quick):
    quick.write("library.py", LIBRARY)
    quick.run(JOB)
    other = quick.run(JOB.replace("model = library", "torch.version.git_version = 'other'; model = library"))
    assert (other["traces"], other["cache_hits"], other["local_builds"]) == (2, 0, 0)
