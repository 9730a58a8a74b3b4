"""Several results of one call, and then all that can be done with their history.

A story is a call and the actions after it: hooks, `retain_grad`, writes, and backwards of any order from some tensors
to some others. It ends at the first error.
"""

from __future__ import annotations

import random
import re

from fuzz.case import Case, swap_options, with_pauses

PRELUDE = """
import io, itertools, torch
import torch.nn.functional as F
from torch.utils.checkpoint import CheckpointError, checkpoint

SINK, HEARD, KEPT, KNOWN, LATE = io.StringIO(), {}, [], [], [1.0]

def pause(value):
    SINK.write(".")
    return value

def values(gradient):
    if gradient is not None:
        return gradient.requires_grad, gradient.detach().clone(memory_format=torch.contiguous_format)

def listener(name, factor):
    def hook(gradient):
        HEARD.setdefault(name, []).append(values(gradient))
        return None if gradient is None or factor is None else gradient * factor
    return hook

def hooked(value, name, factor):
    if value.requires_grad:
        value.register_hook(listener(name, factor))
    return value

def kept(value):
    KEPT.append(value)
    return value

def quietly(function, *args):
    with torch.no_grad():
        return function(*args)

def assigned(target, source):
    target = target.clone()
    target[0] = source[-1]
    return target

def row_scaled(target, source):
    target = target + 1
    target[:, 1].mul_(source[0]).tanh_()
    return target

def again(function, *args):
    return checkpoint(function, *args, use_reentrant=False)

def enclosing(function, x, weight, **options):
    return checkpoint(lambda x: function(x, weight), x, use_reentrant=False, **options)

def rebinding(x, weight):
    result = again(lambda x: (x * weight).sin(), x)
    weight = weight * 0.5
    return result + weight

def late_bound(x, y):
    for factor in (0.5, 1.5):
        x = again(lambda x: (x * factor + y).tanh(), x)
    return x

def packed(function, *args):
    with torch.autograd.graph.saved_tensors_hooks(lambda saved: saved.detach() * 2, lambda held: held / 2):
        return function(*args)

def by_position(function, x):
    positions, saved, hooks = itertools.count(), [], torch.autograd.graph.saved_tensors_hooks

    def unpack(position):
        if not saved:
            with torch.enable_grad(), hooks(lambda each: saved.append(each.detach()), lambda _: None):
                function(copy)
        return saved[position]

    copy = x.detach().clone().requires_grad_(x.requires_grad)
    with hooks(lambda _: next(positions), unpack):
        return function(x)

def turned(x):
    return x if x.requires_grad else x.t_()

def slope(x, y):
    x = x if x.requires_grad else x.detach().requires_grad_()
    return torch.autograd.grad((x.sin() * y).sum(), x, create_graph=True)[0]

class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.mark_dirty(x.mul_(2))
        return x

    @staticmethod
    def backward(ctx, gradient):
        return gradient * 2

class Masked(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.mark_non_differentiable(mask := (x > 0.123).double())
        ctx.save_for_backward(mask)
        return x * mask, mask

    @staticmethod
    def backward(ctx, gradient, _):
        return gradient * ctx.saved_tensors[0]

class Cubed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, factor):
        ctx.save_for_backward(x)
        ctx.factor = factor
        return x.sin() ** 3 * factor

    @staticmethod
    def backward(ctx, gradient):
        (x,) = ctx.saved_tensors
        return gradient * 3 * x.sin().square() * x.cos() * ctx.factor, None

class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.view_as(x)

    @staticmethod
    def backward(ctx, gradient):
        return -gradient

class Pair(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, y):
        ctx.save_for_backward(grown := x.tanh(), y)
        return grown, x * y

    @staticmethod
    def backward(ctx, first, second):
        grown, y = ctx.saved_tensors
        return first * (1 - grown * grown) + second * y, None

class Scaled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 2

    @staticmethod
    def backward(ctx, gradient):
        return gradient * LATE[0]

class Story:
    def begin(self, *inputs):
        HEARD.clear(), KEPT.clear()
        results = call(*inputs)
        self.is_over = isinstance(results, Exception)
        KNOWN[:] = [] if self.is_over else [*results, *KEPT, *inputs]

    def __call__(self, action, *args):
        if self.is_over:
            return
        try:
            seen = {"result": getattr(self, action)(*args), "hooks": sorted(HEARD.items(), key=lambda item: item[0])}
            seen["grads"] = [values(each.grad) for each in KNOWN if each.is_leaf or each.retains_grad]
        except CheckpointError as error:
            give_up_on_backward(error)
        except RuntimeError:
            # A backward that has two reasons to fail may meet them in another order, so the words are not compared.
            self.is_over, seen = True, {"error": RuntimeError}
            # For the same reason, it may or may not have run a checkpoint again, and drawn its numbers.
            torch.default_generator.manual_seed(1)
        note(**seen)
        HEARD.clear()

    def pick(self, positions):
        tracked = [each for each in KNOWN if each.requires_grad]
        return list({id(each): each for each in [tracked[at % len(tracked)] for at in positions if tracked]}.values())

    def hook(self, position, factor):
        for each in self.pick([position]):
            each.register_hook(listener(f"after {position}", factor))

    def retain(self, position):
        for each in self.pick([position]):
            each.retain_grad()

    def write(self, position, is_tracked):
        LATE[0] += 0.5
        with torch.set_grad_enabled(is_tracked):
            for each in self.pick([position]):
                each.mul_(0.75)

    def overwrite(self, position):
        KNOWN[position % len(KNOWN)].detach().mul_(0.75)

    def scribble(self, position):
        KNOWN[position % len(KNOWN)].data.mul_(0.75)

    def backward(self, roots, inputs, retain):
        roots, inputs = self.pick(roots), self.pick(inputs)
        if roots:
            torch.autograd.backward(roots, seeds_for(roots), retain, inputs=inputs or None)

    def grad(self, roots, inputs, retain, create):
        roots, inputs = self.pick(roots), self.pick(inputs)
        if roots and inputs:
            found = torch.autograd.grad(roots, inputs, seeds_for(roots), retain, create, allow_unused=True)
            KNOWN[:0] = [each * 1 for each in found if each is not None and create]
            return [values(each) for each in found]

def seeds_for(roots):
    generator = torch.Generator().manual_seed(3)
    return [torch.randn(root.shape, generator=generator, dtype=root.dtype) for root in roots]

def state(result, args):
    return {"result": type(result) if isinstance(result, Exception) else result}

story = Story()
"""

# Each takes square matrices `{a}` and `{b}`, and gives one.
FORMS = """
    {a}.sin() | {a}.tanh() | ({a} * 0.3).exp() | {a} + {b} | {a} - {b} | {a} * {b} | {a} * 2 | {a} + 1 | -{a}
    {a} @ {b} * 0.3 | {a}.softmax(1) | {a}.log_softmax(0) | F.silu({a}) | {a}.relu() + {b} | {a}.clone()
    ({a} + {b}).sigmoid() * {a} | ({a} * {b}).cos() * {b} | F.layer_norm({a}, {a}.shape[1:], {b}[0], {b}[1])
    {a} + {b}.sin().amax(1) | {a} * {b}.sum() * 0.1 | {a} + {b}.mean(0) | {a} / (1 + {b}.norm()) | {a}.cumsum(0)
    {a}.t() | {a}.view(-1).view({a}.shape) | {a}[:] | {a}.flip(0) | {a}[0].expand_as({b}) | {a}.float().double()
    torch.cat([{a}[1:], {b}[:1]]) | torch.stack({a}.unbind(0)[::-1]) | torch.cat({a}.split(1, 1)[::-1], 1)
    {a}.detach() | {a} * {b}.detach() | quietly(torch.cos, {a}) | F.dropout({a}, 0.25) | {a}.sign() + {b}
    assigned({a}, {b}) | row_scaled({a}, {b}) | ({a} + 1).mul_({b}) | ({a} * 0.5).exp_() | {a}.add_({b})
    Cubed.apply({a}, 0.5) | Reversed.apply({a}) | Pair.apply({a}, {b})[0] | Scaled.apply({a})
    checkpoint(lambda x, y: (x @ y).tanh() * x, {a}, {b}, use_reentrant=False)
    checkpoint(lambda x, y: (x.sin() + y).tanh(), {a}, {b}, use_reentrant=False) | F.gelu({a}) * {b} | {a}.data * {b}
    ({a} @ {b}.t() * 0.2).softmax(-1) @ {b} | F.batch_norm({a}, None, None, {b}[0] + 1, training=True, eps=0.1)
    again(lambda x: again(torch.sin, x * 2).exp() * 0.3, {a}) | again(lambda x: F.dropout(x.cos(), 0.25).tanh(), {a})
    enclosing(lambda x, w: (x @ w).sin() * 2 + w, {a}, {b}) | enclosing(lambda x, w: (x + w).tanh(), {a}, {b})
    enclosing(lambda x, w: x + (x - w.sin()).amax(0), {a}, {b}) | enclosing(row_scaled, {a}, {b})
    enclosing(lambda x, w: F.dropout(x + w.t(), 0.25).sigmoid_(), {a}, {b}) | rebinding({a}, {b}) | late_bound({a}, {b})
    enclosing(lambda x, w: ((x + w) @ x.t() * 0.2).softmax(-1) @ x, {a}, {b})
    enclosing(lambda x, w: F.dropout(x + w, 0.25).sin(), {a}, {b}, preserve_rng_state=False)
    again(lambda x, y: (x.sigmoid(), y.t())[::-1], {a}, {b})[0] | again(lambda x, y: (x * y).relu_()[:], {a}, {b})
    checkpoint(lambda x, y: x.sin() * y, {a}, {b}, use_reentrant=True) | packed(lambda x, y: (x * y).sin(), {a}, {b})
    F.scaled_dot_product_attention({a}[None, None], {b}[None, None], {b}[None, None])[0, 0]
    F.conv2d({a}[None], {b}[None, None, :3, :3] * 0.3, padding=1)[0] | F.rms_norm({a}, {a}.shape[1:], {b}[0], 0.1)
    {a} + F.cross_entropy(F.linear({a}, {b}), torch.arange(len({a}))) | {a}[torch.arange(len({a})) // 2] * {b}
    torch.where({b} > 0.123, {a}, {b}.sin()) | ({a} * 1).masked_fill_({b} > 0.123, 2) | ({a} * 1).copy_({b}.sin())
    {a}.detach().requires_grad_().sin() * {b} | ({a}.sin() * 1).detach_() * {b} | Doubled.apply({a} + 1)
    Masked.apply({a})[0] * {b} | {a}.float().tanh().double() | {a}.clamp(-0.71, 0.93) * {b} | slope({a}, {b})
    by_position(lambda x: (x.sin() * 3).tanh() * x, {a}) | turned({b}) * {a} | ({a} * 1).t_().sin()
    turned({a}.detach()) @ {b}
    torch.linalg.solve({a} * 0.1 + torch.eye(len({a})) * 3, {b})
"""
# Each gives two tensors, of any shape, that only the caller gets. QR flips its signs at an exact 0 below the diagonal.
PAIRS = """
    {a}.chunk(2) | {a}.unbind(1)[:2] | torch.var_mean({a} + torch.eye(len({a})), 0)
    Masked.apply({a}) | again(lambda x: (x.tanh(), x.exp().sum()), {a}) | ({a}.data, {a}.detach())
    ((raw := {a}.data) * {b}, raw[1:]) | ((flat := {a}.detach() + 1) * {b}, flat[0])
    Pair.apply({a}, {b}) | ({a}[0], {a}.t()[1:])
    torch.linalg.eigh({a} + {a}.t() + torch.arange(len({a})).diag() * 20)[:1] * 2 | ({a}.sum(), {a}.amax(0))
    torch.linalg.qr({a} + torch.eye(len({a})) * 9 + 0.01) | torch._foreach_sin([{a}, {b}]) | {a}.aminmax(dim=0)
"""
WRAPPINGS = ["pause({})", "kept({})", "hooked({}, {name!r}, 0.5)", "hooked({}, {name!r}, None)"]


def listed(forms: str) -> list[str]:
    return [form.strip() for line in forms.strip().splitlines() for form in line.split("|")]


def program(chance: random.Random, inputs: int) -> str:
    names, lines = [f"t{number}" for number in range(inputs)], []

    def filled(form: str) -> str:
        return form.format(a=chance.choice(names[-3:]), b=chance.choice(names))

    for _ in range(chance.randint(2, 9)):
        value, name = filled(chance.choice(listed(FORMS))), f"t{len(names)}"
        lines.append(
            f"{name} = {chance.choice(WRAPPINGS).format(value, name=name) if chance.random() < 0.15 else value}"
        )
        names.append(name)
        if chance.random() < 0.06:
            lines.append(f"hooked({chance.choice(names)}, 'late {name}', 3)")
    results = [names[-1], *chance.choices(names, k=chance.randint(0, 3))]
    results += [f"*{filled(chance.choice(listed(PAIRS)))}"] * (chance.random() < 0.3)
    return "\n    ".join([f"def main({', '.join(names[:inputs])}):", *lines, f"return [{', '.join(results)}]"])


def action(chance: random.Random, may_scribble: bool) -> str:
    def some(fewest: int, most: int) -> list[int]:
        return [chance.randrange(chance.choice([3, 12])) for _ in range(chance.randint(fewest, most))]

    retains = chance.random() < 0.6
    actions = [
        ("hook", chance.randrange(12), chance.choice([None, 0.5])),
        ("retain", chance.randrange(12)),
        ("write", chance.randrange(12), chance.random() < 0.3),
        ("overwrite", chance.randrange(12)),
        ("backward", some(1, 2), some(0, 3) if chance.random() < 0.3 else [], retains),
        ("grad", some(1, 2), some(1, 4), retains, False),
        ("grad", some(1, 2), [-1 - at for at in some(2, 4)], True, True),
        ("scribble", chance.randrange(12)),
    ]
    return f"story{chance.choices(actions, [3, 2, 1, 1, 4, 3, 3, 2 * may_scribble])[0]!r}"


def generate(chance: random.Random) -> Case:
    count, steps = chance.randint(1, 3), []
    source = program(chance, count)
    tracking = [chance.choice(["leaf", "leaf", "inner", "inner", None]) for _ in range(count - 1)]
    tracking.append(chance.choice(["leaf", "inner"]))
    wrapper = chance.choice(["{}", "torch.nn.Parameter({})"])
    may_scribble = not re.search("checkpoint|again|enclosing|late_bound", source)
    for _ in range(chance.randint(3, 6)):
        size = chance.choice([3, 3, 3, 3, 3, 4, 5, 24])
        inputs = [f"tensor({chance.randrange(1000)}, [{size}, {size}], 'float64', grad={grad!r})" for grad in tracking]
        inputs = [wrapper.format(each) if "'leaf'" in each else each for each in inputs]
        steps += with_pauses(chance, [f"story.begin({', '.join(inputs)})"])
        steps += [action(chance, may_scribble) for _ in range(chance.randint(2, 7))]
    return Case(source, steps, swap_options(chance), prelude="histories")
