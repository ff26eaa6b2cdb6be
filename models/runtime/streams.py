"""Runs independent parts of a model on separate CUDA streams, which become parallel branches of a captured graph."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar

import torch
from torch import Tensor

_side_streams_enabled = ContextVar("side_streams_enabled", default=False)
# Kept for the lifetime of the process, since cuBLAS allocates a workspace for each stream that it is used on.
_side_streams: dict[tuple[torch.cuda.Stream, int], torch.cuda.Stream] = {}


@contextmanager
def enable_side_streams() -> Iterator[None]:
    """Outside a graph, the host launches kernels too slowly for streams to overlap, so they are off by default."""
    with _side_streams_enabled.set(True):
        yield


def run_concurrently(functions: Sequence[Callable[[], Tensor]]) -> list[Tensor]:
    """Call `functions` in order. Only the last uses the current stream; autograd reuses each stream for backward.

    A tensor that a function saves for backward must be created inside it, or outlive the backward pass as parameters
    and batches do. Otherwise the allocator can reuse its memory while the side stream still reads it.
    """
    if not _side_streams_enabled.get():
        return [function() for function in functions]
    parent, streams, results = torch.cuda.current_stream(), [], []
    for index, function in enumerate(functions[:-1]):
        if (parent, index) not in _side_streams:
            _side_streams[parent, index] = torch.cuda.Stream()
        streams.append(_side_streams[parent, index])
        streams[-1].wait_stream(parent)
        with torch.cuda.stream(streams[-1]):
            results.append(function())
        results[-1].record_stream(parent)
    results.append(functions[-1]())
    for stream in streams:
        parent.wait_stream(stream)
    return results


def join_capturing_streams() -> None:
    """After an error during capture, join the branches that are still open, without which the capture cannot end."""
    capture_stream = torch.cuda.current_stream()
    for stream in _side_streams.values():
        with torch.cuda.stream(stream):
            is_capturing = torch.cuda.is_current_stream_capturing()
        if is_capturing:
            capture_stream.wait_stream(stream)
