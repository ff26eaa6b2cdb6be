"""Time for msa-search to reach the best validation MAE of a standard Ray Tune search, measured from process start.

Both search the bundled MISA-GMC space, with all cores. msa-search's time limit is the reference's duration.
It starts with the paper's settings, and the reference, by default, with random ones.
"""

import argparse
import json
import math
import pickle
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

from workload import SMALL_ENCODER

from msa_search.data.filesystem import LEDGER_FILE_NAME
from msa_search.search.config.options import SearchOptions
from msa_search.search.prepare import prepare_inputs
from msa_search.search.resolver import resolve_config

COMMAND = Path(sys.executable).with_name("msa-search")


def read_json_lines(path: Path) -> list[dict]:
    return [json.loads(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []


def run_reference(search_options: SearchOptions, trial_count: int, temp_directory: Path) -> tuple[float, float, float]:
    """Returns the best MAE, the seconds until it was reached, and the total seconds."""
    resolved = resolve_config(search_options)
    task_path, log_path = temp_directory / "task", temp_directory / "epochs.jsonl"
    cache_paths = prepare_inputs(resolved).cache_paths
    task_path.write_bytes(
        pickle.dumps((resolved.conditional_space, cache_paths, trial_count, search_options.seed, log_path))
    )
    start_time = time.time()
    result = subprocess.run(
        [sys.executable, Path(__file__).with_name("tune_reference.py"), task_path], capture_output=True, text=True
    )
    if result.returncode:
        raise SystemExit(result.stderr)
    best_epoch = min(read_json_lines(log_path), key=lambda epoch: epoch["mae"])
    return best_epoch["mae"], best_epoch["time"] - start_time, time.time() - start_time


def run_msa_search(
    search_options: SearchOptions, target_mae: float, time_limit: float, temp_directory: Path
) -> tuple[float, float, float]:
    """Returns the best MAE, the seconds until `target_mae` (infinite if not reached), and the startup seconds."""
    arguments = ["--space", search_options.space, "--data", search_options.data, "--seed", search_options.seed]
    arguments += ["--out", temp_directory / "run", "--confirm", 0, "--time-limit", f"{time_limit:.0f}s"]
    arguments += [f"--set={name}={value}" for name, value in (search_options.settings or {}).items()]
    start_time, epochs, target_times = time.time(), [], []
    with subprocess.Popen([COMMAND, *map(str, arguments)], stdout=subprocess.DEVNULL) as process:
        while process.poll() is None and not target_times:
            time.sleep(1)
            records = read_json_lines(temp_directory / "run" / LEDGER_FILE_NAME)
            epochs = [record for record in records if record["type"] == "epoch"]
            target_times = [epoch["time"] - start_time for epoch in epochs if epoch["valid"]["mae"] <= target_mae]
        process.terminate()
    if not epochs:
        raise SystemExit("msa-search finished no epoch")
    startup_seconds = min(epoch["time"] - epoch["seconds"] for epoch in epochs) - start_time
    return min(epoch["valid"]["mae"] for epoch in epochs), min(target_times, default=math.inf), startup_seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", type=Path, help="CMU-MOSI's label.csv")
    parser.add_argument("--encoder", default=SMALL_ENCODER)
    parser.add_argument("--trials", type=int, default=16, help="number of trials of the reference")
    parser.add_argument("--seeds", type=int, default=5)
    options, speedups = parser.parse_args(), []
    for seed in range(options.seeds):
        # Each comparison has a different `train.seed`, or one baseline's score would determine every result.
        settings = {"text.encoder": options.encoder, "train.seed": 100 + seed}
        search_options = SearchOptions("misa_gmc", options.table, settings=settings, seed=seed)
        with tempfile.TemporaryDirectory() as temp_directory:
            target_mae, reference_seconds, reference_total_seconds = run_reference(
                search_options, options.trials, Path(temp_directory)
            )
            best_mae, search_seconds, startup_seconds = run_msa_search(
                search_options, target_mae, reference_total_seconds, Path(temp_directory)
            )
        speedups.append(reference_seconds / search_seconds)
        print(
            f"seed {seed}: the reference reached MAE {target_mae:.4f} "
            f"after {reference_seconds:.0f} s of {reference_total_seconds:.0f}; "
            f"msa-search started training at {startup_seconds:.1f} s, and reached {best_mae:.4f} "
            f"after {min(search_seconds, reference_total_seconds):.0f} s; {speedups[-1]:.2f} x",
            flush=True,
        )
    print(f"median {median(speedups):.2f} x")


if __name__ == "__main__":
    main()
