"""A discovered detector flags a row that breaks one firm rule, however many columns it has."""

import numpy as np
import pytest
import torch

from mlnood import Detector, Rules, discover

OTHERS = [f"lab{at}" for at in range(12)]
DECLARED = "concept ward: {north, south, ...}\n" + "".join(
    f"number {name}\n" for name in ["cost", "start", "end", *OTHERS]
)


def stays(rows, seed):
    random = np.random.default_rng(seed)
    start = random.uniform(0, 700, rows)
    return {name: random.lognormal(0, 1, rows) for name in OTHERS} | {
        "ward": random.choice(["north", "south"], rows),
        "cost": random.lognormal(6, 1, rows),
        "start": start,
        "end": start + random.exponential(30, rows),
    }


@pytest.fixture(scope="module")
def detector():
    return discover(Rules.parse(DECLARED), stays(2000, 0)).detector


FAULTS = {
    "cost": lambda rows: -rows["cost"],
    "end": lambda rows: rows["start"] - 5,
    "ward": lambda rows: np.full(len(rows["ward"]), "east"),
}


@pytest.mark.parametrize("column", FAULTS)
def test_one_impossible_cell_is_flagged_and_named(detector, column):
    rows = stays(100, 1)
    rows[column] = FAULTS[column](rows)
    assert detector.predict(rows).all()
    for each in detector.explain(rows)[:10]:
        assert column in each.reason
        assert any(column in term.label for term in each.broken)


def test_a_base_rate_is_not_called_broken(detector):
    kinds = [each.kind for each in detector.explain(stays(200, 2))]
    assert kinds.count(None) > 160


def test_firmness_is_saved_and_serves_a_refit(detector, tmp_path):
    detector.save(tmp_path / "stays.mlnood")
    loaded, rows = Detector.load(tmp_path / "stays.mlnood"), stays(100, 3)
    rows["cost"] = -rows["cost"]
    assert torch.equal(loaded.score(rows), detector.score(rows))
    assert loaded.fit(stays(400, 4)).predict(rows).all()


def test_a_module_keeps_the_firmness_through_its_state_dict(detector):
    module, rows = detector.module(), stays(20, 3)
    module.load_state_dict(module.state_dict())
    rows |= {"cost": -rows["cost"], "ward": np.zeros(20, int)}
    torch.testing.assert_close(module(rows)[0], detector.score(rows), rtol=1e-4, atol=1e-4)


def test_a_finding_about_a_given_fact_is_firm():
    def drives(rows, seed):
        random = np.random.default_rng(seed)
        wet = random.random(rows) < 0.3
        return stays(rows, seed) | {"wet": wet, "lights": wet | (random.random(rows) < 0.4)}

    found = discover(Rules.parse(DECLARED + "given wet\nconcept lights"), drives(1000, 0))
    unlit = drives(100, 1) | {"wet": np.ones(100, bool), "lights": np.zeros(100, bool)}
    assert found.detector.predict(unlit).float().mean() > 0.95
