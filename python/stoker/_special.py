"""The Python functions that the tracer does not simply inline, each with the name of its treatment.

The treatments are in `compiler/trace/src/treatment.rs`.
"""

from __future__ import annotations

import collections.abc
import dataclasses
import importlib
import inspect
import logging
import os
import random
import re
import sys
import sysconfig
import typing
from collections.abc import Iterator
from types import FrameType, FunctionType
from typing import Any

import torch
import torch.utils.checkpoint

from stoker import _models

LIBRARY_FOLDERS = [sysconfig.get_path("stdlib"), os.path.dirname(torch.__file__)]

_HINTS = ["mark_dynamic", "maybe_mark_dynamic", "mark_unbacked", "mark_static", "mark_static_address"]
_COLLECTIVES = """
    all_reduce reduce broadcast barrier all_gather all_gather_into_tensor all_gather_single reduce_scatter
    reduce_scatter_tensor reduce_scatter_single all_to_all all_to_all_single"""

# By module, since the tracer must not import those that the program has not.
_TORCH_FUNCTIONS = {
    "torch.compiler": {"is_compiling": "compiling", "is_dynamo_compiling": "true", "is_exporting": "false"}
    | {"cudagraph_mark_step_begin": "nothing", "allow_in_graph": "first_argument"},
    "torch._utils": {"is_compiling": "true"},
    "torch._dynamo": {"graph_break": "break", "skip_frame": "break", "is_compiling": "true"}
    | dict.fromkeys(_HINTS, "nothing"),
    # Only its call on the CPU is inlined, where the check of devices would do no more than refuse gradients.
    "torch.nn.attention.flex_attention": {"flex_attention": "flex_attention", "_validate_device": "nothing"},
    "torch._higher_order_ops.invoke_subgraph": {"invoke_subgraph_placeholder": "model call_region"},
    "stoker": {"compile": "first_argument"},
    "torch.cuda": {"is_bf16_supported": "gpu_query", "get_device_capability": "gpu_query"},
    "torch.random": {"get_rng_state": "generator_state"},
    "torch": {"compile": "first_argument", "_check": "check"},
    "torch.optim.optimizer": {"_get_value": "model step_count", "_stack_if_compiling": "model unstacked"},
    **{f"torch.optim.{name}": {f"_fused_{name}": "around unfused"} for name in ("adam", "sgd", "adagrad")},
    **{
        f"torch.optim.{name}": {f"_{kind}_tensor_{name}": "around without_branches" for kind in ("single", "multi")}
        for name in ("radam", "asgd")
    },
    "torch.nn.functional": {"embedding_bag": "around sparse_bags"},
    "torch.distributed.distributed_c10d": dict.fromkeys(_COLLECTIVES.split(), "collective"),
    "torch.utils._python_dispatch": {"return_and_correct_aliasing": "correct_aliasing"},
    "torch.utils.checkpoint": {"create_selective_checkpoint_contexts": "model selective_contexts"}
    | {"noop_context_fn": "model no_contexts"},
    "torch.autograd": {"_make_grads": "model seeds_for"},
    "torch.autograd.graph": {"_engine_run_backward": "model run_backward"},
    "torch._functorch.vmap": {"vmap_impl": "unbroken", "lazy_load_decompositions": "set_up"},
    "torch._functorch.eager_transforms": {
        "_autograd_grad": "model transform_gradients",
        "_jvp_with_argnums": "model push_forward",
    },
    # These look for torch.export before they call the C function of the same name.
    "torch._functorch.predispatch": dict.fromkeys(
        [
            "_add_batch_dim",
            "_remove_batch_dim",
            "_vmap_increment_nesting",
            "_vmap_decrement_nesting",
            "_unwrap_for_grad",
        ],
        "functorch",
    ),
}
_DRAWS = {"draw_int": "randint randrange", "draw_float": "betavariate expovariate gammavariate gauss normalvariate"}

# The operators that torch reports to `__torch_function__` under the name of a method.
_REPORTED = {"add": "add radd", "sub": "sub", "mul": "mul rmul", "div": "div truediv", "remainder": "mod"}
_REPORTED |= {"add_": "iadd", "sub_": "isub", "mul_": "imul", "div_": "idiv", "remainder_": "imod"}
_REPORTED |= {name: name for name in ("matmul", "lt", "le", "gt", "ge", "ne")}
REPORTED_NAMES = {
    vars(torch._C.TensorBase)[f"__{stem}__"]: name for name, stems in _REPORTED.items() for stem in stems.split()
}


def special_functions() -> Iterator[tuple[Any, str]]:
    for module, treatments in _TORCH_FUNCTIONS.items():
        members = vars(sys.modules[module]) if module in sys.modules else {}
        found = [(members[name], treatment) for name, treatment in treatments.items() if name in members]
        # torch's compiler wraps the fused optimizers when it first runs.
        yield from ((getattr(it, "_torchdynamo_orig_callable", it), treatment) for it, treatment in found)
    # It sets options of torch's own compiler for the length of a block.
    if patch := getattr(sys.modules.get("torch._dynamo.decorators"), "DynamoConfigPatchProxy", None):
        yield from ((patch.__enter__, "nothing"), (patch.__exit__, "nothing"))
    yield torch.Tensor.register_hook, "register_hook"
    for setup in ("setup_input_hook", "setup_output_hook"):
        yield getattr(torch.utils.hooks.BackwardHook, setup), "module_hook"
    if hidden := sys.modules.get("torch._dynamo._trace_wrapped_higher_order_op"):
        yield hidden.TransformGetItemToIndex.__torch_function__, "model unchanged_call"
    yield torch.Tensor.__deepcopy__, "model copied_deeply"
    yield torch.Tensor.__reduce_ex__, "model reduced"
    yield torch._ops.HigherOrderOperator.__call__, "model higher_order"
    for name in ("grad_and_value_impl", "_vjp_with_argnums"):
        # Its wrapper only forbids saved-tensor hooks.
        transform = getattr(torch._functorch.eager_transforms, name)
        yield from ((transform, "unwrap"), (transform.__wrapped__, "unbroken"))
    yield torch.autograd.profiler.record_function.__enter__, "enter_range"
    yield torch.autograd.profiler.record_function.__exit__, "leave_range"
    # This wrapper hides torch's own functions from its own compiler. All that it makes share one code object.
    yield torch._compile._disable_dynamo(len).__code__, "unwrap"
    # This one only keeps a dataclass that holds itself from printing for ever, by a set of thread ids.
    yield inspect.getattr_static(dataclasses.make_dataclass("Example", []), "__repr__").__code__, "unwrap"
    yield inspect.unwrap(torch.utils.checkpoint.checkpoint), "checkpoint"
    if decorated := getattr(torch.utils.checkpoint, "_CheckpointedFunction", None):
        yield decorated.__call__, "model call_checkpointed"
    yield type(typing.Optional).__getitem__.__code__, "annotation"
    yield type(collections.abc.Callable[[], None]).__new__, "annotation"
    for treatment, names in _DRAWS.items():
        yield from ((getattr(random.Random, name), treatment) for name in names.split())
    for namespace in (torch._ops._Ops, torch._ops._OpNamespace, torch._ops.OpOverloadPacket):
        yield namespace.__getattr__, "fill"
    if (triton := sys.modules.get("triton.runtime.jit")) is not None:
        # What `kernel[grid]` gives is called for real, between two graphs.
        yield triton.KernelInterface()[()].__code__, "launch"
    yield importlib.import_module, "import"
    for name in ("debug", "info", "warning", "error", "critical", "log"):
        yield getattr(logging.Logger, name), "report"
    for name in ("compile", "escape", "findall", "fullmatch", "match", "search", "split", "sub", "subn"):
        yield getattr(re, name), "pure"
    for primitive in _models.PRIMITIVES:
        yield primitive, primitive.__name__


class _NotRememberedError(Exception):
    pass


def remembered(cache: Any, /, *args: Any, **keywords: Any) -> tuple[Any, ...]:
    """What an `lru_cache` already holds for these arguments, as a tuple of one or none. Its body never runs."""
    body = getattr(cache, "__wrapped__", None)
    if not isinstance(body, FunctionType) or sys.getprofile() is not None:
        return ()

    def refuse(frame: FrameType, event: str, _argument: Any) -> None:
        if event == "call" and frame.f_code is body.__code__:
            raise _NotRememberedError

    sys.setprofile(refuse)
    try:
        return (cache(*args, **keywords),)
    except (_NotRememberedError, TypeError):
        return ()
    finally:
        sys.setprofile(None)
