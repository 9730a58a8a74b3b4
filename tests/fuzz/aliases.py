"""Chains of views, `detach` and writes on inputs that may be views themselves, and then the stories of `histories`.

The caller keeps each input's base. It also writes with gradients, which shows what autograd takes for a view of what.
"""

from __future__ import annotations

import random

from fuzz import histories
from fuzz.case import Case, swap_options, with_pauses

PRELUDE = (
    histories.PRELUDE
    + """
def part_of(base, part):
    BASES.append(base)
    return part(base)

class AliasStory(Story):
    def begin(self, *inputs):
        try:
            super().begin(*inputs)
        except RuntimeError:
            # A result is a view that can no longer be looked at. The words name its node.
            self.is_over = True
            note(error=RuntimeError)
        KNOWN.extend(BASES)
        BASES.clear()

    def graft(self, position):
        target = KNOWN[position % len(KNOWN)]
        KNOWN.append(weight := torch.full(target.shape, 0.5, dtype=target.dtype, requires_grad=True))
        target.add_(weight)
        return [each.requires_grad for each in KNOWN]

    def look(self):
        return [values(each) for each in KNOWN]

def state(result, args):
    # Eager takes a view for a leaf if its base has got a history since, and nothing has asked for the view's own.
    if isinstance(result, RuntimeError) and str(result).startswith("a leaf Variable"):
        if not any(each.requires_grad and each.is_leaf for each in args):
            give_up_on_backward(result)
    return {"result": type(result) if isinstance(result, Exception) else result}

BASES, story = [], AliasStory()
"""
)

# Each takes square matrices `{a}` and `{b}`, and gives one.
VIEWS = """
    {a}.t() | {a}[:] | {a}.view_as({a}) | {a}[None][0] | {a}.detach() | {a}.data | {a}.contiguous() | {a}.split(99)[0]
    {a}.reshape(-1).view({a}.shape) | {a}[None].unbind(0)[0] | Reversed.apply({a})
"""
WRITES = """
    {a}.mul_(0.9) | {a}.add_({b} * 1) | {a}.mul_({b} * 1) | {a}.tanh_() | {a}.sigmoid_() | {a}.relu_() | {a}.sin_()
    {a}.copy_({b}.sin()) | quietly(torch.Tensor.mul_, {a}, 0.8) | ({a}[0].tanh_(), {a})[1]
    ({a}[:, 1].mul_({b}[0] * 1), {a})[1] | ({a}[1:].zero_(), {a})[1]
"""
FRESH = "{a} + 1 | {a}.clone() | {a}.sin() | {a}.tanh() | {a} * {b} | {a} @ {b} * 0.3"
PARTS = "{a}[0] | {a}[1:] | {a}[:, 1] | {a}.diagonal() | {a}[1:].detach() | {a}.detach()[:2] | {a}.chunk(2)[1]"
WRITABLE = ["{}"] * 3 + [
    "{}.t().clone()",
    "{}.repeat(1, 2)[:, 1::2].detach()",
    "{}.repeat(2, 1).chunk(2)[1].detach()",
    "part_of({}, torch.t)",
    "part_of({}, lambda base: base[:])",
    "part_of({}.repeat(2, 1), lambda base: base[len(base) // 2 :])",
    "part_of({}.repeat(1, 2), lambda base: base[:, 1::2])",
    "part_of({}.repeat(2, 1), lambda base: base.chunk(2)[1])",
]


def program(chance: random.Random, inputs: int) -> str:
    names, lines = [f"t{number}" for number in range(inputs)], []

    def filled(forms: str) -> str:
        return chance.choice(histories.listed(forms)).format(a=chance.choice(names[-3:]), b=chance.choice(names))

    for _ in range(chance.randint(1, 6)):
        value = filled(chance.choices([VIEWS, WRITES, FRESH], [4, 3, 3])[0])
        lines.append(f"t{len(names)} = {f'pause({value})' if chance.random() < 0.05 else value}")
        names.append(f"t{len(names)}")
    results = [names[-1], *chance.choices(names, k=chance.randint(0, 3))]
    results += [filled(PARTS) for _ in range(chance.choice([0, 0, 1, 2]))]
    return "\n    ".join([f"def main({', '.join(names[:inputs])}):", *lines, f"return [{', '.join(results)}]"])


def action(chance: random.Random) -> str:
    own = [f"story('graft', {chance.randrange(12)})", f"story('scribble', {chance.randrange(12)})", "story('look')"]
    return chance.choice(own) if chance.random() < 0.35 else histories.action(chance, may_scribble=False)


def generate(chance: random.Random) -> Case:
    count, steps = chance.randint(1, 2), []
    source = program(chance, count)
    tracking = [chance.choice(["inner", "inner", "inner", "leaf", None]) for _ in range(count)]
    forms = [chance.choice(WRITABLE) for _ in range(count)]
    for _ in range(chance.randint(3, 6)):
        size = chance.choice([3, 3, 3, 3, 4])
        inputs = [f"tensor({chance.randrange(1000)}, [{size}, {size}], 'float64', grad={grad!r})" for grad in tracking]
        inputs = [form.format(each) for form, each in zip(forms, inputs, strict=True)]
        steps += with_pauses(chance, [f"story.begin({', '.join(inputs)})"])
        steps += [action(chance) for _ in range(chance.randint(2, 6))]
    return Case(source, steps, swap_options(chance), prelude="aliases")
