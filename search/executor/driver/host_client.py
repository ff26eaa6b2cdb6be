"""Starts, communicates with and terminates the Ray host process."""

import os
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from pathlib import Path

import psutil

from msa_search.data.errors import InputError
from msa_search.search.executor.host.server import kill_descendants
from msa_search.search.executor.protocol import HostConfig, HostError, HostMessage

WORKER_CLASS = "msa_search.search.executor.worker.job_runner:JobRunner"
_MAX_TEMP_ROOT_LENGTH = 17  # with a longer temporary directory, Ray's socket paths exceed the system's limit


class HostClient:
    def __init__(self, connection: Connection, log_path: Path) -> None:
        self._connection, self._log_path = connection, log_path

    def receive(self, timeout: float) -> HostMessage | None:
        try:
            message: HostMessage | None = self._connection.recv() if self._connection.poll(timeout) else None
        except EOFError, OSError:
            lines = self._log_path.read_text(errors="replace").strip().splitlines() if self._log_path.exists() else []
            return HostError(f"its process ended{f' ({lines[-1][:300]})' if lines else ''}")
        return message

    def reply(self, response: object) -> None:
        with suppress(OSError):  # the next `receive` reports the closed connection
            self._connection.send(response)


def check_address(address: str) -> None:
    """Fails fast, since Ray retries an unreachable `address` for minutes."""
    if address == "auto":
        return
    hostname, _, port = address.rpartition(":")
    if not hostname or not port.isdigit() or "://" in hostname:
        raise InputError(f"--address is {address!r}; give the head's HOST:PORT, or auto, on a node of the cluster")
    try:
        socket.create_connection((hostname.strip("[]"), int(port)), timeout=5).close()
    except (OSError, OverflowError) as error:
        raise InputError(
            f"--address {address}: cannot connect ({error}); start the head with `ray start --head`"
        ) from None


@contextmanager
def start_ray_host(address: str | None, slot_count: int = 0, prestarted_workers: int = 1) -> Iterator[HostClient]:
    """On exit, the host and its descendants are killed, and its temporary directory is removed."""
    temp_root = None if len(tempfile.gettempdir()) <= _MAX_TEMP_ROOT_LENGTH else "/tmp"
    with tempfile.TemporaryDirectory(prefix="msa-", dir=temp_root, ignore_cleanup_errors=True) as temp_directory:
        (driver_connection, host_connection), log_path = Pipe(), Path(temp_directory, "host.log")
        with host_connection, log_path.open("wb") as log_file:
            # Ray adds the working directory to each worker's sys.path, so `cwd` must contain no modules.
            process = subprocess.Popen(
                [
                    sys.executable,
                    "-c",
                    "from msa_search.search.executor.host.server import main; main()",
                    str(host_connection.fileno()),
                ],
                cwd=temp_directory,
                stdin=subprocess.PIPE,
                stdout=log_file,
                stderr=log_file,
                pass_fds=[host_connection.fileno()],
                start_new_session=True,
            )
        with driver_connection, process:
            try:
                driver_connection.send(
                    HostConfig(address, slot_count, prestarted_workers, Path(temp_directory), WORKER_CLASS)
                )
                yield HostClient(driver_connection, log_path)
            finally:
                process.send_signal(signal.SIGSTOP)  # prevents it from starting more processes
                if process.poll() is None:
                    kill_descendants(psutil.Process(process.pid))
                with suppress(ProcessLookupError, PermissionError):
                    os.killpg(process.pid, signal.SIGKILL)
