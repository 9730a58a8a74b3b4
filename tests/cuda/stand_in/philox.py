"""Dropout as torch's CUDA source has it, thread by thread. It has never been compared with a GPU."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor


def draw(seed: int, call: int, threads: int) -> np.ndarray:
    """Four uniform numbers for each thread."""
    counter = [np.full(threads, word, np.uint64) for word in (call % 2**32, call >> 32, 0, 0)]
    counter[2] += np.arange(threads, dtype=np.uint64)
    for turn in range(10):
        key = (seed + turn * 0x9E3779B9) % 2**32, ((seed >> 32) + turn * 0xBB67AE85) % 2**32
        (high0, low0), (high1, low1) = divmod(counter[0] * 0xD2511F53, 2**32), divmod(counter[2] * 0xCD9E8D57, 2**32)
        counter = [high1 ^ counter[1] ^ key[0], low1, high0 ^ counter[3] ^ key[1], low0]
    return np.stack(counter, 1).astype(np.float32) * np.float32(2**-32) + np.float32(2**-33)


def dropout(generator: torch.Generator, x: Tensor, rate: float, _train: bool | None) -> tuple[Tensor, Tensor]:
    gpu, count, width = torch.cuda.get_device_properties(0), x.numel(), 16 // x.element_size()
    threads = 256 * max(
        1, min(-(-count // 256), gpu.multi_processor_count * gpu.max_threads_per_multi_processor // 256)
    )
    seed, offset, calls = generator.initial_seed(), generator.get_offset(), -(-count // (4 * threads))
    generator.set_offset(offset + 4 * calls)
    drawn = np.stack([draw(seed, offset // 4 + call, threads) for call in range(calls + 2 - calls % 2)])
    if width >= 4 and count % width == 0 and x.data_ptr() % 16 == 0:
        numbers = drawn.reshape(-1, width // 4, threads, 4).transpose(0, 2, 1, 3)
    else:
        numbers = drawn.transpose(0, 2, 1)
    kept = np.float32(1 - rate)
    mask = torch.empty_like(x, dtype=torch.bool).copy_(torch.from_numpy(numbers.flatten()[:count] < kept).view(x.shape))
    wide = x if x.dtype == torch.float64 else x.float()
    return (wide * mask * (1 / float(kept) if kept else 0)).to(x.dtype), mask
