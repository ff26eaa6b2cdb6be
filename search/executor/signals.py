"""Converts signals and the time limit into a request to stop the search."""

import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from types import FrameType


@dataclass(frozen=True)
class StopReason:
    cause: str
    exit_code: int


TIME_LIMIT = StopReason("the time limit", 75)
_SIGNALS = {
    signal.SIGINT: StopReason("Ctrl-C", 130),
    signal.SIGTERM: StopReason("SIGTERM", 143),
    signal.SIGUSR1: StopReason("SIGUSR1", 75),
}


class Stopped(BaseException):
    """Like KeyboardInterrupt, not a subclass of Exception. `is_before_training` is true if no training has started."""

    def __init__(self, stop: StopReason, is_before_training: bool = True) -> None:
        super().__init__(f"Stopped by {stop.cause}{' before any training' if is_before_training else ''}.")
        self.stop, self.is_before_training = stop, is_before_training


class StopHandler:
    def __init__(self, time_limit: float | None) -> None:
        self.deadline = None if time_limit is None else time.monotonic() + time_limit
        self.stop: StopReason | None = None
        self.is_deferred = False  # until the ledger is written, a signal can safely raise Stopped immediately

    def get_stop_reason(self) -> StopReason | None:
        if self.stop is None and self.deadline is not None and time.monotonic() > self.deadline:
            self.stop = TIME_LIMIT
        return self.stop

    def raise_if_stopped(self) -> None:
        if stop := self.get_stop_reason():
            raise Stopped(stop)

    @contextmanager
    def handle_signals(self) -> Iterator[None]:
        is_main_thread = threading.current_thread() is threading.main_thread()
        previous_handlers = {
            signal_number: signal.signal(signal_number, self._handle_signal)
            for signal_number in _SIGNALS
            if is_main_thread
        }
        try:
            yield
        finally:
            for signal_number, handler in previous_handlers.items():
                signal.signal(signal_number, handler)

    def _handle_signal(self, signal_number: int, frame: FrameType | None) -> None:
        self.stop = self.stop or _SIGNALS[signal.Signals(signal_number)]
        if not self.is_deferred:
            raise Stopped(self.stop)
