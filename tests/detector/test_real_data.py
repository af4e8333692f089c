import pytest

import mlnood


@pytest.mark.parametrize(
    ("rules", "settings", "least"),
    [
        ("gtsrb", {}, 99.50),
        ("gtsrb_supervised", {}, 99.65),
        ("gtsrb", {"base": None}, 98.4),
        ("gtsrb", {"base": "energy", "method": "paper"}, 99.23 - 0.15),
    ],
)
def test_traffic_signs(shared_data, rules, settings, least):
    folder = shared_data / "gtsrb"
    detector = mlnood.Detector(mlnood.Rules.shipped(rules), **settings)
    detector.fit(folder / "val.npz", train=folder / "train.npz", head=folder / "head.npz")
    result = detector.compare(folder / "test.npz", {p.stem: p for p in folder.glob("ood-*.npz")})
    assert 100 * result.mean() >= least
