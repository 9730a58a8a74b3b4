"""The operators with which kernels draw eager's dropout masks on a GPU.

Eager runs Philox4x32-10, keyed by the generator's seed. Each of its threads takes groups of 16 bytes in turn, and draws
four words at a time. torch does not promise that, so it is checked on first use. Where it does not hold, ATen draws
the mask after all, and the same kernels read that.
"""

from __future__ import annotations

import functools
import math
from typing import TypeVar

import torch
from torch import Tensor

Ints = TypeVar("Ints", int, Tensor)
WORD = 0xFFFFFFFF
BLOCK = 256
GROUP_BYTES = 16
#: As the count of threads, this says that the mask is stored.
STORED = 1
#: Kernels pack a call's number and its thread into one integer.
MOST_OFFSET, MOST_THREADS = 1 << 41, 1 << 22


def word_at(position: Ints, width: int, threads: int, key: int, first_call: int) -> Ints:
    """The 32 bits that eager draws for the element at each position."""
    group, member = position // width, position % width
    call = group // threads * (width // 4) + member // 4 + first_call
    a, b, c, d, low, high = call & WORD, call >> 32, group % threads, group * 0, key & WORD, key >> 32
    for _ in range(10):
        left, right = a * 0xD2511F53, c * 0xCD9E8D57
        a, b, c, d = (right >> 32) & WORD ^ b ^ low, right & WORD, (left >> 32) & WORD ^ d ^ high, left & WORD
        low, high = (low + 0x9E3779B9) & WORD, (high + 0xBB67AE85) & WORD
    lane = member % 4
    return a * (lane == 0) + b * (lane == 1) + c * (lane == 2) + d * (lane == 3)


@functools.cache
def most_threads(device: torch.device) -> int:
    gpu = torch.cuda.get_device_properties(device)
    return int(gpu.multi_processor_count * (gpu.max_threads_per_multi_processor // BLOCK) * BLOCK)


def threads_for(count: int, device: torch.device) -> int:
    return min(math.ceil(count / BLOCK) * BLOCK, most_threads(device))


def advance(count: int, device: torch.device, step: int) -> int:
    return -(-count // (step * threads_for(count, device))) * step


@functools.cache
def offset_step(device: torch.device, dtype: torch.dtype) -> int | None:
    """What eager moves its generator's offset in multiples of. `None` if it does not draw as `word_at` says."""
    generator, width = torch.cuda.default_generators[device.index], GROUP_BYTES // dtype.itemsize
    key, offset, steps = generator.initial_seed(), generator.get_offset(), {4, width}
    # In the second, each thread takes several groups.
    for count in (300 * width, (2 * most_threads(device) + 257) * width):
        try:
            mask = torch.native_dropout(torch.ones(count, dtype=dtype, device=device), 0.5, True)[1]
            moved = generator.get_offset() - offset
        finally:
            generator.set_offset(offset)
        stride, threads = count // 256 | 1, threads_for(count, device)
        words = (word_at(position, width, threads, key, offset // 4) for position in range(0, count, stride))
        fits = mask[::stride].tolist() == [word < 1 << 31 for word in words] and threads <= MOST_THREADS
        steps = {step for step in steps if fits and moved == advance(count, device, step)}
    return min(steps, default=None)


def draw_dropout(
    source: Tensor | None, count: int, dtype: torch.dtype, device: torch.device, rate: float
) -> tuple[Tensor, int, float, float, float]:
    """A stored mask or a placeholder, eager's count of threads, the key's low and high words, and the first call.

    `source` is the tensor that is dropped out of, if it may not be aligned.
    """
    is_regular = count and count * dtype.itemsize % GROUP_BYTES == 0
    with torch.cuda.device(device):
        # A capture keeps the generator's state on the GPU.
        is_regular = is_regular and not torch.cuda.is_current_stream_capturing()
    if is_regular and (source is None or source.data_ptr() % GROUP_BYTES == 0) and (step := offset_step(device, dtype)):
        generator = torch.cuda.default_generators[device.index]
        key, offset = generator.initial_seed(), generator.get_offset()
        if offset < MOST_OFFSET:
            generator.set_offset(offset + advance(count, device, step))
            placeholder = torch.empty(1, dtype=torch.bool, device=device)
            return placeholder, threads_for(count, device), float(key & WORD), float(key >> 32), float(offset // 4)
    like = torch.empty(count, dtype=dtype, device=device) if source is None else source.view(-1)
    return torch.native_dropout(like, rate, True)[1], STORED, 0.0, 0.0, 0.0


def dropout_mask(
    stored: Tensor, threads: int, low: float, high: float, first_call: float, sizes: list[int], width: int, below: int
) -> Tensor:
    """What kernels compute. Only a second derivative calls this."""
    if threads == STORED:
        return stored.view(sizes).clone()
    positions = torch.arange(math.prod(sizes), device=stored.device).view(sizes)
    return word_at(positions, width, threads, int(high) << 32 | int(low), int(first_call)) < below


_library = torch.library.Library("stoker", "FRAGMENT")
_library.define(
    "draw_dropout(Tensor? source, int count, ScalarType dtype, Device device, float rate)"
    " -> (Tensor, int, float, float, float)"
)
_library.define(
    "dropout_mask(Tensor stored, int threads, float low, float high, float first_call, int[] sizes, int width,"
    " int below) -> Tensor"
)
_library.impl("draw_dropout", draw_dropout, "CompositeExplicitAutograd")
_library.impl("dropout_mask", dropout_mask, "CompositeExplicitAutograd")
