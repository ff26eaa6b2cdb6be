"""The GPU figures of docs/performance.md: epoch times compared with MMSA's, peak memory, and a whole default search.

DIRECTORY holds mosi/label.csv, mosei/label.csv and sims/label.csv. Audio and vision are generated.
"""

import argparse
import subprocess
import tempfile
import time
from pathlib import Path
from statistics import fmean

import pynvml
import torch
from epoch import compare_epochs
from workload import COMMAND, write_pickle

from msa_search.search.storage.ledger import read_run

FRACTIONS = {"mosi": 1.0, "mosei": 0.2, "sims": 1.0}


def measure_search(table_path: Path, encoder: str, search_options: list[str]) -> None:
    pynvml.nvmlInit()
    gpu = pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{torch.cuda.get_device_properties(0).uuid}")
    with tempfile.TemporaryDirectory() as directory:
        data_path, output_directory, samples = Path(directory, "data.pkl"), Path(directory, "run"), []
        write_pickle(table_path, data_path, encoder)
        options = ["--data", data_path, "--set", f"text.encoder={encoder}", "--out", output_directory, *search_options]
        start_time = time.time()
        with subprocess.Popen([*COMMAND, "--space", "misa_gmc", *map(str, options)]) as process:
            while process.poll() is None:
                samples.append((time.time(), pynvml.nvmlDeviceGetUtilizationRates(gpu).gpu / 100))
                time.sleep(0.1)
        run = read_run(output_directory)
    epochs = [epoch for job in run.jobs.values() for epoch in job.epochs]
    training_start = min(epoch.time - epoch.seconds for epoch in epochs)
    training_end = max(epoch.time for epoch in epochs)
    first_trial_end = min(job.epochs[-1].time for job in run.trials if job.has_score)
    training_samples = [
        utilization for timestamp, utilization in samples if training_start <= timestamp <= training_end
    ]
    print(
        f"The search exited with {process.returncode} after {samples[-1][0] - start_time:.0f} s: {len(run.jobs)} jobs, "
        f"{len(epochs)} epochs, up to {max(session.workers for session in run.sessions)} at once.\n"
        f"Training began after {training_start - start_time:.1f} s, "
        f"and a trial ended after {first_trial_end - start_time:.1f} s.\n"
        f"The GPU was busy for {fmean(utilization for _, utilization in samples):.0%} of the command, and for "
        f"{fmean(training_samples):.0%} from the first epoch to the last."
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other options are passed to msa-search.")
    parser.add_argument("directory", type=Path)
    parser.add_argument("--parts", nargs="+", choices=[*FRACTIONS, "search"], default=[*FRACTIONS, "search"])
    parser.add_argument("--encoder", default="google-bert/bert-base-uncased")
    parser.add_argument("--chinese-encoder", default="google-bert/bert-base-chinese")
    options, search_options = parser.parse_known_args()
    for part in options.parts:
        print(part, flush=True)
        if part == "search":
            measure_search(options.directory / "mosi/label.csv", options.encoder, search_options)
        else:
            encoder = options.chinese_encoder if part == "sims" else options.encoder
            variants = ["mmsa", "misa:auto", "misa_gmc:auto", *(["vg_tpt:auto"] if part == "mosi" else [])]
            table_path = options.directory / part / "label.csv"
            compare_epochs(table_path, variants, encoder, torch.device("cuda"), FRACTIONS[part], epoch_count=2)


if __name__ == "__main__":
    main()
