"""A compiled module is still the module.

It is an instance of a subclass of the module's class, and has the very same `__dict__`. So the two share
parameters, hooks and attributes, and differ only in how they are called.
"""

from __future__ import annotations

import copy
import functools
import types
import weakref
from collections.abc import Callable
from typing import Any

from torch import nn

from stoker import _native
from stoker._api import wrap, wrap_function
from stoker._imports import when_imported
from stoker._options import Options

_subclasses: weakref.WeakValueDictionary[tuple[type, bool], type] = weakref.WeakValueDictionary()


class _Forward:
    """Makes `compiled.forward(x)` compiled too, and leaves the class's `forward` for trainers to inspect."""

    def __get__(self, wrapper: CompiledModule | None, owner: type[CompiledModule]) -> Any:
        if wrapper is None:
            return super(CompiledModule, owner).forward
        forward = wrapper._orig_mod.forward
        if type(forward) is _native.Compiled:
            return forward
        if wrapper._stoker_forward.__wrapped__ != forward:
            wrapper._stoker_forward = wrap_function(forward, _native.options_of(wrapper._stoker_call))
        return wrapper._stoker_forward

    def __set__(self, wrapper: CompiledModule, forward: Callable[..., Any]) -> None:
        wrapper._orig_mod.forward = forward

    def __delete__(self, wrapper: CompiledModule) -> None:
        del wrapper._orig_mod.forward


def _gathers_shards(hook: object) -> bool:
    """`fully_shard` hides its hooks from compilers only once they run."""
    return str(getattr(hook, "__module__", "")).startswith("torch.distributed.fsdp.")


class CompiledModule(nn.Module):
    __slots__ = ("_stoker_call", "_stoker_forward")
    _stoker_call: _native.Compiled
    _stoker_forward: _native.Compiled
    forward = _Forward()
    # Hides the property of that name in the class that `torch.compile` returns, which may be a base.
    training = True

    def __init_subclass__(cls, **_: object) -> None:
        """Hides the subclass from the module's own hook, which may keep a registry or demand keywords."""

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if self._forward_pre_hooks and any(map(_gathers_shards, self._forward_pre_hooks.values())):
            # The hooks run as they are, around the compiled `forward`.
            return super().__call__(*args, **kwargs)
        return self._stoker_call(*args, **kwargs)

    @property
    def _orig_mod(self) -> Any:
        return self._stoker_call.__wrapped__

    # By these two, `torch.compiler.disable` and `torch.compile` take the wrapper off.
    _torchdynamo_orig_callable = _orig_mod
    _torchdynamo_wrapper_id = property(id)

    def dynamo_ctx(self, function: Callable[..., Any]) -> Any:
        """Compiles another function with this module's keywords. Trainers ask for it by this name."""
        return wrap(function, _native.options_of(self._stoker_call))

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        return type(self._orig_mod)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "_orig_mod":
            _point_at(self, value, _native.options_of(self._stoker_call))
        elif name == "__class__":
            # Parametrisations and sharding work by swapping a module's class.
            self._orig_mod.__class__ = value
            _set_class(self, _subclass_of(value, _native.options_of(self._stoker_call)))
        else:
            super().__setattr__(name, value)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        """Also takes a checkpoint of `torch.compile`'s wrapper, whose keys go through `_orig_mod`."""
        for key in [key for key in state_dict if key.startswith(f"{prefix}_orig_mod.")]:
            state_dict[prefix + key.removeprefix(f"{prefix}_orig_mod.")] = state_dict.pop(key)
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return wrap_module, (self._orig_mod, _native.options_of(self._stoker_call))

    def __copy__(self) -> CompiledModule:
        return wrap_module(copy.copy(self._orig_mod), _native.options_of(self._stoker_call))

    def __deepcopy__(self, memo: dict[int, Any]) -> CompiledModule:
        return wrap_module(copy.deepcopy(self._orig_mod, memo), _native.options_of(self._stoker_call))


def wrap_module(module: Any, options: Options) -> CompiledModule:
    wrapper: CompiledModule = object.__new__(_subclass_of(type(module), options))
    _point_at(wrapper, module, options)
    return wrapper


def _point_at(wrapper: CompiledModule, module: nn.Module, options: Options) -> None:
    _set_class(wrapper, _subclass_of(type(module), options))
    assign = functools.partial(object.__setattr__, wrapper)
    assign("__dict__", module.__dict__)
    assign("_stoker_call", _native.Compiled(module, options))
    assign("_stoker_forward", wrap_function(module.forward, options))


def _set_class(wrapper: CompiledModule, subclass: type) -> None:
    vars(object)["__class__"].__set__(wrapper, subclass)


def _subclass_of(base: type, options: Options) -> Any:
    # Libraries know what `torch.compile` returns by its class. One that asks must import it first.
    passes_for_torchs = options.from_torch_compile and base is not nn.Module
    if (subclass := _subclasses.get((base, passes_for_torchs))) is None:
        body = {"__slots__": ()} | {name: getattr(base, name) for name in ("__module__", "__qualname__", "__doc__")}
        subclass = types.new_class(base.__name__, (CompiledModule, base), exec_body=lambda names: names.update(body))
        _subclasses[base, passes_for_torchs] = subclass
        if passes_for_torchs:
            when_imported("torch._dynamo.eval_frame", functools.partial(_inherit_torchs, weakref.ref(subclass)))
    return subclass


def _inherit_torchs(reference: weakref.ref[type], peer: Any) -> None:
    if (subclass := reference()) is not None and not issubclass(subclass, peer.OptimizedModule):
        subclass.__bases__ += (peer.OptimizedModule,)
