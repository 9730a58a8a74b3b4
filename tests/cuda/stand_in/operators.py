"""ATen's operators for the made-up GPUs. Their memory is the host's, so the CPU's kernels work on it in place."""

from __future__ import annotations

import collections
import ctypes
import functools
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from stand_in import hollow, philox
from stand_in.gpu_only import GPU_ONLY

# These launch nothing, so torch's own will do.
KEPT = {"empty", "empty_strided", "resize_", "set_", "record_stream", "is_set_to", "_fused_sdp_choice"}
# These choose a kernel without going through the dispatcher again.
ADDED = {"copy_", "convolution", "convolution_backward", "_foreach_copy_"}

library = torch.library.Library("aten", "IMPL")
# A graph calls these for as long as it lives.
nodes: list[Any] = []
native_products: collections.Counter[str] = collections.Counter()


def on_host(value: Any) -> Any:
    if isinstance(value, torch.device):
        return torch.device("cpu")
    if isinstance(value, torch.Generator):
        return None
    if not isinstance(value, Tensor) or not value.is_cuda:
        return value
    if value.numel() == 0:
        return torch.empty_strided(value.shape, value.stride(), dtype=value.dtype)
    span = 1 + sum((size - 1) * stride for size, stride in zip(value.shape, value.stride(), strict=True))
    memory = (ctypes.c_char * (span * value.element_size())).from_address(value.data_ptr())
    hosted = torch.frombuffer(memory, dtype=value.dtype).as_strided(value.shape, value.stride())
    torch._C._set_conj(hosted, value.is_conj())
    torch._C._set_neg(hosted, value.is_neg())
    return hosted


def drawing(function: Callable[..., Any], generator: torch.Generator) -> Callable[..., Any]:
    """Its numbers follow from the GPU's generator, which it moves on."""

    def draw(*args: Any, **kwargs: Any) -> Any:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(hash((generator.initial_seed(), generator.get_offset())) % 2**32)
            before, result = torch.get_rng_state(), function(*args, **kwargs)
            if not torch.equal(before, torch.get_rng_state()):
                generator.set_offset(generator.get_offset() + 4)
        return result

    return draw


def run(operator: Any, *args: Any, **kwargs: Any) -> Any:
    if not torch._C._should_allow_numbers_as_tensors(operator.overloadpacket.__name__):
        pairs = zip(operator._schema.arguments, args, strict=False)
        args = tuple(
            torch.tensor(arg) if str(formal.type) == "Tensor" and isinstance(arg, int | float) else arg
            for formal, arg in pairs
        )
    leaves, tree = pytree.tree_flatten((args, kwargs))
    devices = [
        leaf.device if isinstance(leaf, Tensor) else leaf for leaf in leaves if isinstance(leaf, Tensor | torch.device)
    ]
    device = next(device for device in devices if device.type == "cuda")
    stream, name = torch.cuda.current_stream(device), operator.overloadpacket.__name__
    if name == "_local_scalar_dense" or (name == "copy_" and torch.device("cpu") in devices):
        stream.synchronize()
    elif name != "copy_" and not name.startswith(("index", "_index", "_scaled_dot")):
        tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor) and (leaf.is_cuda or leaf.dim())]
        if len({tensor.device for tensor in tensors}) > 1:
            raise RuntimeError("Expected all tensors to be on the same device")
    if hollow.IS_ON:
        ctypes.CDLL(None).stand_in_note(f"operator name={name}".encode())
        if (made := hollow.run(operator, leaves, tree, device)) is not NotImplemented:
            return made
    function = pure = GPU_ONLY.get(name, operator)
    if torch.Tag.nondeterministic_seeded in operator.tags:
        given = (leaf for leaf in leaves if isinstance(leaf, torch.Generator))
        generator = next(given, torch.cuda.default_generators[stream.device_index])
        is_dropout = name == "native_dropout" and name not in GPU_ONLY and args[2] is not False
        function = functools.partial(philox.dropout, generator) if is_dropout else drawing(pure, generator)

    def call(function: Callable[..., Any], leaves: list[Any]) -> tuple[list[Any], Any]:
        args, kwargs = pytree.tree_unflatten(leaves, tree)
        return pytree.tree_flatten(function(*args, **kwargs))

    hosted = [on_host(leaf) for leaf in leaves]
    is_capturing = torch.cuda.is_current_stream_capturing()
    if is_capturing:
        # Memory holds nothing yet, so zeros stand in, to find the results' sizes.
        given = [torch.zeros_like(leaf) if isinstance(leaf, Tensor) else leaf for leaf in hosted]
        with torch.random.fork_rng(devices=[]):
            results, shape = call(pure, given)
    else:
        given = hosted
        results, shape = call(function, given)

    def on_gpu(result: Any) -> Any:
        if not isinstance(result, Tensor) or getattr(result, "stays_on_host", False):
            return result
        for leaf, alias in zip(leaves, given, strict=True):
            if alias is result:
                return leaf if leaf.shape == result.shape else leaf.resize_(result.shape)
        return torch.empty_strided(result.shape, result.stride(), dtype=result.dtype, device=device)

    made = [on_gpu(result) for result in results]
    targets = [on_host(result) for result in made]

    def finish(results: list[Any]) -> None:
        for target, result in zip(targets, results, strict=True):
            if isinstance(result, Tensor) and target.data_ptr() != result.data_ptr():
                target.copy_(result)

    def replay() -> None:
        with torch._C.DisableTorchFunction(), torch.no_grad():
            finish(call(function, hosted)[0])

    if is_capturing:
        nodes.append(ctypes.CFUNCTYPE(None)(replay))
        ctypes.CDLL(None).stand_in_queue(ctypes.c_void_p(stream.cuda_stream), nodes[-1])
    else:
        finish(results)
    return pytree.tree_unflatten(made, shape)


def kernel(operator: Any, *args: Any, **kwargs: Any) -> Any:
    with torch._C.DisableTorchFunction(), torch._C._DisableAutocast(), torch.no_grad():
        return run(operator, *args, **kwargs)


@ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_char_p, *[ctypes.c_void_p] * 4, *[ctypes.c_double] * 2)
def product(name: bytes, *arguments: Any) -> int:
    """See products.cpp."""
    *handles, beta, alpha = arguments
    wrap = ctypes.PyDLL(torch._C.__file__)._Z16THPVariable_WrapRKN2at10TensorBaseE
    wrap.argtypes, wrap.restype = [ctypes.c_void_p], ctypes.py_object
    out, *operands = (wrap(handle) for handle in handles if handle)
    factors = {"beta": beta, "alpha": alpha} if len(operands) == 3 else {}
    native_products[name.decode()] += 1
    try:
        kernel(getattr(torch.ops.aten, name.decode()).out, *operands, **factors, out=out)
    except RuntimeError:
        return 1
    return 0


def install() -> None:
    ctypes.CDLL(None).stand_in_set_product(product)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for full_name in torch._C._dispatch_get_all_op_names():
            namespace, _, overload = full_name.partition("::")
            name, _, variant = overload.partition(".")
            has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key(full_name, "CUDA")
            if namespace == "aten" and name not in KEPT and (has_kernel or (name in ADDED and not variant)):
                operator = getattr(getattr(torch.ops.aten, name), variant or "default")
                if not operator.is_view:
                    library.impl(overload, functools.partial(kernel, operator), "CUDA", allow_override=True)


install()
