"""Captures functions of clip indices as CUDA graphs that share one memory pool, and replays them."""

import gc
import warnings
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from torch import Tensor

from msa_search.models.runtime.streams import enable_side_streams, join_capturing_streams


@cache
def _get_capture_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


@contextmanager
def _forbid_synchronization() -> Iterator[None]:
    """Raise before the call reaches CUDA, where it would invalidate a capture."""
    previous_mode = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):  # torch calls the mode a prototype
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(previous_mode)


@contextmanager
def _pause_garbage_collection() -> Iterator[None]:
    """Destroying a previous trial's graph would invalidate a capture."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class GraphCache:
    """The graphs overwrite each other's memory, so the result of a replay is valid only until the next replay."""

    def __init__(self, device: torch.device) -> None:
        self._stream, self._pool = _get_capture_stream(device), torch.cuda.graph_pool_handle()
        self._graphs: dict[Hashable, tuple[torch.cuda.CUDAGraph, Tensor, Any]] = {}

    def __contains__(self, key: Hashable) -> bool:
        return key in self._graphs

    def __len__(self) -> int:
        return len(self._graphs)

    @contextmanager
    def use_capture_streams(self) -> Iterator[None]:
        """Libraries initialize per-stream state on first use, so a capture needs a prior eager run in this context."""
        caller_stream = torch.cuda.current_stream()
        self._stream.wait_stream(caller_stream)
        try:
            with torch.cuda.stream(self._stream), enable_side_streams():
                yield
        finally:
            caller_stream.wait_stream(self._stream)

    def capture(self, key: Hashable, function: Callable[[Tensor], Any], indices: Tensor) -> None:
        """Record `function` for indices of the shape of `indices`, without executing it."""
        graph, static_indices = torch.cuda.CUDAGraph(), indices.clone()
        with self.use_capture_streams(), _pause_garbage_collection():
            graph.capture_begin(self._pool)
            try:
                with _forbid_synchronization():
                    result = function(static_indices)
            except BaseException:
                join_capturing_streams()
                raise
            finally:
                graph.capture_end()
        self._graphs[key] = graph, static_indices, result

    def replay(self, key: Hashable, indices: Tensor) -> Any:
        graph, static_indices, result = self._graphs[key]
        static_indices.copy_(indices)
        graph.replay()
        return result

    def release_eager_memory(self) -> None:
        """The pool cannot reuse the blocks that eager runs left in torch's cache."""
        torch.cuda.empty_cache()
