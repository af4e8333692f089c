"""Regression heads, and what else the rules may declare beside plain concepts."""

import numpy as np
import polars as pl
import pytest
import torch
from PIL import Image
from torch.utils.data import DataLoader

import mlnood
from mlnood import Detector, Rules, nn

RULES = Rules.parse("number speed\nconcept fast\nspeed > 1000 <-> fast")
NOISE = 20


def cars(rows, width=6, seed=0):
    """A speed of about 1,000 that is linear in the first input, but for a known noise."""
    generator = torch.Generator().manual_seed(seed)
    inputs = torch.randn(rows, width, generator=generator)
    return inputs, 1000 + 300 * inputs[:, 0] + NOISE * torch.randn(rows, generator=generator)


@pytest.mark.parametrize("way", ["frozen", "end to end", "loader"])
def test_a_number_is_learned_with_its_error(way, device):
    inputs, speed = cars(1000)
    data = inputs.to(device), {"speed": speed}
    if way == "loader":
        data = DataLoader([(x, {"speed": y}) for x, y in zip(inputs, speed, strict=True)], 64)
    network = nn.train(RULES, torch.nn.Identity(), data, frozen=way == "frozen", lr=0.05)
    new_inputs, new_speed = cars(2000, seed=1)
    outputs = nn.collect(network, (new_inputs, {"speed": new_speed}))
    error = (outputs["speed"] - new_speed).square().mean().sqrt().item()
    assert error < 1.15 * NOISE
    assert outputs["speed_std"].unique().item() == pytest.approx(error, rel=0.15)
    assert nn.accuracy(RULES, outputs)["fast"] > 0.95  # whose labels the threshold gave


def test_the_error_is_that_on_new_rows_even_with_many_features():
    ratios = []
    for seed in range(6):
        inputs, speed = cars(120, width=80, seed=seed)
        rules = Rules.parse("number speed")
        network = nn.train(rules, torch.nn.Identity(), (inputs, speed), frozen=True)
        new_inputs, new_speed = cars(1000, width=80, seed=100)
        outputs = nn.collect(network, new_inputs)
        ratios.append(outputs["speed_std"][0] / (outputs["speed"] - new_speed).std())
    assert np.mean(ratios) == pytest.approx(1, abs=0.15)  # the fitted rows alone would give 0.35


def test_labels_follow_from_thresholds_and_gaps_stay():
    labels = nn.derive_labels(RULES, {"speed": [1200, 900, None, None], "fast": ["", "", "1", ""]})
    assert labels["fast"].tolist() == [1, 0, 1, -1]
    assert labels["speed"].isnan().tolist() == [False, False, True, True]


def test_a_number_with_arguments_and_gaps_and_the_rules_as_a_loss():
    rules = Rules.parse("domain side: {l, r}\nnumber level(side)\nlevel(s) > -100")
    inputs, _ = cars(300)
    levels = inputs[:, :2].clone()
    levels[::3, 0] = torch.nan
    network = nn.train(rules, torch.nn.Identity(), (inputs, levels), frozen=True, rule_loss=0.1)
    torch.testing.assert_close(network(inputs)["level"], inputs[:, :2], atol=0.1, rtol=0)


def test_given_facts_get_no_head_and_reach_the_detector():
    rules = RULES.extend("given road: {town, motorway}\nroad = town -> speed < 1300")
    inputs, speed = cars(600)
    road = np.where(speed > 1200, "motorway", "town")
    network = nn.train(rules, torch.nn.Identity(), (inputs, {"speed": speed}), frozen=True)
    outputs = nn.collect(network, (inputs, {"road": road}))
    assert set(outputs) == {"fast_logits", "speed", "speed_std", "features", "road"}

    module = nn.DetectorModule(network, Detector(rules, base=None).fit(outputs))
    fastest = inputs[speed.argmax()].expand(2, -1)
    in_town, on_motorway = module(fastest, {"road": ["town", "motorway"]})
    assert in_town > on_motorway + 1
    with pytest.raises(mlnood.Error, match="rule_loss cannot read what is given"):
        nn.train(rules, torch.nn.Identity(), (inputs, {"speed": speed}), rule_loss=1)


def test_flags_and_open_concepts_are_labelled_as_data_is():
    rules = Rules.parse("flags look: {young, bald}\nconcept land: {de, ...}")
    labels = nn.derive_labels(rules, {"look_labels": [[1, 0]], "land_labels": ["peru"]})
    assert {name: each.item() for name, each in labels.items()} == {
        "young": 1,
        "bald": 0,
        "land": 1,
    }


def test_mistakes_in_the_labels_of_a_number():
    inputs, speed = cars(20)
    for labels, message in [
        ({"fast": speed > 1000}, "the number 'speed' has no labels"),
        ({"speed": speed.index_fill(0, torch.tensor(7), torch.inf)}, "row 7.*infinite"),
    ]:
        with pytest.raises(mlnood.Error, match=message):
            nn.train(RULES, torch.nn.Identity(), (inputs, labels))


def test_from_the_command_line(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    levels = np.tile(np.arange(4, 28), 2)
    for number, level in enumerate(levels):
        pixels = np.zeros((32, 32), np.uint8)
        pixels[:level] = 255
        Image.fromarray(pixels).save(f"{number:02}.png")
    files = [f"{number:02}.png" for number in range(len(levels))]
    pl.DataFrame({"file": files, "level": levels}).write_csv("labels.csv")
    (tmp_path / "a.rules").write_text("number level\nlevel > 2")

    train = [
        "train",
        "a.rules",
        ".",
        "-o",
        "a.network",
        "--backbone",
        "convnet",
        "--batch-size",
        "8",
    ]
    assert "give a table of labels" in cli(*train).err
    assert cli(*train, "--labels", "labels.csv").status == 0
    assert cli("extract", "a.network", ".", "--labels", "labels.csv", "-o", "a.npz").status == 0
    outputs = mlnood.load("a.npz")
    assert np.corrcoef(outputs["level"], outputs["level_labels"])[0, 1] > 0.9
    assert 0 < outputs["level_std"][0] < levels.std()
