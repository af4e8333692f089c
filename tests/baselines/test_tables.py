import numpy as np
import pytest
import torch
from scipy.spatial.distance import cdist

import mlnood
from mlnood import Detector, Rules
from mlnood.baselines import Neighbours

RULES = Rules.parse("concept kind: 0..3\nconcept flag\nnumber size\nnumber still\nflag @ 0")


def table(rows, seed):
    random = np.random.default_rng(seed)
    return {
        "kind": random.integers(4, size=rows),
        "flag": random.random(rows) < 0.3,
        "size": 1e6 + 50 * random.normal(size=rows),
        "still": np.ones(rows),
    }


def test_neighbours_against_all_distances(device):
    train, test = table(300, 0), table(50, 1)
    detector = Detector(RULES, Neighbours(k=3)).fit(table(100, 2), train=train)
    squares = cdist(test["size"][:, None], train["size"][:, None], "sqeuclidean")
    squares /= np.pi / 2 * np.abs(train["size"] - np.median(train["size"])).mean() ** 2
    for name in "kind", "flag":
        ours, theirs = test[name].astype(int), train[name].astype(int)
        surprisals = -np.log(np.bincount(theirs) / 300)
        squares += (ours[:, None] != theirs) * (surprisals[ours, None] + surprisals[theirs]) / 2
    expected = np.sort(squares**0.5)[:, :3].mean(1)
    on_device = {name: torch.as_tensor(column).to(device) for name, column in test.items()}
    assert detector.parts(on_device)["neighbours"].tolist() == pytest.approx(expected, abs=1e-4)


def test_infinite_and_empty_cells():
    detector = Detector(RULES, "neighbours", missing="marginalise").fit(table(300, 0))
    rows = table(3, 1) | {"size": np.array([np.inf, np.nan, 1e6])}
    far, empty, usual = detector.parts(rows)["neighbours"].tolist()
    assert 100 < far < np.inf and empty < 1 and usual < 1


def test_it_works_alone_and_needs_observed_columns():
    rows = {"kind": np.arange(40) % 4, "copy": np.arange(40) % 4}
    scores = Neighbours().fit(rows).score({"kind": [1, 1], "copy": [1, 2]})
    assert scores.tolist() == pytest.approx([0, np.log(4) ** 0.5])
    with pytest.raises(mlnood.Error, match="needs observed columns"):
        Neighbours().fit({"class_logits": np.eye(3)})
