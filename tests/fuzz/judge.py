"""Runs a case eagerly and compiled, and says whether the two differ by more than eager differs from itself."""

from __future__ import annotations

import contextlib
import itertools
import signal
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import stoker
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from fuzz.case import Case, Verdict
from fuzz.describe import Fact
from fuzz.run import Run, UndecidedError

EAGER_CPU_SECONDS = 10
# Errors up to this share of a tensor's largest value pass at once. Larger ones are held against `Jitter`.
TOLERANCES = {torch.float64: 1e-9, torch.float32: 2e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}
JITTERED_RUNS = 24
MARGIN = 8


def has_memory(tensor: torch.Tensor) -> bool:
    return bool(tensor.numel()) and not tensor._is_zerotensor()


class Jitter(TorchDispatchMode):
    """Moves each operator's result by a few roundings. That shows cancellation, ties and values at a threshold."""

    def __init__(self, seed: int) -> None:
        super().__init__()
        self.generator = torch.Generator().manual_seed(seed)

    def __torch_dispatch__(self, operator: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = operator(*args, **(kwargs or {}))
        if operator.is_view or any(word in operator.name() for word in ("empty", "view", "squeeze", "bernoulli")):
            return result
        for tensor in result if isinstance(result, tuple | list) else [result]:
            if isinstance(tensor, torch.Tensor) and tensor.dtype in TOLERANCES and has_memory(tensor):
                # Far below zero, GELU cancels inside the operator, so its errors are as large as its operand's.
                size = (args[0] if "gelu" in operator.name() else tensor).double().abs().nan_to_num(0, 0)
                # The logarithm of a sum near 1 is as far off as that sum, however near 0 it is itself.
                size = size + 1 if operator.name() == "aten::_log_softmax" else size
                step = torch.finfo(tensor.dtype).eps * (8 if tensor.element_size() > 2 else 1)
                noise = torch.rand(tensor.shape, generator=self.generator, dtype=torch.float64) * 2 - 1
                tensor.data.copy_(tensor + noise * step * (size + size.median()) * (size > 0))
        return result


class WideSums(TorchDispatchMode):
    """Sums in float64. Eager adds short rows one after another, and drifts further than `Jitter` shows.

    Its half-type convolution may leave the gradient of a weight that meets only padding unset.
    """

    def __torch_dispatch__(self, operator: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = operator(*args, **(kwargs or {}))
        if operator.overloadpacket in (torch.ops.aten.sum, torch.ops.aten.mean) and result.dtype == torch.float32:
            result.data.copy_(operator(args[0].double(), *args[1:]))
        elif operator is torch.ops.aten.convolution_backward.default and args[0].element_size() == 2:
            exact = operator(*(tensor.double() for tensor in args[:3]), *args[3:])
            if result[1] is not None:
                result[1].data.copy_(exact[1])
        return result


@contextlib.contextmanager
def cpu_limit(seconds: float) -> Iterator[None]:
    def give_up(*_: Any) -> None:
        raise UndecidedError("eager takes too long")

    signal.signal(signal.SIGVTALRM, give_up)
    signal.setitimer(signal.ITIMER_VIRTUAL, seconds, 0.01)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)


def distance(got: Any, want: Any) -> float:
    """Zero for equal facts, and infinite for those that differ in kind."""
    if not (isinstance(got, torch.Tensor) and isinstance(want, torch.Tensor)):
        return 0 if type(got) is type(want) and got == want else torch.inf
    if got.shape != want.shape or got.dtype != want.dtype:
        return torch.inf
    if torch.equal(got, want):
        return 0
    same = (got == want) | (got.isnan() & want.isnan())
    apart = (got.double() - want.double()).abs() if want.is_floating_point() else torch.ones(want.shape)
    return apart.nan_to_num(torch.inf, torch.inf).masked_fill(same, 0).max().item()


def is_close(got: Any, want: Any) -> bool:
    if not (apart := distance(got, want)):
        return True
    if not (isinstance(want, torch.Tensor) and want.dtype in TOLERANCES and want.numel()):
        return False
    # Below the smallest normal number, a rounding is as large as it is there.
    largest = max(want.double().nan_to_num(0, 0, 0).abs().max().item(), torch.finfo(want.dtype).smallest_normal)
    return apart <= TOLERANCES[want.dtype] * largest


def differences(got: Run, want: Run) -> Iterator[tuple[int, int, Fact, Fact]]:
    for step, facts in enumerate(zip(got.facts, want.facts, strict=True)):
        for position, (mine, theirs) in enumerate(itertools.zip_longest(*facts, fillvalue=("nothing", "nothing"))):
            if mine[0] != theirs[0] or not is_close(mine[1], theirs[1]):
                yield step, position, mine, theirs


def telling_parts(got: Any, want: Any) -> tuple[str, str]:
    """Of two tensors of one shape, only the values that are furthest apart."""
    if not (isinstance(got, torch.Tensor) and isinstance(want, torch.Tensor) and got.shape == want.shape):
        return str(got)[:500], str(want)[:500]
    apart = (got.double() - want.double()).abs().nan_to_num(torch.inf)
    worst = tuple(int(index) for index in torch.unravel_index(apart.argmax(), apart.shape))
    return f"{got[worst].item()} at {list(worst)} of {list(got.shape)}", str(want[worst].item())


def spread_of(others: list[Run], want: Run, step: int, position: int) -> float:
    """How far other runs of eager move one of its facts."""
    own, rivals = (
        want.facts[step][position : position + 1],
        [it.facts[step][position : position + 1] for it in others],
    )
    return max(distance(rival[0][1], own[0][1]) if rival and own else torch.inf for rival in rivals)


def is_eagers_fault(case: Case, got: Run, want: Run, others: list[Run]) -> bool:
    """Whether only gradients differ, and eager gives stoker's once its inputs are in row-major order."""
    plain = Run(case, row_major=True)

    def beyond_rounding(run: Run, other: Run) -> dict[tuple[int, int], Fact]:
        return {
            (step, position): mine
            for step, position, mine, theirs in differences(run, other)
            if mine[0] != theirs[0]
            or not distance(mine[1], theirs[1]) <= MARGIN * spread_of(others, want, step, position) < torch.inf
        }

    left = beyond_rounding(got, plain)
    if not all(fact[0].startswith("gradient") and at not in left for at, fact in beyond_rounding(got, want).items()):
        return False
    moved = beyond_rounding(plain, want).values()
    return not any(isinstance(fact[1], torch.Tensor) and not fact[0].startswith("gradient") for fact in moved)


def is_eagers_drift(case: Case, got: Run) -> bool:
    """Whether eager agrees in everything once its sums are exact."""
    with WideSums():
        exact = Run(case)
    return not any(differences(got, exact))


def compare(case: Case, got: Run, want: Run) -> Verdict | None:
    others: list[Run] = []
    doubt = None
    for step, position, mine, theirs in differences(got, want):
        if not others:
            # All runs stay alive, so that their objects have other addresses.
            others = [Run(case) for _ in range(4)]
            if any(any(differences(other, want)) for other in others):
                return Verdict("undecided", "eager does not repeat itself")
            has_tensors = any(isinstance(fact, torch.Tensor) for facts in want.facts for _, fact in facts)
            for seed in range(JITTERED_RUNS if has_tensors else 0):
                with Jitter(seed):
                    others.append(Run(case))
        spread = spread_of(others, want, step, position)
        apart = distance(mine[1], theirs[1]) if mine[0] == theirs[0] else torch.inf
        if isinstance(theirs[1], torch.Tensor) and not theirs[1].isfinite().all():
            doubt = Verdict("undecided", "eager's values are not finite")
        elif apart <= MARGIN * spread:
            doubt = Verdict("undecided", "rounding moves eager's own result as far")
        elif is_eagers_fault(case, got, want, others):
            return Verdict("undecided", "eager's gradients change with its inputs' strides, though its results do not")
        elif is_eagers_drift(case, got):
            return Verdict("undecided", "eager's own sums are further from the exact ones")
        else:
            ours, eagers = telling_parts(mine[1], theirs[1])
            shown = f"{mine[0]}: {ours}\n    eager has {theirs[0]}: {eagers}"
            extent = f"\n    {apart:.3g} apart, where rounding explains {spread:.3g}" * (apart < torch.inf)
            return Verdict("wrong", f"step {step}, `{case.steps[step][:200]}`\n    stoker has {shown}{extent}")
    return doubt


def run_compiled(case: Case) -> tuple[Run, stoker.Stats]:
    before = stoker.stats()
    try:
        got = Run(case, compiled=True)
        stoker.wait()
    finally:
        stoker.reset()
    return got, stoker.stats() - before


def judge(case: Case, eager_is_done: Callable[[], None] = lambda: None, compiled_first: bool = True) -> Verdict:
    """Compiled first, so that eager has filled no lazy table. If that does not end, eager says whether it should."""
    with warnings.catch_warnings(record=True) as heard:
        warnings.simplefilter("ignore")
        warnings.simplefilter("always", stoker.StokerWarning)
        first = None
        if compiled_first:
            with contextlib.suppress(UndecidedError, Exception), cpu_limit(2 * EAGER_CPU_SECONDS):
                first = run_compiled(case)
        try:
            with cpu_limit(EAGER_CPU_SECONDS):
                want = Run(case)
        except (UndecidedError, Exception) as error:
            return Verdict("undecided", repr(error))
        if any("Recursion" in fact for facts in want.facts for _, fact in facts if isinstance(fact, str)):
            return Verdict("undecided", "eager runs out of stack")
        eager_is_done()
        got, counts = first or run_compiled(case)
        try:
            verdict = compare(case, got, want)
        except UndecidedError as error:
            verdict = Verdict("undecided", str(error))
    if counts.failures and not (verdict and verdict.is_find):
        return Verdict("fault", "\n".join(str(warning.message) for warning in heard))
    return verdict or Verdict("compiled" if counts.calls_compiled else "eager")
