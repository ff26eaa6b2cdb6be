"""Runs the driver's GPU work in a child process, since only exiting frees the memory of a CUDA context."""

import subprocess
import sys
from collections.abc import Callable
from functools import partial
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from typing import Any

import torch

from msa_search.data.errors import InputError


def call_on_device[T](
    device: torch.device, function: Callable[..., T], progress: Callable[..., None] | None = None
) -> T:
    """Return `function(device=device)`. `function` must be picklable. `progress`, if given, is passed by keyword."""
    if device.type != "cuda":
        return function(device=device, progress=progress) if progress else function(device=device)
    return call_in_subprocess(partial(function, device=device), progress)


def call_in_subprocess[T](function: Callable[..., T], progress: Callable[..., None] | None = None) -> T:
    # multiprocessing's start methods would run a user's unguarded script again.
    connection, child_connection = Pipe()
    with child_connection:
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__, str(child_connection.fileno())],
            pass_fds=[child_connection.fileno()],
            start_new_session=True,
        )
    with connection, process:
        try:
            connection.send(sys.path)
            connection.send((function, progress is not None))
            while (message := connection.recv())[0] == "progress":
                assert progress is not None
                progress(*message[1])
        except EOFError, ConnectionError:
            raise InputError(
                f"a process that prepares the search on the GPU exited with code {process.wait()}; see its output "
                "above, or pass --gpus-per-trial 0 to use the CPU"
            ) from None
        finally:
            process.kill()
    if message[0] == "error":
        raise message[1]
    result: T = message[1]
    return result


def _serve_call(connection: Connection) -> None:
    def send_progress(*arguments: Any) -> None:
        connection.send(("progress", arguments))

    sys.path[:] = connection.recv()
    function, has_progress = connection.recv()
    try:
        connection.send(("result", function(progress=send_progress) if has_progress else function()))
    except (InputError, OSError) as error:
        connection.send(("error", error))


if __name__ == "__main__":
    _serve_call(Connection(int(sys.argv[1])))
