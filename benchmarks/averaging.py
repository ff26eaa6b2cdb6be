"""The best validation MAE with and without `train.ema`, paired by seed. It never reads the test split.

Averaging does not change training, so one training gives both scores. MISA and MISA-GMC read the transcripts only,
and VG-TPT gets generated vision.
"""

import argparse
import tempfile
from pathlib import Path

import torch
from workload import load_data_module, write_pickle

from msa_search.models.registry import MODELS
from msa_search.models.runtime.device import configure_allocator
from msa_search.models.training.trainer import Trainer
from msa_search.reports.statistics import SampleStats


def compute_best_maes(trainer: Trainer) -> tuple[float, float]:
    """Of the current weights, and of the averaged ones."""
    current_maes = []
    while not trainer.is_finished:
        list(trainer.run_epoch())
        current_maes.append(trainer.compute_validation_scores(len(trainer.history))["mae"])
    return min(current_maes), min(epoch.valid["mae"] for epoch in trainer.history)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", type=Path, help="the label.csv of CMU-MOSI, CMU-MOSEI or CH-SIMS")
    parser.add_argument("--model", choices=MODELS, default="misa_gmc")
    parser.add_argument("--encoder", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--general", action="store_true", help="use the settings for data without a preset")
    parser.add_argument("--lr", type=float, help="train.lr, instead of the preset's")
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--fraction", type=float, default=1, help="of each split")
    parser.add_argument("--epochs", type=int, default=4)
    parser.add_argument("--seeds", type=int, default=3)
    options = parser.parse_args()
    configure_allocator()
    with tempfile.TemporaryDirectory() as directory:
        corpus = write_pickle(options.table, Path(directory, "data.pkl"), options.encoder, options.fraction)
        data_module = load_data_module(Path(directory, "data.pkl"), options.encoder)
    model = MODELS[options.model]
    values = {**model.get_preset_values(None if options.general else corpus, corpus), "text.encoder": options.encoder}
    values |= {"train.ema": True, "train.max_epochs": options.epochs, "train.patience": 0}
    values |= {name: False for name in ("features.audio", "features.vision") if name in model.Settings.get_fields()}
    values |= {"train.lr": options.lr} if options.lr else {}
    pairs = []
    for seed in range(options.seeds):
        settings = model.Settings.from_values(values | {"train.seed": seed})
        pairs.append(compute_best_maes(Trainer(model, settings, data_module, options.device, corpus)))
        print(f"seed {seed}: {pairs[-1][0]:.4f} without, {pairs[-1][1]:.4f} with", flush=True)
    current, averaged = (SampleStats.from_values(maes).format_mean("mae") for maes in zip(*pairs, strict=True))
    gain = SampleStats.from_values([current_mae - averaged_mae for current_mae, averaged_mae in pairs])
    interval = gain.format_interval("mae", is_difference=True)
    print(f"{current} without, {averaged} with; gain {gain.mean:.3f}, 95% interval {interval}")


if __name__ == "__main__":
    main()
