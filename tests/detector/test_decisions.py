import numpy as np
import pytest
import torch
from scipy.stats import false_discovery_control
from signs import RULES, signs

import mlnood
from mlnood import Detector, Rules
from mlnood.detector.decisions import fdr_threshold


@pytest.mark.parametrize("seed", range(20))
def test_the_threshold_is_benjamini_and_hochberg_s(seed):
    random = np.random.default_rng(seed)
    p_values = (random.random(200) ** random.uniform(1, 4)).round(3) + 1e-4
    threshold = fdr_threshold(torch.from_numpy(p_values), 0.2)
    expected = false_discovery_control(p_values.clip(max=1)) <= 0.2
    assert np.array_equal(p_values <= threshold, expected)


def test_fdr_flags_the_outliers_and_leaves_a_clean_batch_alone():
    detector = Detector(Rules.parse(RULES)).fit(signs(1000, 0))
    clean, odd = signs(2000, 1), signs(100, 2, "noise")
    assert not detector.predict(clean, fdr=0.1).any()
    mixed = {key: np.concatenate([clean[key], odd[key]]) for key in clean}
    for flagged in (detector.predict(mixed, fdr=0.1), detector.refined(mixed, fdr=0.1).outlier):
        assert flagged[2000:].sum() > 80 and flagged[:2000].sum() < 25
    with pytest.raises(mlnood.Error, match="either alpha or fdr"):
        detector.predict(clean, 0.05, fdr=0.1)
    with pytest.raises(mlnood.Error, match="fdr must be a number between 0 and 1"):
        detector.predict(clean, fdr=10)


def test_rows_given_several_times_count_once():
    once = signs(100, 0)
    thrice = {key: np.concatenate([array] * 3) for key, array in once.items()}
    plain, repeated = (Detector(None, "energy").fit(data) for data in (once, thrice))
    assert torch.equal(repeated.predict(signs(500, 1)), plain.predict(signs(500, 1)))
    assert repeated.p_value(signs(9, 2, "noise")).min() == 1 / 101
