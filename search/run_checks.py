"""Rejects a session that would mix incomparable scores or overwrite its own input files."""

from pathlib import Path

from msa_search.data.errors import InputError
from msa_search.models.signature import is_same_signature
from msa_search.search.config.bundled_spaces import find_space
from msa_search.search.config.options import SearchOptions, get_resume_command, to_relative_path
from msa_search.search.config.search_config import SearchConfig
from msa_search.search.prepare import compute_model_signature
from msa_search.search.resolver import ResolvedConfig
from msa_search.search.storage.ledger import RUN_OUTPUTS
from msa_search.search.storage.run_state import RunState


def check_run_directory(directory: Path, options: SearchOptions, resolved: ResolvedConfig) -> None:
    if directory.resolve() in resolved.model.directories:
        raise InputError(
            f"--out {directory} contains the model's source, and no code is run from a run directory; "
            "choose another --out"
        )
    outputs = [(directory / name).resolve() for name in RUN_OUTPUTS]
    for path in [*resolved.source.files, *([find_space(options.space)] if options.space else [])]:
        if any(map(path.resolve().is_relative_to, outputs)):
            raise InputError(
                f"{path} is an input, and the run in {directory} would overwrite it; copy it, or name another --out"
            )


def check_config_unchanged(directory: Path, recorded: SearchConfig, current: SearchConfig) -> None:
    if changes := recorded.describe_changes(current):
        hint = "" if recorded.describe_incompatibilities(current) else ", into which --from can import these trials"
        raise InputError(
            f"{directory} contains a run whose scores are not comparable with this search's:",
            *(f"  {change}" for change in (changes[:1] if recorded.model != current.model else changes)),
            f"Undo the change, resume the run unchanged ({get_resume_command(directory)}), "
            f"or start a new one with --out DIR{hint}.",
        )


def check_model_unchanged(run: RunState, resolved: ResolvedConfig) -> None:
    """Format 1 has no `model_signature`, so the reference is the first session that records one."""
    reference_session = next((session for session in run.sessions if session.model_signature), None)
    if reference_session is None or run.config.model != resolved.config.model:
        return
    if not is_same_signature(reference_session.model_signature, compute_model_signature(resolved, run.config)):
        raise InputError(
            f"{to_relative_path(run.directory)}: the installed {run.config.title} computes other losses or predictions "
            f"than the one that trained this run (msa-search {reference_session.versions['msa-search']}), "
            "so new scores would not be comparable; restore that code, or start a new run with --out DIR and "
            "without --from"
        )
