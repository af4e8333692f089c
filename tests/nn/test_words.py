import json
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from tiny_models import tiny_model
from torch.nn.functional import normalize

import mlnood
from mlnood import Rules, nn
from mlnood.nn import words as words_module
from mlnood.nn.images import images_and_any_labels
from mlnood.nn.learning import held_out_rows
from mlnood.nn.pretrained import Pretrained
from mlnood.nn.sharpening import Layer, sharpened

TEXT = """
concept class: {stop, parking, limit}
concept color: {red, blue}
class = parking <-> color = blue
"""
RULES = Rules.parse(TEXT)
WITH_LEVEL = Rules.parse(TEXT + "number level\nlevel < 100")
RANDOM = np.random.default_rng(0)
PICTURE = Image.fromarray(RANDOM.integers(256, size=(20, 24, 3), dtype=np.uint8))


@pytest.fixture(scope="module")
def clip(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("clip"), "clip")


@torch.no_grad()
def outputs(network, *pictures):
    return network(torch.stack([network.prepare(picture) for picture in pictures]))


@pytest.mark.parametrize("kind", ["clip", "siglip"])
def test_logits_are_the_models_own(tmp_path, kind):
    folder = tiny_model(tmp_path, kind)
    import transformers

    prompts = {"color": {"prompt": "a {}", "prompts": {"Blue": "something blue"}}}
    network = nn.from_words(RULES, prompts, model=folder)
    tokens = transformers.AutoTokenizer.from_pretrained(folder)(
        ["a red", "something blue"], padding="max_length", max_length=8, return_tensors="pt"
    )
    model = transformers.AutoModel.from_pretrained(folder)
    expected = model(tokens["input_ids"], network.prepare(PICTURE)).logits_per_image
    found = outputs(network, PICTURE)["color_logits"]
    torch.testing.assert_close(found.diff(), expected.diff(), atol=1e-5, rtol=1e-4)


def test_each_view_is_seen_once_and_by_its_own_concepts_alone(clip, tmp_path, monkeypatch):
    rules = Rules.parse(TEXT + "concept is_red\nconcept stop")
    left = {"region": [0, 0, 0.5, 1]}
    network = nn.from_words(
        rules, {"class": {"grey": True}, "color": left, "stop": left}, model=clip
    )
    network.save(tmp_path / "n")
    network = nn.ConceptNetwork.load(tmp_path / "n")
    seen, forward = [], Pretrained.forward
    monkeypatch.setattr(
        Pretrained, "forward", lambda *both: seen.append(len(both[1])) or forward(*both)
    )
    painted = PICTURE.copy()
    painted.paste("red", (12, 0, 24, 20))
    found = outputs(network, PICTURE, painted, PICTURE.convert("L").convert("RGB"))
    assert seen == [9]

    def same(column, row):
        return torch.allclose(found[column][0], found[column][row], atol=1e-5)

    assert same("color_logits", 1) and same("stop_logits", 1) and same("class_logits", 2)
    assert not (same("is_red_logits", 1) or same("class_logits", 1) or same("color_logits", 2))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[colour]", "unknown concept 'colour'.*did you mean 'color'"),
        ("[color]\ngray = true", r"p.toml, \[color\]: unknown setting 'gray'.*did you mean 'grey'"),
        ("[color]\nprompt = 'a sign'", "needs {} where"),
        ("[color]\nprompts = { bleu = 'x' }", "did you mean 'blue'"),
        ("[color]\nprompts = ['x', 'y']", "go by value"),
        ("[color]\nprompts = { red = 3 }", "must be a text"),
        ("[color]\nregion = [10, 10, 50, 50]", "as shares of the picture"),
        ("color = 'a {}'", "expected a table"),
        ("[color", "not valid TOML"),
    ],
)
def test_mistakes_in_prompts_are_named(tmp_path, text, message):
    (tmp_path / "p.toml").write_text(text, encoding="utf-8-sig")
    with pytest.raises(mlnood.Error, match=message):
        nn.from_words(RULES, tmp_path / "p.toml")


def test_what_words_cannot_judge_is_refused(clip, tmp_path):
    with pytest.raises(mlnood.Error, match=r"'level' has no labels.*measure it"):
        nn.from_words(WITH_LEVEL, model=clip)
    with pytest.raises(mlnood.Error, match="cannot tell its objects apart"):
        nn.from_words(Rules.parse("domain slot: 1..2\nconcept full(slot)"), model=clip)
    with pytest.raises(mlnood.Error, match="cannot read words"):
        nn.from_words(RULES, model=tiny_model(tmp_path))


def test_examples_put_wrong_words_right(clip, tmp_path):
    for color in ("red", "blue"):
        (tmp_path / color).mkdir()
        Image.new("RGB", (9, 9), color).save(tmp_path / color / "1.png")
    (tmp_path / "p.toml").write_text(
        "[color]\nprompts = { red = 'a', blue = 'a' }\nexamples = { red = 'red', blue = 'blue' }"
    )
    network = nn.from_words(RULES, tmp_path / "p.toml", model=clip)
    found = outputs(network, *(Image.new("RGB", (9, 9), each) for each in ("crimson", "royalblue")))
    assert found["color_logits"].argmax(1).tolist() == [0, 1]


def test_measurements_join_the_concepts(clip, tmp_path):
    network = nn.from_words(WITH_LEVEL, model=clip, measure=lambda each: {"Level": each.width})
    PICTURE.save(tmp_path / "a.png")
    found = nn.collect(network, nn.ImageFiles(tmp_path, network.prepare))
    plain = outputs(nn.from_words(RULES, model=clip), PICTURE)
    assert found["level"].tolist() == [24]
    torch.testing.assert_close(found["color_logits"], plain["color_logits"])

    network.save(tmp_path / "n")
    with pytest.raises(mlnood.Error, match="needs the function that measures level"):
        nn.ConceptNetwork.load(tmp_path / "n")
    for result, message in (
        ({"level": np.nan}, "gave nan"),
        ({"levl": 1}, "mean 'levl'"),
        (3, "int"),
    ):
        broken = nn.ConceptNetwork.load(tmp_path / "n", lambda _, result=result: result)
        with pytest.raises(mlnood.Error, match=f"a.png: .*{message}"):
            nn.collect(broken, nn.ImageFiles(tmp_path, broken.prepare))


def world(rows, recoloured=False):
    """Features in which class stands out, and colour is faint; and their classes."""
    classes = torch.arange(rows) % 3
    is_blue = (classes == 1) ^ recoloured
    features = 0.01 * torch.from_numpy(RANDOM.normal(size=(rows, 12))).float()
    features[:, :3] += 0.15 * torch.eye(3)[classes]
    features[:, 3] += 0.06 * (is_blue.float() - 0.5)
    features[:, 4] += 1
    return normalize(features), classes


def test_sharpened_words_see_a_colour_that_a_fitted_layer_does_not():
    (features, classes), (recoloured, _) = world(900), world(300, recoloured=True)
    is_blue = (classes == 1).long()
    biased = Layer(100 * torch.stack([-torch.eye(12)[3], torch.eye(12)[3]]), torch.tensor([8, 0.0]))
    words = sharpened(biased, features, is_blue)
    network = nn.train(RULES, torch.nn.Identity(), (features, classes), frozen=True)

    def right(logits, truth):
        return (logits.argmax(1) == truth).double().mean()

    assert right(biased.logits(features), is_blue) < 0.8
    assert right(words.logits(features), is_blue) > 0.99
    assert right(words.logits(recoloured), 1 - is_blue[:300]) > 0.9
    assert right(network(recoloured)["color_logits"], 1 - is_blue[:300]) < 0.1
    fitted = nn.collect(network, features)
    by_words = fitted | {"color_logits": words.logits(features)}
    assert nn.own_evidence(RULES, fitted)["color"] < 0.1
    assert nn.own_evidence(RULES, by_words)["color"] > 0.6


def test_whole_groups_are_held_out_from_every_class():
    groups = np.repeat(np.arange(61), 5)
    classes = np.r_[groups[:300] % 3, [3] * 5]
    held_out = held_out_rows(groups, classes, 0.25)
    assert not set(groups[held_out]) & set(groups[~held_out])
    assert np.bincount(classes[held_out], minlength=4).tolist() == [25, 25, 25, 0]


@pytest.fixture
def signs(tmp_path, monkeypatch):
    """Each class has a bar in its own place."""
    monkeypatch.chdir(tmp_path)
    Path("signs.rules").write_text(TEXT)
    for place, name in enumerate(RULES.concepts[0].values):
        Path("good", name).mkdir(parents=True)
        for index in range(40):
            sign(place, name == "parking").save(f"good/{name}/{index}.png")


def sign(place, is_blue):
    pixels = RANDOM.integers(40, size=(16, 16, 3)) + ((0, 0, 180) if is_blue else (180, 0, 0))
    pixels[5 * place : 5 * place + 5] = 255
    return Image.fromarray(pixels.astype(np.uint8))


@pytest.fixture(autouse=True)
def same_draws_in_any_order_of_tests():
    RANDOM.bit_generator.state = np.random.default_rng(1).bit_generator.state


@pytest.fixture
def knows_colours(monkeypatch, clip):
    """A random model knows no words. This gives it those for colours, as training would have."""
    plain = nn.from_words(RULES, model=clip)
    features = outputs(plain, *(sign(place, blue) for blue in (0, 1) for place in range(3)))
    red, blue = features["features"].view(2, 3, -1).mean(1)
    weights = 20 * torch.stack([red - blue, blue - red])
    monkeypatch.setattr(words_module._TextModel, "weights", lambda _, texts: weights)


def test_one_command_learns_and_one_explains(signs, clip, knows_colours, cli):
    result = cli("learn", "signs.rules", "good", "--backbone", clip, "-o", "m", "--json")
    judges = {row["concept"]: row["judged by"] for row in json.loads(result.out)["table"]}
    assert judges == {"class": "labels", "color": "sharpened words"}
    assert "held out" in result.out
    sign(0, is_blue=True).save("blue_stop.png")
    assert "blue_stop.png: OUTLIER" in cli("inspect", "m", "blue_stop.png").out
    Path("m.network").unlink()
    assert "there is no m.network" in cli("inspect", "m", "blue_stop.png").err


def test_useless_words_give_way_to_labels(signs, clip, cli, monkeypatch):
    monkeypatch.setattr(words_module._TextModel, "weights", lambda _, texts: torch.zeros(2, 12))
    said = cli("train", "signs.rules", "good", "--backbone", clip, "-o", "n").err
    assert "words" not in said.partition("Measured")[0]
    assert "color 100.0%" in cli("extract", "n", "good", "-o", "val.npz").err


def test_pictures_without_labels_and_with_a_measurement(signs, clip, cli):
    Path("level.rules").write_text(str(WITH_LEVEL))
    Path("mine.py").write_text("def width(picture):\n    return {'level': picture.width}\n")
    measure = "--measure", "mine.py:width"
    result = cli("learn", "level.rules", "good/stop", "--backbone", clip, *measure, "-o", "m")
    assert "no labels" in result.err and "Measured on 40 pictures." in result.out
    sign(0, is_blue=False).resize((300, 16)).save("wide.png")
    assert "wide.png: OUTLIER" in cli("inspect", "m", "wide.png", *measure).out
    assert (
        "did you mean 'width'" in cli("inspect", "m", "wide.png", "--measure", "mine.py:widt").err
    )

    assert not cli("extract", "signs.rules", "good", "--backbone", clip, "-o", "a.npz").status
    assert mlnood.load("a.npz")["color_logits"].shape == (120, 2)
    Path("good/stop").rename("good/stpo")
    assert (
        "did you mean 'stop'"
        in cli("learn", "signs.rules", "good", "--backbone", clip, "-o", "m").err
    )


def test_with_few_labelled_pictures_up_to_half_calibrate(
    signs, clip, knows_colours, cli, monkeypatch
):
    # A random model takes some of these pictures for near copies, which cannot be parted.
    monkeypatch.setattr(
        "mlnood.nn.learning._groups_of_copies", lambda rows, _: np.arange(len(rows))
    )

    def keep(pictures):
        for path in Path("good").glob("*/*.png"):
            if int(path.stem) >= pictures:
                path.unlink()
        return cli("learn", "signs.rules", "good", "--backbone", clip, "-o", "m")

    result = keep(20)
    assert "labels of class, so that good/limit/0.png is 'limit'" in result.err
    assert 19 <= int(result.out.partition("Measured on ")[2].split()[0]) <= 30
    assert "of the 30 can be spared" in keep(10).err


def test_numbered_folders_are_labels_only_if_all_are_indices(signs):
    def labels(*names):
        for folder, name in zip(sorted(Path("good").iterdir()), names, strict=True):
            folder.rename(folder.with_name(name))
        return images_and_any_labels(RULES, "good", nn.ConvNet().prepare)[1]

    assert set(labels("00", "01", "02")["class_labels"]) == set(RULES.concepts[0].values)
    assert not labels("1", "2", "3")  # as days are


def test_image_paths_may_be_patterns_and_are_checked_first(signs, clip, cli):
    result = cli("extract", "signs.rules", "good/stop/1?.png", "--backbone", clip, "--json")
    assert result.out.count("good/stop/") == 10
    for command in "learn", "train", "extract":
        result = cli(command, "signs.rules", "god", "--backbone", "/no/model", "-o", "m.npz")
        assert "there is no image or folder god" in result.err


def test_a_measurement_that_fails_names_its_picture(signs, clip):
    network = nn.from_words(WITH_LEVEL, model=clip, measure=lambda picture: {"level": 1 / 0})
    with pytest.raises(ZeroDivisionError, match="The picture was good/stop/0"):
        nn.collect(network, nn.ImageFiles("good/stop", network.prepare))


def test_outliers_train_what_the_rules_assert(signs, clip, knows_colours):
    Path("other").mkdir()
    for index in range(10):
        Image.new("RGB", (9, 9), (0, 120 + 10 * index, 0)).save(f"other/{index}.png")
    rules = Rules.parse(TEXT + "concept is_sign\nis_sign")
    learned = nn.learn(rules, "good", outliers="other", model=clip)
    assert learned.findings.judged_by["is_sign"] == "labels"
    found = outputs(learned.network, sign(0, False), Image.new("RGB", (9, 9), "green"))
    assert (found["is_sign_logits"] > 0).tolist() == [True, False]
