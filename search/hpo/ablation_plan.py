"""Converts a model's variants to the rows of the ablation tables for a run's winner."""

from collections.abc import Iterable

from msa_search.data.errors import ErrorList, InputError
from msa_search.models.settings import Values
from msa_search.models.variant import Variant
from msa_search.search.config.conditional_space import ConditionalSpace
from msa_search.search.config.options import get_confirm_command, to_relative_path
from msa_search.search.config.search_config import SearchConfig
from msa_search.search.storage.records import Ablation, AblationRow
from msa_search.search.storage.run_state import BASELINE_TRIAL, RunState


def plan_ablation(run: RunState, conditional_space: ConditionalSpace, variants: Iterable[Variant]) -> Ablation:
    if run.verdict is None:
        raise InputError(
            f"{to_relative_path(run.directory)}: has no confirmed winner to ablate; finish it first, with "
            + get_confirm_command(run.directory, run.session.goal.finalists)
        )
    config, rows, errors, skipped = run.config, list[AblationRow](), ErrorList(), dict[str, str]()
    for variant in _add_component_variants(list(variants), config, run.get_settings(run.trials[run.verdict.winner])):
        if variant.skip_reason:
            skipped[variant.name] = variant.skip_reason
            continue
        if unknown_names := sorted(variant.changes.keys() - conditional_space.settings.get_fields().keys()):
            raise InputError(
                f"{config.model}: its variant {variant.name} changes {unknown_names[0]}, which is not a setting"
            )
        trial = BASELINE_TRIAL if variant.from_baseline else run.verdict.winner
        values = run.get_settings(run.trials[trial])
        settings = conditional_space.build_settings({**values, **variant.changes})
        errors += [f"{variant.name}: {conflict}" for conflict in settings.conflicts(conditional_space.facts)]
        # Keep only effective changes, so that rows with the same configuration share their jobs.
        inactive = settings.switched_off(conditional_space.facts)
        changes = {
            name: value for name, value in variant.changes.items() if value != values[name] and name not in inactive
        }
        title, comma, suffix = variant.name.partition(",")
        name = config.get_model_title(settings.flatten()) + comma + suffix if title == config.title else variant.name
        rows.append(AblationRow(table=variant.table, name=name, trial=trial, changes=changes))
    if not rows:
        errors.append(
            f"{run.directory}: {config.title} has no ablations on this data; a model lists them in its `variants`, "
            "and MISA's need audio or vision"
        )
    errors.raise_if_any()
    return Ablation(winner=run.verdict.winner, rows=rows, skipped=skipped)


def _add_component_variants(variants: list[Variant], config: SearchConfig, winner_settings: Values) -> list[Variant]:
    """Add a "w/o" variant for each component that the winner adds to the paper's model, and a reference row."""
    removals = [
        Variant("Components", f"w/o {label}", {name: False})
        for name, label in config.components.items()
        if winner_settings[name] and not config.paper[name]
    ]
    if removals and not any(variant.table == "Components" for variant in variants):
        removals.insert(0, Variant("Components", config.title, {}))
    return [*variants, *removals]
