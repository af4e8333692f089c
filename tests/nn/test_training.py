import itertools

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from reference import Reference, rule_texts
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import mlnood
from mlnood import Rules
from mlnood.nn import ConceptNetwork, ConvNet, RuleLoss, accuracy, collect, derive_labels, train
from mlnood.nn.batches import seeded

TEXT = """
concept class: {stop, "no entry", parking}
concept color: {red, blue}
concept round
class = stop -> color = red and not round
class = "no entry" -> color = red and round
class = parking -> color = blue
"""
RULES = Rules.parse(TEXT)
SUPERVISED = Rules.parse(TEXT + "concept is_sign\nis_sign")

with seeded(0):
    Y = torch.arange(193) % 3  # 193 = 3 × 64 + 1 leaves a last batch of one
    X = 5 * torch.eye(4)[Y] + torch.randn(193, 4) / 2
    FAR = 5 * torch.eye(4)[3] + torch.randn(40, 4) / 2


def backbone():
    with seeded(1):
        return nn.Sequential(nn.Linear(4, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Dropout(0.1))


def test_labels_follow_from_the_rules_where_they_are_determined():
    labels = derive_labels(
        RULES, {"class": ["stop", "no entry", "parking", ""], "color": [""] * 3 + ["blue"]}
    )
    assert {name: each.tolist() for name, each in labels.items()} == {
        "class": [0, 1, 2, 2],
        "color": [0, 0, 1, 1],
        "round": [0, 1, -1, -1],
    }


def test_given_labels_stay_even_if_they_break_a_rule():
    labels = derive_labels(RULES, {"class_labels": [0.0], "color_labels": ["blue"]})
    assert labels["color"].tolist() == [1]


@settings(max_examples=25)
@given(rule_texts(weights=("learned",)), st.randoms(use_true_random=False))
def test_derived_labels_are_what_all_satisfying_worlds_agree_on(text, random):
    rules, reference = Rules.parse(text), Reference(text)
    worlds = [world for world in reference.worlds() if not any(reference.violations(world))]
    if not worlds:
        return
    shown = [value if random.random() < 0.5 else -1 for value in random.choice(worlds)]
    fitting = [w for w in worlds if all(s in (-1, v) for s, v in zip(shown, w, strict=True))]
    expected = [each[0] if len(set(each)) == 1 else -1 for each in zip(*fitting, strict=True)]
    cells, columns = iter(shown), {}
    for concept in rules.concepts:
        names = np.array([*map(str, concept.values), ""])
        indices = list(itertools.islice(cells, int(np.prod(concept.shape))))
        columns[concept.name] = names[indices].reshape(1, *concept.shape)
    found = derive_labels(rules, columns)
    assert [v for each in found.values() for v in each.flatten().tolist()] == expected


@pytest.mark.parametrize("frozen", [True, False])
@pytest.mark.parametrize("separate", [True, False])
def test_class_labels_and_outliers_train_every_concept(frozen, separate, device):
    names = [concept.name for concept in SUPERVISED.concepts]
    body = {n: backbone().to(device) for n in names} if separate else backbone().to(device)
    network = train(SUPERVISED, body, (X, Y), outliers=FAR, frozen=frozen, lr=0.05, epochs=12)
    outputs = collect(network, (X, Y))
    assert min(accuracy(SUPERVISED, outputs).values()) > 0.97
    assert (collect(network, FAR)["is_sign_logits"] < 0).float().mean() > 0.9
    head = {name: each.cpu() for name, each in outputs.head.items()}
    logits = nn.functional.linear(outputs["features"], **head)
    torch.testing.assert_close(logits, outputs["class_logits"], atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("frozen", [True, False])
def test_training_is_seeded_and_leaves_the_callers_things_alone(frozen):
    body, loader = backbone(), DataLoader(TensorDataset(X[:192], Y[:192]), 32, shuffle=True)
    state = torch.get_rng_state()
    first, second = (train(RULES, body, loader, frozen=frozen, epochs=1) for _ in range(2))
    assert torch.equal(collect(first, X)["color_logits"], collect(second, X)["color_logits"])
    assert torch.equal(torch.get_rng_state(), state) and body.training
    torch.testing.assert_close(body.state_dict(), backbone().state_dict(), atol=0, rtol=0)


def test_frozen_heads_are_logistic_regression():
    from sklearn.linear_model import LogisticRegression

    x = 100 + X + 3 * torch.randn(X.shape, generator=torch.Generator().manual_seed(2))
    scaled = ((x - x.mean(0)) / x.var(0, correction=0).mean().sqrt()).numpy()
    expected = LogisticRegression(tol=1e-8).fit(scaled, Y).predict_proba(scaled)
    logits = collect(train(RULES, nn.Identity(), (x, Y), frozen=True), x)["class_logits"]
    np.testing.assert_allclose(logits.softmax(1), expected, atol=5e-3)


def test_the_rule_loss_teaches_what_no_label_says():
    rules = Rules.parse("concept a\nconcept b\nconcept c\na -> b or c")
    data = X, {"a": Y == 0}
    with pytest.raises(mlnood.Error, match="'b' has no labels"):
        train(rules, nn.Identity(), data, frozen=True)
    network = train(rules, nn.Identity(), data, frozen=True, rule_loss=1.0)
    assert RuleLoss(rules)(collect(network, X)) < 0.01
    undecided = {f"{name}_logits": torch.zeros(2) for name in "abc"}
    assert RuleLoss(rules)(undecided) == pytest.approx(1 / 8)


def test_concepts_with_arguments_and_integer_values():
    rules = Rules.parse(
        "domain slot: 0..1\nconcept digit(slot): 1..3\nconcept same\nsame <-> digit(0) = digit(1)"
    )
    digits = torch.stack([Y + 1, torch.ones_like(Y)], 1)
    outputs = collect(train(rules, nn.Identity(), (X, digits), frozen=True), (X, digits))
    assert outputs["digit_logits"].shape == (193, 2, 3) and outputs.head is None
    assert accuracy(rules, outputs) == {"digit": 1, "same": 1}


@pytest.mark.parametrize(
    ("rules", "data", "options", "message"),
    [
        (SUPERVISED, (X, Y), {}, "pass outliers"),
        (RULES, (X, Y), {"outliers": FAR}, "concept is_known"),
        (RULES, X, {}, "needs labels"),
        (RULES, (X, Y.where(torch.arange(193) != 150, 7)), {}, "row 150.*7 is not a value"),
        (RULES, (X * torch.nan, Y), {}, "not finite"),
        (RULES, (X * torch.nan, Y), {"frozen": True}, "NaN"),
        (RULES, (X, Y), {"epochs": 0}, "at least 1"),
    ],
)
def test_mistakes(rules, data, options, message):
    with pytest.raises(mlnood.Error, match=message):
        train(rules, backbone(), data, **options)


def test_saving(tmp_path):
    images = torch.arange(12 * 3 * 64).view(12, 3, 8, 8) % 251
    network = train(RULES, ConvNet((4, 8), grey=True), (images, Y[:12]), epochs=1)
    network.save(tmp_path / "a.network")
    loaded = ConceptNetwork.load(tmp_path / "a.network")
    torch.testing.assert_close(loaded(images), network(images))
    with pytest.raises(mlnood.Error, match="declare 'color' differently"):
        loaded.check(Rules.parse("concept color: {blue, red}"))
    with pytest.raises(mlnood.Error, match=r"permute\(0, 3, 1, 2\)"):
        loaded(images.permute(0, 2, 3, 1))
    with pytest.raises(mlnood.Error, match="state_dict"):
        train(RULES, backbone(), (X, Y), epochs=1).save(tmp_path / "b.network")
