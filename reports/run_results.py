"""The exported tables and facts of one run directory."""

import json
from functools import cached_property
from pathlib import Path

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from msa_search.reports.run_facts import RunFacts


class RunResults:
    def __init__(self, directory: Path) -> None:
        self.name, tables_directory = directory.resolve().name, directory / "tables"
        run_json = json.loads((tables_directory / "run.json").read_text(encoding="utf-8"))
        self.facts = RunFacts.model_validate(run_json["facts"])
        self.score_column = f"valid_{self.facts.metric}"
        self.score_split = "test" if "test" in self.facts.data.sizes else "valid"  # the split that the tables report
        self.trials, self.epochs, self.seeds, self.ablations, self.predictions, self.diagnostics = (
            pd.read_parquet(tables_directory / f"{name}.parquet", dtype_backend="numpy_nullable")
            for name in ("trials", "epochs", "seeds", "ablations", "predictions", "diagnostics")
        )

    @cached_property
    def ranked_trials(self) -> pd.DataFrame:
        """The rows of `trials` that have a score, best first."""
        return self.trials.iloc[self.facts.ranking]

    def normalize_values(self, name: str, values: pd.Series) -> NDArray[np.float64]:
        """The position of each value in the range or choices of the setting `name`, from 0 to 1."""
        dimension = self.facts.space[name]
        if isinstance(dimension, list):
            choices = dimension if isinstance(dimension[0], str) else sorted(dimension)
            positions = {choice: index / max(1, len(choices) - 1) for index, choice in enumerate(choices)}
            return np.array([positions.get(value, np.nan) for value in values])
        points = np.array([dimension.low, dimension.high, *to_floats(values)])
        with np.errstate(divide="ignore", invalid="ignore"):  # a baseline can lie outside the range
            points = np.log(points) if dimension.log else points
        return np.asarray((points[2:] - points[0]) / (points[1] - points[0]))

    def get_seed_jobs(self, trial: int) -> pd.DataFrame:
        """The trial's completed jobs on the verdict's seeds."""
        jobs, seeds = self.seeds, self.facts.verdict.seeds if self.facts.verdict else []
        return jobs[(jobs.trial == trial) & jobs.seed.isin(seeds) & (jobs.state == "complete")]

    def get_result_groups(self) -> dict[str, pd.DataFrame]:
        """The winner's and the baseline's seed jobs, by the name of their row in the tables."""
        names = self.facts.verdict.row_names if self.facts.verdict else {}
        groups = {
            name: self.get_seed_jobs(trial).dropna(subset=f"{self.score_split}_mae") for trial, name in names.items()
        }
        return {name: jobs for name, jobs in groups.items() if len(jobs)}


def to_floats(column: pd.Series) -> list[float]:
    """Null values become NaN."""
    return list(column.to_numpy(dtype=float, na_value=float("nan")).tolist())
