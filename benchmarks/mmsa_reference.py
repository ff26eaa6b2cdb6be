"""MMSA's MISA as published. Its entry function requires CUDA, so its loader, model and trainer are called here."""

import time
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from typing import Any

from workload import Workload


class _EpochLimitError(Exception):
    pass


class _EpochLimitedLoader:
    """MMSA's training loop has no epoch limit, so this loader raises an exception after `epoch_count` epochs."""

    def __init__(self, loader: Any, epoch_count: int) -> None:
        self.loader, self.remaining_epochs = loader, epoch_count

    def __len__(self) -> int:
        return len(self.loader)

    def __iter__(self) -> Iterator[Any]:
        if not self.remaining_epochs:
            raise _EpochLimitError
        self.remaining_epochs -= 1
        return iter(self.loader)


def time_epoch(workload: Workload) -> float:
    """Seconds per epoch, including validation and saving the weights after each epoch that improves the score."""
    from MMSA import get_config_regression
    from MMSA.data_loader import MMDataLoader
    from MMSA.models import AMIO
    from MMSA.trains import ATIO

    def train_epochs(train_loader: Any, valid_loader: Any, epoch_count: int) -> None:
        with suppress(_EpochLimitError):
            trainer.do_train(model, {"train": _EpochLimitedLoader(train_loader, epoch_count), "valid": valid_loader})

    args = get_config_regression("misa", workload.corpus)
    args.update(
        custom_feature=workload.data_path, feature_T=None, feature_A=None, feature_V=None, pretrained=workload.encoder
    )
    args.update(device=workload.device, train_mode="regression", cur_seed=1, early_stop=workload.epoch_count)
    args.update(model_save_path=workload.data_path.with_name("mmsa.pth"))
    loaders = MMDataLoader(args, num_workers=0)
    model, trainer = AMIO(args).to(workload.device), ATIO().getTrain(args)
    train_epochs(list(islice(loaders["train"], 1)), list(islice(loaders["valid"], 1)), epoch_count=1)  # warm-up
    start_time = time.perf_counter()
    train_epochs(loaders["train"], loaders["valid"], workload.epoch_count)
    return (time.perf_counter() - start_time) / workload.epoch_count
