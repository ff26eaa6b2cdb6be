"""Kills the driver or its worker at seeded random times, and compares the tables with an uninterrupted run's.

Usage: python tests/chaos.py OUTPUT_DIRECTORY [KILL_COUNT] [SEED]. 50 kills take about 6 minutes on 2 cores.
"""

import random
import signal
import sys
import time
from collections import Counter
from pathlib import Path

import doubles
import pandas as pd
from processes import SearchProcess, count_records, wait_until

from support import read_records, read_scores, write_space

TABLES = ("trials", "epochs", "best", "seeds", "predictions")


def run_chaos_test(directory, kill_count=50, seed=0):
    directory.mkdir(parents=True, exist_ok=True)
    write_space(directory / "space.yaml", trials=16, fixed={"train.max_epochs": 6, "train.batch_size": 2})
    run_directory, rng, kill_counts = directory / "run", random.Random(seed), Counter()

    def start_search(output_directory):
        arguments = ["--space", "space.yaml", "--out", output_directory, "--workers", 1, "--seeds", "1,11,111"]
        return SearchProcess(doubles.build_command("CheckpointingRunner", *arguments), directory)

    def get_phase():
        if count_records(run_directory, "verdict"):
            return "export"
        return "confirmation" if "-seed-" in (run_directory / "ledger.jsonl").read_text() else "search"

    def count_unique_epochs():
        if not count_records(run_directory, "epoch"):
            return 0
        return len({(record["job"], record["epoch"]) for record in read_records(run_directory, "epoch")})

    def kill_driver(search):
        search.list_processes()
        search.driver.kill()
        kill_counts[get_phase(), "driver"] += search.driver.wait() == -signal.SIGKILL
        wait_until(lambda: not search.list_processes(), 60)
        for path in run_directory.glob("tables/[!.]*.parquet"):
            pd.read_parquet(path)

    with start_search("reference") as search:
        search.wait_for_exit()
    export_kill_count = kill_count // 6
    kill_epochs = sorted(
        rng.sample(range(1, count_records(directory / "reference", "epoch") - 3), kill_count - export_kill_count)
    )
    search = start_search("run")
    for kill_epoch in kill_epochs:
        search.wait_until(lambda kill_epoch=kill_epoch: count_unique_epochs() >= kill_epoch)
        time.sleep(rng.uniform(0, 0.2))
        if rng.random() < 0.5 and (workers := search.list_workers()):
            workers[0].kill()
            kill_counts[get_phase(), "worker"] += 1
        else:
            kill_driver(search)
            search = start_search("run")
    while kill_counts["export", "driver"] < export_kill_count:
        while search.driver.poll() is None and not (
            count_records(run_directory, "verdict") and time.time() - (run_directory / "tables").stat().st_mtime < 0.02
        ):
            time.sleep(0.002)
        time.sleep(rng.uniform(0, 0.1))
        search.driver.kill()
        kill_counts["export", "driver"] += search.driver.wait() == -signal.SIGKILL
        for path in run_directory.glob("tables/[!.]*.parquet"):
            pd.read_parquet(path)
        search = start_search("run")
    search.wait_for_exit()

    ended_jobs = [record["job"] for record in read_records(run_directory, "end")]
    assert ended_jobs == [record["job"] for record in read_records(directory / "reference", "end")]
    end_times = {record["job"]: record["time"] for record in read_records(run_directory, "end")}
    assert all(record["time"] <= end_times[record["job"]] for record in read_records(run_directory, "start"))
    assert len(read_records(run_directory, "verdict")) == 1 and not list(run_directory.rglob(".*.partial.*"))
    for name in TABLES:
        assert read_scores(run_directory, name).equals(read_scores(directory / "reference", name)), name
    print(
        f"{kill_counts.total()} kills {dict(kill_counts)}: "
        f"{len(ended_jobs)} jobs ended once each, and the tables are equal."
    )


if __name__ == "__main__":
    run_chaos_test(Path(sys.argv[1]).resolve(), *map(int, sys.argv[2:]))
