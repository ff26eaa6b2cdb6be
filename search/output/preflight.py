"""The summaries that are printed before training starts."""

from collections.abc import Sequence
from pathlib import Path

from msa_search.data.catalog import CORPORA
from msa_search.data.formatting import describe_training_copies, format_count, format_size, format_value
from msa_search.models.settings import FRAME_STREAM, MEAN_STREAM
from msa_search.search.config.search_config import SearchConfig
from msa_search.search.config.space import format_dimension
from msa_search.search.executor.driver.placement import Placement
from msa_search.search.executor.driver.resources import estimate_resources
from msa_search.search.hpo.phases import Phase, describe_confirmation
from msa_search.search.output.console import create_table, print_line, print_table
from msa_search.search.resolver import ResolvedConfig
from msa_search.search.storage.records import Budget
from msa_search.search.storage.run_state import RunState


def print_data_summary(resolved: ResolvedConfig) -> None:
    config, data, source = resolved.config, resolved.config.data, resolved.source
    if data.generated:
        print_line(
            "Data: the generated demo set, whose scores say nothing about real data. Pass --data for a real search."
        )
    else:
        split = "its standard split" if data.standard_split else "not its standard split"
        print_line(f"Data: {source.path}" + (f" ({CORPORA[data.corpus].title}, {split})" if data.corpus else ""))
    sizes = ", ".join(f"{size:,} {name}" for name, size in data.sizes.items())
    widths = "".join(f", {name} ({width} wide)" for name, width in data.widths.items())
    frames = ", videos or images" if "frames" in data.modalities else ""
    print_line(f"Clips: {sizes}. Modalities: text{widths}{frames}.")
    for note in source.dataset.notes:
        print_line(note)
    if not config.streams:
        print_line(
            "This trains on text only" + ("." if data.widths else ", as the data has no audio or vision features.")
        )
    for stream in config.streams:
        if stream.startswith(FRAME_STREAM):
            print_line(f"Guidance: each clip's middle frame, through {stream.removeprefix(FRAME_STREAM)}.")
        elif stream.endswith(MEAN_STREAM):
            print_line(f"Guidance: the time-averaged {stream.removesuffix(MEAN_STREAM)} features.")
    if config.preset is None:
        cause = "As --preset is none, the data" if data.corpus else "The data set is not recognised, so it"
        print_line(f"{cause} gets general settings and regression metrics only; see --preset.")
    elif config.label_scale in CORPORA and (config.label_scale != config.preset or not data.corpus):
        corpus = CORPORA[config.label_scale].title
        print_line(f"The hyperparameters are those of the preset {config.preset}, and the metrics {corpus}'s.")
    _print_encoder_notes(config)
    if data.training_copies:
        print_line(describe_training_copies(data.training_copies))
    if "test" not in data.sizes:
        print_line("The data has no test split, so the winner is confirmed on validation, and no test score is shown.")
    for label, settings in (("Not searched", config.dropped), ("Without effect", resolved.ineffective_settings)):
        for reason in dict.fromkeys(settings.values()):
            print_line(f"{label}, as {reason}: {', '.join(name for name in settings if settings[name] == reason)}.")


def _print_encoder_notes(config: SearchConfig) -> None:
    if config.data.is_uppercase and config.baseline["text.lowercase"] == "auto":
        print_line("The training text is in capitals, so all text is lower-cased (text.lowercase=false keeps it).")
    for name, encoder_lr in config.encoder_lrs.items():
        if encoder_lr != config.paper["train.encoder_lr"]:
            print_line(
                f"train.encoder_lr is {encoder_lr:g} for {name}, since the preset's rate is for another encoder."
            )
    if names := config.transformers_encoders:
        print_line(f"Run through transformers, with padding and without CUDA graphs: {', '.join(names)}.")


def print_session_summary(run: RunState, directory: Path, phases: Sequence[Phase]) -> None:
    session = run.session
    history = f", resumed with {format_count(run.finished_trial_count, 'trial')} done" if run.jobs else ""
    if run.header.origin and len(run.sessions) == 1:
        history = f", with {format_count(run.finished_trial_count, 'trial')} imported from {run.header.origin.folder}"
    print_line(f"Run directory: {directory}{history}.")
    worker_summary = (
        f"{format_count(session.workers, 'worker')} of {format_count(session.threads, 'thread')} on {session.hardware}"
    )
    for description in filter(None, (phase.describe_jobs(worker_summary) for phase in phases)):
        print_line(description)


def print_check_summary(resolved: ResolvedConfig, budget: Budget, placement: Placement) -> None:
    config, estimate = resolved.config, estimate_resources(resolved)
    print_data_summary(resolved)
    trials = format_count(budget.trials, "trial")
    print_line(f"{config.title}, preset {config.preset or 'none'}: {trials}, by validation {config.metric}.")
    if confirmation := describe_confirmation(budget, budget.trials):
        print_line(confirmation)
    rows = [
        (name, format_value(value), format_dimension(config.space[name]) if name in config.space else "")
        for name, value in config.baseline.items()
    ]
    print_table(create_table(["Setting", "Baseline", "Searched"], rows, align="left"))
    data_bytes = sum(path.stat().st_size for path in resolved.source.directory.iterdir())
    # The leading finalist's seeds, those of the finalist in training, and each worker's.
    weights_count = min(2 * len(budget.seeds) + placement.slots, budget.get_max_seed_jobs(budget.trials))
    weights_bytes = weights_count * estimate.weights_bytes
    print_line(
        f"Disk in the cache ({resolved.cache_root}): {format_size(data_bytes)} of data, "
        f"and {format_size(estimate.encoder_bytes)} of encoders."
    )
    run_bytes = 2 * placement.slots * estimate.checkpoint_bytes + weights_bytes
    print_line(
        f"Disk in the run directory: up to about {format_size(run_bytes)} "
        f"with {format_count(placement.slots, 'worker')} on {placement.hardware}."
    )
    print_line("No errors found.")
