"""A reference search: the plain MISA-GMC on standard Ray Tune, with OptunaSearch and ASHA, and one trial per core.

race.py runs it. It starts Ray with msa-search's `start_ray`, which binds Ray to loopback.
"""

import json
import os
import pickle
import sys
import tempfile
import time
from pathlib import Path

from msa_search.search.config.space import Range
from msa_search.search.executor.host.ray_init import start_ray
from msa_search.search.executor.protocol import HostConfig


def main() -> None:
    conditional_space, cache_paths, trial_count, seed, log_path = pickle.loads(Path(sys.argv[1]).read_bytes())

    def train_trial(config: dict) -> None:
        import torch
        from plain import PlainMisaGmc

        from msa_search.models.training.data_module import DataModule
        from msa_search.models.training.trainer import Trainer

        settings = conditional_space.build_settings(config)
        data_module = DataModule(cache_paths, conditional_space.facts)
        trainer = Trainer(PlainMisaGmc, settings, data_module, torch.device("cpu"), "mosi")
        while not trainer.is_finished:
            list(trainer.run_epoch())
            with log_path.open("a") as file:
                print(json.dumps({"time": time.time(), "mae": trainer.history[-1].valid["mae"]}), file=file)
            tune.report({"mae": min(epoch.valid["mae"] for epoch in trainer.history)})

    os.environ.setdefault("HF_HOME", str(Path.home() / ".cache" / "huggingface"))
    os.environ["HF_HUB_OFFLINE"] = "1"
    os.environ["PYTHONPATH"] = os.pathsep.join([str(Path(__file__).parent), *filter(None, [os.getenv("PYTHONPATH")])])
    with tempfile.TemporaryDirectory(prefix="msa-", ignore_cleanup_errors=True) as temp_path:
        start_ray(HostConfig(None, 0, len(os.sched_getaffinity(0)), Path(temp_path), "plain:"))
        import ray
        from ray import tune
        from ray.tune.schedulers import ASHAScheduler
        from ray.tune.search.optuna import OptunaSearch

        space = {
            name: (tune.loguniform if dimension.log else tune.uniform)(dimension.low, dimension.high)
            if isinstance(dimension, Range)
            else tune.choice(dimension)
            for name, dimension in conditional_space.space.items()
        }
        tune_config = tune.TuneConfig(
            metric="mae",
            mode="min",
            search_alg=OptunaSearch(seed=seed),
            scheduler=ASHAScheduler(max_t=conditional_space.baseline["train.max_epochs"]),
            num_samples=trial_count,
            reuse_actors=True,
        )
        results = tune.Tuner(
            train_trial,
            param_space=space,
            tune_config=tune_config,
            run_config=tune.RunConfig(storage_path=temp_path, verbose=0),
        ).fit()
        ray.shutdown()
    if results.errors:
        raise results.errors[0]


if __name__ == "__main__":
    main()
