import io
import subprocess
import sys
from dataclasses import replace
from xml.etree import ElementTree

import matplotlib
import numpy as np
import pytest
import torch
from sklearn.cross_decomposition import CCA
from sklearn.metrics import roc_curve

import mlnood
from mlnood.report import plots
from mlnood.report.plots.style import plain_label, svg
from mlnood.search.result import Step, Trace

STEPS = [Step(n, s, s - 0.01, 0.002, "") for n, s in enumerate([0.5, 0.9, 0.92, 0.921])]


def drawn_text(figure):
    """What a reader sees, which mathtext would change or fail on."""
    texts = ElementTree.fromstring(svg(figure)).iter("{http://www.w3.org/2000/svg}text")
    return "\n".join("".join(text.itertext()) for text in texts)


def test_names_are_drawn_as_written(world, posterior):
    sets = {name: world.detector.score(data) for name, data in world.outliers.items()}
    inliers = world.detector.score(world.inliers)
    for figure in plots.roc(inliers, sets), plots.scores(inliers, sets):
        text = drawn_text(figure)
        assert world.hostile[1] in text and "_under" in text
    for figure in (
        plots.weights(world.detector),
        plots.broken(world.detector, world.inliers, world.outliers),
        plots.forest(posterior),
        plots.shrinkage(posterior),
        plots.trace(posterior),
    ):
        text = drawn_text(figure)
        assert "costs $1^^$ or $2" in text and world.hostile[2] in text
    assert "$a_$ \\$" in drawn_text(plots.search(Trace("$a_$ \\$", STEPS, 2)))


def test_characters_that_no_file_can_hold_are_spelt_out():
    assert "\\x00\\uffff\\udcff" in drawn_text(plots.scores([1, 2], {"\0\uffff\udcff": [3]}))


def test_a_long_label_keeps_both_ends():
    lines = plain_label("start " + "word " * 100 + "end", 30, 2).split("\n")
    assert lines[0].startswith("start") and lines[1].endswith("end")
    assert len(lines) == 2 and max(map(len, lines)) <= 30


def test_the_users_settings_neither_apply_nor_change():
    with matplotlib.rc_context({"text.usetex": True, "font.size": 30}):
        before = dict.copy(matplotlib.rcParams)
        assert "inliers" in drawn_text(plots.scores([1, 2, 3]))
        assert dict.copy(matplotlib.rcParams) == before


def test_a_plot_shows_in_a_notebook_without_pyplot():
    code = (
        "import sys; from mlnood.report import plots; "
        "assert plots.roc([1, 2], [3])._repr_png_()[1:4] == b'PNG'; "
        "assert 'matplotlib.pyplot' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize("digits", [0, 8])
def test_the_roc_curve_is_scikit_learns(digits, device):
    random = np.random.default_rng(0)
    low, high = random.normal(size=500).round(digits), random.normal(1, size=200).round(digits)
    figure = plots.roc(torch.tensor(low, device=device), torch.tensor(high, device=device))
    rates, caught = figure.axes[0].lines[0].get_data()
    alarms, hits, _ = roc_curve(np.arange(700) >= 500, np.append(low, high))
    assert caught == pytest.approx(np.interp(rates + 1e-12, alarms, hits), abs=1e-6)


@pytest.mark.parametrize(
    "scores", [[3.0], [0.0] * 50, [0.0] * 49 + [1e6], np.geomspace(1e-9, 1e9, 50), [-1e-9, -2e-9]]
)
def test_any_spread_of_scores_can_be_drawn(scores):
    figure = plots.scores(scores, scores)
    figure.savefig(io.BytesIO(), dpi=30)
    heights, edges, _ = figure.axes[0].patches[0].get_data()
    assert heights.max() > 0 and (np.diff(edges) > 0).all()


def test_calibration_shows_the_share_flagged_and_each_tail(world):
    promise, energy, rules = plots.calibration(world.detector, world.inliers).axes
    alphas, flagged = promise.lines[1].get_data()
    p_values = world.detector.p_value(world.inliers).numpy()
    assert np.nan_to_num(flagged) == pytest.approx((p_values[:, None] <= alphas).mean(0))
    raw = world.detector.parts(world.inliers)["energy"].numpy()
    at, observed = energy.lines[0].get_data()
    assert observed == pytest.approx((raw[:, None] >= at).mean(0))
    assert energy.lines[1].get_ydata() == pytest.approx(observed, abs=0.12)
    assert rules.get_title("left") == "rules"


def test_many_rules_are_cut_to_the_heaviest():
    text = "".join(f"concept c{i}\nc{i} @ {-i}\n" for i in range(60)) + "c0 or c1 @ hard"
    figure = plots.weights(mlnood.MLN(mlnood.Rules.parse(text)), top=3)
    labels = [label.get_text() for label in figure.axes[0].get_yticklabels()]
    assert labels == ["c0 or c1", "c59", "c58"]
    assert [bar.get_width() for bar in figure.axes[0].patches[:2]] == [-59, -58]
    assert "3 heaviest of 61" in drawn_text(figure) and "hard" in drawn_text(figure)


def test_the_forest_has_the_free_weights_intervals_and_any_warning(posterior):
    figure = plots.forest(posterior)
    ends = sorted(tuple(line[:, 0]) for line in figure.axes[0].collections[0].get_segments())
    assert ends == sorted(zip(*(end[:2].tolist() for end in posterior.interval()), strict=True))
    doubted = replace(posterior, problems=["it diverged"], diverged=~posterior.diverged)
    for plot in plots.forest, plots.shrinkage, plots.trace:
        assert "cannot be trusted" in plot(doubted).get_suptitle()
    assert not plots.trace(replace(posterior, problems=[])).get_suptitle()


def test_the_search_trace_marks_the_choice():
    seen, held, chosen = plots.search(Trace("auroc", STEPS, 2)).axes[0].lines
    assert seen.get_ydata() - held.get_ydata() == pytest.approx(0.01)
    assert chosen.get_xdata()[0] == 2
    assert "held out" not in drawn_text(plots.search(Trace("x", [Step(0, 1, None, None, "")], 0)))


def test_the_canonical_view_agrees_with_scikit_learn(device):
    random = np.random.default_rng(0)
    features = random.normal(size=(300, 5)) * [1, 1, 1, 1, 9]
    scores = features[:, 0] - features[:, 1] + random.normal(size=300)
    variates = CCA(1).fit_transform(features, scores)
    expected = np.corrcoef(variates[0].ravel(), variates[1].ravel())[0, 1]
    given = torch.tensor(features, device=device), torch.tensor(scores, device=device), scores > 1
    dots = plots.canonical(*given).axes[0].collections[0]
    (x, y), colours = dots.get_offsets().data.T, dots.get_array().data
    assert np.corrcoef(x, colours)[0, 1] == pytest.approx(expected)
    assert np.corrcoef(x, y)[0, 1] == pytest.approx(0, abs=1e-9)
    assert abs(np.corrcoef(y[colours.argsort()], features[scores.argsort(), 4])[0, 1]) > 0.99
    assert f"R² = {expected**2:.2f}, AUROC 100.0" in plots.rtl(*given).axes[0].get_title("left")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda w: plots.roc([1, 2], None), "some outliers"),
        (lambda w: plots.scores([]), "one for each row"),
        (lambda w: plots.scores([1], {"far": [0, np.nan]}), "'far' scores are not finite in row 1"),
        (lambda w: plots.weights(w.rules), "needs an MLN"),
        (lambda w: plots.weights(w.detector, top=0), "top must be"),
        (lambda w: plots.rtl(np.eye(3), [1, 1, 1]), "scores that differ"),
        (lambda w: plots.canonical(np.eye(3), [1, 2, 3], [0, 1]), "each of the 3 rows"),
    ],
)
def test_mistakes_are_named(world, call, message):
    with pytest.raises(mlnood.Error, match=message):
        call(world)
