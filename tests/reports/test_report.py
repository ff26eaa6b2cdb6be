import csv
import functools
import random
import re
import shutil
import subprocess
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from msa_search.data import catalog, source
from msa_search.models.base import Output
from msa_search.models.misa import misa_gmc
from msa_search.models.training.trainer import DivergenceError
from support import make_convex_curve, patch_training, read_report, write_encoder, write_pickle, write_space

UNESCAPED_NAME = "=<script>alert(1)<b>_50%&#{x}^~$|\\"
SEARCH_ARGUMENTS = ("--space", "space.yaml", "--out", "run")


@pytest.fixture
def run_directory(msa, monkeypatch):
    """A confirmed run on a standard split. Its directory, corpus title and encoder choice contain `UNESCAPED_NAME`."""
    write_encoder(UNESCAPED_NAME)
    monkeypatch.setattr(source, "recognize_corpus", lambda dataset: ("mosi", True))
    monkeypatch.setitem(catalog.CORPORA, "mosi", replace(catalog.CORPORA["mosi"], title=UNESCAPED_NAME))
    space = {"text.encoder": [UNESCAPED_NAME, "tiny"], "train.lr": {"low": 1e-4, "high": 1e-2, "log": True}}
    write_space(space=space, fixed={"text.encoder": UNESCAPED_NAME, "train.lr": 1e-4}, trials=3)
    msa("--space", "space.yaml", "--out", f"run {UNESCAPED_NAME}", "--confirm", 1, "--seeds", "1,11")
    return Path(f"run {UNESCAPED_NAME}").absolute()


def test_names_are_escaped_in_html_csv_and_markdown(run_directory):
    assert "<script>alert" not in (run_directory / "report.html").read_text()
    assert "=&lt;script&gt;alert(1)" in read_report(run_directory)
    cells = [
        cell
        for path in run_directory.glob("tables/*.csv")
        for row in csv.reader(path.read_text().splitlines())
        for cell in row
    ]
    assert f"'{UNESCAPED_NAME}" in cells and not [cell for cell in cells if cell.startswith("=")]
    rows = [line for line in (run_directory / "tables/results.md").read_text().splitlines() if line.startswith("|")]
    assert {len(re.findall(r"\|", re.sub(r"\\.", "", row))) for row in rows} == {10}


def test_latex_tables_compile(run_directory, tmp_path):
    if not shutil.which("pdflatex"):
        pytest.skip("requires pdflatex")
    body = "\\clearpage\n".join(path.read_text() for path in sorted(run_directory.glob("tables/*.tex")))
    assert body.count(r"\toprule") == 6 and r"\textbf{" in body
    for packages in ("booktabs", "booktabs,graphicx"):
        Path("a.tex").write_text(
            rf"\documentclass{{article}}\usepackage{{{packages}}}\begin{{document}}{body}\end{{document}}"
        )
        result = subprocess.run(
            ["pdflatex", "-halt-on-error", "a.tex"], capture_output=True, text=True, stdin=subprocess.DEVNULL
        )
        assert result.returncode == 0, result.stdout
    assert "Overfull" not in result.stdout


@pytest.mark.parametrize("viewport_width", [1280, 380])
def test_html_loads_in_browser_without_errors_or_external_requests(run_directory, viewport_width):
    playwright = pytest.importorskip("playwright.sync_api")
    if not (chromium := shutil.which("chromium")):
        pytest.skip("requires chromium")
    events = []
    with playwright.sync_playwright() as driver:
        page = driver.chromium.launch(executable_path=chromium).new_page(
            viewport={"width": viewport_width, "height": 800}
        )
        for event in ("pageerror", "dialog", "request", "console"):
            page.on(event, functools.partial(lambda event, payload: events.append((event, str(payload))), event))
        page.goto((run_directory / "report.html").as_uri())
        page.wait_for_function("() => [...document.querySelectorAll('.plot')].every(plot => plot.querySelector('svg'))")
        assert page.locator(".plot").count() == 7
        assert page.evaluate("document.documentElement.scrollWidth") <= viewport_width
        assert UNESCAPED_NAME in page.locator("h1").inner_text()
        assert UNESCAPED_NAME in "".join(page.locator(".xtick").all_text_contents())
    assert [event for event, _ in events] == ["request"], events  # the request for report.html


def test_comparison_shows_published_rows_only_for_standard_split(msa, run_directory, monkeypatch):
    monkeypatch.setattr(source, "recognize_corpus", lambda dataset: ("mosi", False))
    write_space(model="vg_tpt", space={}, data=str(write_pickle("resplit.pkl")))
    msa(*SEARCH_ARGUMENTS, "--seeds", 1)
    msa("report", run_directory, "run")
    standard_csv, resplit_csv = (Path(f"comparison/tables/results-{number}.csv").read_text() for number in (1, 2))
    assert "MISA-GMC (published),T+A+V,BERT,5,44.42 ± 1.02" in standard_csv and "not comparable" in standard_csv
    assert "published" not in resplit_csv and "T+V,tiny,1," in resplit_csv
    assert "VG-TPT" in Path("comparison/tables/cost.csv").read_text()
    assert "A comparison of 2 runs" in read_report("comparison")
    assert "paper&#39;s settings" not in read_report()
    assert "differs from the paper’s settings in: text.encoder = tiny" in read_report()


def test_report_with_single_trial(msa):
    write_space(space={})
    msa(*SEARCH_ARGUMENTS, "--seeds", 1)
    assert "The one configuration scores test MAE" in read_report() and "Importance" not in read_report()


def test_report_with_only_failed_trials(msa, monkeypatch):
    patch_training(monkeypatch, lambda values: 1 / 0)
    write_space(trials=2)
    assert "no trial has a score" in msa(*SEARCH_ARGUMENTS, expect=1).err
    assert "No trial has a score" in read_report() and "2 trials failed with ZeroDivisionError" in read_report()


@pytest.mark.parametrize(("metric", "exit_code"), [("mae", 0), ("corr", 1)])
def test_report_with_constant_predictions(msa, monkeypatch, metric, exit_code):
    monkeypatch.setattr(
        misa_gmc.MisaGmc, "forward", lambda self, batch: Output(torch.ones(len(batch)) + 0 * self.shared.bias[0])
    )
    write_space(trials=2, metric=metric)
    msa(*SEARCH_ARGUMENTS, "--seeds", "1,11", expect=exit_code)
    assert ("nothing was learned" if metric == "mae" else "No trial has a score") in read_report()
    assert not re.search(r"\bnan\b|&lt;NA", read_report(), flags=re.I)


def test_recommendations_and_importance_require_sufficient_evidence(msa, monkeypatch):
    def make_diverging_curve(values):
        if values["gate.bias"] > 0.7:
            raise DivergenceError("the task loss was nan")
        return make_convex_curve(values)

    patch_training(monkeypatch, make_diverging_curve)
    space = {"train.lr": {"low": 1e-6, "high": 1e-3, "log": True}, "gate.bias": {"low": -1, "high": 1}}
    write_space(space=space | {"gate.enabled": [True], "gate.norm": [True, False]}, fixed={"train.lr": 1e-6})
    msa(*SEARCH_ARGUMENTS, "--confirm", 0, "--trials", 6)
    assert "Provisional" in read_report() and "cannot rank 4 settings" in read_report() and "Widen" not in read_report()
    msa("--resume", "run", "--trials", 70)
    assert (
        "upper bound of train.lr&#39;s range" in read_report() and "still improving in the last epoch" in read_report()
    )
    assert re.search(r"\d+ of 70 trials diverged", read_report())
    assert "Significant: train.lr" in read_report()


def test_random_scores_yield_no_significant_importance(msa, monkeypatch):
    rng = random.Random(0)
    patch_training(monkeypatch, lambda values: [rng.random()])
    msa("--space", "misa_gmc", "--out", "run", "--confirm", 0, "--trials", 40)
    assert "Significant: none" in read_report()
