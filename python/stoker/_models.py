"""Python models of the C functions that call back into Python.

The tracer inlines a model in place of the function that it stands for, and so sees every comparison, key
function and override on the way. Models are only ever interpreted, never run. Their globals get no guards, so
they may name only builtins, C objects and each other.
"""

from __future__ import annotations

from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterator
from itertools import chain, groupby
from typing import Any, NoReturn, TypeVar

Function = TypeVar("Function", bound=Callable[..., Any])

MODELS: dict[str, Callable[..., Any]] = {}
ABSENT: Any = NotImplemented
SEQUENCES = {"builtins.list": list, "builtins.tuple": tuple, "collections.deque": deque}
SELF_MATCHING = (bool, bytearray, bytes, dict, float, frozenset, int, list, set, str, tuple)


def model(*names: str) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        MODELS.update(dict.fromkeys(names, function))
        return function

    return register


# What the interpreter offers to models. It does the work itself, so these have no bodies.


def native(function: Any, /, *args: Any, **keywords: Any) -> Any:
    """Call a C function itself rather than its model."""


def is_plain(*values: Any) -> Any:
    """Whether the values hold only literals and builtin containers."""


def special(owner: Any, name: str) -> Any:
    """A method looked up on the class alone, or None."""


def refuse(reason: str) -> NoReturn:  # type: ignore[empty-body]
    """Break the graph."""


PRIMITIVES = (native, is_plain, special, refuse)


# Iteration


def iterate_by_index(sequence: Any) -> Iterator[Any]:
    position = 0
    while True:
        try:
            item = sequence[position]
        except (IndexError, StopIteration):
            return
        yield item
        position += 1


@model("builtins.iter")
def iterate_until(function: Callable[[], Any], sentinel: Any) -> Iterator[Any]:
    while not ((item := function()) is sentinel or item == sentinel):
        yield item


@model("builtins.reversed")
def reversed_(sequence: Any) -> Any:
    if method := special(sequence, "__reversed__"):
        return method()
    if type(sequence) in (tuple, str, bytes):
        return native(reversed, sequence)
    return iter([sequence[position] for position in range(len(sequence) - 1, -1, -1)])


@model("builtins.any")
def any_(items: Any) -> bool:
    for item in items:
        if item:
            return True
    return False


@model("builtins.all")
def all_(items: Any) -> bool:
    for item in items:
        if not item:
            return False
    return True


@model("builtins.sum")
def sum_(items: Any, /, start: Any = 0) -> Any:
    for item in items:
        start = start + item
    return start


@model("math.prod")
def product(items: Any, /, *, start: Any = 1) -> Any:
    for item in items:
        start = start * item
    return start


@model("torch.Size.numel")
def numel(sizes: Any) -> Any:
    return product(sizes)


@model("_functools.reduce")
def reduce(function: Any, items: Any, *initial: Any) -> Any:
    items = chain(initial, items)
    for total in items:
        for item in items:
            total = function(total, item)
        return total
    raise TypeError("reduce() of empty iterable with no initial value")


def extreme(name: str, args: Any, key: Any, default: Any) -> Any:
    items = iter(args[0] if len(args) == 1 else args)
    for best in items:
        best_rank = best if key is None else key(best)
        for item in items:
            rank = item if key is None else key(item)
            if rank > best_rank if name == "max" else rank < best_rank:
                best, best_rank = item, rank
        return best
    if default is ABSENT:
        raise ValueError(f"{name}() arg is an empty sequence")
    return default


@model("builtins.min")
def min_(*args: Any, key: Any = None, default: Any = ABSENT) -> Any:
    return extreme("min", args, key, default)


@model("builtins.max")
def max_(*args: Any, key: Any = None, default: Any = ABSENT) -> Any:
    return extreme("max", args, key, default)


def merge_sorted(order: list[int], ranks: list[Any]) -> list[int]:
    if len(order) < 2:
        return order
    left, right = merge_sorted(order[: len(order) // 2], ranks), merge_sorted(order[len(order) // 2 :], ranks)
    merged = []
    while left and right:
        merged.append((right if ranks[right[0]] < ranks[left[0]] else left).pop(0))
    return merged + left + right


@model("builtins.sorted")
def sorted_(iterable: Any, /, *, key: Any = None, reverse: Any = False) -> list[Any]:
    items = list(iterable)
    ranks = items if key is None else [key(item) for item in items]
    order = list(range(len(items)))
    if is_plain(ranks):
        order = native(sorted, order, key=ranks.__getitem__, reverse=bool(reverse))
    else:
        order = merge_sorted(order[::-1], ranks)[::-1] if reverse else merge_sorted(order, ranks)
    return [items[position] for position in order]


@model("builtins.list.sort")
def sort(items: list[Any], *, key: Any = None, reverse: Any = False) -> None:
    list.__setitem__(items, slice(None), sorted_(list.__iter__(items), key=key, reverse=reverse))


@model("itertools.chain.from_iterable")
def chain_from_iterable(_kind: type, iterables: Any) -> Iterator[Any]:
    return (item for items in iterables for item in items)


@model("itertools.starmap")
def starmap_(function: Any, rows: Any) -> Iterator[Any]:
    return map(lambda row: function(*row), rows)


@model("itertools.compress")
def compress(data: Any, selectors: Any) -> Iterator[Any]:
    return (item for item, selected in zip(data, selectors) if selected)


@model("itertools.accumulate")
def accumulate(iterable: Any, func: Any = None, *, initial: Any = None) -> Iterator[Any]:
    items = chain(() if initial is None else (initial,), iterable)
    for total in items:
        yield total
        for item in items:
            total = total + item if func is None else func(total, item)
            yield total


@model("itertools.groupby")
def groupby_(iterable: Any, key: Any = None) -> Any:
    return native(groupby, iterable, key or (lambda item: item))


@model("itertools.tee")
def tee(iterable: Any, n: int = 2) -> tuple[Iterator[Any], ...]:
    source = iter(iterable)
    seen: list[Any] = []

    def branch() -> Iterator[Any]:
        position = 0
        while True:
            if position == len(seen):
                for item in source:
                    seen.append(item)
                    break
                else:
                    return
            yield seen[position]
            position += 1

    return tuple(branch() for _ in range(n))


# Sequences


def same(left: Any, right: Any) -> bool:
    return left is right or bool(left == right)


@model("builtins.dict_items.__contains__")
def search(items: Any, wanted: Any) -> bool:
    for item in items:
        if same(item, wanted):
            return True
    return False


def add_sequence_models(owner: str, base: Any) -> None:
    def searching(method: Any, by_hand: Callable[..., Any]) -> Callable[..., Any]:
        def search_model(sequence: Any, *args: Any) -> Any:
            items = list(base.__iter__(sequence))
            return native(method, items, *args) if is_plain(items, args) else by_hand(items, *args)

        return search_model

    def comparing(name: str) -> Callable[[Any, Any], Any]:
        def compare_model(left: Any, right: Any) -> Any:
            if not issubclass(type(right), base):
                return NotImplemented
            return compare_lists(name, list(base.__iter__(left)), list(base.__iter__(right)))

        return compare_model

    def remove(sequence: Any, wanted: Any) -> None:
        base.__delitem__(sequence, base.index(sequence, wanted))

    MODELS[f"{owner}.__contains__"] = searching(list.__contains__, search)
    MODELS[f"{owner}.count"] = searching(list.count, lambda items, wanted: sum(same(item, wanted) for item in items))
    MODELS[f"{owner}.index"] = searching(list.index, index_of)
    MODELS[f"{owner}.remove"] = remove
    for name in ("__eq__", "__ne__", "__lt__", "__le__", "__gt__", "__ge__"):
        MODELS[f"{owner}.{name}"] = comparing(name)


def index_of(items: list[Any], wanted: Any, start: int = 0, stop: int | None = None) -> int:
    for position in range(len(items))[start:stop]:
        if same(items[position], wanted):
            return position
    raise ValueError("the value is not in the sequence")


def compare_lists(name: str, left: list[Any], right: list[Any]) -> Any:
    if is_plain(left, right):
        return native(getattr(list, name), left, right)
    if name in ("__eq__", "__ne__"):
        return (len(left) == len(right) and all(map(same, left, right))) == (name == "__eq__")
    for mine, theirs in zip(left, right):
        if not same(mine, theirs):
            return OPERATORS[name.strip("_")](mine, theirs)
    return OPERATORS[name.strip("_")](len(left), len(right))


for _owner, _base in SEQUENCES.items():
    add_sequence_models(_owner, _base)


# Dicts. Single keys are the interpreter's own work.


def mapping_items(mapping: Any) -> list[tuple[Any, Any]]:
    if issubclass(type(mapping), dict) and type(mapping).__iter__ is dict.__iter__:
        return list(dict.items(mapping))
    return [(key, mapping[key]) for key in mapping.keys()]


def pairs_in(args: tuple[Any, ...], keywords: dict[str, Any]) -> list[Any]:
    [source] = args or [()]
    return [*(mapping_items(source) if hasattr(source, "keys") else source), *keywords.items()]


@model("builtins.dict.update", "builtins.dict.__init__")
def update(target: Any, /, *args: Any, **keywords: Any) -> None:
    for key, value in pairs_in(args, keywords):
        dict.__setitem__(target, key, value)


@model("collections.OrderedDict.update", "collections.OrderedDict.__init__")
def update_ordered(target: Any, /, *args: Any, **keywords: Any) -> None:
    for key, value in pairs_in(args, keywords):
        target[key] = value


@model("collections.defaultdict.__init__")
def init_default_dict(target: Any, factory: Any = None, /, *args: Any, **keywords: Any) -> None:
    target.default_factory = factory
    update(target, *args, **keywords)


@model("collections.defaultdict.__missing__")
def missing(target: Any, key: Any) -> Any:
    if target.default_factory is None:
        raise KeyError(key)
    value = target[key] = target.default_factory()
    return value


@model("builtins.dict.setdefault", "collections.OrderedDict.setdefault")
def setdefault(target: Any, key: Any, default: Any = None) -> Any:
    if not dict.__contains__(target, key):
        dict.__setitem__(target, key, default)
    return dict.get(target, key)


@model("builtins.dict.pop", "collections.OrderedDict.pop")
def pop(target: Any, key: Any, default: Any = ABSENT) -> Any:
    if dict.__contains__(target, key):
        value = dict.get(target, key)
        dict.__delitem__(target, key)
        return value
    if default is ABSENT:
        raise KeyError(key)
    return default


@model("builtins.dict.fromkeys", "collections.OrderedDict.fromkeys")
def fromkeys(kind: Any, keys: Any, value: Any = None) -> Any:
    made = kind()
    for key in keys:
        made[key] = value
    return made


@model("builtins.dict.copy")
def copy_dict(source: Any) -> Any:
    return dict(mapping_items(source))


@model("collections.OrderedDict.copy", "collections.defaultdict.copy", "collections.defaultdict.__copy__")
def copy_subclass(source: Any) -> Any:
    return type(source)(source.default_factory, source) if isinstance(source, defaultdict) else type(source)(source)


@model("builtins.dict.__or__")
def merge(left: Any, right: Any) -> Any:
    return {**left, **right} if isinstance(right, dict) else NotImplemented


@model("builtins.dict.__ror__")
def merge_reflected(right: Any, left: Any) -> Any:
    return merge(left, right) if isinstance(left, dict) else NotImplemented


@model("collections.OrderedDict.__or__", "collections.defaultdict.__or__")
def merge_subclass(left: Any, right: Any) -> Any:
    return merge_in_place(copy_subclass(left), right) if isinstance(right, dict) else NotImplemented


@model("builtins.dict.__ior__", "collections.OrderedDict.__ior__")
def merge_in_place(target: Any, other: Any) -> Any:
    update(target, other)
    return target


@model("builtins.dict.__eq__", "collections.OrderedDict.__eq__")
def equal_dicts(left: Any, right: Any) -> Any:
    if not isinstance(right, dict):
        return NotImplemented
    if isinstance(left, OrderedDict) and isinstance(right, OrderedDict) and list(left) != list(right):
        return False
    return dict.__len__(left) == dict.__len__(right) and all(
        [dict.__contains__(right, key) and same(value, dict.get(right, key)) for key, value in dict.items(left)]
    )


@model("builtins.dict.__ne__", "collections.OrderedDict.__ne__")
def unequal_dicts(left: Any, right: Any) -> Any:
    return not equal_dicts(left, right) if isinstance(right, dict) else NotImplemented


@model("_collections._count_elements")
def count_elements(counts: Any, items: Any) -> None:
    for item in items:
        counts[item] = counts.get(item, 0) + 1


# Objects


@model("builtins.object.__ne__")
def not_equal(left: Any, right: Any) -> Any:
    answer = special(left, "__eq__")(right)
    return answer if answer is NotImplemented else not answer


@model("builtins.method.__eq__")
def equal_methods(left: Any, right: Any) -> Any:
    if type(left) is not type(right):
        return NotImplemented
    return left.__func__ is right.__func__ and left.__self__ is right.__self__


@model("builtins.builtin_function_or_method.__eq__")
def equal_functions(left: Any, right: Any) -> Any:
    return left is right or NotImplemented


@model("types.SimpleNamespace.__eq__")
def equal_namespaces(left: Any, right: Any) -> Any:
    return vars(left) == vars(right) if type(left) is type(right) else NotImplemented


@model("builtins.object.__getstate__")
def default_state(value: Any) -> Any:
    slots = {}
    for base in type(value).__mro__:
        names = vars(base).get("__slots__", ())
        for name in [names] if isinstance(names, str) else names:
            if name.startswith("__") and not name.endswith("__"):
                name = f"_{base.__name__.lstrip('_')}{name}"
            if name not in ("__dict__", "__weakref__") and hasattr(value, name):
                slots[name] = getattr(value, name)
    attributes = getattr(value, "__dict__", None) or None
    return (attributes, slots) if slots else attributes


@model("builtins.object.__reduce_ex__")
def reduce_for_copy(value: Any, _protocol: int) -> Any:
    kind = type(value)
    if kind.__reduce__ is not object.__reduce__:
        return value.__reduce__()
    if kind.__module__ == "builtins" or hasattr(kind, "__getnewargs_ex__"):
        refuse(f"a {kind.__name__} is copied or pickled")
    arguments = value.__getnewargs__() if hasattr(kind, "__getnewargs__") else ()
    items = iter(value) if isinstance(value, list) else None
    pairs = iter(value.items()) if isinstance(value, dict) else None
    return kind.__new__, (kind, *arguments), value.__getstate__(), items, pairs


@model("builtins.set.__reduce__", "builtins.frozenset.__reduce__")
def reduce_set(value: Any) -> Any:
    return type(value), (list(value),), value.__getstate__()


@model("collections.OrderedDict.__reduce__")
def reduce_ordered_dict(value: Any) -> Any:
    return type(value), (), value.__getstate__(), None, iter(value.items())


def format_part(value: Any, method: str, *args: Any) -> Any:
    """What `%` and `str.format` ask of an object that is not plain."""
    if method == "getattr":
        return getattr(value, *args)
    if bound := special(value, method):
        return bound(*args)
    raise TypeError(f"a {type(value).__name__} cannot be formatted in this way")


@model("builtins.repr")
def repr_(value: Any) -> Any:
    return special(value, "__repr__")()


@model("builtins.object.__str__")
def default_str(value: Any) -> str:
    return repr(value)


@model("builtins.object.__format__")
def default_format(value: Any, spec: str) -> str:
    if spec:
        raise TypeError(f"unsupported format string passed to {type(value).__name__}.__format__")
    return str(value)


@model("builtins.format")
def format_(value: Any, spec: str = "") -> Any:
    return special(value, "__format__")(spec)


@model("builtins.type.__repr__")
def class_repr(kind: type) -> str:
    return f"<class '{'' if kind.__module__ == 'builtins' else kind.__module__ + '.'}{kind.__qualname__}'>"


@model("builtins.list.__repr__")
def list_repr(items: Any) -> str:
    return f"[{', '.join(map(repr, list.__iter__(items)))}]"


@model("builtins.tuple.__repr__")
def tuple_repr(items: Any) -> str:
    return f"({', '.join(map(repr, tuple.__iter__(items)))}{',' * (tuple.__len__(items) == 1)})"


@model("builtins.dict.__repr__")
def dict_repr(items: Any) -> str:
    return "{" + ", ".join([f"{key!r}: {value!r}" for key, value in dict.items(items)]) + "}"


@model("builtins.BaseException.__str__")
def exception_str(error: BaseException) -> str:
    return str(error.args[0] if len(error.args) == 1 else error.args or "")


@model("builtins.KeyError.__str__")
def key_error_str(error: KeyError) -> str:
    return repr(error.args[0]) if len(error.args) == 1 else exception_str(error)


@model("builtins.BaseException.__repr__")
def exception_repr(error: BaseException) -> str:
    return f"{type(error).__name__}({', '.join(map(repr, error.args))})"


# Numbers and strings


def converting(kind: Any, *methods: str) -> Callable[..., Any]:
    def convert(*args: Any, **keywords: Any) -> Any:
        if len(args) == 1 and not keywords:
            for name in methods:
                if method := special(args[0], name):
                    return method()
        return native(kind, *args, **keywords)

    return convert


MODELS["builtins.str"] = converting(str, "__str__")
MODELS["builtins.int"] = converting(int, "__int__", "__index__")
MODELS["builtins.float"] = converting(float, "__float__")


@model("builtins.abs", "_operator.abs")
def abs_(value: Any) -> Any:
    return special(value, "__abs__")()


@model("builtins.round")
def round_(number: Any, ndigits: Any = None) -> Any:
    method = special(number, "__round__")
    return method() if ndigits is None else method(ndigits)


@model("builtins.divmod")
def divmod_(left: Any, right: Any) -> Any:
    return (left // right, left % right) if isinstance(left, (int, float)) else special(left, "__divmod__")(right)


@model("builtins.pow")
def pow_(base: Any, exp: Any, mod: Any = None) -> Any:
    return base**exp if mod is None else native(pow, base, exp, mod)


@model("_operator.index")
def index(value: Any) -> Any:
    if type(value) is int:
        return value
    if method := special(value, "__index__"):
        return method()
    raise TypeError(f"'{type(value).__name__}' object cannot be interpreted as an integer")


# The operator module

OPERATORS: dict[str, Callable[..., Any]] = {
    "lt": lambda a, b: a < b,
    "le": lambda a, b: a <= b,
    "eq": lambda a, b: a == b,
    "ne": lambda a, b: a != b,
    "gt": lambda a, b: a > b,
    "ge": lambda a, b: a >= b,
    "is_": lambda a, b: a is b,
    "is_not": lambda a, b: a is not b,
    "not_": lambda a: not a,
    "truth": lambda a: bool(a),
    "neg": lambda a: -a,
    "pos": lambda a: +a,
    "invert": lambda a: ~a,
    "inv": lambda a: ~a,
    "concat": lambda a, b: a + b,
    "contains": lambda a, b: b in a,
    "getitem": lambda a, b: a[b],
    "setitem": lambda a, b, c: special(a, "__setitem__")(b, c),
    "delitem": lambda a, b: special(a, "__delitem__")(b),
    "call": lambda function, /, *args, **keywords: function(*args, **keywords),
}
MODELS.update({f"_operator.{name}": function for name, function in OPERATORS.items()})


def apply_itemgetter(_maker: Any, keys: tuple[Any, ...], target: Any) -> Any:
    return target[keys[0]] if len(keys) == 1 else tuple([target[key] for key in keys])


def apply_attrgetter(_maker: Any, names: tuple[str, ...], target: Any) -> Any:
    found = tuple([reduce(getattr, name.split("."), target) for name in names])
    return found[0] if len(names) == 1 else found


def apply_methodcaller(maker: Any, args: tuple[Any, ...], target: Any) -> Any:
    """With keywords, a methodcaller pickles its name and those into a partial."""
    name, *rest = args if isinstance(maker, type) else (*maker.args, *args)
    return getattr(target, name)(*rest, **({} if isinstance(maker, type) else maker.keywords))


# Statements


def match_keys(subject: Any, keys: tuple[Any, ...]) -> tuple[Any, ...] | None:
    values = tuple([subject.get(key, ABSENT) for key in keys])
    return None if any([value is ABSENT for value in values]) else values


def match_class(subject: Any, kind: Any, positional: int, names: tuple[str, ...]) -> tuple[Any, ...] | None:
    if not isinstance(subject, kind):
        return None
    values = []
    if positional == 1 and not hasattr(kind, "__match_args__") and issubclass(kind, SELF_MATCHING):
        values.append(subject)
    elif positional:
        if positional > len(getattr(kind, "__match_args__", ())):
            raise TypeError(f"{kind.__name__}() accepts fewer positional sub-patterns ({positional} given)")
        names = kind.__match_args__[:positional] + names
    for name in names:
        if (value := getattr(subject, name, ABSENT)) is ABSENT:
            return None
        values.append(value)
    return tuple(values)


def run_forward(function: Any, base: Any, context_class: Any, needs_input_grad: Any, inputs: Any) -> Any:
    """An autograd.Function's forward: its result, saved tensors, non-differentiable outputs and other `ctx` state."""
    context = context_class()
    context.needs_input_grad = needs_input_grad
    if function.setup_context is base.setup_context:
        result = function.forward(context, *inputs)
    else:
        defaults = function.forward.__defaults__ or ()
        if defaults and len(inputs) < function.forward.__code__.co_argcount:
            refuse("an autograd.Function with setup_context is given fewer arguments than it has")
        result = function.forward(*inputs)
        function.setup_context(context, inputs, result)
    state = dict(vars(context))
    del state["needs_input_grad"]
    if state.pop("dirty_tensors", ()):
        refuse("an autograd.Function changes its input in place")
    state.pop("saved_for_forward", None)
    return result, tuple(state.pop("to_save", ())), tuple(state.pop("non_differentiable", ())), state
