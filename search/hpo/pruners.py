"""Prunes a trial whose score at an epoch is worse than a percentile of the others. See docs/performance.md."""

from dataclasses import dataclass

import numpy as np

from msa_search.data.metrics import to_sort_key
from msa_search.search.storage.run_state import BASELINE_TRIAL, Job, RunState


@dataclass(frozen=True)
class Pruner:
    """Optuna's PercentilePruner counts only complete trials, so it would prune none of the first concurrent trials."""

    percentile: float = 20
    first_epoch: int = 2

    def should_prune(self, run: RunState, job: Job) -> bool:
        epoch = len(job.epochs)
        if not run.config.prune or job.seed is not None or job.trial == BASELINE_TRIAL or epoch < self.first_epoch:
            return False
        if epoch < job.max_epoch:  # a previous attempt was not pruned at this epoch, so a restart must not be either
            return False
        # A trial that has ended contributes its final score to the epochs that it did not reach.
        other_trials = [
            other for other in run.trials if other is not job and (other.has_score or len(other.epochs) >= epoch)
        ]
        other_keys = [key for other in other_trials if np.isfinite(key := _get_best_sort_key(other, epoch))]
        return bool(other_keys and _get_best_sort_key(job, epoch) > np.percentile(other_keys, self.percentile))


def _get_best_sort_key(job: Job, epoch: int) -> float:
    """The sort key of the job's best score up to `epoch`. Lower is better."""
    return min(to_sort_key(job.metric, record.valid[job.metric]) for record in job.epochs[:epoch])
