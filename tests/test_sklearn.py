import pickle

import numpy as np
import pandas as pd
import pytest
from signs import RULES, signs
from sklearn.base import clone
from sklearn.impute import SimpleImputer
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.utils.estimator_checks import parametrize_with_checks

import mlnood
from mlnood import Detector, Rules
from mlnood.sklearn import OutlierDetector

TABLE_RULES = Rules.parse("concept kind: 0..1\nnumber size\nkind = 0 -> size < 3")


@pytest.mark.filterwarnings("ignore:no p-value from")
@parametrize_with_checks([OutlierDetector()])
def test_it_passes_the_estimator_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize("settings", [{}, {"reading": "strict"}, {"base": None, "reading": "hard"}])
@pytest.mark.parametrize("alpha", [0.01, 0.2])
def test_it_is_the_detector_with_the_other_sign(settings, alpha):
    rules, val, new = Rules.parse(RULES), signs(300, 0), signs(500, 1)
    ours = Detector(rules, **settings).fit(val)
    theirs = pickle.loads(pickle.dumps(clone(OutlierDetector(rules, alpha=alpha, **settings))))
    theirs.fit(val)
    assert np.array_equal(theirs.score_samples(new), -ours.score(new))
    assert np.array_equal(theirs.predict(new) == -1, ours.predict(new, alpha))


def table(rows, seed, odd=0):
    random = np.random.default_rng(seed)
    kind = random.integers(2, size=rows)
    size = random.normal(1 + 4 * kind, 0.5)
    kind[:odd], size[:odd] = 0, 5
    return pd.DataFrame({"kind": kind, "size": size})


@pytest.mark.parametrize("output", ["default", "pandas"])
def test_it_ends_a_pipeline(output):
    pipeline = make_pipeline(SimpleImputer(), OutlierDetector(TABLE_RULES))
    pipeline.set_output(transform=output).fit(table(300, 0))
    assert pipeline.predict(table(10, 1, odd=2)).tolist() == [-1] * 2 + [1] * 8
    with pytest.raises(mlnood.Error, match="without names"):
        OutlierDetector(TABLE_RULES).fit(np.ones((30, 3)))


def test_a_grid_search_finds_the_better_rules():
    useless = Rules.parse("concept kind: 0..1\nnumber size\nsize < 100")
    rows = table(400, 0, odd=20)
    is_inlier = np.arange(400) >= 20
    split = [(np.arange(200, 400), np.arange(200))]
    grid = {"rules": [useless, TABLE_RULES]}
    search = GridSearchCV(OutlierDetector(), grid, scoring="roc_auc", cv=split).fit(rows, is_inlier)
    assert search.best_index_ == 1 and search.best_score_ > 0.99


def test_an_array_has_the_columns_of_the_frame_that_was_fitted():
    frame = pd.DataFrame({"end": np.linspace(5, 6, 50), "start": np.linspace(0, 1, 50)})
    estimator = OutlierDetector(Rules.parse("number start\nnumber end\nstart < end")).fit(frame)
    with pytest.warns(UserWarning, match="feature names"):
        assert estimator.predict(np.array([[5.5, 0.5], [0.5, 5.5]])).tolist() == [1, -1]
