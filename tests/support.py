"""Shared test helpers: generated data, and test doubles for Ray and for training."""

import csv
import io
import json
import math
import pickle
import re
import sys
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

from msa_search.data import store
from msa_search.data.cache import get_cache_root
from msa_search.data.dataset import Dataset, Sequences, Split
from msa_search.data.metrics import get_metric_names
from msa_search.data.readers.synthetic import generate_demo_dataset
from msa_search.models.encoders.convert import fetch_encoder
from msa_search.models.registry import MODELS
from msa_search.models.settings import Facts
from msa_search.models.training.data_module import CachePaths, DataModule
from msa_search.models.training.step import LossTotals
from msa_search.models.training.trainer import EpochResult, Trainer
from msa_search.search.executor.messages import EpochDone, JobFinished
from msa_search.search.executor.protocol import JobUpdate, NextJob, Poll
from msa_search.search.executor.worker import job_runner
from msa_search.search.storage.ledger import Ledger

ROOT = Path(__file__).parent.parent
COMMAND = [str(Path(sys.executable).with_name("msa-search"))]
SMALL_SETTINGS = {
    "misa_gmc": {"codes.width": 8, "fusion.feedforward": 16, "moco.width": 8, "moco.queue_size": 32},
    "misa": {"codes.width": 8, "fusion.feedforward": 16},
    "vg_tpt": {"prompt.bases": 4, "prompt.length": 2},
}
# ALL_LOSSES enables every loss term. DETERMINISTIC disables all randomness in a training step.
ALL_LOSSES = {
    "misa_gmc": {},
    "misa": {},
    "vg_tpt": {"regulariser.enabled": True, "moco.queue_size": 32, "moco.width": 8},
}
_MISA_DETERMINISTIC = {"text.dropout": 0.0, "fusion.dropout": 0.0, "head.dropout": 0.0}
DETERMINISTIC = {
    "misa_gmc": _MISA_DETERMINISTIC,
    "misa": _MISA_DETERMINISTIC,
    "vg_tpt": {"text.dropout": 0.0, "prompt.dropout": 0.0, "router.noise": 0.0},
}


def get_real_data(name):
    path = ROOT.parent / "shared" / "data" / name
    if not path.exists():
        pytest.skip("needs the public data sets")
    return path


def read_code_blocks(page, language=""):
    blocks = re.findall(r"^```(\w*)\n(.*?)^```", (ROOT / "docs" / page).read_text(), re.DOTALL | re.MULTILINE)
    return [text for block_language, text in blocks if block_language == language]


def make_small_dataset(sizes=(41, 16, 16), missing=()):
    """A slice of the generated demo set. In each split, the row indices in `missing` have no vision features."""
    splits = {}
    for (name, split), size in zip(generate_demo_dataset().splits.items(), sizes, strict=True):
        features = {
            modality: Sequences.join(
                (sequences[row][: 0 if modality == "vision" and row in missing else None] for row in range(size)),
                sequences.width,
            )
            for modality, sequences in split.features.items()
        }
        ids = [f"{name}$_${row}" for row in range(size)]
        splits[name] = Split(ids, split.texts[:size], split.labels[:size], features)
    return Dataset(splits)


def to_mmsa_columns(dataset, step_count=16):
    content = {}
    for name, split in dataset.splits.items():
        columns = {"raw_text": np.array(split.texts), "id": split.ids, "regression_labels": split.labels.copy()}
        for modality, sequences in split.features.items():
            columns[modality] = np.zeros((len(split), step_count, sequences.width))
            for row in range(len(split)):
                columns[modality][row, : len(sequences[row])] = sequences[row]
            columns[f"{modality}_lengths"] = sequences.lengths.tolist()
        content[name] = columns
    return content


def write_pickle(path, content=None):
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(pickle.dumps(to_mmsa_columns(make_small_dataset()) if content is None else content))
    return path


def write_table(path, **extra_columns):
    """Write a text-only CSV file. Each value of `extra_columns` is a function from the clip id to the cell value."""
    with Path(path).open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["id", "text", "label", "split", *extra_columns])
        for name, split in make_small_dataset().splits.items():
            for clip_id, text, label in zip(split.ids, split.texts, split.labels, strict=True):
                writer.writerow(
                    [clip_id, text, label, name, *(get_cell(clip_id) for get_cell in extra_columns.values())]
                )
    return Path(path)


def write_space(path="space.yaml", model="misa_gmc", space=None, fixed=None, **top_level_keys):
    """Write the space file of a short search. Without `data`, also write small.pkl in the same directory."""
    path = Path(path)
    if "data" not in top_level_keys:
        top_level_keys["data"] = "small.pkl"
        if not path.with_name("small.pkl").exists():
            write_pickle(path.with_name("small.pkl"))
    fixed = {
        "text.encoder": "tiny",
        "train.max_epochs": 3,
        "train.lr": 3e-3,
        **SMALL_SETTINGS.get(model, {}),
        **(fixed or {}),
    }
    space = {"train.lr": {"low": 1e-4, "high": 1e-2, "log": True}} if space is None else space
    content = {"model": model, "preset": "mosi", "trials": 4, "fixed": fixed, "space": space, **top_level_keys}
    path.write_text(json.dumps({key: value for key, value in content.items() if value is not None}, indent=1))
    return path


def read_table(directory, name):
    return pd.read_parquet(Path(directory, "tables", f"{name}.parquet"))


def read_scores(directory, name="trials"):
    """Read a table without its hardware-dependent columns."""
    return read_table(directory, name).drop(columns=["seconds", "peak_memory", "clips_per_second"], errors="ignore")


def read_records(directory, record_type):
    lines = Path(directory, "ledger.jsonl").read_text().split("\n")[:-1]
    return [record for record in map(json.loads, lines) if record["type"] == record_type]


def make_trainer(model="misa_gmc", changes=None, dataset=None, encoder="tiny", device="cpu", **options):
    dataset = dataset or make_small_dataset()
    pretrained = fetch_encoder(encoder, get_cache_root(), dataset.splits["train"].texts)
    values = {"text.encoder": encoder, "train.precision": "fp32", "train.max_epochs": 3, "train.batch_size": 8}
    model_class = options.pop("model_class", MODELS[model])
    settings = model_class.Settings.from_values(
        {**model_class.get_preset_values("mosi"), **SMALL_SETTINGS[model], **values, **(changes or {})}
    )
    facts = Facts(frozenset(dataset.widths), {encoder: pretrained.architecture.depth})
    data_module = DataModule(
        CachePaths(store.save_dataset(dataset, get_cache_root()), {encoder: pretrained.directory}), facts
    )
    return Trainer(model_class, settings, data_module, torch.device(device), "mosi", **options)


def train_to_completion(trainer):
    while not trainer.is_finished:
        list(trainer.run_epoch())
    return trainer


def load_first_batch(trainer, size=8):
    return trainer.loaders["train"].load_batch(np.arange(size))


def accumulate_gradients(trainer, *batches):
    """Run the forward and backward passes of one step, and return its loss records."""
    loader = trainer.loaders["train"]
    loader.stage_clips(np.concatenate(batches))
    return list(
        trainer.executor.step.accumulate_gradients(loader.upload_indices([np.concatenate(batches)])[0], batches)
    )


def average_losses(records):
    totals = LossTotals()
    for record in records:
        totals.add(record)
    return totals.compute_means()


def get_gradients(trainer):
    return {name: parameter.grad for name, parameter in trainer.model.named_parameters() if parameter.grad is not None}


def get_curve(trainer):
    return [(epoch.losses, epoch.valid["mae"]) for epoch in trainer.history]


def reload_state(state):
    file = io.BytesIO()
    torch.save(state, file)
    return torch.load(io.BytesIO(file.getvalue()), "cpu", weights_only=True)


def write_encoder(directory, family="bert", layers=2, width=16, **options):
    """Save a randomly initialised transformers model with a tokenizer for the generated texts. Return the model."""
    import transformers

    tokenizer = fetch_encoder("tiny", get_cache_root(), generate_demo_dataset().splits["train"].texts).tokenizer
    feedforward_size = {"hidden_dim" if family == "distilbert" else "intermediate_size": 32}
    sizes = {"hidden_size": width, "num_hidden_layers": layers, "num_attention_heads": 2, **feedforward_size}
    options = {"pad_token_id": 0 if family == "roberta" else 99, **sizes, **options}
    config = transformers.AutoConfig.for_model(family, vocab_size=100, max_position_embeddings=64, **options)
    torch.manual_seed(0)
    model = transformers.AutoModel.from_config(config).eval()
    with torch.no_grad():
        for parameter in model.parameters():  # so that no bias is 0, and attention is far from uniform
            parameter.add_(0.2 * torch.randn_like(parameter))
    model.save_pretrained(directory)
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(directory)
    return model


class InProcessHost:
    """Implements the host side of the protocol, with one in-process worker and no Ray."""

    def __init__(self):
        self.messages, self.response = self._generate_messages(), None

    def receive(self, timeout):
        return self.messages.send(self.response)

    def reply(self, response):
        self.response = response

    def _generate_messages(self):
        runner = job_runner.JobRunner(None)
        while True:
            yield Poll(None)
            if request := (yield NextJob()):
                yield JobUpdate(request.job, "", None)
                for report in runner.run(pickle.loads(request.assignment)):
                    if not (yield JobUpdate(request.job, "", pickle.dumps(report))):
                        break


def patch_training(monkeypatch, make_curve):
    """Replace training with a stub that reports `make_curve(values)`, an iterable of one MAE per epoch."""

    def report_curve(self, job, device):
        max_epochs = job.values["train.max_epochs"]
        for epoch, mae in zip(range(1, max_epochs + 1), make_curve(job.values), strict=False):
            valid_metrics = dict.fromkeys(get_metric_names(job.label_scale), 1 / (1 + mae)) | {"mae": mae}
            yield EpochDone(EpochResult(epoch, 0.1, {"task": mae}, valid_metrics), is_last=epoch == max_epochs)
        yield JobFinished()

    monkeypatch.setattr(job_runner.JobRunner, "_train", report_curve)


class SimulatedKill(BaseException):
    pass


@contextmanager
def call_before_append(monkeypatch, callback):
    """Call `callback(record)` before the driver appends each record to a ledger."""
    append = Ledger.append
    with monkeypatch.context() as patch:
        patch.setattr(Ledger, "append", lambda self, record: (callback(record), append(self, record))[1])
        yield


@contextmanager
def kill_before(monkeypatch, record_type, job, epoch=None):
    """Raise and expect `SimulatedKill` before the record that matches `record_type`, `job` and `epoch` is appended."""

    def kill_on_match(record):
        if (record.type, getattr(record, "job", None), getattr(record, "epoch", None)) == (record_type, job, epoch):
            raise SimulatedKill

    with call_before_append(monkeypatch, kill_on_match), pytest.raises(SimulatedKill):
        yield


def read_report(directory="run"):
    """Read report.html without its script elements."""
    return re.sub(r"<script.*?</script>", "", Path(directory, "report.html").read_text(), flags=re.S)


def make_convex_curve(values):
    """Return the MAE of each epoch. It is convex in log10(train.lr), with its minimum at train.lr=1e-3."""
    return [0.7 + abs(math.log10(values["train.lr"]) + 3) / 2 + 0.5 / epoch for epoch in range(1, 50)]
