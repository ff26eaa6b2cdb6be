"""Record unpruned validation curves of a space in curves/: its baseline, then uniform draws.

`replay.py` compares samplers and pruning rules on these curves. VG-TPT uses generated vision features.
"""

import argparse
import tempfile
from itertools import chain, islice
from pathlib import Path
from random import Random

import pandas as pd
import torch
from workload import SMALL_ENCODER, write_pickle

from msa_search.models.runtime.device import configure_allocator
from msa_search.models.training.data_module import DataModule
from msa_search.models.training.trainer import Trainer
from msa_search.search.config.options import SearchOptions
from msa_search.search.prepare import prepare_inputs
from msa_search.search.resolver import ResolvedConfig, resolve_config

CURVES_DIRECTORY = Path(__file__).with_name("curves")


def resolve_curve_space(space: str, table_path: Path) -> ResolvedConfig:
    with tempfile.TemporaryDirectory() as temp_path:
        if space == "vg_tpt":
            write_pickle(table_path, table_path := Path(temp_path, "mosi.pkl"), SMALL_ENCODER)
        return resolve_config(
            SearchOptions(
                str(CURVES_DIRECTORY / f"{space}.yaml"), table_path, "mosi", settings={"text.encoder": SMALL_ENCODER}
            )
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("space", choices=["misa_gmc", "vg_tpt"])
    parser.add_argument("table", type=Path, help="CMU-MOSI's label.csv")
    parser.add_argument("--trials", type=int, default=100)
    parser.add_argument("--device", type=torch.device, default="cpu")
    options = parser.parse_args()
    configure_allocator()
    resolved = resolve_curve_space(options.space, options.table)
    data_module = DataModule(prepare_inputs(resolved).cache_paths, resolved.config.facts)
    model, conditional_space, rows = resolved.model.load(), resolved.conditional_space, []
    candidates = chain([conditional_space.get_baseline_draw()], conditional_space.sample_uniformly(Random(0)))
    for draw in islice((draw for draw in candidates if not conditional_space.find_conflicts(draw)), options.trials):
        active_values = conditional_space.select_active(draw)
        trainer = Trainer(model, conditional_space.build_settings(active_values), data_module, options.device, "mosi")
        while not trainer.is_finished:
            list(trainer.run_epoch())
        curve = [round(epoch.valid["mae"], 4) for epoch in trainer.history]
        rows.append({**active_values, "valid_mae": curve})
        pd.DataFrame(rows).to_parquet(CURVES_DIRECTORY / f"{options.space}.parquet")
        print(f"{len(rows):4}  MAE {min(curve):.3f} in {len(trainer.history)} epochs", flush=True)


if __name__ == "__main__":
    main()
