import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import mlnood
from mlnood.nn import DetectorModule, collect

X = torch.randn(50, 6, generator=torch.Generator().manual_seed(0))
Y = torch.arange(50) % 3


class Returns(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.last = function, nn.Linear(6, 3)

    def forward(self, x):
        return self.function(self, x)


def classifier(values=3):
    return nn.Sequential(nn.Linear(6, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, values))


@pytest.mark.parametrize(
    "inputs",
    [(X, Y), (X.numpy(), Y.tolist()), TensorDataset(X, Y), DataLoader(TensorDataset(X, Y), 7)],
)
def test_a_classifier_gives_logits_features_labels_and_head(inputs, device):
    network = classifier().to(device)
    outputs = collect(network, inputs, batch_size=16)
    network.cpu().eval()
    assert set(outputs) == {"class_logits", "features", "class_labels"}
    torch.testing.assert_close(outputs["class_logits"], network(X))
    torch.testing.assert_close(outputs["features"], network[:3](X))
    assert torch.equal(outputs["class_labels"], Y)
    assert torch.equal(outputs.head["weight"].cpu(), network[3].weight)


def test_modes_statistics_and_random_state_are_untouched():
    network = classifier()
    network[0].eval()
    state = torch.get_rng_state()
    collect(network, DataLoader(TensorDataset(X), 10, shuffle=True))
    assert [layer.training for layer in network] == [False, True, True, True]
    assert not network[1].running_mean.any() and not network[3]._forward_hooks
    assert torch.equal(torch.get_rng_state(), state)


def test_the_head_is_the_targets():
    networks = {"Color": classifier(2), "kind": classifier(5), "tall": classifier(1)}
    outputs = collect(networks, (X, {"color": ["red"] * 50}))
    assert outputs.head["weight"].shape == (5, 8)
    assert outputs["color_labels"].tolist() == ["red"] * 50
    outputs = collect(networks, (X, Y % 2), target="color")
    logits = nn.functional.linear(outputs["features"], **outputs.head)
    torch.testing.assert_close(logits, outputs["color_logits"])
    assert "color_labels" in outputs
    with pytest.raises(mlnood.Error, match="did you mean 'color'"):
        collect(networks, X, target="colour")


def test_no_head_is_claimed_that_does_not_give_the_logits():
    scaled = collect(Returns(lambda self, x: 2 * self.last(x)), X)
    assert scaled.head is None and "features" not in scaled
    other = collect(Returns(lambda self, x: {"a_logits": self.last(x), "features": -x}), X)
    assert other.head is None and torch.equal(other["features"], -X)


def test_a_foreign_dict_needs_keys():
    network = Returns(lambda self, x: {"logits": self.last(x), "loss": None})
    with pytest.raises(mlnood.Error, match=r"keys=\{'class_logits': 'logits'\}"):
        collect(network, X)
    assert torch.equal(collect(network, X, keys={"class_logits": "logits"})["features"], X)
    with pytest.raises(mlnood.Error, match="does not fit a dict with keys logits, loss"):
        collect(network, X, keys={"class": "out"})


def test_tokens_and_maps_are_pooled_only_as_stated():
    tokens, maps = X.view(50, 3, 2), X.view(50, 2, 3, 1)
    network = {"features": nn.Identity()}
    with pytest.raises(mlnood.Error, match=r"\(50, 3, 2\).*pool='mean'"):
        collect(network, tokens)
    assert torch.equal(collect(network, tokens, pool="cls")["features"], tokens[:, 0])
    assert torch.equal(collect(network, maps, pool="max")["features"], maps.amax((2, 3)))
    wrapped = {"features": Returns(lambda _, x: {"hidden": x})}
    with pytest.raises(mlnood.Error, match=r"output\['hidden'\]"):
        collect(wrapped, tokens)
    mean = collect(wrapped, tokens, pool=lambda output: output["hidden"].mean(1))
    assert torch.equal(mean["features"], tokens.mean(1))


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ((X, Y[:9]), "50 inputs, but 9 labels"),
        (X[:0], "no inputs"),
        ("images/", "not str"),
        (TensorDataset(X, Y, Y), "3 items"),
        ([{"x": X}], "not dict"),
    ],
)
def test_bad_inputs(inputs, message):
    with pytest.raises(mlnood.Error, match=message):
        collect(classifier(), inputs)


def test_network_and_detector_are_one_module(device):
    rules = mlnood.Rules.parse("concept class: {a, b, c}\nconcept big\nclass = a -> big @ 2")
    networks = {"class": classifier(), "big": classifier(1)}
    outputs = collect(networks, X)
    detector = mlnood.Detector(rules, base="energy").fit(outputs)
    module = DetectorModule(networks, detector).to(device).train()
    scores = module(X.to(device))
    assert scores.device.type == device
    np.testing.assert_allclose(scores.numpy(force=True), detector.score(outputs), atol=1e-2)
    assert module.explain(X[:1])[0].score == pytest.approx(scores[0].item(), abs=1e-2)
    assert torch.equal(module.predict(X, 0.2), module.p_value(X) <= 0.2)
    flagged = module.predict(3 * X, fdr=0.9)
    assert torch.equal(flagged, detector.predict(collect(networks, 3 * X), fdr=0.9))
    assert not torch.equal(flagged, module.predict(3 * X))


def test_a_list_of_targets_is_one_boolean_concept_for_each_output():
    network, labels = classifier(2).eval(), X[:, :2] > 0
    outputs = collect(network, (X, labels), target=["Cat", "dog"], batch_size=16)
    assert set(outputs) == {"cat_logits", "dog_logits", "features", "cat_labels", "dog_labels"}
    torch.testing.assert_close(outputs["dog_logits"], network(X)[:, 1])
    torch.testing.assert_close(outputs["features"], network[:3](X))
    assert torch.equal(outputs["cat_labels"], labels[:, 0]) and outputs.head is None
    assert [concept.boolean for concept in mlnood.load(outputs).concepts()] == [True, True]

    picked = collect(Returns(lambda _, x: {"out": x[:, :2]}), X, keys={("cat", "dog"): "out"})
    assert torch.equal(picked["dog_logits"], X[:, 1])
    with pytest.raises(mlnood.Error, match=r"one column each, \(n, 2\).* shape \(50, 3\)"):
        collect(classifier(3), X, target=["cat", "dog"])
    with pytest.raises(mlnood.Error, match="different names"):
        collect(network, X, target=["cat", "Cat"])


def test_a_regression_head_gives_numbers():
    speed, position = classifier(1).eval(), classifier(2).eval()
    outputs = collect(speed, (X, X[:, 0]), numbers="speed")
    assert set(outputs) == {"speed", "features", "speed_labels"} and outputs.head is None
    torch.testing.assert_close(outputs["speed"], speed(X)[:, 0])

    outputs = collect(position, X, numbers=["x", "y"])
    torch.testing.assert_close(outputs["y"], position(X)[:, 1])

    outputs = collect({"class": classifier(), ("speed", "speed_std"): position}, X, numbers="speed")
    assert set(outputs) == {"class_logits", "speed", "speed_std", "features"}
    assert outputs.head["weight"].shape == (3, 8)

    both = Returns(lambda self, x: {"class_logits": self.last(x), "speed": x[:, 0]})
    assert torch.equal(collect(both, X, numbers=["speed"])["speed"], X[:, 0])
    with pytest.raises(mlnood.Error, match="numbers="):
        collect(both, X)
    with pytest.raises(mlnood.Error, match="unknown output 'sped'"):
        collect({"speed": speed}, X, numbers="sped")
