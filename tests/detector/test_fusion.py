"""The default fusion, hard rules, known outliers, and the kinds that explanations name."""

import numpy as np
import pytest
from signs import RULES, signs

import mlnood
from mlnood import MLN, Detector, Rules
from mlnood.errors import DataError
from mlnood.metrics import auroc

rules = Rules.parse(RULES)
VAL, TEST = signs(1000, 0), signs(1000, 2)
PAINTED, NOISE = signs(300, 3, "painted"), signs(300, 4, "noise")


def rows(data, which):
    return {key: array[which] for key, array in data.items()}


def area(detector, outliers):
    return float(auroc(detector.score(TEST), detector.score(outliers)))


def test_bases_that_see_nothing_do_not_dilute_the_rules():
    blind = ["energy", "msp", "vim", "mahalanobis", "knn"]
    fused, alone = Detector(rules, blind).fit(VAL), Detector(rules, None).fit(VAL)
    assert area(Detector(None, blind).fit(VAL), PAINTED) < 0.6
    assert area(fused, PAINTED) > area(alone, PAINTED) - 0.02 > 0.95


def test_rules_that_see_nothing_cost_the_bases_little():
    bright = signs(300, 5)
    bright["features"] = bright["features"] + 0.5
    fused, alone = Detector(rules).fit(VAL), Detector(rules[:0]).fit(VAL)
    assert area(Detector(rules, None).fit(VAL), bright) < 0.6
    assert 1 - area(fused, bright) < 1.25 * (1 - area(alone, bright)) < 0.25


@pytest.mark.parametrize("reading", ["expected", "map", "hard", "strict"])
@pytest.mark.parametrize("base", ["auto", None])
def test_surely_breaking_a_hard_rule_outranks_everything_else(reading, base):
    one_hard = rules.with_weights([np.inf, 3, 3, 3])
    detector = Detector(one_hard, base, reading=reading).fit(VAL)
    blue_stop = rows(TEST, TEST["class_labels"] == 0)
    blue_stop["class_logits"][:, 0] += 10
    blue_stop["color_logits"][:] = [0, 5, 0]
    absurd = rows(PAINTED, PAINTED["class_labels"] > 0)
    absurd["class_logits"][:, 0] -= 20
    absurd["features"] = absurd["features"] * 1e6
    assert detector.score(blue_stop).min() > detector.score(absurd).max()


def test_the_fit_says_if_calibration_rows_break_a_hard_rule():
    spoilt = {key: np.concatenate([VAL[key], PAINTED[key][:50]]) for key in VAL}
    assert "surely break a hard rule" in str(Detector(rules.with_weights([np.inf] * 4)).fit(spoilt))


def test_known_outliers_weigh_the_parts_and_drop_one_below_chance():
    bases = {"energy": "energy", "backwards": lambda rows: rows["class_logits"].logsumexp(1)}
    taught = Detector(rules, bases).fit(VAL, outliers={"noise": rows(NOISE, slice(30))})
    rest = rows(NOISE, slice(30, None))
    assert area(taught, rest) > area(Detector(None, "energy").fit(VAL), rest) - 0.01
    assert area(Detector(None, "energy").fit(VAL), rest) > 0.9
    assert "no better than chance on those: backwards" in str(taught)
    assert taught.predict(TEST).double().mean() < 0.07
    assert area(taught, PAINTED) > 0.9, "kinds that it was not shown are still caught"
    with pytest.raises(mlnood.Error, match="take no outliers"):
        Detector(rules, method="paper").fit(VAL, outliers=NOISE)


def test_an_explanation_says_which_kind_of_outlier_a_row_is():
    detector = Detector(rules).fit(VAL)
    far_off = NOISE | {"features": NOISE["features"] - 2}
    painted, strange = detector.explain(PAINTED)[:100], detector.explain(far_off)[:100]
    assert sum(each.kind == "combination" for each in painted) > 85
    assert sum(each.kind == "new" for each in strange) > 95
    assert all(each.repair for each in painted if each.kind == "combination")
    assert not any(each.repair for each in strange if each.kind == "new")
    assert sum(each.kind is None for each in detector.explain(TEST)[:100]) > 85


def test_something_else_gets_no_repair_however_firmly_it_breaks_a_rule():
    detector = Detector(rules).fit(VAL)
    firm = rows(PAINTED, slice(100)) | {"color_logits": 5 * PAINTED["color_logits"][:100]}
    strange = {"features": firm["features"] - 1, "class_logits": firm["class_logits"] - 4}
    assert sum(each.repair is not None for each in detector.explain(firm)) > 85
    assert sum(each.repair is not None for each in detector.explain(firm | strange)) < 15


def test_features_that_see_the_odd_value_do_not_explain_a_clear_conflict_away():
    detector = Detector(rules, ["energy", "mahalanobis"]).fit(VAL)
    sure = rows(PAINTED, slice(50)) | {"color_logits": 3 * PAINTED["color_logits"][:50]}
    tinted = sure | {"features": sure["features"] + 3}
    assert sum(each.kind == "combination" for each in detector.explain(tinted)) > 40
    only_features = Detector(rules, "mahalanobis").fit(VAL).explain(tinted)
    assert sum(each.kind == "new" and "also breaks" in each.reason for each in only_features) > 40


def test_an_observed_column_of_many_values_does_not_take_the_classifiers_bases():
    more = Rules.parse(RULES + "\nconcept country: {de, fr, it, es, pl, ...}")
    detector = Detector(more).fit(VAL | {"country": ["de"] * len(VAL["features"])})
    assert list(detector.bases) == ["energy", "pattern", "vim", "joint"]


def test_a_column_that_is_only_called_features_gets_its_cure():
    with pytest.raises(DataError, match="rename the column"):
        Detector(rules).fit(VAL | {"features": ["pool, garage"] * len(VAL["features"])})


# State that must stay with its owner


def test_a_loaded_detector_learns_its_weights_again(tmp_path):
    detector = Detector(rules).fit(VAL)
    detector.save(tmp_path / "model")
    first = detector.mln.weights.tolist()
    again = Detector.load(tmp_path / "model").fit(PAINTED).mln.weights.tolist()
    assert again == pytest.approx(detector.fit(PAINTED).mln.weights.tolist()) != first


def test_counts_are_refused_by_other_rules():
    with pytest.raises(mlnood.Error, match="rules"):
        MLN(rules[::-1]).fit(MLN(rules).count(VAL))


def test_a_detector_keeps_its_own_copy_of_the_weights():
    mln = MLN(rules).fit(VAL)
    detector = Detector(mln, None).fit(VAL)
    before = detector.score(TEST)
    mln.weights.mul_(10)
    assert detector.score(TEST).equal(before)


def test_a_base_on_its_own_reads_the_detector_s_target():
    detector = Detector(rules, "energy", target="color").fit(VAL)
    alone = detector.bases["energy"].score(TEST)
    assert alone.tolist() == pytest.approx(detector.parts(TEST)["energy"].tolist())


def test_a_single_part_is_not_said_to_be_weighed():
    alone = Detector(rules, base=None).fit(VAL, outliers=PAINTED)
    assert "only one part to weigh" in str(alone) and "Weighed" not in str(alone)
    assert alone.score(TEST).equal(Detector(rules, base=None).fit(VAL).score(TEST))
