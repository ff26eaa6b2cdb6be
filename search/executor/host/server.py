"""The process that hosts Ray for the driver.

Ray installs signal handlers, reads its settings at import, and exits its process when its servers die. A separate
process isolates the driver, which writes the ledger, from all three.
"""

import os
import shutil
import sys
import threading
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any

import psutil

from msa_search.search.executor.host.ray_init import start_ray
from msa_search.search.executor.protocol import HostConfig, HostError, HostMessage


def kill_descendants(process: psutil.Process) -> None:
    with suppress(psutil.NoSuchProcess):
        for child in process.children(recursive=True):
            with suppress(psutil.NoSuchProcess):
                child.kill()


def main() -> None:
    connection = Connection(int(sys.argv[1]))
    host_config: HostConfig = connection.recv()

    def exit_host() -> None:
        kill_descendants(psutil.Process())
        shutil.rmtree(host_config.temp_directory, ignore_errors=True)
        os._exit(0)

    def exit_with_driver() -> None:
        sys.stdin.read()  # the driver never writes to stdin, so this returns when the driver exits, for any reason
        exit_host()

    def call_driver(message: HostMessage) -> Any:
        try:
            connection.send(message)
            return connection.recv()
        except EOFError, OSError:
            exit_host()

    threading.Thread(target=exit_with_driver, daemon=True).start()
    try:
        start_ray(host_config)
        from msa_search.search.executor.host.tune_adapter import run_tune

        run_tune(host_config, call_driver)
    except Exception as error:
        lines = str(error).strip().splitlines() or [""]
        call_driver(HostError(f"{type(error).__name__}: {lines[-1 if 'Traceback' in lines[0] else 0][:400]}"))
    exit_host()
