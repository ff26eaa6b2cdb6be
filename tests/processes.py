"""Starts searches as subprocesses, and tracks their process trees."""

import os
import shutil
import subprocess
import time
import uuid
from contextlib import suppress
from pathlib import Path

import psutil
import pytest


def wait_until(condition, timeout=180):
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, f"{condition.__qualname__} not met within timeout={timeout} s"
        time.sleep(0.02)
    return result


def count_records(directory, record_type):
    path = Path(directory, "ledger.jsonl")
    return path.read_text().count(f'"type":"{record_type}"') if path.exists() else 0


def require_namespaces(*programs):
    has_programs = all(map(shutil.which, ["unshare", "ip", *programs]))
    if not has_programs or subprocess.run(["unshare", "--net", "--mount", "true"], capture_output=True).returncode:
        pytest.skip(f"needs root, iproute2{''.join(f', {program}' for program in programs)}")


class SearchProcess:
    """A driver subprocess. Its descendants are identified by the SEARCH_ID environment variable."""

    def __init__(self, command, cwd, **environment):
        self.search_id, self.log_path = uuid.uuid4().hex, Path(cwd, "driver.log")
        # Ray's process titles would overwrite the environment block without SPT_NOENV.
        environment = os.environ | environment | {"SEARCH_ID": self.search_id, "SPT_NOENV": "1"}
        with self.log_path.open("w") as log:
            self.driver = subprocess.Popen(list(map(str, command)), cwd=cwd, env=environment, stdout=log, stderr=log)
        self.known_processes = set()

    def __enter__(self):
        return self

    def __exit__(self, *exc_info):
        for process in self.list_processes():
            with suppress(psutil.Error):
                process.kill()
        self.driver.wait()

    def list_processes(self):
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                if process.environ().get("SEARCH_ID") == self.search_id:
                    self.known_processes.add(process)
        with suppress(psutil.Error):
            self.known_processes.update(psutil.Process(self.driver.pid).children(recursive=True))
        running_processes = []
        for process in self.known_processes:
            with suppress(psutil.Error):
                if process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                    running_processes.append(process)
        return running_processes

    def list_workers(self):
        workers = []
        for process in self.list_processes():
            with suppress(psutil.Error):
                if "TuneWorker" in " ".join(process.cmdline()):
                    workers.append(process)
        return workers

    def wait_until(self, condition):
        wait_until(lambda: condition() or self.driver.poll() is not None)
        assert condition(), self.log_path.read_text()

    def wait_for_exit(self, expected_code=0, timeout=300):
        assert self.driver.wait(timeout) == expected_code, self.log_path.read_text()
        wait_until(lambda: not self.list_processes(), 2 if expected_code >= 0 else 60)
        return self.log_path.read_text()
