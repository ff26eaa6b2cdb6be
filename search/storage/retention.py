"""Removes the weights and checkpoints that a run no longer needs."""

import math
from contextlib import suppress

from msa_search.data.filesystem import remove_partial_files, remove_path
from msa_search.data.metrics import find_best_index
from msa_search.search.storage.run_state import RunState


def remove_unused_weights(run: RunState) -> None:
    """Keep the winner's weights and, during confirmation, those of each finalist that can still win."""
    retained_jobs, seeds = run.ensemble_jobs, run.session.goal.seeds
    if not run.is_verdict_current:
        trials = sorted({job.trial for job in run.jobs.values() if job.seed is not None})
        finalists = run.get_finalists()
        # NaN until every seed has a score. A trial that is not a finalist cannot beat one.
        scores = [run.get_confirmed_score(trial, seeds) if trial in finalists else math.nan for trial in trials]
        for index, trial in enumerate(trials):
            if math.isnan(scores[index]) or index == find_best_index(run.config.metric, scores):
                retained_jobs += run.get_retained_jobs(trial, seeds)
    retained_names = {job.name for job in retained_jobs}
    for directory in (run.directory / "weights").glob("trial-*"):
        if directory.name not in retained_names and not (directory.suffix and directory.stem in run.unfinished_jobs):
            remove_path(directory)


def remove_stale_files(run: RunState) -> None:
    """Remove the files that a resume does not need. No worker may be running."""
    for directory in (run.directory, *(run.directory / name for name in ("checkpoints", "weights", "tables"))):
        remove_partial_files(directory)
    latest_checkpoints = {
        path
        for job in {*run.unfinished_jobs.values()} - {*run.get_obsolete_jobs()}
        for path in run.get_checkpoints(job)[-1:]
    }
    for pattern in ("checkpoints/trial-*.pt", "checkpoints/session-*", "weights/trial-*.*"):
        for path in set(run.directory.glob(pattern)) - latest_checkpoints:
            remove_path(path)
    remove_unused_weights(run)
    with suppress(OSError):
        (run.directory / "checkpoints").rmdir()
