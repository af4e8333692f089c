"""Gaps under hundreds of rules that tie all concepts together, where mean field takes over."""

from itertools import combinations

import numpy as np
import pytest
import torch

from mlnood import MLN, Rules

NAMES = [f"x{at}" for at in range(30)]


@pytest.fixture(scope="module")
def mln():
    random = np.random.default_rng(0)
    rules = [f"{a} -> {b} @ {random.normal(0, 0.3):.2f}" for a, b in combinations(NAMES, 2)]
    return MLN(Rules.parse("\n".join([*(f"concept {name}" for name in NAMES), *rules])))


@pytest.mark.parametrize(("gaps", "tolerance"), [(1, 1e-6), (4, 0.1)])
def test_against_all_ways_to_fill_the_gaps(mln, gaps, tolerance):
    worlds = np.tile(np.random.default_rng(1).random(30) < 0.5, (2**gaps, 1)).astype(float)
    worlds[:, :gaps] = np.indices([2] * gaps).reshape(gaps, -1).T
    energies = mln.score(dict(zip(NAMES, worlds.T, strict=True)))
    worlds[:, :gaps] = np.nan
    found = mln.score(dict(zip(NAMES, worlds[:1].T, strict=True)), missing="marginalise")
    assert float(found) == pytest.approx(float((-energies).softmax(0) @ energies), abs=tolerance)


def test_a_row_with_nothing_in_it_is_scored(mln):
    row = {name: torch.tensor([torch.nan]) for name in NAMES}
    assert mln.score(row, missing="marginalise").isfinite().all()
