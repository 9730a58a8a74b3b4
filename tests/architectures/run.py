"""Trains each architecture across the swap, compiled first and with default settings, and compares it with eager.

Before each step an eager twin gets the same weights, batch and seed. Both are measured against a twin in a wider type,
and stoker differs if it is much further from that than eager is. Exits with 1 if any differs.
"""

import argparse
import collections
import contextlib
import copy
import itertools
import multiprocessing
import os
import re
import sys
import tempfile
import warnings

import stoker
import torch
from catalogue import ARCHITECTURES
from torch.utils._pytree import tree_map_only

STEPS = 3
# stoker may be this many times as far from the reference as eager, or within the floor.
MARGIN, FLOOR = 4, 1e-4


def outcome(run, model, batch, seed, autocast):
    """The output, the loss and the gradients of one step."""
    model.zero_grad()
    torch.manual_seed(seed)
    with torch.autocast(next(model.parameters()).device.type, torch.bfloat16, enabled=autocast):
        output = run(*batch[0], **batch[1])
    output = output if isinstance(output, torch.Tensor) else output[0]
    loss = (output - torch.randn(output.shape).to(output.device)).square().mean()
    loss.backward()
    return [output.detach(), loss.detach()], {name: weight.grad for name, weight in model.named_parameters()}


def distance(got, want):
    """The worst relative error. A gradient counts as at least a hundredth of the largest, since some are only noise."""
    if any((gradient is None) != (want[1][name] is None) for name, gradient in got[1].items()):
        return torch.inf
    gradients = [(got[1][name], gradient) for name, gradient in want[1].items() if gradient is not None]
    least = max(gradient.norm() for _, gradient in gradients) / 100
    errors = [(ours - theirs).norm() / theirs.norm() for ours, theirs in zip(got[0], want[0], strict=True)]
    errors += [(ours - theirs).norm() / max(theirs.norm(), least) for ours, theirs in gradients]
    return torch.stack([error.double() for error in errors]).nan_to_num(torch.inf).max().item()


def turn_on_checkpoints(model):
    """Each library has a switch of its own, and some models have none."""
    switches = ("gradient_checkpointing_enable", "enable_gradient_checkpointing", "set_grad_checkpointing")
    for switch in (getattr(model, name) for name in switches if hasattr(model, name)):
        with contextlib.suppress(ValueError, AssertionError):
            switch()


def train(name, autocast, options):
    def draw():
        return tree_map_only(torch.Tensor, lambda tensor: tensor.to(options.device), draw_on_cpu())

    torch.manual_seed(0)
    model, draw_on_cpu = ARCHITECTURES[name]()
    model.to(options.device)
    if options.checkpoints:
        turn_on_checkpoints(model)
    compiled, optimizer = stoker.compile(model.train()), torch.optim.AdamW(model.parameters(), 1e-4)
    before, problems = stoker.stats(), []
    for step in range(STEPS):
        batch, twin, wide = draw(), copy.deepcopy(model), copy.deepcopy(model)
        ours = outcome(compiled, model, batch, step, autocast)
        eager = outcome(twin, twin, batch, step, autocast)
        if distance(ours, eager) > FLOOR:
            if not autocast:
                widen = lambda tensor: tensor.double() if tensor.is_floating_point() else tensor  # noqa: E731
                wide, batch = wide.double(), tree_map_only(torch.Tensor, widen, batch)
            reference = outcome(wide, wide, batch, step, False)
            errors = distance(ours, reference), distance(eager, reference)
            if not errors[0] <= MARGIN * errors[1]:
                problems.append("step {} is {:.2g} from the reference, and eager {:.2g}".format(step, *errors))
        optimizer.step()
        stoker.wait()
    counts, (args, keywords) = stoker.stats() - before, draw()
    if counts.failures or not counts.calls_compiled:
        problems.append(f"{counts.failures} failures, and {counts.calls_compiled} compiled calls")
    with torch.autocast(options.device, torch.bfloat16, enabled=autocast):
        report = stoker.explain(compiled)(*args, **keywords)
    return {"problems": problems, "breaks": [str(it).splitlines()[0] for it in report.breaks], **time_in_aten(report)}


def time_in_aten(report):
    steps = [step for program in report.programs for step in program.steps if step.seconds]
    left = collections.Counter()
    for step in (step for step in steps if step.kind == "aten"):
        left[step.name] += step.seconds / sum(step.seconds for step in steps)
    return {"aten": left}


def attempt(name, options, pipe):
    torch.backends.cudnn.allow_tf32 = False
    warnings.simplefilter("ignore")
    warnings.simplefilter("always", stoker.StokerWarning)
    for autocast in (False, True):
        try:
            pipe.send(train(name, autocast, options))
        except Exception as error:
            pipe.send({"problems": [f"{type(error).__name__}: {error}"[:300]], "breaks": [], "aten": {}})


def in_own_processes(names, options):
    """Yields each name's results in order, with up to `options.jobs` under way."""
    running = collections.deque()
    for name in names:
        reader, writer = multiprocessing.Pipe(duplex=False)
        child = multiprocessing.get_context("fork").Process(target=attempt, args=(name, options, writer))
        child.start()
        writer.close()
        running.append((child, reader))
        if len(running) == options.jobs:
            yield results_of(*running.popleft())
    yield from itertools.starmap(results_of, running)


def results_of(child, reader):
    try:
        return [reader.recv(), reader.recv()]
    except EOFError:
        return [{"problems": ["the process died"], "breaks": [], "aten": {}}] * 2
    finally:
        child.join()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-k", default="", help="a regular expression for the names to run")
    parser.add_argument("--checkpoints", action="store_true", help="turn on the models' gradient checkpointing")
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--jobs", type=int, default=1)
    options = parser.parse_args()
    names = [name for name in ARCHITECTURES if re.search(options.k, name)]
    # Asking the driver whether there is a GPU, as imports do, would spoil it for a forked child.
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
    # Each child would otherwise import it again.
    import transformers.modeling_utils  # noqa: F401

    differing, broken, breaks, aten = 0, 0, collections.Counter(), collections.Counter()
    for name, results in zip(names, in_own_processes(names, options), strict=True):
        differing += any(result["problems"] for result in results)
        broken += any(result["breaks"] for result in results)
        print(f"{name:40}", *(f"{len(it['breaks'])} breaks, {sum(it['aten'].values()):4.0%} ATen;" for it in results))
        for kind, result in zip(("float32", "bfloat16"), results, strict=True):
            print(
                *(f"    DIFFERS in {kind}: {problem}\n" for problem in result["problems"]), sep="", end="", flush=True
            )
            breaks.update(set(result["breaks"]))
            aten.update({operator: share / len(names) / 2 for operator, share in result["aten"].items()})
    print(*(f"{count:4} {reason}" for reason, count in breaks.most_common(10)), sep="\n")
    print(*(f"{share:6.1%} {operator}" for operator, share in aten.most_common(10)), sep="\n")
    print(f"{len(names)} architectures: {differing} differ, {len(names) - broken} have no break,", end=" ")
    print(f"and ATen has {aten.total():.0%} of a forward's time")
    return bool(differing)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as cache:
        os.environ.setdefault("STOKER_CACHE_DIR", cache)
        sys.exit(main())
