"""Two ranks on gloo train as in eager, although each swaps to its plans at another step."""

import json
import subprocess
import sys

import pytest

STEPS = 6
RANK = f"""
    import json, sys, torch, stoker
    import torch.distributed as dist
    from torch import nn
    from torch.distributed.fsdp import fully_shard
    from torch.nn.parallel import DistributedDataParallel

    class Averaging(nn.Module):
        def forward(self, x):
            mean = x.detach().mean(0)
            dist.all_reduce(mean)
            return (x - mean / 2).tanh()

    def network(*more):
        torch.manual_seed(0)
        return nn.Sequential(*(nn.Sequential(nn.Linear(8, 8), nn.GELU(), nn.LayerNorm(8)) for _ in range(2)), *more)

    def sharded():
        model = network()
        for part in (*model, model):
            fully_shard(part)
        return model

    def in_place(compile, model):
        model._compiled_call_impl = compile(model._call_impl)  # as Module.compile does
        return model

    def train(model):
        optimizer, losses = torch.optim.SGD(model.parameters(), lr=0.1), []
        torch.manual_seed(rank)
        for _ in range({STEPS}):
            loss = (model(torch.randn(4, 8)) - torch.randn(4, 8)).square().mean()
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            losses.append(loss.item())
        return losses

    rank, reports = int(sys.argv[1]), {{}}
    dist.init_process_group("gloo", init_method=sys.argv[2], rank=rank, world_size=2)
    layouts = {{
        "compiled_inside_ddp": lambda compile: DistributedDataParallel(compile(network())),
        "compiled_around_ddp": lambda compile: compile(DistributedDataParallel(network())),
        "compiled_around_fsdp": lambda compile: compile(sharded()),
        "compiled_in_place_around_fsdp": lambda compile: in_place(compile, sharded()),
        "all_reduce": lambda compile: compile(network(Averaging())),
    }}
    for name, make in layouts.items():
        stoker.reset()
        want, before = train(make(lambda model: model)), stoker.stats()
        got = train(make(stoker.compile(swap_after=rank)))
        reports[name] = {{"got": got, "want": want, **vars(stoker.stats() - before)}}
    dist.destroy_process_group()
    print(json.dumps(reports))
"""


def test_two_ranks_train_as_in_eager_and_swap_at_different_steps(processes):
    script, meeting = processes.write("rank.py", RANK), (processes.folder / "meeting").as_uri()
    environment = {**processes.environment, "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    commands = [[sys.executable, script, str(rank), meeting] for rank in range(2)]
    ranks = [subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) for command in commands]
    try:
        outputs = [rank.communicate(timeout=300)[0] for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()
    assert [rank.returncode for rank in ranks] == [0, 0]

    first, second = map(json.loads, outputs)
    for layout in first:
        for report in first[layout], second[layout]:
            assert report["got"] == pytest.approx(report["want"], rel=1e-4), layout
            assert report["failures"] == 0, layout
        assert first[layout]["calls_compiled"] == STEPS, layout
        assert 0 < second[layout]["calls_compiled"] < STEPS, layout
    inside = first["compiled_inside_ddp"], second["compiled_inside_ddp"]
    assert sum(report["local_builds"] for report in inside) == inside[0]["kernels"] > 0


def test_ddp_reduces_a_bucket_before_earlier_layers_have_their_gradients(quick):
    script = """
        import copy, json, torch, stoker
        from torch import nn
        class Layer(nn.Linear):
            def forward(self, x):
                return nn.functional.dropout(super().forward(x).tanh(), 0.2)
        class Model(nn.Module):
            def __init__(self):
                super().__init__()
                self.layers = nn.ModuleList(Layer(2600, 2600) for _ in range(3))
            def forward(self, x):
                for layer in self.layers:
                    x = x + layer(x)
                return x.square().mean()
        torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
        model, x, events = Model(), torch.randn(4, 2600, requires_grad=True), []
        eager, compiled = copy.deepcopy(model), stoker.compile(model, background=False, fullgraph=True)
        parallel = nn.parallel.DistributedDataParallel(compiled)
        def reduce(_, bucket):
            events.append("reduce")
            (done := torch.futures.Future()).set_result(bucket.buffer())
            return done
        parallel.register_comm_hook(None, reduce)
        x.register_hook(lambda _: events.append("first layer"))
        # DDP makes its buckets after the first step.
        for network in eager, parallel, eager, parallel:
            torch.manual_seed(0), events.clear()
            network(x).backward()
        torch.testing.assert_close(*([weight.grad for weight in each.parameters()] for each in (model, eager)))
        print(json.dumps({"events": events, **vars(stoker.stats())}))
    """
    report = quick.run(script, GLOO_SOCKET_IFNAME="lo")
    assert report["events"][:2] == ["reduce", "reduce"] and "first layer" in report["events"]
    assert (report["calls_compiled"], report["traces"], report["failures"]) == (2, 1, 0)
