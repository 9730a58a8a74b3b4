"""Runs cases until the time is up, and shrinks and saves those that fail. It never loads stoker itself."""

from __future__ import annotations

import argparse
import collections
import dataclasses
import json
import os
import random
import sys
import tempfile
import time
import warnings
from pathlib import Path

from fuzz import damage
from fuzz.case import Case, Verdict
from fuzz.shrink import shrink
from fuzz.subject import LostError, Subject

ROOT = Path(__file__).resolve().parents[2]

# Each kind of case with its share of the time. Those that end in "-c" go through the C compiler.
SHARES = {"control": 3, "values": 4, "sweeps": 2, "guards": 3, "cpython": 2, "tensors": 4, "layers": 4, "decoders": 1}
SHARES |= {"operators": 4, "histories": 4, "aliases": 2, "special": 3}
SHARES |= {"tensors-c": 2, "operators-c": 2, "layers-c": 2}

# A process is replaced after this many cases, and the new one repeats the last few from the cache.
CASES_PER_PROCESS = 1500
REPEATED_CASES = 30


class Fuzzer:
    def __init__(self, folder: Path, options: argparse.Namespace) -> None:
        self.options, self.folder = options, folder
        paths = [str(ROOT / "tests"), *filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))]

        def python(name: str, **more: str) -> Subject:
            more |= {"STOKER_CACHE_DIR": str(folder / name / "cache"), "STOKER_CACHE_SIZE": "300 MB"}
            more |= {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, paths)), "OMP_WAIT_POLICY": "passive"}
            return Subject([sys.executable, "-X", "faulthandler", "-m", "fuzz.worker"], folder / name, **more)

        self.interpreted, self.native = python("tiles", CC=str(folder / "no-compiler")), python("c")
        self.decoders = Subject([str(options.decoders.resolve())], folder / "decoders")
        self.samples: dict[str, list[str]] = {}
        self.passed: dict[Subject, list[tuple[str, int, Case]]] = collections.defaultdict(list)
        self.tally: dict[str, collections.Counter[str]] = collections.defaultdict(collections.Counter)
        self.finds = 0
        self.start = time.monotonic()

    def subject(self, kind: str) -> Subject:
        return self.decoders if kind == "decoders" else self.native if kind.endswith("-c") else self.interpreted

    def generate(self, kind: str, seed: int) -> Case | None:
        if kind == "decoders":
            if "plan" not in self.samples:
                self.samples = self.decoders.ask({"samples": str(self.interpreted.folder / "cache")})
            return damage.generate(random.Random(seed), self.samples)
        try:
            answer = self.subject(kind).ask({"generate": kind.removesuffix("-c"), "seed": seed})
        except LostError as error:
            # Generating runs only eager code, so a process that merely exits has a broken set-up.
            if error.verdict.detail.startswith("status 1\n"):
                sys.exit(f"cannot make case {seed} of {kind}: {error.verdict.detail}")
            return None
        return answer and Case(**answer)

    def run(self) -> None:
        spent = dict.fromkeys(self.options.kinds, 0.0)
        counts = collections.Counter[str]()
        while time.monotonic() < self.start + 60 * self.options.minutes and self.finds < self.options.most_finds:
            kinds = [kind for kind in spent if counts[kind] < self.options.cases]
            if not kinds:
                break
            kind = min(kinds, key=lambda kind: spent[kind] / SHARES[kind])
            seed, began = self.options.seed + counts[kind], time.monotonic()
            counts[kind] += 1
            if case := self.generate(kind, seed):
                self.attempt(kind, seed, case)
            spent[kind] += time.monotonic() - began
            if len(self.passed[self.subject(kind)]) >= CASES_PER_PROCESS:
                self.restart(self.subject(kind))
        for subject in list(self.passed) if self.finds < self.options.most_finds else ():
            self.restart(subject)

    def restart(self, subject: Subject) -> None:
        subject.stop()
        for kind, seed, case in self.passed.pop(subject)[-REPEATED_CASES:]:
            self.attempt(kind, seed, case, is_repeat=True)

    def attempt(self, kind: str, seed: int, case: Case, is_repeat: bool = False) -> None:
        subject = self.subject(kind)
        verdict = subject.judge(case)
        self.tally["restarts" if is_repeat else kind][verdict.outcome] += 1
        if self.options.verbose:
            print(f"{kind} {seed}: {verdict.outcome} {verdict.detail[:200]}", flush=True)
        if verdict.is_find:
            self.report(f"{kind}-{seed}", kind, case, verdict, " in a new process, from the cache" * is_repeat)
        elif verdict.outcome == "compiled" and not is_repeat:
            self.passed[subject].append((kind, seed, case))

    def report(self, name: str, kind: str, case: Case, verdict: Verdict, circumstance: str) -> None:
        self.finds += 1
        number, seconds = self.tally[kind].total(), time.monotonic() - self.start
        print(f"\n=== {name}: {verdict.outcome}{circumstance}, at case {number} of {kind}, after {seconds:.0f} s")
        self.options.finds.mkdir(parents=True, exist_ok=True)
        path = self.options.finds / f"{name}.json"
        saved = {"kind": kind, "whole": dataclasses.asdict(case)}
        path.write_text(json.dumps({**saved, "case": saved["whole"]}, indent=1))
        if verdict.outcome != "hang":
            case, verdict = shrink(case, verdict, self.subject(kind).judge, self.options.shrink_seconds)
            path.write_text(json.dumps({**saved, "case": dataclasses.asdict(case)}, indent=1))
        print(f"{case}\n--> {verdict.detail}\nmake fuzz ARGS='--replay {path}'", flush=True)

    def replay(self, path: Path) -> None:
        saved = json.loads(path.read_text())
        case = Case(**saved["case"])
        verdict = self.subject(saved["kind"]).judge(case)
        self.tally[saved["kind"]][verdict.outcome] += 1
        self.finds += verdict.is_find
        print(f"=== {path}: {verdict.outcome}", *([case, f"--> {verdict.detail}"] * verdict.is_find), sep="\n")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="fuzz", description=__doc__)
    add = parser.add_argument
    add("--minutes", type=float, default=5)
    add("--seed", type=int, default=random.randrange(10**9), help="that of each kind's first case; fresh by default")
    add("--kinds", nargs="+", choices=SHARES, default=list(SHARES))
    add("--cases", type=int, default=sys.maxsize, help="the most of each kind")
    add("--most-finds", type=int, default=10)
    add("--shrink-seconds", type=float, default=30)
    add("--replay", nargs="+", type=Path, metavar="FILE", help="run saved cases instead")
    add("--finds", type=Path, default=ROOT / "target/fuzz", help="where failing cases are saved")
    add("--decoders", type=Path, default=ROOT / "target/debug/fuzz-decoders")
    add("--verbose", action="store_true", help="print each case's verdict")
    return parser.parse_args()


def main() -> int:
    options = parse_arguments()
    warnings.simplefilter("ignore", SyntaxWarning)
    with tempfile.TemporaryDirectory(prefix="stoker-fuzz-", ignore_cleanup_errors=True) as folder:
        fuzzer = Fuzzer(Path(folder), options)
        try:
            for path in options.replay or ():
                fuzzer.replay(path)
            if not options.replay:
                print(f"seed {options.seed}", flush=True)
                fuzzer.run()
        finally:
            for subject in (fuzzer.interpreted, fuzzer.native, fuzzer.decoders):
                subject.stop()
    print()
    for kind, outcomes in fuzzer.tally.items():
        print(f"{kind:10}", ", ".join(f"{count} {outcome}" for outcome, count in outcomes.most_common()))
    print(f"{fuzzer.finds} found")
    return min(fuzzer.finds, 1)


sys.exit(main())
