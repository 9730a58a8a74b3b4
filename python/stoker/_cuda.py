"""What CUDA needs of Python: torch's stream capture, and the launch of the user's own kernels."""

from __future__ import annotations

import threading
from typing import Any

import torch

from stoker._replay import with_closure


class _SideStreams(threading.local):
    """The default stream cannot be captured, so each stream that replays has another that records for it.

    cuBLAS keeps a workspace for each stream, which graphs that may run side by side must not share.
    """

    def __init__(self) -> None:
        self.by_stream: dict[tuple[int, int], torch.cuda.Stream] = {}


_side_streams = _SideStreams()


class Capture:
    """Records what this thread queues between `begin` and `end`, for later replays on `stream`."""

    def __init__(self, device: int, stream: int) -> None:
        known = _side_streams.by_stream
        if (device, stream) not in known:
            known[device, stream] = torch.cuda.Stream(device)
        self.graph = torch.cuda.CUDAGraph()
        self.on_side_stream = torch.cuda.stream(known[device, stream])

    def begin(self) -> None:
        self.on_side_stream.__enter__()
        try:
            # In any other mode, a data loader's thread or the garbage collector could end the capture.
            self.graph.capture_begin(capture_error_mode="relaxed")
        except BaseException:
            self.on_side_stream.__exit__(None, None, None)
            raise

    def end(self) -> torch.cuda.CUDAGraph:
        try:
            self.graph.capture_end()
        finally:
            self.on_side_stream.__exit__(None, None, None)
        return self.graph


def launch(launcher: tuple[Any, Any], /, *args: Any, **keywords: Any) -> None:
    with_closure(*launcher)(*args, **keywords)
