"""Resolves options to a validated config. Errors in the space, the options and the data are reported together."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from msa_search.data.cache import get_cache_root
from msa_search.data.errors import InputError
from msa_search.data.metrics import get_metric_names
from msa_search.data.preprocessing import is_uppercase
from msa_search.data.read_options import ReadOptions
from msa_search.data.recognition import count_training_copies
from msa_search.data.source import DEMO, DataSource, open_source, require_splits, select_modalities
from msa_search.models.encoders.convert import TINY_ENCODER, describe_encoder, fetch_tokenizer
from msa_search.models.encoders.frame_features import find_media
from msa_search.models.pretrained import Architecture
from msa_search.models.registry import ModelRef, find_model
from msa_search.models.settings import ENCODER_SETTINGS, FRAME_STREAM, Facts, Value
from msa_search.search.config.conditional_space import ConditionalSpace
from msa_search.search.config.encoder_defaults import get_default_encoder_lrs
from msa_search.search.config.options import DEFAULT_FINALIST_COUNT, NO_PRESET, SearchOptions
from msa_search.search.config.search_config import DataFacts, SearchConfig
from msa_search.search.config.space import Space, contains_value
from msa_search.search.config.space_loader import read_overrides, read_space
from msa_search.search.data_checks import check_label_scale, check_vocabulary, is_cased, is_chinese
from msa_search.search.storage.records import Budget
from msa_search.search.storage.run_state import RunState

PAPER_SEEDS = [1, 11, 111, 1111, 11111]
_DEMO_TRIAL_COUNT = 12
_DEMO_SEEDS = PAPER_SEEDS[:3]


@dataclass(frozen=True)
class ResolvedConfig:
    """A `SearchConfig` before its encoders are fetched, and the inputs that it was resolved from."""

    config: SearchConfig
    model: ModelRef
    conditional_space: ConditionalSpace
    space: Space
    overrides: dict[str, Value]  # from --set
    source: DataSource
    cache_root: Path
    architectures: dict[str, Architecture]
    ineffective_settings: dict[str, str]  # the reason for each fixed setting that has no effect
    moved_encoders: dict[str, str]  # the current path of each moved encoder directory, by its path in `config`
    read_options: ReadOptions


def resolve_config(
    options: SearchOptions, previous_run: RunState | None = None, recorded: SearchConfig | None = None
) -> ResolvedConfig:
    """`previous_run` is the run named by `--resume`. It supplies every value that `options` omits.

    `recorded` is the config of a run that a repeated command resumes. It supplies only the defaults of its release.
    """
    recorded = previous_run.config if previous_run else recorded
    errors = options.find_errors()
    if options.space is None and previous_run is None:
        errors.raise_if_any()
    space, source, overrides = previous_run.header.space if previous_run else None, None, {}
    moved_encoders: dict[str, str] = {}
    if options.space is not None:
        space = None
        with errors.collect():
            space = read_space(options.space, errors)
    if space is not None:
        model_ref = find_model(space.model)
        model = model_ref.load()
        overrides = read_overrides(options.settings or {}, model.Settings, errors)
        if previous_run and previous_run.config.model == space.model:
            overrides, moved_encoders = _merge_overrides(previous_run, overrides)
    data_path = options.data or (previous_run.session.data if previous_run else space.data if space else None)
    cache_root = get_cache_root(options.cache_dir or (previous_run.cache_dir if previous_run else None))
    read_options = previous_run.session.read_options if previous_run else ReadOptions()
    if space and options.space:
        read_options = read_options.override(space.read_options)
    read_options = read_options.override(options.read_options)
    with errors.collect():
        source = open_source(Path(data_path) if data_path else None, cache_root, options=read_options)
        require_splits(source, ("train", "valid"))
    if space is None or source is None or "train" not in source.dataset.splits:
        errors.raise_if_any()
    assert space is not None and source is not None
    if previous_run:
        source = select_modalities(source, previous_run.config.data.widths, cache_root)

    requested_preset = options.preset or space.preset
    if source.path is None and requested_preset:
        errors.append(f"the preset {requested_preset} does not apply to the demo data; pass --data too")
    preset, label_scale, encoder_corpus = _choose_preset(source, requested_preset)
    if previous_run and options.preset in (None, previous_run.config.preset):
        preset, label_scale = previous_run.config.preset, previous_run.config.label_scale
    paper = model.Settings.from_values(model.get_preset_values(preset, encoder_corpus)).flatten()
    if recorded and (recorded.model, recorded.preset) == (space.model, preset):
        paper |= recorded.paper  # preset changes in a later release do not affect the run
    baseline = paper | space.fixed | overrides
    search_space = {name: dimension for name, dimension in space.space.items() if name not in overrides}
    architectures, cased_encoders = {}, []
    for name in dict.fromkeys([baseline["text.encoder"], *search_space.get("text.encoder", [])]):
        with errors.collect():
            architectures[str(name)] = describe_encoder(moved_encoders.get(str(name), str(name)), cache_root)
            if not previous_run and name != TINY_ENCODER:
                tokenizer = fetch_tokenizer(str(name), cache_root)
                check_vocabulary(source, str(name), tokenizer, str(baseline["text.lowercase"]))
                if is_cased(source, tokenizer):
                    cased_encoders.append(str(name))
    if space.metric not in get_metric_names(label_scale):
        errors.append(
            f"{options.space}: the metric {space.metric} is not defined for this data; use one of "
            f"{', '.join(get_metric_names(label_scale))}, or select the label scale with --preset"
        )
    if not previous_run:
        with errors.collect():
            check_label_scale(source, label_scale)
    errors.raise_if_any()

    modalities = sorted([*source.dataset.widths, *(["frames"] if source.dataset.media else [])])
    facts = Facts(
        frozenset(modalities),
        {name: architecture.depth for name, architecture in architectures.items()},
        frozenset(name for name, architecture in architectures.items() if not architecture.is_padding_free),
    )
    encoder_lrs = {}
    inactive_names = ConditionalSpace(model.Settings, baseline, {}, facts).find_inactive({})
    if "train.encoder_lr" not in {*space.fixed, *overrides, *search_space, *inactive_names}:
        encoder_lrs = recorded.encoder_lrs if recorded else get_default_encoder_lrs(paper, architectures)
        baseline["train.encoder_lr"] = encoder_lrs.get(str(baseline["text.encoder"]), baseline["train.encoder_lr"])
    conditional_space, location = (
        ConditionalSpace(model.Settings, baseline, search_space, facts),
        options.space or space.name,
    )
    errors += [f"{location}: {conflict}" for conflict in conditional_space.find_conflicts({})]
    errors.raise_if_any()
    probes = conditional_space.sample_valid_configs(location, errors)
    streams = sorted(
        {stream for probe in [conditional_space.build_settings({}), *probes] for stream in probe.inputs(facts).values()}
    )
    if any(stream.startswith(FRAME_STREAM) for stream in streams):
        with errors.collect():
            find_media(source.dataset)
    errors.raise_if_any()
    inactive_by_probe = [probe.switched_off(facts) for probe in probes]
    always_inactive = {
        name: reason
        for name, reason in inactive_by_probe[0].items()
        if all(name in inactive for inactive in inactive_by_probe)
    }
    config = SearchConfig(
        model=space.model,
        title=model.title,
        heat_map=model.heat_map,
        published_on=list(model.published_on),
        metric=space.metric,
        preset=preset,
        label_scale=label_scale,
        components=dict(model.components),
        seed=options.seed if options.seed is not None else previous_run.config.seed if previous_run else 0,
        prune=space.prune,
        data=_compute_data_facts(source, modalities),
        paper=paper,
        baseline=baseline,
        space={name: dimension for name, dimension in search_space.items() if name not in always_inactive},
        dropped={name: always_inactive[name] for name in search_space if name in always_inactive},
        depths=dict(facts.depths),
        streams=streams,
        transformers_encoders=sorted(facts.transformers_encoders),
        cased_encoders=cased_encoders,
        encoder_lrs=encoder_lrs,
    )
    baseline_inactive = conditional_space.build_settings({}).switched_off(facts)
    ineffective_settings = {
        name: always_inactive[name]
        for name in config.departures
        if name in always_inactive and name in baseline_inactive
    }
    return ResolvedConfig(
        config,
        model_ref,
        replace(conditional_space, space=config.space),
        space,
        overrides,
        source,
        cache_root,
        architectures,
        ineffective_settings,
        moved_encoders,
        read_options,
    )


def _choose_preset(source: DataSource, requested_preset: str | None) -> tuple[str | None, str | None, str | None]:
    """The corpus names that select the hyperparameters, the label scale and the text encoder, in that order.

    `requested_preset` determines the last two only for unrecognised data.
    """
    if source.path is None:
        return DEMO, DEMO, DEMO
    corpus = source.corpus
    if (
        corpus is None
        and source.path.stem.lower().startswith("sims")
        and is_chinese(source.dataset.splits["train"].texts)
    ):
        corpus = "sims"  # CH-SIMS v2 has other clips, on the same scale
    if requested_preset == NO_PRESET:
        return None, None, corpus
    return requested_preset or corpus, corpus or requested_preset, corpus or requested_preset


def _merge_overrides(previous_run: RunState, overrides: dict[str, Value]) -> tuple[dict[str, Value], dict[str, str]]:
    """A directory that overrides a local encoder is treated as its new path. Its fingerprint is checked later."""
    moved_encoders, merged_overrides = dict(previous_run.session.moved), dict(previous_run.header.sets)
    for name, value in overrides.items():
        recorded_value = str(previous_run.config.baseline.get(name, ""))
        if name in ENCODER_SETTINGS and Path(recorded_value).is_absolute() and Path(str(value)).is_absolute():
            moved_encoders[recorded_value], value = str(value), recorded_value
        merged_overrides[name] = value
    return merged_overrides, moved_encoders


def resolve_budget(
    options: SearchOptions, resolved: ResolvedConfig, previous_run: RunState | None, imported_count: int = 0
) -> Budget:
    """The budget of this session. A value set by an option persists until that option is passed again.

    The space file's `trials` is added to `imported_count`, the number of trials imported from another run.
    """
    config, previous_budget = resolved.config, previous_run.session.goal if previous_run else None
    if options.trials and options.trials <= imported_count:
        raise InputError(
            f"--trials is {options.trials}, the run's total, and {imported_count} trials come from "
            f"{options.start_from}; for {options.trials} new ones, pass --trials {imported_count + options.trials}"
        )
    imported_count = previous_run.imported_trial_count if previous_run else imported_count
    is_trial_count_explicit = options.trials is not None or (
        previous_budget is not None and previous_budget.trials_chosen
    )
    trial_count = imported_count + (
        min(resolved.space.trials, _DEMO_TRIAL_COUNT) if config.data.generated else resolved.space.trials
    )
    if previous_budget and (previous_budget.trials_chosen or options.space is None):
        trial_count = previous_budget.trials
    default_seeds = _DEMO_SEEDS if config.data.generated else PAPER_SEEDS
    default_finalist_count = previous_budget.finalists if previous_budget else DEFAULT_FINALIST_COUNT
    budget = Budget(
        trials=(options.trials or trial_count) if config.space else 1,
        trials_chosen=is_trial_count_explicit,
        finalists=options.confirm if options.confirm is not None else default_finalist_count,
        seeds=sorted(options.seeds or (previous_budget.seeds if previous_budget else default_seeds)),
    )
    if budget.finalists:
        search_seeds = [[config.baseline["train.seed"]], config.space.get("train.seed", [])] if config.space else []
        if overlapping_seeds := [
            seed for seed in budget.seeds if any(contains_value(dimension, seed) for dimension in search_seeds)
        ]:
            raise InputError(
                f"train.seed {overlapping_seeds[0]} is also a confirmation seed, which would bias the winner's score; "
                "search with another train.seed, or choose other --seeds"
            )
    return budget


def _compute_data_facts(source: DataSource, modalities: list[str]) -> DataFacts:
    splits = source.dataset.splits
    return DataFacts(
        name=source.name,
        fingerprint=source.fingerprint,
        generated=source.path is None,
        corpus=source.corpus,
        standard_split=source.standard_split,
        sizes={name: len(split) for name, split in splits.items()},
        widths=source.dataset.widths,
        modalities=modalities,
        mean_mae=float(np.abs(splits["valid"].labels - splits["train"].labels.mean()).mean()),
        is_uppercase=is_uppercase(splits["train"].texts),
        training_copies={} if source.standard_split or source.path is None else count_training_copies(source.dataset),
    )
