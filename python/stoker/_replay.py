"""What a running plan calls to rebuild objects and replay side effects. None of it runs an override of the user's."""

from __future__ import annotations

import sys
import types
import warnings
from collections import OrderedDict, deque
from collections.abc import Callable, Iterator
from typing import Any

import torch


def _dict_class(container: dict[Any, Any]) -> Any:
    return OrderedDict if isinstance(container, OrderedDict) else dict


def set_entry(container: Any, key: Any, value: Any) -> None:
    base = _dict_class(container) if isinstance(container, dict) else list
    base.__setitem__(container, key, value)


def delete_entry(container: dict[Any, Any], key: Any) -> None:
    _dict_class(container).__delitem__(container, key)


def extend(sequence: Any, items: list[Any]) -> None:
    base: Any = list if isinstance(sequence, list) else deque
    base.extend(sequence, items)


def is_free(lock: Any) -> bool:
    is_taken: bool = lock.acquire(False)
    if is_taken:
        lock.release()
    return is_taken


def only_warns(category: type[Warning] | None) -> bool:
    """Whether no filter can turn a warning of this kind into an error."""
    for action, message, kind, module, line in getattr(warnings, "_get_filters", lambda: warnings.filters)():
        if issubclass(category or UserWarning, kind) and (action == "error" or not (message or module or line)):
            return bool(action != "error")
    return True


def _same_key(old: Any, new: Any) -> bool:
    return old is new or (type(old) is type(new) and type(old) in (str, int) and old == new)


def refill(container: Any, items: Any) -> None:
    """Replace a container's contents. A dict takes another dict, or pairs."""
    if isinstance(container, list):
        list.__setitem__(container, slice(None), items)
    elif isinstance(container, dict):
        base = _dict_class(container)
        pairs = list(items.items() if isinstance(items, dict) else items)
        keys = list(base.__iter__(container))
        # If only values change, a loop over the dict may be under way.
        if len(keys) > len(pairs) or not all(map(_same_key, keys, (key for key, _ in pairs))):
            base.clear(container)
        for key, value in pairs:
            base.__setitem__(container, key, value)
    elif isinstance(container, set):
        set.clear(container)
        set.update(container, items)
    elif deque.__len__(container) == len(items):
        # Unlike clearing, this leaves its iterators usable.
        for position, item in enumerate(items):
            deque.__setitem__(container, position, item)
    else:
        deque.clear(container)
        deque.extend(container, items)


def restore_state(owner: Any, state: Any) -> None:
    """Finish an object from its pickled state."""
    if hasattr(owner, "__setstate__"):
        owner.__setstate__(state)
    else:
        vars(owner).update(state)


def bind(function: Any, receiver: object) -> Any:
    if isinstance(function, types.MethodDescriptorType | types.WrapperDescriptorType):
        return function.__get__(receiver, type(receiver))
    return types.MethodType(function, receiver)


def fill_exception(error: BaseException, args: tuple[Any, ...], context: Any, cause: Any) -> None:
    for name, value in (("args", args), ("__context__", context), ("__cause__", cause)):
        vars(BaseException)[name].__set__(error, value)


def pass_through_caller(error: BaseException) -> None:
    """Add the calling frame, which stands for a traced one, to an exception's traceback."""
    frame, field = sys._getframe(1), vars(BaseException)["__traceback__"]
    field.__set__(error, types.TracebackType(field.__get__(error), frame, frame.f_lasti, frame.f_lineno))


def answers(expected: tuple[Any, ...], cache: Callable[..., Any], /, *args: Any, **keywords: Any) -> bool:
    """Ask an `lru_cache`, which fills it as eager would. `expected` holds what the plan counts on, if anything."""
    answer = cache(*args, **keywords)
    return not expected or _is_same(answer, expected[0])


def _is_same(left: Any, right: Any) -> bool:
    if left is right or type(left) is not type(right):
        return left is right
    if type(left) is tuple:
        return len(left) == len(right) and all(map(_is_same, left, right))
    return type(left) in (int, float, complex, str, bytes, range, slice, torch.Size, torch.device) and left == right


def skip(iterator: Iterator[Any], count: int) -> Iterator[Any]:
    for _ in range(count):
        next(iterator)
    return iterator


retain_grad = torch.Tensor.retain_grad


def as_subclass(tensor: torch.Tensor, subclass: type[torch.Tensor]) -> torch.Tensor:
    with torch.enable_grad(), torch._C.DisableTorchFunction():
        return tensor if type(tensor) is subclass else tensor.as_subclass(subclass)


def as_tensor(number: float) -> torch.Tensor:
    return torch.tensor(number, dtype=torch.int64 if isinstance(number, int) else torch.float64, device="cpu")


def draw(method: Callable[..., float], *args: Any, **keywords: Any) -> torch.Tensor:
    return as_tensor(method(*args, **keywords))


def call_with_grad(operator: Callable[..., Any], *args: Any, **keywords: Any) -> Any:
    with torch.enable_grad():
        return operator(*args, **keywords)


def call_and_lay_out(function: Callable[..., Any], orders: Any, grad_mode: bool, *args: Any) -> tuple[Any, ...]:
    """Each order has a result's dims, from the one that must be outermost in memory."""

    def laid_out(result: torch.Tensor, order: tuple[int, ...]) -> torch.Tensor:
        if result.permute(order).is_contiguous():
            return result
        like = torch.empty_permuted(result.shape, order, dtype=result.dtype, device=result.device)
        return like.copy_(result)

    # The trace has applied autocast, or found it off. Its switches are replayed only at the end.
    with torch.set_grad_enabled(grad_mode), torch._C._DisableAutocast():
        results = function(*args)
        return tuple(map(laid_out, [results] if isinstance(results, torch.Tensor) else results, orders))


def join_blocks(pieces: list[tuple[torch.Tensor, ...]], position: int, length: int) -> torch.Tensor:
    return torch.cat([piece[position] for piece in pieces], 2)[:, :, :length]


def with_closure(value: Any, parts: tuple[tuple[Any, Any], ...]) -> Any:
    """A function that was made during the trace, with its cells as they were at a call. Or a tuple that holds one."""
    contents = tuple(with_closure(*part) for part in parts)
    if not contents or type(value) is tuple:
        return contents or value
    cells = tuple(map(types.CellType, contents))
    function = types.FunctionType(value.__code__, value.__globals__, value.__name__, value.__defaults__, cells)
    function.__kwdefaults__ = value.__kwdefaults__
    return function


def resolve(tensor: torch.Tensor) -> torch.Tensor:
    with torch.enable_grad():
        return tensor.clone(memory_format=torch.contiguous_format)


class LateHook:
    """A tensor hook that is registered before the function it calls can be rebuilt."""

    target: Callable[[torch.Tensor], Any]

    def __call__(self, gradient: torch.Tensor) -> Any:
        return self.target(gradient)


def register_late_hook(tensor: torch.Tensor) -> tuple[LateHook, Any]:
    hook = LateHook()
    return hook, tensor.register_hook(hook)


def supply_hook(hook: LateHook, target: Callable[[torch.Tensor], Any]) -> None:
    hook.target = target
