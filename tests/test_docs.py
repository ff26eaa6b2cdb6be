import importlib
import re
import shlex
import shutil
import sys
from pathlib import Path

import pytest
import settings_page

from msa_search.models.base import Model
from msa_search.search import api, resolver
from msa_search.search.output.run_tables import TABLE_BUILDERS
from support import ROOT, SMALL_SETTINGS, read_code_blocks, write_pickle, write_table

PAGES = ["../README.md", *sorted(path.name for path in ROOT.glob("docs/*.md"))]
SUBSTITUTIONS = {
    "~/datasets/": "",
    "MOSI": "mosi",
    "new_clips.csv": "new_clips.pkl",
    "/shared/": "",
    "~/": "",
    "srun ": "",
    "FacebookAI/roberta-base": "tiny",
    "sentence-transformers/all-MiniLM-L6-v2": "tiny",
    "misa_gmc_mosi_roberta": "misa_gmc_mosi_roberta --set text.encoder=tiny",
}


def substitute_test_inputs(text):
    for documented, replacement in SUBSTITUTIONS.items():
        text = text.replace(documented, replacement)
    return text


def test_settings_page_is_up_to_date():
    assert settings_page.PAGE_PATH.read_text() == settings_page.render_page(), "run python tests/settings_page.py"


def test_documented_commands_succeed(msa, monkeypatch):
    """Uses generated data instead of MOSI, and a tiny model and budget. test_cluster.py covers --address."""
    get_preset, create_budget = Model.get_preset_values.__func__, resolver.Budget
    overrides = {**SMALL_SETTINGS["misa_gmc"], "moco.queue_size": 256, "text.encoder": "tiny", "train.max_epochs": 1}

    def get_small_preset(model, *names):
        known_overrides = {key: value for key, value in overrides.items() if key in model.Settings.get_fields()}
        return {**get_preset(model, *names), **known_overrides}

    def create_small_budget(trials, finalists, seeds, **fields):
        return create_budget(trials=min(trials, 2), finalists=min(finalists, 1), seeds=seeds[:1], **fields)

    monkeypatch.setattr(Model, "get_preset_values", classmethod(get_small_preset))
    monkeypatch.setattr(resolver, "Budget", create_small_budget)
    monkeypatch.setattr(sys, "path", list(sys.path))
    write_pickle("mosi/Processed/unaligned_50.pkl")
    write_table("mosi/label.csv")
    write_pickle("new_clips.pkl")
    reviews = [f"film {number},{('negative', 'positive')[number % 2]}" for number in range(20)]
    Path("reviews.csv").write_text("\n".join(["Sentence,Mood", *reviews]))
    for path, page, language in [
        ("gated_mean.py", "custom-models.md", "python"),
        ("gated_mean.yaml", "custom-models.md", "yaml"),
        ("narrow.yaml", "results.md", "yaml"),
        ("first.yaml", "tutorial.md", "yaml"),
        ("sentences.csv", "tutorial.md", "csv"),
    ]:
        Path(path).write_text(substitute_test_inputs(read_code_blocks(page, language)[0]))
    Path("mine.yaml").write_text(msa("spaces", "misa_gmc").out.replace("high: 3.0", "high: 6.0"))
    msa("--space", "vg_tpt", "--data", "mosi")
    command_count = 0
    for page in PAGES:
        for line in "".join(read_code_blocks(page) + read_code_blocks(page, "bash")).splitlines():
            command = substitute_test_inputs(line).partition(" > ")[0]
            if command.startswith("msa-search ") and "--address" not in command:
                msa(*shlex.split(command, comments=True)[1:])
                command_count += 1
    assert command_count >= 25
    (table_path,) = re.findall(r"\\input\{(.*)\}", read_code_blocks("tutorial.md", "latex")[0])
    assert r"\begin{table}" in Path(table_path).read_text()


def test_example_space_is_valid(msa):
    Path("example.yaml").write_text(read_code_blocks("spaces.md", "yaml")[0])
    assert "No errors found." in msa("check", "--space", "example.yaml").out


@pytest.mark.parametrize("page", PAGES)
def test_links_and_scripts_exist(page):
    path = ROOT / "docs" / page
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", path.read_text()):
        target_path = path.parent / target if target else path
        assert target_path.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target_path.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
    for directory, script in re.findall(r"python (benchmarks|tests)/(\w+)\.py", path.read_text()):
        assert importlib.import_module(script).__file__ == str(ROOT / directory / f"{script}.py")


def test_source_files_in_the_architecture_page_exist():
    paths = re.findall(r"`([\w/]+\.py)`", (ROOT / "docs/architecture.md").read_text())
    assert paths
    assert [path for path in paths if not ((ROOT / path).exists() or (ROOT / "search" / path).exists())] == []


@pytest.mark.parametrize("table", TABLE_BUILDERS)
def test_documented_columns_equal_the_table_columns(tmp_path, table):
    """Setting columns have dotted names, and the page describes them in words."""
    rows = re.findall(r"^\| `(\w+)\.parquet` \|.*\|(.*)\|$", (ROOT / "docs/run-directory.md").read_text(), re.MULTILINE)
    documented = {name: re.findall(r"`([\w*]+)`", cell) for name, cell in rows}
    documented["ablations"] += documented["seeds"]
    run = api.open_run(shutil.copytree(ROOT / "tests/fixtures/format-2/run", tmp_path / "run"))
    actual = [re.sub(r"^(valid|test|loss)_.*", r"\1_*", name) for name in run.table(table) if "." not in name]
    assert documented[table] == list(dict.fromkeys(actual))


def test_documented_options_equal_the_command_line_options(msa):
    manual = "".join((ROOT / "docs" / page).read_text() for page in PAGES)
    commands = ([], ["check"], ["prepare"], ["report"], ["predict"], ["ablate"])
    options = set(re.findall(r"--[a-z-]+", "".join(msa(*command, "--help").out for command in commands)))
    assert options - set(re.findall(r"--[a-z-]+", manual)) == set()
    assert set(re.findall(r"--[a-z-]+", " ".join(re.findall(r"msa-search [^`\n]*", manual)))) - options == set()


def test_ci_runs_the_readme_test_command():
    (command,) = [line for line in (ROOT / "README.md").read_text().splitlines() if line.endswith(" pytest")]
    assert command in (ROOT / ".ci/run").read_text()
