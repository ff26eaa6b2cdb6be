from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from msa_search.data.errors import ErrorList
from msa_search.models.registry import MODELS
from msa_search.search.config.bundled_spaces import list_bundled_spaces
from msa_search.search.config.space import Range, contains_value
from msa_search.search.config.space_loader import read_space
from support import write_pickle, write_table

VALID_SPACE = """model: misa_gmc
trials: 20
fixed:
  train.lr: 0.0001
space:
  gate.temperature: {low: 0.5, high: 3.0, log: true}
  moco.queue_size: [1000, 4096]
"""


def read_valid_space(path):
    errors = ErrorList()
    space = read_space(str(path), errors)
    errors.raise_if_any()
    return space


@pytest.mark.parametrize(
    "variant",
    [
        "\ufeff" + VALID_SPACE.replace("\n", "\r\n"),
        "# A title\n---\n" + VALID_SPACE.replace("\n", "\n\n"),
        VALID_SPACE.replace("0.0001", "1e-4").replace("1000", "1e3").replace("3.0", "3"),
        VALID_SPACE.replace("model: misa_gmc", "Model: MISA-GMC").replace("log: true", "Log: True"),
        VALID_SPACE.replace("train.lr:", "train:\n    lr:"),
        VALID_SPACE.replace("[1000, 4096]", "[1000,4096]"),
    ],
)
def test_equivalent_yaml_formats_parse_identically(tmp_path, variant):
    (tmp_path / "a.yaml").write_text(VALID_SPACE)
    expected = read_valid_space(tmp_path / "a.yaml")
    (tmp_path / "a.yaml").write_bytes(variant.encode())
    assert read_valid_space(tmp_path / "a.yaml").model_dump_json() == expected.model_dump_json()


ALIAS_BOMB = "a0: &a0 [1, 1]\n" + "".join(f"a{n}: &a{n} [{f'*a{n - 1}, ' * 9}]\n" for n in range(1, 9))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            VALID_SPACE.replace("temperature", "temprature"),
            "a.yaml:6: gate.temprature is not a setting; did you mean gate.temperature?",
        ),
        (VALID_SPACE.replace("train.lr", "batch_size"), "did you mean train.batch_size?"),
        (VALID_SPACE.replace("low: 0.5", "low: 4"), "a.yaml:6: gate.temperature ranges from 4.0 to 3.0"),
        (VALID_SPACE.replace("low: 0.5", "low: 0"), "a.yaml:6: gate.temperature is 0; it must be greater than 0"),
        (VALID_SPACE.replace("0.5", "0,5"), "a.yaml:6: gate.temperature seems to have decimal commas"),
        (VALID_SPACE + "  sim.weight: [1,5, 2,7]", "a.yaml:8: sim.weight seems to have decimal commas"),
        (VALID_SPACE.replace("0.0001", "0,0001"), "a.yaml:4: train.lr is '0,0001'; write it with a decimal point"),
        (VALID_SPACE.replace("0.0001", ".nan"), "finite"),
        (VALID_SPACE.replace("0.0001", "[1, 2]"), "belongs under `space:`"),
        (VALID_SPACE.replace("4096", "10.5"), "moco.queue_size is 10.5; it must be a valid integer"),
        (VALID_SPACE.replace("log: true", "step: 0.7"), "has the step 0.7"),
        (VALID_SPACE.replace("log: true", "logscale: true"), "a range needs low and high"),
        (VALID_SPACE + "  moco.queue_size: [2]", "a.yaml:8: duplicate key"),
        (VALID_SPACE.replace("  train", "\ttrain"), "a.yaml:4: a tab"),
        (VALID_SPACE.replace("20", "1000000"), "from 1 to 100,000"),
        (VALID_SPACE.replace("misa_gmc", "misagmc"), "did you mean misa_gmc?"),
        (VALID_SPACE + "metric: acc3", "the metric acc3 is not defined for this data"),
        (
            VALID_SPACE + "  moco.weight_min: {low: 0.5, high: 0.9}",
            "no draw from the space can be trained: moco.weight_min",
        ),
        (VALID_SPACE + "  text.frozen_layers: [0, 7]", "no trial can have text.frozen_layers = 7"),
        (VALID_SPACE.replace("train.lr: 0.0001", "gate.strength_min: 0.9"), "gate.strength_min (0.9) is above"),
        (VALID_SPACE.replace("train.lr: 0.0001", "train.seed: 11"), "train.seed 11 is also a confirmation seed"),
        ("", "no model is named"),
        (VALID_SPACE + "#" * 70_000, "over the limit of 65,536"),
        ("model: " + "[" * 5000, "nested more than 10 deep"),
        (VALID_SPACE + ALIAS_BOMB, "more than 10,000 values"),
        ("model: !!python/object/apply:os.getcwd []", "model is"),
    ],
    ids=lambda value: value[-40:],
)
def test_invalid_space_reports_location_and_creates_no_run(msa, text, message):
    Path("a.yaml").write_text(text)
    assert message in msa("--space", "a.yaml", expect=2).err
    assert not Path("runs").exists()


def test_all_errors_are_reported_together(msa):
    Path("a.yaml").write_text(VALID_SPACE.replace("train.lr", "train.lrr").replace("low: 0.5", "low: 4"))
    Path("truncated.pkl").write_bytes(write_pickle("valid.pkl").read_bytes()[:999])
    errors = msa("--space", "a.yaml", "--data", "truncated.pkl", "--set", "gate.bias", "--trials", "0", expect=2).err
    locations = [line.split()[0] for line in errors.splitlines()]
    assert locations == ["--trials", "a.yaml:4:", "a.yaml:6:", "--set", f"{Path('truncated.pkl').absolute()}:"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--space", "misa_gmc", "--data", "nonexistent"], "no such file or directory"),
        (["--space", "spaces/misa_gmx.yaml"], "did you mean misa_gmc?"),
        (["--space", "misa", "--time-limit", "2"], "give each number a unit"),
        (["--space", "misa", "--seeds", "1,1"], "list each seed once"),
        (["--space", "misa", "--gpus-per-trial", "0.5"], "has no GPU"),
        (["--space", "misa", "--address", "ray://head"], "HOST:PORT"),
        (["--space", "misa", "--set", "text.encoder=no/such-model"], "no/such-model cannot be loaded"),
        (["--space", "misa", "--data", "t.csv", "--preset", "sims", "--set", "text.encoder=tiny"], "scale of ±1"),
        (["--space", "vg_tpt", "--data", "t.csv", "--set", "text.encoder=tiny"], "put MMSA's Raw/ directory next to"),
        (["--resume", "nonexistent"], "not a run directory"),
        (["--trials", "3"], "no space is named"),
    ],
)
def test_invalid_options_are_rejected(msa, arguments, message):
    write_table("t.csv")
    assert message in msa(*arguments, expect=2).err


@pytest.mark.parametrize("name", list_bundled_spaces())
def test_bundled_ranges_contain_preset_values(name):
    space = read_valid_space(name)
    model = MODELS[space.model]
    for preset in map(model.get_preset_values, [space.preset] if space.preset else ["mosi", "mosei", "sims", "demo"]):
        values = model.Settings.from_values(preset).flatten()
        assert [name for name, dimension in space.space.items() if not contains_value(dimension, values[name])] == []


def test_printed_bundled_space_passes_check(msa):
    assert [line.split()[0] for line in msa("spaces").out.splitlines()] == list(list_bundled_spaces())
    Path("copy.yaml").write_text(msa("spaces", "misa_gmc").out)
    output = msa("check", "--space", "copy.yaml", "--data", write_table("t.csv"), "--set", "text.encoder=tiny").out
    assert "41 train, 16 valid, 16 test" in output
    assert "trains on text only" in output
    assert "Not searched, as text is the only modality: gmc.weight_min, gmc.weight_max, sim.weight." in output
    assert "not recognised" in output


@given(
    st.sampled_from(
        [
            Range(low=1, high=9, step=2),
            Range(low=1, high=64, log=True),
            Range(low=0.1, high=0.7, step=0.1),
            Range(low=1e-5, high=1e-2, log=True),
            Range(low=0.99999, high=1.0),
        ]
    ),
    st.floats(0, 1),
)
def test_range_contains_sampled_values(dimension, fraction):
    value = dimension.get_value(fraction)
    assert contains_value(dimension, value)
    assert type(value) is type(dimension.low)
