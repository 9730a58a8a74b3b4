"""Equality, copying and memoising."""

from __future__ import annotations

from typing import Any

from stoker._models.base import model, refuse, returned, special


@model("builtins.object.__ne__", "builtins.NoneType.__ne__")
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
def reduce_for_copy(value: Any, protocol: int) -> Any:
    kind: Any = type(value)
    if type(protocol) is not int or protocol < 2:
        refuse(f"a {kind.__name__} is reduced by another protocol than a copy's")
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


@model("collections.defaultdict.__reduce__")
def reduce_default_dict(value: Any) -> Any:
    factory = () if value.default_factory is None else (value.default_factory,)
    return type(value), factory, None, None, iter(value.items())


@model("collections.deque.__reduce__")
def reduce_deque(value: Any) -> Any:
    return type(value), () if value.maxlen is None else ((), value.maxlen), value.__getstate__(), iter(value)


@model("types.SimpleNamespace.__reduce__")
def reduce_namespace(value: Any) -> Any:
    return type(value), (), vars(value)


@model("builtins.type.mro")
def mro(kind: type) -> list[type]:
    return list(kind.__mro__)


@model("posix.fspath")
def fspath(path: Any) -> Any:
    if isinstance(path, (str, bytes)):
        return path
    if method := special(path, "__fspath__"):
        return text if isinstance(text := method(), bytes) else returned(text, str)
    raise TypeError(f"expected str, bytes or os.PathLike object, not {type(path).__name__}")


@model("functools._lru_cache_wrapper")
def memoise(function: Any, maxsize: int | None, typed: bool, _info_class: Any) -> Any:
    """A cache that begins and ends inside one trace, as that of a nested recursive function does."""
    results: dict[Any, Any] = {}

    def memoised(*args: Any, **keywords: Any) -> Any:
        # CPython keeps a lone int or str apart from equal values of other types.
        by_type = typed or (len(args) == 1 and not keywords and type(args[0]) in (int, str))
        key = args, tuple(keywords.items()), tuple(map(type, (*args, *keywords.values()))) if by_type else ()
        if key not in results:
            results[key] = function(*args, **keywords)
            if maxsize is not None and len(results) > maxsize:
                refuse("an lru_cache that was made while tracing is full")
        return results[key]

    vars(memoised).update(cache_clear=results.clear, cache_info=lambda: refuse("an lru_cache's counts are read"))
    return memoised
