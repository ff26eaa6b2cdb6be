"""Limits OpenMP's spin-waiting while other processes contend for the CPU cores.

An idle OpenMP thread spins for milliseconds. If another process occupies one of the cores, the spinning thread delays
the thread that it waits for, and each small operation takes a scheduler time slice. OMP_WAIT_POLICY=PASSIVE avoids
that, but is slower on an idle machine, and fewer threads would change the results' last digits. libgomp also stops
spinning while it has more threads than there are cores, so an extra team of sleeping threads switches the policy at
run time.
"""

import ctypes
import os
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import torch

_POLL_SECONDS = 0.25
_MAX_WAIT_FRACTION = 0.15  # of a poll interval; a compute thread that waits longer for a core is contended
_MIN_RUN_FRACTION = 0.1  # of a poll interval; a thread that runs longer counts as a compute thread
_IDLE_POLLS = 8  # consecutive polls without contention, after which spinning resumes


@contextmanager
def limit_spinning_under_load() -> Iterator[None]:
    stop_event = threading.Event()
    if torch.get_num_threads() > 1 and hasattr(ctypes.CDLL(None), "GOMP_parallel"):
        threading.Thread(target=_monitor_contention, args=[stop_event], daemon=True).start()
    try:
        yield
    finally:
        stop_event.set()


def _monitor_contention(stop_event: threading.Event) -> None:
    previous, idle_polls = _read_thread_times(), _IDLE_POLLS
    with ExitStack() as passive_mode:
        while not stop_event.wait(_POLL_SECONDS):
            current = _read_thread_times()
            if _is_contended(previous, current):
                if idle_polls >= _IDLE_POLLS:
                    passive_mode.enter_context(_oversubscribe_cores())
                idle_polls = 0
            elif (idle_polls := idle_polls + 1) == _IDLE_POLLS:
                passive_mode.close()
            previous = current


def _read_thread_times() -> dict[str, tuple[float, float]]:
    """For each thread of this process, its run time and its run-queue wait time, in seconds."""
    times = {}
    for path in Path("/proc/self/task").glob("*/schedstat"):
        with suppress(OSError, ValueError):  # the thread has exited
            run_nanoseconds, wait_nanoseconds, _ = map(int, path.read_text().split())
            times[path.parent.name] = run_nanoseconds / 1e9, wait_nanoseconds / 1e9
    return times


def _is_contended(previous: dict[str, tuple[float, float]], current: dict[str, tuple[float, float]]) -> bool:
    return any(
        run - previous[thread][0] > _MIN_RUN_FRACTION * _POLL_SECONDS
        and wait - previous[thread][1] > _MAX_WAIT_FRACTION * _POLL_SECONDS
        for thread, (run, wait) in current.items()
        if thread in previous
    )


@contextmanager
def _oversubscribe_cores() -> Iterator[None]:
    """libgomp keeps a team's threads until the thread that started the team exits."""

    def keep_team_alive() -> None:
        library = ctypes.CDLL(None)
        library.GOMP_parallel(library.getpid, None, len(os.sched_getaffinity(0)) + 1, 0)  # getpid is a no-op task
        release_event.wait()

    release_event = threading.Event()
    threading.Thread(target=keep_team_alive, daemon=True).start()
    try:
        yield
    finally:
        release_event.set()
