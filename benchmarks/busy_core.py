"""Times a search on an idle machine, and with one core busy. All options are passed to msa-search."""

import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

from workload import COMMAND

REPETITIONS = 2


def time_search(options: list[str], is_busy: bool) -> float:
    with (
        tempfile.TemporaryDirectory() as directory,
        subprocess.Popen([sys.executable, "-c", f"while {is_busy}: pass"]) as load_process,
    ):
        start_time = time.perf_counter()
        try:
            subprocess.run([*COMMAND, *options, "--out", Path(directory, "run")], check=True, stdout=subprocess.DEVNULL)
        finally:
            load_process.kill()
        return time.perf_counter() - start_time


def main() -> None:
    timings = [[time_search(sys.argv[1:], is_busy) for is_busy in (False, True)] for _ in range(REPETITIONS)]
    idle_seconds, busy_seconds = map(median, zip(*timings, strict=True))
    print(f"{idle_seconds:.1f} s idle, {busy_seconds:.1f} s with one core busy: {busy_seconds / idle_seconds:.2f} x")


if __name__ == "__main__":
    main()
