"""Prints a run's status and results, using only its ledger."""

from collections import Counter
from collections.abc import Sequence

from msa_search.data.formatting import (
    METRIC_TITLES,
    MISSING_VALUE,
    format_count,
    format_duration,
    format_score,
    format_value,
)
from msa_search.reports.statistics import SampleStats
from msa_search.search.config.options import SEARCH_COMMAND, get_resume_command, to_relative_path
from msa_search.search.hpo.phases import (
    AblationPhase,
    ConfirmationPhase,
    Phase,
    SearchPhase,
    create_phases,
    estimate_remaining_seconds,
    find_unfinished_command,
    format_progress,
)
from msa_search.search.output.console import create_table, print_line, print_table
from msa_search.search.output.run_rows import (
    compute_test_scores,
    format_run_verdict,
    get_ablation_jobs,
    get_ablation_notes,
    get_revealed_jobs,
)
from msa_search.search.storage.run_state import Job, RunState

_TOP_TRIAL_COUNT = 4


def print_status(run: RunState, is_running: bool) -> None:
    config, command = run.config, find_unfinished_command(run)
    phases = create_phases(run, command or SEARCH_COMMAND)
    remaining_seconds = estimate_remaining_seconds(run, phases) if command else None
    state = "running" if is_running else "stopped" if command else "finished"
    print_line(f"{config.title} on {'the generated demo set' if config.data.generated else config.data.name}: {state}.")
    print_line(
        format_progress(phases) + (f"; about {format_duration(remaining_seconds)} left." if remaining_seconds else ".")
    )
    obsolete_jobs = run.get_obsolete_jobs()
    for job in [job for job in run.unfinished_jobs.values() if job not in obsolete_jobs][:16]:
        print_line(f"{job.label}: {format_count(len(job.epochs), 'epoch')} so far.")
    _print_top_trials(run)
    _print_confirmation(run)
    if command and not is_running:
        print_line(f"Resume with: {get_resume_command(run.directory, command)}")


def print_result(run: RunState, phases: Sequence[Phase], stop_cause: str | None) -> None:
    printers = {SearchPhase: _print_top_trials, ConfirmationPhase: _print_confirmation, AblationPhase: _print_ablations}
    for phase in phases:
        if printer := printers.get(type(phase)):
            printer(run)
    for note in get_ablation_notes(run):
        print_line(note)
    if run.is_exhausted and len(run.trials) < run.session.goal.trials:
        print_line(f"The space holds only {format_count(len(run.trials), 'configuration')}, and each has been tried.")
    files = "report.html, best.yaml" if (run.directory / "best.yaml").exists() else "report.html"
    print_line(f"{format_progress(phases)}. In {to_relative_path(run.directory)}: {files} and tables/.")
    if stop_cause:
        print_line(f"Stopped by {stop_cause}. Resume with: {get_resume_command(run.directory, phases[0].command)}")


def _print_heading(run: RunState, text: str) -> None:
    suffix = " (generated demo data)" if run.config.data.generated else ""
    print_line(f"\n{text}{suffix}")


def _print_top_trials(run: RunState) -> None:
    config, top_jobs = run.config, run.get_ranked_trials()[:_TOP_TRIAL_COUNT]
    if failure_counts := Counter(job.reason for job in run.trials if job.state == "failed"):
        print_line(
            "\n".join(
                f"{format_count(count, 'trial')} failed: {reason}" for reason, count in failure_counts.most_common(3)
            )
        )
    if not top_jobs:
        return
    jobs = top_jobs + [job for job in run.trials[:1] if job not in top_jobs and job.has_score]

    def format_scores(metric: str) -> list[str]:
        return [format_score(metric, job.best.valid[metric] if job.best else None, digits=4) for job in jobs]

    rows = [
        [f"valid {METRIC_TITLES[metric]}", *format_scores(metric)]
        for metric in dict.fromkeys([config.metric, "mae", "corr"])
    ]
    rows.append(["best epoch", *(f"{job.best.epoch} of {len(job.epochs)}" for job in jobs if job.best)])
    rows += [[name, *(format_value(job.settings.get(name, MISSING_VALUE)) for job in jobs)] for name in config.space]
    _print_heading(
        run, "Best configurations of the search" + ("" if run.is_verdict_current else ", provisional until confirmed")
    )
    print_table(create_table(["", *(run.get_trial_name(job.trial) for job in jobs)], rows))
    print_line(f"Predicting the training mean scores a validation MAE of {config.data.mean_mae:.4f}.")


def _format_seed_statistics(run: RunState, jobs: list[Job], include_test: bool) -> list[str]:
    metric = run.config.metric
    test_scores = [
        compute_test_scores(run, job)[metric] for job in jobs if include_test and "test" in run.config.data.sizes
    ]
    return [
        str(len(jobs)),
        SampleStats.from_values([job.score for job in jobs]).format_mean(metric),
        SampleStats.from_values(test_scores).format_mean(metric),
    ]


def _print_confirmation(run: RunState) -> None:
    if (verdict := run.verdict) is None:
        return
    metric, title = run.config.metric, METRIC_TITLES[run.config.metric]
    revealed_trials = {job.trial for job in get_revealed_jobs(run)}
    rows = [
        [
            run.get_trial_name(trial) + (" (winner)" if trial == verdict.winner else ""),
            format_score(metric, run.trials[trial].score),
            *_format_seed_statistics(
                run, run.get_seed_jobs(trial, verdict.seeds), include_test=trial in revealed_trials
            ),
        ]
        for trial in verdict.finalists
    ]
    _print_heading(run, f"Confirmation after {format_count(verdict.trials, 'trial')}")
    print_table(create_table(["", f"search {title}", "seeds", f"valid {title}", f"test {title}"], rows))
    print_line(format_run_verdict(run) or "")
    if not run.is_verdict_current:
        print_line("The run has continued since this verdict, and the later results are not confirmed.")
    if run.test_evaluation_count > 1:
        scope = "this run and the one before" if run.imported_trial_count else "this run"
        print_line(f"Test scores have been shown {run.test_evaluation_count} times in {scope}.")


def _print_ablations(run: RunState) -> None:
    title, variants = METRIC_TITLES[run.config.metric], dict[str, list[Job]]()
    for row, job in get_ablation_jobs(run):
        variants.setdefault(row.name, []).append(job)
    scored_seeds = [{job.seed for job in jobs if job.has_score} for jobs in variants.values()]
    common_seeds = [
        seed for seed in set().union(*scored_seeds) if all(seed in row_seeds for row_seeds in scored_seeds if row_seeds)
    ]
    variants = {
        name: [job for job in jobs if job.has_score and job.seed in common_seeds] for name, jobs in variants.items()
    }
    _print_heading(run, "Ablations")
    rows = [[name, *_format_seed_statistics(run, jobs, include_test=True)] for name, jobs in variants.items()]
    print_table(create_table(["", "seeds", f"valid {title}", f"test {title}"], rows))
