"""The persistent cache: reuse, staleness, sharing and damage."""

import json

BLOCKING = ("--options", json.dumps({"background": False}))


EDITS = {
    "constant": ("x * 2.0", "x * 3.0"),
    "operator": ("x * 2.0", "x + 2.0"),
    "global": ("SHIFT = 1.0", "SHIFT = 5.0"),
    "default": ("power=2", "power=3"),
    "class_attribute": ("gain = 1.5", "gain = 2.5"),
    "alias": ("activation = torch.tanh", "activation = torch.sinh"),
    "override": ("def unused(self, x)", "def finish(self, x)"),
}
LIBRARY = """
import torch
SHIFT = 1.0
activation = torch.tanh
def helper(x, power=2):
    return activation(x * 2.0) ** power + SHIFT
class Base(torch.nn.Module):
    gain = 1.5
    def finish(self, x):
        return x * self.gain
class Model(Base):
    def unused(self, x):
        return -x
    def forward(self, x):
        return self.finish(helper(x))
"""


def test_new_weights_are_never_taken_from_the_cache(lab):
    script = """
        import json, os, torch, stoker
        torch.manual_seed(int(os.environ["SEED"]))
        model, x = torch.nn.Sequential(torch.nn.Linear(256, 256), torch.nn.ReLU()).eval(), torch.randn(8, 256)
        compiled, errors = stoker.compile(model, background=False), []
        changes = [lambda w: w, lambda w: w.mul_(2), lambda w: w.data.add_(1), lambda w: w.detach().numpy().fill(0.5)]
        with torch.no_grad():
            for change in changes:
                change(model[0].weight)
                errors += [(compiled(x) - model(x)).abs().max().item() for _ in range(3)]
        print(json.dumps({"error": max(errors)}))
    """
    assert all(lab.script(script, SEED=seed)[0]["error"] < 1e-3 for seed in "01")


def test_an_unusable_cache_folder_costs_one_warning(lab, eager_losses):
    lab.write("not-a-folder", "")
    report = lab.job(STOKER_CACHE_DIR=str(lab.folder / "not-a-folder" / "cache"))
    assert report["losses"] == eager_losses and report["calls_compiled"] >= 6
    assert 1 <= sum("not-a-folder" in line for line in report["stderr"].splitlines()) <= 2


def test_a_bundle_warms_another_machine(lab, eager_losses):
    lab.job()
    elsewhere = {"STOKER_CACHE_DIR": str(lab.folder / "elsewhere")}
    lab.finish(lab.start("stoker", "cache", "export", "plans.bundle"))
    lab.finish(lab.start("stoker", "cache", "import", "plans.bundle", **elsewhere))
    report = lab.job(**elsewhere)
    assert report["losses"] == eager_losses and report["traces"] == report["local_builds"] == 0
