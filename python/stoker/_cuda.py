"""What CUDA needs of Python: torch's stream capture, and the launch of the user's own kernels."""

from __future__ import annotations

import warnings
from typing import Any

import torch

from stoker._native import StokerWarning
from stoker._replay import with_closure


class Recorder:
    """Records what this thread queues between `begin` and `end`, for later replays on the current stream.

    Its graphs share a pool of memory, and so `stream`, which serves no others. cuBLAS keeps a workspace for each
    stream, which graphs that run side by side must not share. torch may free that along with any one graph, so all
    are kept until the last goes.
    """

    def __init__(self, device: int, stream: int) -> None:
        self.graphs: list[torch.cuda.CUDAGraph] = []
        self.pool = torch.cuda.graph_pool_handle()
        self.replaying = torch.cuda.current_stream(device)
        self.recording = torch.cuda.ExternalStream(stream, device)

    def begin(self) -> None:
        self.graphs.append(torch.cuda.CUDAGraph())
        # Starting a capture queues real work, on the generators' state.
        self.recording.wait_stream(self.replaying)
        self.on_side_stream = torch.cuda.stream(self.recording)
        self.on_side_stream.__enter__()
        try:
            # In any other mode, a data loader's thread or the garbage collector could end the capture.
            self.graphs[-1].capture_begin(self.pool, capture_error_mode="relaxed")
        except BaseException:
            self.on_side_stream.__exit__(None, None, None)
            raise

    def end(self) -> torch.cuda.CUDAGraph:
        try:
            self.graphs[-1].capture_end()
        finally:
            self.on_side_stream.__exit__(None, None, None)
        self.replaying.wait_stream(self.recording)
        return self.graphs[-1]


def warn_of_failed_capture(error: BaseException) -> None:
    text = f"stoker could not record a CUDA graph, and launches those kernels one by one: {error}"
    warnings.warn(text, StokerWarning, stacklevel=2)


def launch(launcher: tuple[Any, Any], /, *args: Any, **keywords: Any) -> None:
    with_closure(*launcher)(*args, **keywords)
