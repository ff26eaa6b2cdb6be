"""How long `report` and `status` take on a generated ledger of many trials over the bundled MISA-GMC space."""

import argparse
import math
import random
import subprocess
import sys
import time
from pathlib import Path

from msa_search.data.filesystem import LEDGER_FILE_NAME
from msa_search.data.metrics import get_metric_names
from msa_search.models.registry import MODELS
from msa_search.search.config.conditional_space import ConditionalSpace
from msa_search.search.storage import records
from msa_search.search.storage.ledger import read_run
from msa_search.search.storage.run_state import get_job_name

COMMAND = Path(sys.executable).with_name("msa-search")


def append_synthetic_trials(directory: Path, trial_count: int) -> int:
    """A quarter of the trials run 24 epochs, and the rest are pruned after 2 to 6."""
    run, rng, new_records = read_run(directory), random.Random(0), []
    conditional_space = ConditionalSpace(
        MODELS[run.config.model].Settings, run.config.baseline, run.config.space, run.config.facts
    )
    for trial, draw in zip(range(trial_count), conditional_space.sample_uniformly(rng), strict=False):
        job, is_complete = get_job_name(trial), trial % 4 == 0
        new_records += [
            records.Queued(job=job, purpose="search", trial=trial, settings=draw),
            records.Started(job=job, attempt=1),
        ]
        for epoch in range(1, 1 + (24 if is_complete else rng.randint(2, 6))):
            mae = 0.6 + abs(math.log10(float(draw["train.lr"]) / 3e-4)) / 5 + 0.3 / epoch + rng.gauss(0, 0.02)
            valid = {name: rng.random() for name in get_metric_names(run.config.label_scale)} | {"mae": mae}
            losses = {name: rng.random() for name in ("task", "diff", "recon", "sim", "gate", "moco", "gmc")}
            new_records.append(records.Epoch(job=job, epoch=epoch, seconds=3, losses=losses, valid=valid))
        new_records.append(records.Ended(job=job, state="complete" if is_complete else "pruned"))
    with (directory / LEDGER_FILE_NAME).open("a") as file:
        file.writelines(record.model_dump_json() + "\n" for record in new_records)
    return len(new_records)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path, help="a new run directory")
    parser.add_argument("--trials", type=int, default=5000)
    options = parser.parse_args()
    search_arguments = ["--space", "misa_gmc", "--out", options.directory, "--confirm", "0", "--time-limit", "0s"]
    subprocess.run([COMMAND, *search_arguments], stdout=subprocess.DEVNULL)
    line_count = append_synthetic_trials(options.directory, options.trials)
    print(f"{options.trials:,} trials, {line_count:,} lines")
    for command in ("status", "report"):
        start_time = time.perf_counter()
        subprocess.run([COMMAND, command, options.directory], stdout=subprocess.DEVNULL, check=True)
        print(f"{command}: {time.perf_counter() - start_time:.1f} s")


if __name__ == "__main__":
    main()
