"""The rules that decide a run's result: best epoch, ranking, finalists, winner, and which test scores are shown."""

import math
from math import nan

import pytest
from run_builder import SEEDS, RunBuilder, make_config

from msa_search.data.metrics import ALL_METRICS, find_best_index
from msa_search.search.output.export import export_report
from msa_search.search.output.run_tables import TABLE_BUILDERS, build_table
from msa_search.search.output.status import print_status
from msa_search.search.storage.records import Ablation, AblationRow, Started
from support import read_report

# Trial 1 leads the search, and has the best single seed and the best test MAE. Trial 2 has the best validation mean.
SEARCH_ERRORS = [0.6, 0.2, 0.3, 0.4]
SEED_ERRORS = {0: [0.6, 0.6], 1: [0.1, 0.7], 2: [0.35, 0.25]}
TEST_MAES = {0: 0.871, 1: 0.137, 2: 0.953}


@pytest.fixture(params=["mae", "corr"])
def builder(request):
    return RunBuilder(make_config(metric=request.param))


def add_trials(builder, errors):
    for error in errors:
        builder.add_trial([error])


def add_confirmation(builder, seed_errors=SEED_ERRORS):
    for trial, errors in seed_errors.items():
        for seed, error in zip(SEEDS, errors, strict=False):
            builder.add_seed_job(trial, seed, [error], test_mae=TEST_MAES.get(trial, 0.5))


@pytest.mark.parametrize("metric", ALL_METRICS)
def test_only_error_metrics_are_minimised(metric):
    assert find_best_index(metric, [nan, 0.5, 0.1, 0.9]) == (2 if metric in ("mae", "mse") else 3)


@pytest.mark.parametrize(
    ("errors", "expected_epoch"),
    [
        ([0.5, 0.2, 0.4], 2),
        ([0.2, 0.5, 0.4], 1),
        ([0.5, 0.4, 0.2], 3),
        ([0.5, 0.2, 0.2], 2),
        ([nan, 0.9, nan], 2),
        ([0.9, nan], 1),
    ],
)
def test_best_epoch_is_the_earliest_with_the_best_score(builder, errors, expected_epoch):
    job = builder.add_trial(errors)
    assert (job.best.epoch, job.score) == (expected_epoch, builder.to_score(errors[expected_epoch - 1]))


def test_restart_discards_the_epochs_that_it_replaces(builder):
    job = builder.add_trial([0.5, 0.4, 0.1], "running")
    builder.add_epoch(job, 0.6, epoch=2)
    assert (len(job.epochs), job.best.epoch, job.max_epoch) == (2, 1, 3)


@pytest.mark.parametrize("epoch", [0, 3])
def test_epoch_out_of_sequence_is_rejected(builder, epoch):
    job = builder.add_trial([0.5], "running")
    with pytest.raises(ValueError, match="epoch"):
        builder.add_epoch(job, 0.5, epoch)


def test_ranking_is_by_best_epoch_and_then_by_trial_number(builder):
    for errors in ([0.5], [0.2, 0.9], [0.5], [0.3]):
        builder.add_trial(errors)
    builder.add_trial([0.4], "pruned")
    assert [job.trial for job in builder.run.get_ranked_trials()] == [1, 3, 4, 0, 2]
    assert builder.run.best_trial.trial == 1


@pytest.mark.parametrize(
    ("errors", "state"),
    [([0.1], "running"), ([0.1], "failed"), ([0.1], "diverged"), ([nan], "complete"), ([], "complete")],
)
def test_trial_without_a_final_score_is_not_ranked(builder, errors, state):
    builder.add_trial([0.5])
    builder.add_trial(errors, state)
    assert [job.trial for job in builder.run.get_ranked_trials()] == [0]


@pytest.mark.parametrize(
    ("errors", "finalist_count", "expected"),
    [
        ([0.9, 0.5, 0.3, 0.2], 0, []),
        ([0.9, 0.5, 0.3, 0.2], 1, [0, 3]),
        ([0.9, 0.5, 0.3, 0.2], 2, [0, 2, 3]),
        ([0.9, 0.5, 0.3, 0.2], 9, [0, 1, 2, 3]),
        ([0.1, 0.5, 0.3, 0.2], 2, [0, 3]),
        ([nan, nan], 2, []),
    ],
)
def test_finalists_are_the_best_trials_and_the_baseline(builder, errors, finalist_count, expected):
    builder.add_session(finalist_count=finalist_count)
    add_trials(builder, errors)
    assert builder.run.get_finalists() == expected


@pytest.mark.parametrize(("state", "expected"), [("failed", [1]), ("diverged", [0, 1])])
def test_baseline_is_a_finalist_unless_it_failed(builder, state, expected):
    builder.add_trial([], state)
    builder.add_trial([0.5])
    assert builder.run.get_finalists() == expected


def test_winner_has_the_best_validation_mean_regardless_of_test_scores(builder):
    add_trials(builder, SEARCH_ERRORS)
    add_confirmation(builder)
    builder.add_verdict()
    run = builder.run
    assert (run.verdict.winner, run.verdict.finalists, run.best_trial.trial) == (2, [0, 1, 2], 2)
    assert run.get_confirmed_score(2, SEEDS) == pytest.approx(builder.to_score(0.3))
    assert run.best_winner_job.name == "trial-2-seed-11"


@pytest.mark.parametrize(
    ("seed_errors", "expected_winner"),
    [
        pytest.param({0: [0.2, 0.2], 1: [0.5, 0.5], 2: [0.5, 0.5]}, 0, id="the baseline can win"),
        pytest.param({0: [0.5, 0.5], 1: [0.5, 0.5], 2: [0.5, 0.5]}, 0, id="the baseline wins a tie"),
        pytest.param({0: [0.6, 0.6], 1: [0.1, 0.5], 2: [0.4, 0.4]}, 1, id="the mean, not the worst seed"),
        pytest.param({0: [nan, 0.1], 1: [0.1, nan], 2: [0.9, 0.9]}, 2, id="every seed needs a score"),
    ],
)
def test_winner_selection(builder, seed_errors, expected_winner):
    add_trials(builder, SEARCH_ERRORS)
    add_confirmation(builder, seed_errors)
    assert builder.run.compute_verdict().winner == expected_winner


@pytest.mark.parametrize("state", ["failed", "diverged"])
def test_finalist_with_an_unsuccessful_seed_cannot_win(builder, state):
    add_trials(builder, SEARCH_ERRORS)
    add_confirmation(builder, SEED_ERRORS | {2: [0.1]})
    builder.add_seed_job(2, 11, [0.1], state)
    assert math.isnan(builder.run.get_confirmed_score(2, SEEDS))
    assert builder.run.compute_verdict().winner == 1


def test_no_verdict_if_no_finalist_has_a_score_on_every_seed(builder):
    add_trials(builder, SEARCH_ERRORS)
    add_confirmation(builder, dict.fromkeys(range(3), (0.1, nan)))
    assert builder.run.compute_verdict() is None


def test_no_verdict_until_every_confirmation_job_has_ended(builder):
    add_trials(builder, SEARCH_ERRORS)
    add_confirmation(builder, SEED_ERRORS | {1: [0.1]})
    assert builder.run.compute_verdict() is None
    job = builder.add_seed_job(1, 11, [0.1], "running")
    assert builder.run.compute_verdict() is None
    builder.end_job(job)
    assert builder.run.compute_verdict().winner == 1


def test_no_verdict_until_the_trial_budget_is_used(builder):
    builder.add_session(trial_count=5)
    add_trials(builder, SEARCH_ERRORS)
    add_confirmation(builder)
    assert builder.run.compute_verdict() is None
    builder.add_trial([0.9])
    assert builder.run.compute_verdict().winner == 2


@pytest.fixture
def confirmed_builder(tmp_path):
    """Every confirmation job has ended, and the test labels are recorded, but the verdict is not."""
    builder = RunBuilder(make_config(), directory=tmp_path)
    add_trials(builder, SEARCH_ERRORS)
    add_confirmation(builder)
    builder.add_clips()
    return builder


@pytest.mark.parametrize(
    ("goal", "expected"),
    [
        ({}, True),
        ({"finalist_count": 1}, True),
        ({"finalist_count": 3}, False),
        ({"trial_count": 5}, False),
        ({"seeds": [1, 11, 111]}, False),
    ],
)
def test_verdict_is_final_until_the_goal_is_extended(confirmed_builder, goal, expected):
    confirmed_builder.add_verdict()
    confirmed_builder.add_session(**goal)
    assert confirmed_builder.run.has_final_verdict is confirmed_builder.run.is_verdict_current is expected


@pytest.mark.parametrize("job_name", ["trial-3", "trial-1-seed-11"])
def test_restarting_a_job_invalidates_the_verdict(confirmed_builder, job_name):
    confirmed_builder.add_verdict()
    confirmed_builder.run.apply(Started(job=job_name, attempt=2))
    assert not confirmed_builder.run.is_verdict_current


def test_finalists_of_an_earlier_verdict_remain_finalists(confirmed_builder):
    confirmed_builder.add_verdict()
    add_trials(confirmed_builder, [0.1, 0.15])
    assert confirmed_builder.run.get_finalists() == [0, 1, 2, 4, 5]


def find_trials_with_test_results(run):
    """By table, the trials that have a test score or a prediction for the test split."""
    trials = {}
    for name in TABLE_BUILDERS:
        for row in build_table(run, name).to_pylist():
            scores = [value for column, value in row.items() if column.startswith("test_") and value is not None]
            if scores or row.get("split") == "test":
                trials.setdefault(name, set()).add(row["trial"])
    return trials


def test_tables_have_no_test_results_before_the_verdict(confirmed_builder):
    assert build_table(confirmed_builder.run, "seeds").num_rows == 6
    assert find_trials_with_test_results(confirmed_builder.run) == {}
    assert confirmed_builder.run.test_evaluation_count == 0


def test_tables_have_test_results_of_only_the_winner_and_the_baseline(confirmed_builder):
    confirmed_builder.add_verdict()
    run = confirmed_builder.run
    assert find_trials_with_test_results(run) == {"seeds": {0, 2}, "predictions": {0, 2}}
    test_maes = build_table(run, "seeds")["test_mae"].to_pylist()
    assert test_maes == pytest.approx([TEST_MAES[0]] * 2 + [None] * 2 + [TEST_MAES[2]] * 2)
    assert run.test_evaluation_count == 1


def test_seed_added_after_the_verdict_has_no_test_score(confirmed_builder):
    confirmed_builder.add_verdict()
    confirmed_builder.add_session(seeds=[*SEEDS, 111])
    confirmed_builder.add_seed_job(2, 111, [0.3])
    row = build_table(confirmed_builder.run, "seeds").to_pylist()[-1]
    assert (row["trial"], row["seed"], row["test_mae"]) == (2, 111, None)


def test_new_winner_hides_the_test_results_of_the_previous_winner_and_its_ablations(confirmed_builder):
    builder, changes = confirmed_builder, {"train.lr": 0.01}
    builder.add_verdict()
    builder.run.apply(Ablation(winner=2, rows=[AblationRow(table="rates", name="high", trial=2, changes=changes)]))
    for seed in SEEDS:
        builder.add_seed_job(2, seed, [0.5], changes=changes)
    assert find_trials_with_test_results(builder.run)["ablations"] == {2}
    builder.add_trial([0.1])
    add_confirmation(builder, {4: [0.1, 0.1]})
    assert find_trials_with_test_results(builder.run)["seeds"] == {0, 2}
    builder.add_verdict()
    assert find_trials_with_test_results(builder.run) == {"seeds": {0, 4}, "predictions": {0, 4}}
    assert builder.run.test_evaluation_count == 3


@pytest.mark.parametrize(("has_verdict", "expected_trials"), [(False, set()), (True, {0, 2})])
def test_status_prints_only_revealed_test_scores(confirmed_builder, capsys, has_verdict, expected_trials):
    if has_verdict:
        confirmed_builder.add_verdict()
    print_status(confirmed_builder.run, is_running=False)
    output = capsys.readouterr().out
    assert {trial for trial, mae in TEST_MAES.items() if str(mae) in output} == expected_trials


@pytest.mark.parametrize(("has_verdict", "expected_trials"), [(False, set()), (True, {0, 2})])
def test_exported_files_have_only_revealed_test_scores(confirmed_builder, tmp_path, has_verdict, expected_trials):
    if has_verdict:
        confirmed_builder.add_verdict()
    export_report(confirmed_builder.run)
    paths = [tmp_path / "best.yaml", *(path for path in (tmp_path / "tables").iterdir() if path.suffix != ".parquet")]
    text = "".join([read_report(tmp_path), *(path.read_text() for path in paths)])
    assert {trial for trial, mae in TEST_MAES.items() if str(mae) in text} == expected_trials
