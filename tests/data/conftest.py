import numpy as np
import pytest

from mlnood import Detector, Rules
from mlnood.data import load, write


@pytest.fixture(scope="session")
def rules():
    return Rules.parse("""
        concept color: {red, blue, white}
        concept stop
        stop -> color = red
        color != white
    """)


@pytest.fixture(scope="session")
def data():
    random = np.random.default_rng(0)
    return {
        "color_logits": random.normal(size=(1200, 3)) + np.array([2, 0, 0]),
        "stop_logits": random.normal(size=1200),
        "features": random.normal(size=(1200, 4)),
        "id": np.arange(1200),
    }


@pytest.fixture(scope="session")
def folder(data, tmp_path_factory):
    """The same rows, in twelve shards."""
    folder = tmp_path_factory.mktemp("shards")
    for at, chunk in enumerate(load(data).chunks(100)):
        write(folder / f"part-{at}.npz", chunk)
    return folder


@pytest.fixture(scope="session")
def detector(rules, data):
    return Detector(rules).fit(data)


@pytest.fixture(scope="session")
def model(detector, tmp_path_factory):
    path = tmp_path_factory.mktemp("model") / "signs.mlnood"
    detector.save(path)
    return path
