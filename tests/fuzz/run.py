"""One run of a case, eager or compiled. The public methods of `Run` are what its steps may call."""

from __future__ import annotations

import functools
import importlib
import sys
import types
from typing import Any, NoReturn

import stoker
import torch

from fuzz.case import Case
from fuzz.describe import Description, Fact, values_of
from fuzz.places import Snapshot

HELPERS = ("call", "probe", "note", "give_up_on_backward", "train", "tensor", "wait", "restart", "remember", "restore")

# What real data has and normal noise does not.
DEGENERATE = {
    "zeros": torch.zeros_like,
    "equal": lambda values: torch.full_like(values, 2.7),
    "equal rows": lambda values: values[..., :1].expand_as(values) * 3 if values.dim() else values,
    "ties": torch.round,
    "sparse": torch.relu,
    "large": lambda values: values * 40,
    "small": lambda values: values * 1e-6,
    "far from zero": lambda values: values + 100,
}


class UndecidedError(BaseException):
    """Eager gives nothing to compare with."""


@functools.lru_cache(maxsize=4096)
def code_of(source: str) -> types.CodeType:
    return compile(source, "<generated>", "exec", dont_inherit=True)


class Run:
    def __init__(self, case: Case, compiled: bool = False, row_major: bool = False) -> None:
        self.compiled, self.row_major = compiled, row_major
        self.facts: list[list[Fact]] = []
        self.leaves: list[torch.Tensor] = []
        module = sys.modules["generated"] = types.ModuleType("generated")
        self.namespace = vars(module)
        self.namespace.update({name: getattr(self, name) for name in HELPERS})
        torch.default_generator.manual_seed(0)
        exec(code_of(importlib.import_module(f"fuzz.{case.prelude}").PRELUDE), self.namespace)
        exec(code_of(case.source), self.namespace)
        self.main = self.cautious_main = self.namespace["main"]
        if compiled:
            options = {"recompile_limit": 4, **case.options}
            self.cautious_main = stoker.compile(self.main, **options, on_miss="eager")
            self.main = stoker.compile(self.main, **options)
        for step in case.steps:
            self.description = Description()
            try:
                exec(code_of(step), self.namespace)
            except Exception as error:
                self.description.add("the step's error", f"{type(error).__name__}: {error}")
            self.facts.append(self.description.facts)

    def call(self, *args: Any, main: Any = None) -> Any:
        """Calls `main`, and notes its outcome and the state that it leaves."""
        try:
            result = (main or self.main)(*args)
        except Exception as error:
            if not self.compiled and any(type(text) is str and "can't allocate memory" in text for text in error.args):
                raise UndecidedError("eager runs out of memory") from None
            result = error
        self.note(**self.namespace["state"](result, args))
        return result

    def note(self, **seen: Any) -> None:
        for name, value in seen.items():
            self.description.add(name, value)

    def probe(self, *args: Any) -> None:
        """A call that may use the plans there are, and makes no more."""
        self.call(*args, main=self.cautious_main)

    def train(self, backward: str, *args: Any) -> None:
        """A call, and a backward from "all" results, the "last", "none", or all "twice" or to "second" order."""
        leaves, self.leaves = self.leaves, []
        leaves += [weight for weight in self.namespace.get("WEIGHTS", ()) if weight.requires_grad]
        result = self.call(*args)
        self.description.add("the next random number", torch.randint(1 << 30, ()).item())
        if isinstance(result, Exception) or backward == "none" or not leaves:
            return
        outputs = [each for each in result if isinstance(each, torch.Tensor) and each.requires_grad]
        try:
            gradients = differentiate(outputs[-1:] if backward == "last" else outputs, leaves, backward)
        except RuntimeError as error:
            self.give_up_on_backward(error)
        for position, gradient in enumerate(gradients):
            self.description.facts.append((f"gradient {position}", "None" if gradient is None else values_of(gradient)))

    def give_up_on_backward(self, error: RuntimeError) -> NoReturn:
        """Where torch cannot differentiate a program, there is no gradient to compare with."""
        if self.compiled:
            raise error
        raise UndecidedError(f"eager's backward raises: {error}") from None

    def tensor(self, seed: int, shape: list[int], dtype: str = "float32", **form: Any) -> torch.Tensor:
        """`form` may give an `order` of dims, a `gap` around rows, a bound `below`, and `grad` as "leaf" or "inner".

        Its `values` names one of `DEGENERATE`.
        """
        generator, kind = torch.Generator().manual_seed(seed), getattr(torch, dtype)
        values = torch.randn(shape, generator=generator)
        values = DEGENERATE[form["values"]](values) if "values" in form else values
        if "below" in form:
            values = torch.randint(form["below"], shape, generator=generator)
        elif not kind.is_floating_point:
            values = (values * 2).abs().floor()
        gap = form.get("gap", 0) if shape else 0
        wider = [*shape[:-1], shape[-1] + 2 * gap] if gap else shape
        order = [*range(len(shape))]
        made = torch.empty_permuted(wider, order if self.row_major else form.get("order", order), dtype=kind).fill_(99)
        made = (made[..., gap:-gap] if gap else made).copy_(values).detach()
        if form.get("grad"):
            self.leaves.append(made.requires_grad_())
        return made.clone() if form.get("grad") == "inner" else made

    def wait(self) -> None:
        if self.compiled:
            stoker.wait()

    def restart(self) -> None:
        if self.compiled:
            stoker.wait()
            stoker.reset()

    def remember(self) -> None:
        self.snapshot = Snapshot(self.namespace)

    def restore(self) -> None:
        self.snapshot.restore()


def differentiate(outputs: list[torch.Tensor], leaves: list[torch.Tensor], how: str) -> list[Any]:
    if not outputs:
        return []
    generator = torch.Generator().manual_seed(2)
    tangents = [torch.randn(output.shape, generator=generator).to(output.dtype) for output in outputs]
    gradient = functools.partial(torch.autograd.grad, outputs, leaves, tangents, allow_unused=True)
    if how == "twice":
        return [*gradient(retain_graph=True), *gradient()]
    first = list(gradient(create_graph=how == "second"))
    # Some of eager's formulas hand back an empty input as its own gradient, history and all.
    tracked = [each for each in first if each is not None and each.requires_grad and each.numel()]
    return first + differentiate(tracked, leaves, "all")
