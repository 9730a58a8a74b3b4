"""Plans that are made ahead of time: for inference mode, for sizes of 1, and for another machine."""

import platform

import pytest
import stoker
import torch
from conftest import assert_same


def test_a_plan_from_no_grad_serves_inference_mode(counted):
    model, x = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.ReLU()), torch.randn(3, 4)
    compiled = stoker.compile(model, background=False)
    with torch.no_grad():
        assert not compiled(x).is_inference()
    with torch.inference_mode():
        result = compiled(x.clone())
        assert_same(result, model(x))
    assert (result.is_inference(), counted().traces, counted().calls_compiled) == (True, 1, 2)


def asks(x, _weight):
    return x + torch.is_inference_mode_enabled()


def enables_grad(x, weight):
    with torch.enable_grad():
        return x * weight


def leaves_the_mode(x, _weight):
    with torch.inference_mode(False), torch.no_grad():
        return x * 2


@pytest.mark.parametrize("function", [asks, enables_grad, leaves_the_mode])
def test_code_that_can_tell_gets_a_plan_for_each_mode(function):
    compiled, args = stoker.compile(function, background=False), (torch.ones(2), torch.ones(2, requires_grad=True))
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            got, want = compiled(*args), function(*args)
        assert_same((got, got.is_inference()), (want, want.is_inference()))


def test_warming_with_open_sizes_covers_sizes_of_one(counted):
    layer = torch.nn.Linear(4, 4)

    def serve(batch):
        return layer(batch["x"]) * batch["mask"][..., None]

    def batch_of(*sizes):
        return {"x": torch.randn(*sizes, 4), "mask": torch.rand(sizes)}

    with torch.no_grad():
        stoker.warm(stoker.compile(serve, dynamic=True), batch_of(4, 7))
        stoker.wait()
        server = stoker.compile(serve, dynamic=True, on_miss="raise", background=False)
        for batch in (batch_of(1, 9), batch_of(5, 1), batch_of(1, 1), batch_of(3, 8)):
            assert_same(server(batch), serve(batch))
    assert (counted().traces, counted().calls_compiled) == (4, 4)


SERVER = """
    import json, stoker, torch
    double = stoker.compile(lambda x: x.sin() * 2, background=False)
    x = torch.arange(40.0)
    assert torch.allclose(double(x), x.sin() * 2, atol=1e-6)
    stoker.wait()
    print(json.dumps(vars(stoker.stats())))
"""


@pytest.mark.skipif(platform.machine() != "x86_64", reason="other processors have one target")
def test_each_target_has_plans_of_its_own_and_wider_ones_are_built_but_not_run(quick):
    runs = [quick.run(SERVER, STOKER_TARGET=target) for target in ("sse2", "avx512", "sse2", "avx512")]
    is_wide = torch.backends.cpu.get_cpu_capability() == "AVX512"
    assert [(run["traces"], run["calls_compiled"]) for run in runs] == [(1, 1), (1, is_wide), (0, 1), (0, is_wide)]
    assert runs[1]["local_builds"] == 1
