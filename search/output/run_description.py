"""The content of tables/run.json."""

import math
from itertools import groupby

from msa_search.data.catalog import CORPORA
from msa_search.data.formatting import format_count
from msa_search.reports.run_facts import DataSummary, NumericRange, RunFacts, VerdictSummary
from msa_search.search.config.search_config import SearchConfig
from msa_search.search.config.space import Range, format_dimension
from msa_search.search.hpo.phases import create_phases, format_progress
from msa_search.search.output.run_rows import compute_ensemble_scores, format_run_verdict, get_ablation_notes
from msa_search.search.storage.run_state import BASELINE_TRIAL, RunState


def describe_run(run: RunState) -> dict[str, object]:
    """`reports` reads only the key `facts`. The other keys are for users' scripts."""
    facts = _get_run_facts(run)
    return {
        "plan": run.config.model_dump(),
        "departures": facts.departures,
        "sessions": [session.model_dump(exclude={"type", "model_signature"}) for session in run.sessions],
        "progress": facts.progress,
        "verdicts": [verdict.model_dump(exclude={"type"}) for verdict in run.verdicts],
        "verdict": facts.verdict and facts.verdict.text,
        "looks": facts.test_evaluation_count,
        "origin": run.header.origin and run.header.origin.model_dump(),
        "settled": bool(facts.verdict and facts.verdict.is_current),
        "finished": facts.is_search_finished,
        "ranges": facts.range_texts,
        "facts": facts.model_dump(),
    }


def _get_run_facts(run: RunState) -> RunFacts:
    config, best_job = run.config, run.best_trial
    has_paper = config.data.corpus == config.preset and config.preset in config.published_on
    titles = [_get_model_title(run, trial) for trial in (BASELINE_TRIAL, best_job.trial)] if best_job else []
    return RunFacts(
        title=config.title,
        modified_titles=[title for title in dict.fromkeys(titles) if title != config.title],
        metric=config.metric,
        label_scale=config.label_scale,
        heat_map=config.heat_map,
        data=_summarize_data(config),
        has_paper=has_paper,
        space={
            name: NumericRange(low=dimension.low, high=dimension.high, log=dimension.log)
            if isinstance(dimension, Range)
            else dimension
            for name, dimension in config.space.items()
        },
        range_texts={name: format_dimension(dimension) for name, dimension in config.space.items()},
        preset=config.paper,
        baseline=config.baseline,
        departures=config.departures,
        baseline_trial=BASELINE_TRIAL,
        best_trial=best_job.trial if best_job else None,
        best_settings=run.get_settings(best_job) if best_job else {},
        ranking=[job.trial for job in run.get_ranked_trials()],
        trial_names=[run.get_trial_name(job.trial) for job in run.trials],
        verdict=_summarize_verdict(run, has_paper),
        test_evaluation_count=run.test_evaluation_count,
        ablation_notes=get_ablation_notes(run),
        progress=format_progress(create_phases(run)),
        is_search_finished=run.finished_trial_count == run.budget,
        sampler_seed=config.seed,
        commands=list(dict.fromkeys(session.command for session in run.sessions)),
        machines=_describe_machines(run),
        versions=[versions for versions, _ in groupby(session.versions for session in run.sessions)],
        fingerprints=config.fingerprints,
    )


def _get_model_title(run: RunState, trial: int) -> str:
    return run.config.get_model_title(run.get_settings(run.trials[trial]))


def _summarize_data(config: SearchConfig) -> DataSummary:
    data, title = config.data, config.data.name
    standard_corpus = data.corpus if data.standard_split else None
    if data.generated:
        title = "the generated demo set"
    elif data.corpus:
        title = CORPORA[data.corpus].title + ("" if standard_corpus else " (not the standard split)")
    return DataSummary(
        title=title,
        generated=data.generated,
        split_key=standard_corpus or data.fingerprint,
        sizes=data.sizes,
        fingerprint=data.fingerprint,
        mean_mae=data.mean_mae,
        training_copies=data.training_copies,
        published_corpus=standard_corpus if standard_corpus == config.label_scale else None,
    )


def _summarize_verdict(run: RunState, has_paper: bool) -> VerdictSummary | None:
    if (verdict := run.verdict) is None:
        return None
    is_paper_baseline = has_paper and not run.config.departures
    names = {
        verdict.winner: f"tuned (trial {verdict.winner})",
        BASELINE_TRIAL: "paper's settings" if is_paper_baseline else run.get_trial_name(BASELINE_TRIAL),
    }
    return VerdictSummary(
        winner=verdict.winner,
        finalists=verdict.finalists,
        seeds=verdict.seeds,
        trial_count=verdict.trials,
        text=format_run_verdict(run) or "",
        is_current=run.is_verdict_current,
        row_names={trial: f"{_get_model_title(run, trial)}, {name}" for trial, name in names.items()},
        ensemble_scores={name: score for name, score in compute_ensemble_scores(run).items() if not math.isnan(score)},
    )


def _describe_machines(run: RunState) -> list[str]:
    max_workers: dict[str, int] = {}
    for session in run.sessions:
        max_workers[session.hardware] = max(session.workers, max_workers.get(session.hardware, 0))
    return [f"{hardware}, with {format_count(count, 'worker')}" for hardware, count in max_workers.items()]
