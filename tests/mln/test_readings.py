import json
from unittest.mock import patch

import numpy as np
import pytest
import torch

from mlnood import MLN, Error, Rules

SIGNS = MLN(
    Rules.parse("""
concept class: {stop, ahead}
concept color: {red, blue}
stop_is_red: class = stop -> color = red @ 4
class = ahead -> color = blue @ 4
""")
)


def logits(*shape, seed=0):
    return torch.randn(*shape, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))


@pytest.mark.parametrize("reading", ["hard", "expected", "map"])
@pytest.mark.parametrize("confidence", [2.0, 15.0])
def test_the_repair_changes_what_the_networks_are_least_sure_of(reading, confidence):
    data = {"class_logits": [[20.0, 0.0]], "color_logits": [[0.0, confidence]]}
    (row,) = SIGNS.explain(data, reading)
    assert str(row.repair) == "class = stop, but color = blue: color = red would satisfy the rules."
    if reading != "map" or confidence > 4:
        assert row.terms[0].label == "stop_is_red"
        assert row.terms[0].reason.startswith("class = stop (100%), color = blue (")
    assert json.loads(row.to_json())["repair"]["changes"][0]["new"] == "red"


def test_a_row_that_breaks_nothing_needs_no_repair():
    (row,) = SIGNS.explain({"class": ["stop"], "color": ["red"]})
    assert (row.terms, bool(row.repair), row.score) == ([], False, 0)


def test_an_explanation_names_the_objects_that_break_a_rule():
    mln = MLN(
        Rules.parse("""
domain person: {anna, bob, carl, dora, emil}
concept smokes(person)
concept cancer(person)
concept clean_air
smokes(p) -> cancer(p) @ 1
clean_air -> (forall p: not smokes(p)) @ 2
""")
    )
    data = {"smokes": [[0, 0, 1, 0, 0]], "cancer": [[0] * 5], "clean_air": [1]}
    inner, leading = mln.explain(data, "hard")[0].terms
    assert leading.objects == [{"p": "carl"}]
    assert leading.reason == "for p = carl: smokes(carl), not cancer(carl)"
    assert inner.reason == "clean_air, smokes(carl)"


def test_the_expected_reading_is_differentiable(device):
    mln = MLN(
        Rules.parse("""
domain slot: 0..2
concept digit(slot): 0..3
concept odd
odd <-> sum(digit(s) for s in slot) % 2 = 1 @ 2
digit(s) < 3 @ 0.5
""")
    )
    with torch.inference_mode():  # what is compiled here must still serve training later
        mln.score({"digit": torch.zeros(1, 3, device=device), "odd": torch.ones(1, device=device)})
    inputs = [x.to(device).requires_grad_() for x in (logits(2, 3, 4), logits(2))]
    assert torch.autograd.gradcheck(
        lambda digit, odd: mln.score({"digit_logits": digit, "odd_logits": odd}),
        inputs,
        nondet_tol=1e-12,
    )


@pytest.mark.parametrize("reading", ["hard", "expected", "map", "strict"])
def test_scores_do_not_depend_on_batching(reading):
    data = {"class_logits": logits(150_000, 2), "color_logits": logits(150_000, 2, seed=1)}
    some = [0, 65_535, 65_536, 149_999]
    alone = [SIGNS.score({k: v[i : i + 1] for k, v in data.items()}, reading) for i in some]
    torch.testing.assert_close(SIGNS.score(data, reading)[some], torch.cat(alone))


def test_local_search_is_marked_and_lies_between_the_optimum_and_the_start(device):
    rng = np.random.default_rng(0)
    text = "".join(f"concept c{i}\n" for i in range(8))
    text += "".join(f"c{i} -> c{j} @ {rng.normal():.2f}\n" for i in range(8) for j in range(i))
    data = {f"c{i}_logits": 2 * logits(200, seed=i).to(device) for i in range(8)}
    mln = MLN(Rules.parse(text))
    exact = mln.score(data, "map")
    start = mln.score(data, "hard") - sum(x.abs().sigmoid().log() for x in data.values())
    with patch("mlnood.mln.network.GroundNetwork.map_is_exact", False):
        found, rows = mln.score(data, "map"), mln.explain(data, "map")
        assert "local search" in str(next(row for row in rows if row.repair))
    assert ((exact - 1e-9 <= found) & (found <= start + 1e-9)).all()
    assert torch.isclose(found, exact).double().mean() > 0.9
    assert [row.score for row in rows] == pytest.approx(found.tolist())


@pytest.mark.parametrize("most_atoms", [0, 2000], ids=["solver", "trellis"])
def test_local_search_mends_hard_rules_that_no_single_change_does(device, most_atoms):
    text = "given open\n" + "".join(f"concept c{i}\n" for i in range(6))
    text += "".join(f"c{i} <-> c{i + 1} @ hard\n" for i in range(5)) + "open or not c0 @ hard"
    odds = torch.tensor([0.1, 0.2, 0.1, -0.1, -0.05, -0.1], device=device)
    data = {f"c{i}_logits": each.expand(2) for i, each in enumerate(odds)}
    data["open"] = torch.tensor([True, False], device=device)
    mln = MLN(Rules.parse(text))
    exact = mln.score(data, "map")
    with (
        patch("mlnood.mln.network.GroundNetwork.map_is_exact", False),
        patch("mlnood.mln.inference.trellis_builder.MAX_ATOMS", most_atoms),
    ):
        assert not mln.violations(data, "map").any()
        assert all(row.repair.satisfies for row in mln.explain(data))
        if most_atoms:
            torch.testing.assert_close(mln.score(data, "map"), exact)


def test_a_repair_keeps_the_hard_rules_however_sure_the_networks_are():
    mln = MLN(Rules.parse("concept a\nconcept b\nconcept c\na -> b @ hard\na -> c @ hard"))
    [row] = mln.explain({"a_logits": [9.0], "b_logits": [-0.5], "c_logits": [-5.0]})
    assert row.repair.satisfies
    assert [change.atom for change in row.repair.changes] == ["b", "c"]


def test_a_missing_concept_is_refused_unless_marginalised():
    data = {"class_logits": [[9.0, 0.0]]}
    with pytest.raises(Error, match="no column for concept 'color'"):
        SIGNS.score(data)
    blue = 1 / (1 + np.exp(4))
    assert SIGNS.score(data, "hard", missing="marginalise").item() == pytest.approx(4 * blue)
    stop = 1 / (1 + np.exp(-9))
    answer = 4 * (stop * blue + (1 - stop) * (1 - blue))
    assert SIGNS.score(data, missing="marginalise").item() == pytest.approx(answer)


def test_changed_weights_take_effect():
    mln, data = MLN(SIGNS.rules), {"class": ["stop"], "color": ["blue"]}
    assert mln.score(data, "hard").item() == 4
    mln.weights[0] = 7
    assert mln.score(data, "hard").item() == 7
    with pytest.raises(Error, match="2 numbers"):
        mln.weights = [1.0]


def test_an_unknown_reading_lists_the_known_ones():
    with pytest.raises(Error, match="expected, hard, map, strict"):
        SIGNS.score({"class": [0], "color": [0]}, reading="soft")


@pytest.mark.parametrize("reading", ["hard", "expected", "map"])
def test_equal_worlds_tie_exactly(reading, device):
    rng = np.random.default_rng(0)
    text = "".join(f"concept c{i}\n" for i in range(6))
    text += "".join(f"c{i} -> c{j} @ {rng.normal()}\n" for i in range(6) for j in range(i))
    codes = torch.tensor(rng.integers(64, size=1013), device=device)
    scores = MLN(Rules.parse(text)).score({f"c{i}": codes >> i & 1 for i in range(6)}, reading)
    assert all(len(scores[codes == code].unique()) == 1 for code in codes.unique())


@pytest.mark.parametrize("reading", ["hard", "expected", "map"])
def test_similar_concepts_score_the_same_stacked_or_apart(reading, device):
    text = "".join(f"concept b{i}\n" for i in range(12))
    text += "".join(f"concept k{i}: 1..3\n" for i in range(6))
    text += "".join(f"b{i} -> b{(i + 1) % 12} or k{i // 2} = 2 @ {i / 4 - 1}\n" for i in range(12))
    data = {f"b{i}_logits": logits(50, seed=i) for i in range(6)}
    data |= {f"b{i}_probs": logits(50, seed=i).sigmoid() for i in range(6, 12)}
    data |= {f"k{i}_logits": logits(50, 3, seed=i) for i in range(6)}
    data["b0_logits"][3] = torch.nan
    data, mln = {name: column.to(device) for name, column in data.items()}, MLN(Rules.parse(text))
    with patch("mlnood.mln.atoms._FEW", 100):
        apart = mln.score(data, reading, "marginalise")
    torch.testing.assert_close(mln.score(data, reading, "marginalise"), apart)
