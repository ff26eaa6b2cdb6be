import pytest
from scipy.stats import ttest_rel

from msa_search.reports.statistics import SampleStats, format_verdict

BASELINE_SCORES = {1: 0.80, 11: 0.85, 111: 0.75}


def test_confidence_interval_matches_paper_table_a2():
    assert SampleStats(44.42, 1.02, 5).interval == pytest.approx((43.15, 45.69), abs=0.005)
    assert SampleStats.from_values([1, 2, 3]) == SampleStats(2, 1, 3)


def test_improvement_is_paired_by_seed():
    winner_scores = {111: 0.70, 11: 0.81, 1: 0.74}
    low, high = ttest_rel([0.80, 0.85, 0.75], [0.74, 0.81, 0.70]).confidence_interval()
    verdict = format_verdict("mae", 7, winner_scores, BASELINE_SCORES, is_single_trial=False)
    assert "0.050 better" in verdict and f"[{low:.3f}, {high:.3f}]" in verdict and "seed noise only" in verdict
    assert "5.00 points worse" in format_verdict("acc7", 7, winner_scores, BASELINE_SCORES, is_single_trial=False)


@pytest.mark.parametrize(
    ("trial", "winner_scores", "baseline_scores", "expected_text"),
    [
        (7, {1: 0.70, 11: 0.90, 111: 0.75}, BASELINE_SCORES, "within seed noise"),
        (7, {1: 0.70}, BASELINE_SCORES, "cannot distinguish a gain from seed noise"),
        (7, BASELINE_SCORES, {}, "no baseline score"),
        (None, BASELINE_SCORES, BASELINE_SCORES, "The baseline wins"),
    ],
)
def test_verdict_claims_no_improvement_without_evidence(trial, winner_scores, baseline_scores, expected_text):
    assert expected_text in format_verdict("mae", trial, winner_scores, baseline_scores, is_single_trial=False)
