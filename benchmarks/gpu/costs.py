#!/usr/bin/env python3
"""What a step costs on a GPU, as far as that can be counted without one. It exits with 1 if a target is missed.

Each workload runs at full size on the stand-in for a GPU, which here computes nothing. So launches, and the counts
of torch's allocator, are those of a real step. Bytes come from the lowered plan, and the rest from the cubins.

  launches  stoker's kernels + calls of ATen's operators, in a step   eager   the calls in eager's step
  MiB       read and written by stoker's kernels                      least   all bytes moved, over the least possible
  memory    the peak in a step, weights and all, over eager's         wide    the share of those MiB in 16-byte kernels
  regs      the most registers of any kernel                          warps   the lowest occupancy of a large kernel
"""

from __future__ import annotations

import argparse
import collections
import gc
import json
import os
import re
import subprocess
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path
from typing import Any

sys.path.append(str(Path(__file__).parents[2] / "tests/cuda"))

import stand_in
import surveying

ARCHITECTURES = [80, 90]
SHARED_BYTES = {80: 164 << 10, 90: 228 << 10}
#: A kernel that moves less is over in a few microseconds, however it does so.
LARGE_BYTES = 16 << 20
#: In place of a half, for a kernel that keeps sums over columns in registers. See docs/cuda.md.
SUMMING_OCCUPANCY = 0.25
OPTIMIZER = "adamw_gpt2"
X = 16384 * 4096 * 2
#: The bytes of the forward and of the backward, where each reads its large operands and writes its results once.
#: The caller may change an input that eager does not save, so the forward must leave the backward a tensor of its own.
LEAST_BYTES = {
    "kernel_norm_swiglu": (3.5 + 2.5) * X,
    "kernel_layer_norm": (2 + 3) * 65536 * 768 * 2,
    "kernel_bias_gelu": (3 + 3) * X,
    "kernel_cross_entropy": (2 + 2) * 4096 * 50257 * 2,
    "kernel_softmax": (2 + 3) * X,
    "kernel_rotary": (2 + 2) * X,
    "kernel_transposed_add": 3 * X,
    # No cache holds the tensor between its statistics and their use, so each direction reads twice.
    "kernel_batch_norm": (3 + 5) * 64 * 256 * 56 * 56 * 2,
    "kernel_dropout_residual": (4 + 4) * X,
    "kernel_embedding": (2 * 16384 + 16384 + 32000) * 2048 * 2,
}


def optimizer_step(compile: Any) -> Any:
    """AdamW over GPT-2's weights."""
    import torch
    from transformers import GPT2Config, GPT2LMHeadModel
    from workloads import placed

    parameters = list(placed(lambda: GPT2LMHeadModel(GPT2Config())).parameters())
    for parameter in parameters:
        parameter.grad = torch.ones_like(parameter)
    optimizer = torch.optim.AdamW(parameters)
    optimizer.step()
    return compile(lambda: optimizer.step())


def all_workloads() -> dict[str, Any]:
    from workloads import WORKLOADS

    return WORKLOADS | {OPTIMIZER: optimizer_step}


def observe(build: Any, compile: Any) -> dict[str, Any]:
    """The calls and the peak memory of a step that follows the first."""
    import torch

    gc.collect()
    others = torch.cuda.memory_allocated()
    step = build(compile)
    step()
    stand_in.take_log()
    gc.collect()
    torch.cuda.reset_peak_memory_stats()
    step()
    calls = collections.Counter(call.get("name", call["kind"]) for call in stand_in.take_log())
    return {"calls": calls, "memory": torch.cuda.max_memory_allocated() - others}


def serve(pattern: str, folder: Path) -> None:
    """Runs on the stand-in. Each case's plans are moved to a folder of its own."""
    import stoker

    stand_in.attach()
    for name, build in all_workloads().items():
        eager = None
        for sizes in ("fixed", "symbolic"):
            if not re.search(pattern, f"{name}/{sizes}"):
                continue
            eager, before = eager or observe(build, lambda target: target), stoker.stats()
            keywords = {"background": False, "dynamic": sizes == "symbolic", "options": {"verify": 0}}
            ours = observe(build, lambda target, keywords=keywords: stoker.compile(target, **keywords))
            stoker.wait()
            stats, own = stoker.stats() - before, folder / f"{name}-{sizes}"
            (own / "v1").mkdir(parents=True)
            plans = Path(os.environ["STOKER_CACHE_DIR"], "v1/plans")
            plans.rename(own / "v1/plans")
            plans.mkdir()
            stoker.reset()
            row = {"name": name, "sizes": sizes, "eager": eager, "ours": ours, "folder": str(own)}
            print(json.dumps(row | {"compiled": not (stats.calls_eager or stats.failures)}), flush=True)


def access_widths(cubin: str) -> dict[str, collections.Counter[str]]:
    """By function, how many instructions load or store global memory, by their names and bits."""
    roots = find_spec("nvidia").submodule_search_locations
    disassembler = next(path for root in roots for path in Path(root).glob("*/bin/nvdisasm"))
    text = subprocess.run([disassembler, "-c", cubin], capture_output=True, text=True, check=True).stdout
    _, *parts = re.split(r"(?m)^\.text\.(\w+):", text)
    access = re.compile(r"\b(LDG|STG)\.E\S*?(?:\.[US]?(8|16|64|128))?(?:\.[A-Z]+)* ")
    return {
        name: collections.Counter(f"{kind}{bits or 32}" for kind, bits in access.findall(code))
        for name, code in zip(parts[::2], parts[1::2], strict=True)
    }


def occupancy(usage: surveying.Usage, threads: int, architecture: int) -> float:
    """The share of a multiprocessor's 64 warps that can be resident."""
    warps = threads // 32
    by_registers = 4 * (16384 // (32 * -(-usage.registers // 8) * 8)) // warps
    by_memory = SHARED_BYTES[architecture] // (usage.shared_bytes + 1024)
    return min(by_registers, by_memory, 32, 64 // warps) * warps / 64


def judge(row: dict[str, Any], verbose: bool) -> list[str]:
    """Prints the case's line, and gives the targets that it misses."""
    name, folder, calls = row["name"], Path(row["folder"]), row["ours"]["calls"]
    report = surveying.survey(folder, folder, ARCHITECTURES, "--launched")
    kernels = [step for step in report["steps"] if "function" in step]
    usages = {architecture: surveying.usages(report, architecture) for architecture in ARCHITECTURES}
    widths = collections.defaultdict(list)
    for build in report["builds"]:
        for function, counts in access_widths(build["cubin"]).items():
            widths[function].append(counts)
    for step in kernels:
        own = {architecture: usages[architecture][step["function"]] for architecture in ARCHITECTURES}
        step["registers"] = max(usage.registers for usage in own.values())
        step["local"] = max(usage.local_bytes for usage in own.values())
        step["occupancy"] = min(occupancy(usage, step["threads"], each) for each, usage in own.items())
        step["wide"] = not step["unpacked"] and all(it["LDG128"] + it["STG128"] for it in widths[step["function"]])

    large, moved = [step for step in kernels if step["bytes"] >= LARGE_BYTES], sum(step["bytes"] for step in kernels)
    excess = sum(step["bytes"] for step in report["steps"]) / LEAST_BYTES[name] if name in LEAST_BYTES else None
    memory = row["ours"]["memory"] / max(row["eager"]["memory"], 1)
    lowest = min((step["occupancy"] for step in large), default=1)
    launches = calls.get("launch", 0)
    cells = [
        f"{launches} + {sum(calls.values()) - launches}",
        sum(row["eager"]["calls"].values()),
        f"{moved / 2**20:.0f}",
        f"{excess:.2f}" if excess else "",
        f"{memory:.2f}",
        f"{sum(step['bytes'] for step in kernels if step['wide']) / max(moved, 1):.0%}",
        max((step["registers"] for step in kernels), default=0),
        f"{lowest:.0%}",
    ]
    print(f"{name:24}{row['sizes']:9}" + "".join(f"{cell:>10}" for cell in cells), flush=True)
    for step in {(step.get("function"), step["title"]): step for step in report["steps"] if verbose}.values():
        details = f"{step['bytes'] / 2**20:8.1f} MiB  {step['title'][:60]}"
        if "function" in step:
            details += ": {function} {blocks} x {threads}, {registers} registers, {local} B local".format(**step)
            details += "".join(f", {count} {kind}" for kind, count in sorted(widths[step["function"]][-1].items()))
        print(details)

    missed = {
        "it was not compiled": not row["compiled"],
        "it moves over 1.15 times its least bytes": excess and excess > 1.15,
        "a large kernel has narrow accesses": not all(step["wide"] for step in large),
        "a kernel uses local memory": any(step["local"] for step in kernels),
        "a kernel uses a workspace": any(step["workspace"] for step in kernels),
        "a large kernel's occupancy is too low": any(
            step["occupancy"] < (SUMMING_OCCUPANCY if step["sums_columns"] else 0.5) for step in large
        ),
        "dropout is launched alone": name == "train_gpt2" and "native_dropout" in calls,
        "it takes over four launches": name == OPTIMIZER and sum(calls.values()) > 4,
        "its memory is over 0.75 of eager's": name in ("train_gpt2", "train_llama") and memory > 0.75,
    }
    return [f"{name}, {row['sizes']}: {target}" for target, is_missed in missed.items() if is_missed]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("-k", dest="pattern", default="", help="only cases such as train_gpt2/fixed that match this")
    parser.add_argument("-v", dest="verbose", action="store_true", help="a line for each distinct step")
    parser.add_argument("--keep", type=Path, help="leave the plans, sources and cubins in this new folder")
    parser.add_argument("--serve", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.serve:
        serve(options.pattern, options.serve)
        return 0

    columns = ["launches", "eager", "MiB", "least", "memory", "wide", "regs", "warps"]
    print(f"{'workload':24}{'sizes':9}" + "".join(f"{column:>10}" for column in columns))
    with tempfile.TemporaryDirectory() as scratch:
        settings = {"STAND_IN_HOLLOW": "1", "STOKER_CACHE_DIR": f"{scratch}/cache", "TRANSFORMERS_VERBOSITY": "error"}
        environment = os.environ | stand_in.build(Path(scratch)) | settings
        command = [sys.executable, __file__, "-k", options.pattern, "--serve", options.keep or scratch]
        with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE) as child:
            missed = [miss for line in child.stdout for miss in judge(json.loads(line), options.verbose)]
    print("".join(f"\nMissed: {miss}" for miss in missed))
    return int(bool(missed or child.returncode))


if __name__ == "__main__":
    sys.exit(main())
