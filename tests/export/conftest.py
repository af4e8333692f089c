import pytest
import torch

import mlnood

RULES = "concept class: {a, b, c}\nconcept color: {red, blue}\nclass = a -> color = red"


@pytest.fixture
def with_network():
    """Makes a network with its detector, and some of its inputs."""

    def make(seed):
        torch.manual_seed(seed)
        inputs = torch.randn(100, 8)
        layers = torch.nn.Linear(8, 8), torch.nn.Dropout(), torch.nn.ReLU(), torch.nn.Linear(8, 3)
        networks = {"class": torch.nn.Sequential(*layers), "color": torch.nn.Linear(8, 2)}
        outputs = mlnood.nn.collect(networks, inputs)
        detector = mlnood.Detector(mlnood.Rules.parse(RULES)).fit(outputs)
        return mlnood.nn.DetectorModule(networks, detector), inputs

    with torch.random.fork_rng():
        yield make
