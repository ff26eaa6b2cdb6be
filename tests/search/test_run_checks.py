"""Each refusal of a resume, with one field changed at a time."""

from dataclasses import replace
from pathlib import Path

import pytest
from run_builder import RunBuilder, make_config

from msa_search.data.errors import InputError
from msa_search.models.registry import find_model
from msa_search.search.config.options import SearchOptions
from msa_search.search.config.space import Range
from msa_search.search.prepare import compute_model_signature
from msa_search.search.resolver import resolve_config
from msa_search.search.run_checks import check_config_unchanged, check_model_unchanged, check_run_directory
from support import write_pickle, write_space

RECORDED = make_config()


def change_data(**changes):
    return {"data": RECORDED.data.model_copy(update=changes)}


def change_range(**changes):
    return {"space": {"train.lr": RECORDED.space["train.lr"].model_copy(update=changes)}}


# The changed field, a keyword of its description, and whether --from can still import the trials.
REFUSED_CHANGES = {
    "model": ({"model": "vg_tpt"}, "vg_tpt", False),
    "preset": ({"preset": "mosei"}, "preset", False),
    "no preset": ({"preset": None}, "preset", False),
    "label scale": ({"label_scale": "sims"}, "sims", False),
    "data content": (change_data(fingerprint="other-digest"), "data", False),
    "encoder content": ({"fingerprints": {"tiny": "other-digest"}}, "tiny", False),
    "added fingerprint": ({"fingerprints": RECORDED.fingerprints | {"bert": "digest"}}, "bert", True),
    "removed fingerprint": ({"fingerprints": {}}, "tiny", True),
    "metric": ({"metric": "corr"}, "metric", True),
    "seed": ({"seed": 1}, "seed", True),
    "prune": ({"prune": False}, "prune", True),
    "streams": ({"streams": ["vision_mean"]}, "vision_mean", True),
    "fixed setting": ({"baseline": RECORDED.baseline | {"train.max_epochs": 6}}, "train.max_epochs", True),
    "small change of a setting": ({"baseline": RECORDED.baseline | {"train.lr": 1.0000001e-3}}, "train.lr", True),
    "setting and its preset value": (
        dict.fromkeys(("baseline", "paper"), RECORDED.baseline | {"train.max_epochs": 6}),
        "train.max_epochs",
        True,
    ),
    "new setting with a non-default value": (
        {"baseline": RECORDED.baseline | {"train.new": 2}, "paper": RECORDED.paper | {"train.new": 1}},
        "train.new",
        True,
    ),
    "range low": (change_range(low=1e-5), "train.lr", True),
    "range high": (change_range(high=1e-1), "train.lr", True),
    "range log": (change_range(log=False), "train.lr", True),
    "range step": (change_range(step=1e-4), "train.lr", True),
    "choices": ({"space": {"train.lr": [1e-4, 1e-2]}}, "train.lr", True),
    "added dimension": ({"space": RECORDED.space | {"train.seed": Range(low=2, high=9)}}, "train.seed", True),
    "removed dimension": ({"space": {}}, "train.lr", True),
}
ACCEPTED_CHANGES = {
    "nothing": {},
    "title": {"title": "Renamed"},
    "data name": change_data(name="renamed"),
    "preset value that is overridden": {"paper": RECORDED.paper | {"train.lr": 0.5}},
    "new setting with its default": dict.fromkeys(("baseline", "paper"), RECORDED.baseline | {"train.new": 1}),
}


@pytest.mark.parametrize(("changes", "keyword", "is_importable"), REFUSED_CHANGES.values(), ids=REFUSED_CHANGES)
def test_change_that_affects_scores_is_refused(changes, keyword, is_importable):
    current = make_config(**changes)
    [description] = RECORDED.describe_changes(current)
    assert keyword in description
    assert RECORDED.describe_incompatibilities(current) == ([] if is_importable else [description])
    with pytest.raises(InputError) as error:
        check_config_unchanged(Path("run"), RECORDED, current)
    assert description in str(error.value)
    assert ("--from" in str(error.value)) is is_importable


@pytest.mark.parametrize("changes", ACCEPTED_CHANGES.values(), ids=ACCEPTED_CHANGES)
def test_change_that_does_not_affect_scores_is_accepted(changes):
    current = make_config(**changes)
    check_config_unchanged(Path("run"), RECORDED, current)
    assert RECORDED.describe_incompatibilities(current) == []


@pytest.mark.parametrize(("model", "expected_count"), [("misa", 2), ("vg_tpt", 1)])
def test_refusal_lists_every_change_unless_the_model_changed(model, expected_count):
    current = make_config(model=model, metric="corr", prune=False)
    with pytest.raises(InputError) as error:
        check_config_unchanged(Path("run"), RECORDED, current)
    assert sum(change in str(error.value) for change in RECORDED.describe_changes(current)) == expected_count


@pytest.fixture(scope="module")
def resolved(tmp_path_factory):
    space_path = write_space(tmp_path_factory.mktemp("inputs") / "space.yaml", "misa")
    return resolve_config(SearchOptions(space=str(space_path)))


@pytest.fixture(scope="module")
def signature(resolved):
    return compute_model_signature(resolved, resolved.config)


def build_run(config, signatures):
    """The first session has no signature, as in format 1."""
    builder = RunBuilder(config)
    for signature in signatures:
        builder.add_session(model_signature=signature)
    return builder.run


def scale_largest_value(signature, factor):
    return [value * factor if value == max(signature) else value for value in signature]


@pytest.mark.parametrize("factors", [[], [1], [1.0005], [1, 2]], ids=str)
def test_model_within_the_tolerance_of_the_first_signature_is_accepted(resolved, signature, factors):
    signatures = [scale_largest_value(signature, factor) for factor in factors]
    check_model_unchanged(build_run(resolved.config, signatures), resolved)


@pytest.mark.parametrize("factors", [[1.002], [2, 1]], ids=str)
def test_model_outside_the_tolerance_of_the_first_signature_is_refused(resolved, signature, factors):
    signatures = [scale_largest_value(signature, factor) for factor in factors]
    with pytest.raises(InputError, match="losses"):
        check_model_unchanged(build_run(resolved.config, signatures), resolved)


def test_signature_of_another_length_is_refused(resolved, signature):
    with pytest.raises(InputError, match="losses"):
        check_model_unchanged(build_run(resolved.config, [signature[:-1]]), resolved)


def test_signature_of_another_model_is_not_compared(resolved):
    check_model_unchanged(build_run(make_config(model="vg_tpt"), [[1.0]]), resolved)


@pytest.mark.parametrize(
    "name", ["best.yaml", "tables/a.yaml", "checkpoints/a.yaml", "weights/a.yaml", "source/a.yaml"]
)
def test_space_file_at_an_output_path_is_refused(tmp_path, resolved, name):
    space_path = tmp_path / name
    space_path.parent.mkdir(exist_ok=True)
    space_path.touch()
    options = SearchOptions(space=str(space_path))
    check_run_directory(tmp_path / "other", options, resolved)
    with pytest.raises(InputError, match="input"):
        check_run_directory(tmp_path, options, resolved)


def test_data_file_at_an_output_path_is_refused(tmp_path):
    options = SearchOptions(space=str(write_space(tmp_path / "space.yaml", "misa")))
    check_run_directory(tmp_path, options, resolve_config(options))  # its inputs are at no output path
    options = replace(options, data=write_pickle(tmp_path / "tables" / "small.pkl"))
    with pytest.raises(InputError, match="small.pkl"):
        check_run_directory(tmp_path, options, resolve_config(options))


def test_directory_with_the_model_source_is_refused(tmp_path, monkeypatch, resolved):
    (tmp_path / "run_checks_package").mkdir()
    for name in ("__init__.py", "model.py"):
        (tmp_path / "run_checks_package" / name).touch()
    monkeypatch.chdir(tmp_path)
    resolved = replace(resolved, model=find_model("run_checks_package.model:Model"))
    check_run_directory(Path("run"), SearchOptions(), resolved)
    with pytest.raises(InputError, match="source"):
        check_run_directory(Path("run_checks_package"), SearchOptions(), resolved)
