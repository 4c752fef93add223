import numpy as np
import pytest
from scipy import integrate, special, stats

from mmseg_vbll.decisions import accept, acceptance_threshold, more_labels_needed
from mmseg_vbll.errors import ConfigError
from mmseg_vbll.runs.rule import Rule


def chance_of_bad(scores, slope=12):
    return special.expit(slope * (0.3 - scores))


def test_it_is_benjamini_hochberg_on_conformal_p_values():
    rng = np.random.default_rng(0)
    for _ in range(50):
        scores = rng.random(90).round(1)
        bad, risk = rng.random(30) < chance_of_bad(scores[:30]), rng.uniform(0.05, 0.4)
        p_values = [(1 + (scores[:30][bad] >= score).sum()) / 31 for score in scores[30:]]
        expected = stats.false_discovery_control(p_values) <= risk
        assert np.array_equal(accept(scores[:30], bad, scores[30:], risk), expected)


@pytest.mark.parametrize("slope", [12, 0, -12], ids=["good score", "useless score", "reversed score"])
def test_the_share_of_bad_accepted_images_stays_within_the_risk(slope):
    rng, shares = np.random.default_rng(1), []
    for _ in range(1500):
        bad = rng.random(200) < chance_of_bad(scores := rng.random(200), slope)
        accepted = accept(scores[:50], bad[:50], scores[50:], 0.1)
        shares.append(bad[50:][accepted].sum() / max(accepted.sum(), 1))
    assert np.mean(shares) <= 0.1 + 2 * stats.sem(shares)
    assert slope <= 0 or np.mean(shares) > 0.08


def test_nine_good_images_are_the_least_for_a_risk_of_a_tenth():
    scores = np.linspace(0, 1, 100)
    assert not accept(scores[:8], [False] * 8, scores, 0.1).any()
    assert more_labels_needed(scores[:5], [False] * 5, scores, 0.1) == 4
    assert accept(scores[:9], [False] * 9, scores, 0.1).all()
    assert more_labels_needed(scores[::5], [True] * 20, scores[:95], 0.1) is None


def test_an_audit_that_is_larger_by_the_stated_number_accepts():
    audit, bad, others = np.array([0.1, 0.2, 0.7, 0.9]), np.array([1, 1, 0, 0]), np.linspace(0, 1, 500)
    times = 1 + more_labels_needed(audit, bad, others, 0.1) / len(audit)
    for repeats, accepts in ((int(np.ceil(times)), True), (int(np.ceil(times)) - 1, False)):
        assert accept(np.tile(audit, repeats), np.tile(bad, repeats), others, 0.1).any() == accepts


def test_a_threshold_keeps_its_risk_in_nine_audits_of_ten():
    rng, risks = np.random.default_rng(2), []
    for _ in range(300):
        bad = rng.random(150) < chance_of_bad(scores := rng.random(150))
        if (threshold := acceptance_threshold(scores, bad, rng.random(200), 0.1)) is not None:
            risks.append(integrate.quad(chance_of_bad, threshold, 1)[0] / (1 - threshold))
    assert len(risks) > 270 and 0 < np.sum(np.array(risks) > 0.1) <= 0.1 * 300 + 10
    assert acceptance_threshold(np.ones(21), [False] * 21, np.ones(50), 0.1) is None
    assert acceptance_threshold(np.ones(22), [False] * 22, np.ones(50), 0.1) == 1


def test_a_rule_sends_unfamiliar_and_empty_images_to_review():
    rule = Rule("model", "a.pth", 0.5, 0.1, 50, 0.8, 0, ("polyp",))
    rows = [dict(expected_dice=0.8), dict(expected_dice=0.79), dict(expected_dice=1, unfamiliar=True), {}]
    assert [rule.decision(row) for row in rows] == ["accept", "review", "review", "review"]


def test_unusable_arrays_are_refused():
    with pytest.raises(ConfigError, match="NaN"):
        accept([0.5], [True], [np.nan], 0.1)
    with pytest.raises(ConfigError, match="true or false"):
        accept([0.5], [0.7], [0.5], 0.1)
