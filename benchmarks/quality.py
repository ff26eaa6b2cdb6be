"""The best validation MAE of the default fast path, compared with that of the plain model in fp32, over seeds."""

import argparse
from pathlib import Path
from statistics import fmean, stdev

import torch
from plain import PLAIN_MODELS
from workload import load_data_module

from msa_search.models.registry import MODELS
from msa_search.models.runtime.device import configure_allocator
from msa_search.models.training.trainer import Trainer


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="CMU-MOSI's label.csv, or a pickle of it")
    parser.add_argument("--model", choices=PLAIN_MODELS, default="misa_gmc")
    parser.add_argument("--encoder", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--epochs", type=int, default=4)
    parser.add_argument("--seeds", type=int, default=3)
    options = parser.parse_args()
    configure_allocator()
    data_module = load_data_module(options.data, options.encoder)
    for name, model, precision in (
        ("fast", MODELS[options.model], "auto"),
        ("plain", PLAIN_MODELS[options.model], "fp32"),
    ):
        values = {"text.encoder": options.encoder, "train.max_epochs": options.epochs, "train.precision": precision}
        maes = []
        for seed in range(options.seeds):
            settings = model.Settings.from_values({**model.get_preset_values("mosi"), **values, "train.seed": seed})
            trainer = Trainer(model, settings, data_module, options.device, "mosi")
            while not trainer.is_finished:
                list(trainer.run_epoch())
            maes.append(min(epoch.valid["mae"] for epoch in trainer.history))
        print(f"{name:<6}{fmean(maes):.3f} ± {stdev(maes):.3f}   {' '.join(f'{mae:.3f}' for mae in maes)}", flush=True)


if __name__ == "__main__":
    main()
