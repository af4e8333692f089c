"""Partial pooling, contrasts, and their plots."""

import json
from itertools import combinations

import numpy as np
import polars
import pytest
import torch

import mlnood
from mlnood import MLN, Rules, posterior
from mlnood.bayes import Posterior
from mlnood.bayes.priors import horseshoe_variance
from mlnood.errors import DataError, SettingError
from mlnood.report import plots

RULES = Rules.parse("concept a\nconcept b\nconcept c\nsame: a -> b\nmoves: c\na @ 0.5")
WEIGHTS = {"north": [1.5, 1, 0.5], "south": [1.5, -1, 0.5], "west": [1.5, 1, 0.5]}
SETS = {
    name: MLN(RULES.with_weights(weights)).sample(400, seed)
    for seed, (name, weights) in enumerate(WEIGHTS.items())
}
DATA = {key: np.concatenate([each[key] for each in SETS.values()]) for key in "abc"}
DATA["site"] = np.repeat(list(SETS), 400)
SHORT = {"chains": 1, "draws": 20, "warmup": 10}


@pytest.fixture(scope="module")
def post():
    return posterior(RULES, DATA, group="site", chains=2, draws=500, workers=1)


def named(post):
    return {(each["group"], each["rule"]) for each in post.differences().records()}


def test_the_rule_that_differs_is_named(post):
    assert named(post) == {("south", "moves")} and "moves in south (-" in str(post)
    for name, weights in WEIGHTS.items():
        own = post.groups[name]
        assert own.samples.shape == post.samples.shape and own.rows == 400
        assert own.mean.tolist() == pytest.approx(weights, abs=0.35)
    assert post.mean.tolist() == pytest.approx(WEIGHTS["north"], abs=0.35) and post.rows == 1200
    assert json.loads(post.to_json())["groups"] == dict.fromkeys(SETS, 400)


@pytest.mark.parametrize(
    ("values", "names"),
    [
        (np.array(["2024-01-01", "2024-02-01"], "M8[us]"), ["2024-01-01", "2024-02-01"]),
        (np.array([0.1, 20], "float32"), ["0.1", "20"]),
        (np.array(["EU", "NA"]), ["EU", "NA"]),
    ],
)
def test_groups_are_named_as_their_values_are_written(values, names):
    rows = polars.DataFrame(DATA | {"site": values.repeat(600)})
    post = posterior(RULES, rows, group="site", method="laplace", **SHORT)
    assert list(post.groups) == names and post.contrast(*values).names == tuple(names)


def test_a_gap_in_a_pandas_column_is_no_group():
    pandas = pytest.importorskip("pandas")
    sites = pandas.array([*DATA["site"][1:], pandas.NA], "string")
    with pytest.raises(DataError, match="each row needs a group"):
        posterior(RULES, pandas.DataFrame(DATA | {"site": sites}), group="site")


@pytest.mark.parametrize("names", [("", "a", "b"), (1, "1", 2)])
def test_each_data_set_needs_its_own_name(names):
    with pytest.raises(DataError, match="a name of its own"):
        posterior(RULES, dict(zip(names, SETS.values(), strict=True)))


def test_rows_are_left_out_only_in_the_groups_in_which_they_were_fitted(post):
    pytest.importorskip("arviz")
    for sites in DATA["site"][::-1], np.repeat(["x", "y", "z"], 400):
        with pytest.raises(DataError, match="in the same groups"):
            post.loo(DATA | {"site": sites})


def test_pooling_narrows_a_weight_that_groups_share():
    settings = {"method": "laplace", "draws": 500}
    pooled = posterior(RULES, dict.fromkeys("pqrs", SETS["north"]), **settings).groups["p"]
    assert (pooled.sd[:2] < 0.7 * posterior(RULES, SETS["north"], **settings).sd[:2]).all()


@pytest.mark.parametrize("seed", range(2))
def test_three_of_thirty_rules_that_differ_in_one_of_eight_groups(seed):
    rng, names = np.random.default_rng(seed), [f"x{i}" for i in range(10)]
    pairs = rng.permutation(list(combinations(names, 2)))[:30]
    rules = Rules.parse("\n".join([*(f"concept {n}" for n in names), *map(" -> ".join, pairs)]))
    weights = np.tile(rng.normal(0, 0.5, 30), (8, 1))
    weights[3, :3] += [1.5, -1.5, 1.5]
    data = {
        g: MLN(rules.with_weights(own)).sample(2000, 8 * seed + g) for g, own in enumerate(weights)
    }
    found = named(posterior(rules, data, chains=1, draws=300, warmup=100))
    planted = {("3", rule.label) for rule in rules[:3]}
    assert planted <= found and len(found - planted) <= 1


def test_two_groups_match_importance_sampling_from_the_prior():
    """Either group may be the one that departs, so the population's weight has two modes."""
    rng, size, held = np.random.default_rng(0), 400_000, np.array([[24], [9]])
    spread = horseshoe_variance(rng.standard_cauchy((2, size)), 0.1 * rng.standard_cauchy(size), 2)
    population = rng.normal(0, 2, size)
    by_group = population + rng.normal(0, spread**0.5)
    fit = (held * by_group - 30 * np.logaddexp(0, by_group)).sum(0)
    draws, mass = np.vstack([population, by_group]), np.exp(fit - fit.max())
    mean = np.average(draws, 1, mass)
    sd = np.average((draws - mean[:, None]) ** 2, 1, mass) ** 0.5

    data = {name: {"a": np.arange(30) < count} for name, count in zip("xy", held, strict=True)}
    post = posterior(Rules.parse("concept a\na"), data, "normal", scale=2, chains=1, draws=4000)
    found = [post, *post.groups.values()]
    np.testing.assert_allclose([each.mean.item() for each in found], mean, atol=0.06)
    np.testing.assert_allclose([each.sd.item() for each in found], sd, rtol=0.08)
    assert named(post) == {("x", "a"), ("y", "a")}


@pytest.mark.parametrize("method", ["svi", "laplace"])
def test_approximations_agree(post, method):
    quick = posterior(RULES, DATA, group="site", method=method, steps=60, chains=1)
    assert named(quick) == named(post) and not quick.problems
    torch.testing.assert_close(
        quick.groups["south"].mean, post.groups["south"].mean, atol=0.1, rtol=0
    )


def test_contrasts(post):
    found = post.contrast("north", "south")
    expected = post.groups["north"].samples - post.groups["south"].samples
    assert torch.equal(found.samples, expected[..., :2]) and found.differs.tolist() == [False, True]
    assert torch.equal(post.groups["north"].contrast(post.groups["south"]).samples, found.samples)
    moves = found.records()[1]
    assert 1.6 < moves["low"] < moves["mean"] < moves["high"] < 2.7 and "in 1: moves" in str(found)
    assert (
        post.contrast("south").mean[1] < -1.5 and not post.contrast("north", "west").differs.any()
    )


def test_two_posteriors_are_independent_whatever_their_seeds_and_rules():
    first = posterior(RULES, SETS["north"], "normal", chains=1, draws=600)
    second = posterior(RULES.select([1, 0, 2]), SETS["south"], "normal", chains=2, draws=200)
    found = first.contrast(second)
    assert found.labels == ["same", "moves"] and found.differs.tolist() == [False, True]
    alike = first.contrast(posterior(RULES, SETS["west"], "normal", chains=1, draws=600))
    torch.testing.assert_close(alike.samples.std((0, 1)), first.sd[:2] * 2**0.5, rtol=0.2, atol=0)


def test_every_form_of_the_groups_gives_the_same_draws(tmp_path, monkeypatch):
    expected = posterior(RULES, DATA, group="site", **SHORT).samples
    shuffled = polars.DataFrame(DATA).sample(fraction=1, shuffle=True, seed=0)
    shuffled.write_csv(tmp_path / "rows.csv")
    counts = {name: MLN(RULES).count(rows) for name, rows in SETS.items()}
    monkeypatch.setattr("mlnood.mln.CompiledRules.chunk_rows", lambda self, table: 500)
    for data in SETS, counts, shuffled, mlnood.load(tmp_path / "rows.csv"):
        assert torch.equal(posterior(RULES, data, group="Site", **SHORT).samples, expected)


@pytest.mark.parametrize(
    ("values", "names"),
    [
        (np.array([10.0, 9.0]), ["9", "10"]),
        (torch.tensor([10, 9]), ["9", "10"]),
        (np.array(["2024-02", "2024-01"], "datetime64[M]"), ["2024-01", "2024-02"]),
    ],
)
def test_groups_are_named_by_text(values, names):
    post = posterior(RULES, DATA | {"site": values[np.arange(1200) % 2]}, group="site", **SHORT)
    assert list(post.groups) == names
    assert post.groups[int(names[0]) if names[0].isdecimal() else names[0]].rows == 600


def test_each_group_has_its_own_detector_and_predictions(post):
    row = {"a": [1], "b": [1], "c": [0]}
    north, south = (
        post.groups[name].detector(SETS[name], base=None) for name in ("north", "south")
    )
    assert north.mln.score(row) > 0 > south.mln.score(row)
    assert (post.check(DATA).p_values > 0.05).all()
    assert post.check(SETS["south"]).p_values[1] < 0.05  # as rows of no known group
    pooled = posterior(RULES, DATA, method="laplace")
    assert post.compare(pooled, DATA).difference > 50


def test_saving_and_loading(post, tmp_path):
    post.save(tmp_path / "groups.posterior")
    loaded = Posterior.load(tmp_path / "groups.posterior")
    assert loaded.to_json() == post.to_json() and loaded.group == "site"
    assert loaded.contrast("north", "south").to_json() == post.contrast("north", "south").to_json()


def test_plots(post):
    (axes,) = plots.groups(post).axes
    assert [label.get_text() for label in axes.get_yticklabels()] == ["moves", "same"]
    south = axes.collections[3].get_offsets()[:, 0]
    np.testing.assert_allclose(south, post.groups["south"].mean[[1, 0]])
    found = post.contrast("north", "south")
    (axes,) = plots.contrast(found).axes
    assert axes.lines[0].get_xdata().tolist() == [found.mean[1]]


@pytest.mark.parametrize(
    ("site", "message"),
    [
        (["north"] * 1200, "two groups or more"),
        (["north", None] * 600, "row 1, column 'site'.*empty"),
        ([1.0, np.nan] * 600, "row 1, column 'site'.*empty"),
        (np.arange(1200), "more than 500 groups"),
        (np.ones((1200, 2)), "one value for each row"),
    ],
)
def test_bad_groups(site, message):
    with pytest.raises(DataError, match=message):
        posterior(RULES, DATA | {"site": site}, group="site")


def test_mistakes_are_named(post):
    with pytest.raises(DataError, match="did you mean 'site'"):
        posterior(RULES, DATA, group="sites")
    with pytest.raises(SettingError, match="did you mean 'north'"):
        post.contrast("nort", "south")
    with pytest.raises(SettingError, match="no groups"):
        post.groups["north"].contrast("north", "south")
    with pytest.raises(SettingError, match="counts have no columns"):
        posterior(RULES, MLN(RULES).count(DATA), group="site")


@pytest.mark.parametrize(
    "how", ["all.npz --group site --plots .", "north.npz south.npz west.npz --group-by-file"]
)
def test_the_command(cli, tmp_path, monkeypatch, how):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.rules").write_text(str(RULES))
    for name, rows in (SETS | {"all": DATA}).items():
        np.savez(name, **rows)
    words = f"posterior a.rules {how} --method laplace --draws 200 --contrast north south --json"
    result = json.loads(cli(*words.split()).out)
    assert [(each["group"], each["rule"]) for each in result["differences"]] == [("south", "moves")]
    assert [each["differs"] for each in result["contrast"]["table"]] == [False, True]
    assert (tmp_path / "groups.png").exists() == ("site" in how)
