"""Builds a RunState from ledger records, without training and without files."""

from pathlib import Path

from msa_search.search.config.search_config import DataFacts, SearchConfig
from msa_search.search.config.space import Range, Space
from msa_search.search.storage import records
from msa_search.search.storage.run_state import RunState, get_job_name

LABELS = [-1.0, 0.0, 1.0]  # of both the validation split and the test split
SEEDS = [1, 11]


def make_config(**changes):
    baseline = {"text.encoder": "tiny", "train.seed": 42, "train.max_epochs": 5, "train.lr": 1e-3}
    data = DataFacts(
        name="clips",
        fingerprint="data-digest",
        generated=False,
        corpus=None,
        standard_split=False,
        sizes=dict.fromkeys(("train", "valid", "test"), len(LABELS)),
        widths={},
        modalities=[],
        mean_mae=1.0,
    )
    fields = {
        "model": "misa",
        "title": "MISA",
        "heat_map": ("Attention", "Code"),
        "published_on": [],
        "metric": "mae",
        "preset": "mosi",
        "label_scale": None,
        "components": {},
        "seed": 0,
        "prune": True,
        "data": data,
        "paper": baseline,
        "baseline": baseline,
        "space": {"train.lr": Range(low=1e-4, high=1e-2, log=True)},
        "dropped": {},
        "depths": {"tiny": 2},
        "streams": [],
        "fingerprints": {"tiny": "encoder-digest"},
    }
    return SearchConfig(**fields | changes)


class RunBuilder:
    """Scores are given as errors, where lower is better. With the maximised metric `corr`, the score is 1 - error."""

    def __init__(self, config, finalist_count=2, directory=Path("run")):
        header = records.Header(plan=config, space=Space(name="space", model=config.model), sets={}, versions={})
        self.run = RunState(directory, header)
        self.add_session(finalist_count=finalist_count)

    def add_session(self, trial_count=1, finalist_count=2, seeds=SEEDS, model_signature=()):
        """The run's budget is the larger of `trial_count` and the number of trials added."""
        session = records.Session(
            command="msa-search",
            goal=records.Budget(trials=trial_count, trials_chosen=False, finalists=finalist_count, seeds=seeds),
            data=None,
            cache_dir=None,
            moved={},
            workers=1,
            threads=1,
            hardware="1 core",
            versions={"msa-search": "0"},
            model_signature=model_signature,
        )
        self.run.apply(session)

    def to_score(self, error):
        return 1 - error if self.run.config.metric == "corr" else error

    def add_trial(self, errors=(), state="complete", settings=None):
        return self._add_job("search", len(self.run.trials), None, settings or {}, errors, state)

    def add_seed_job(self, trial, seed, errors, state="complete", test_mae=0.5, changes=None):
        """The job's predictions for the test split have an MAE of `test_mae`."""
        predictions = {"valid": LABELS, "test": [label + test_mae for label in LABELS]}
        cost = {"peak_memory": 2**30, "clips_per_second": 100.0, "trainable": 10, "total": 10}
        outcome = records.Outcome(predictions=predictions, diagnostics={"weights": [1.0]}, inputs=[], cost=cost)
        purpose = "ablation" if changes else "confirmation"
        return self._add_job(
            purpose, trial, seed, changes or {}, errors, state, outcome if state == "complete" else None
        )

    def add_epoch(self, job, error, epoch=None):
        """The other metrics rank the epochs in the opposite order, so a rule that reads one of them fails."""
        valid = {"mae": 1 - error, "mse": 1 - error, "corr": error, self.run.config.metric: self.to_score(error)}
        epoch = len(job.epochs) + 1 if epoch is None else epoch
        self.run.apply(records.Epoch(job=job.name, epoch=epoch, seconds=1.0, losses={"task": 1.0}, valid=valid))

    def end_job(self, job, state="complete", **fields):
        self.run.apply(records.Ended(job=job.name, state=state, **fields))

    def add_clips(self):
        splits = ("valid", "test")
        self.run.apply(records.Clips(ids=dict.fromkeys(splits, ("a", "b", "c")), labels=dict.fromkeys(splits, LABELS)))

    def add_verdict(self):
        self.add_clips()
        self.run.apply(self.run.compute_verdict())

    def _add_job(self, purpose, trial, seed, settings, errors, state, outcome=None):
        name = get_job_name(trial, seed, settings)
        self.run.apply(records.Queued(job=name, purpose=purpose, trial=trial, seed=seed, settings=settings))
        self.run.apply(records.Started(job=name, attempt=1))
        job = self.run.jobs[name]
        for error in errors:
            self.add_epoch(job, error)
        if state != "running":
            self.end_job(job, state, outcome=outcome)
        return job
