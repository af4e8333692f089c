"""Leave-one-out, and the export to ArviZ."""

import json

import numpy as np
import pytest
import torch
from matplotlib import pyplot

from mlnood import MLN, Rules, posterior
from mlnood.errors import DataError, SettingError

arviz = pytest.importorskip("arviz")

TWO = Rules.parse("concept a\nconcept b\na -> b\nb")
TIMES = np.array([9, 14, 3, 14])  # of the rows with (a, b) = 00, 01, 10 and 11
DATA = {"a": np.repeat([0, 0, 1, 1], TIMES), "b": np.repeat([0, 1, 0, 1], TIMES)}


@pytest.fixture(scope="module")
def post():
    return posterior(TWO, DATA, "normal", scale=2, chains=2, draws=1000, workers=1)


def test_loo_matches_refitting_without_each_row(post):
    """Each refit is exact, by summing over a grid of the weights."""
    grid = np.stack(np.meshgrid(*[np.linspace(-8, 8, 201)] * 2), -1).reshape(-1, 2)
    potential = grid @ np.array([[1, 0], [1, 1], [0, 0], [1, 1]]).T
    log_p = potential - np.logaddexp.reduce(potential, 1, keepdims=True)
    refitted = []
    for world, without in enumerate(TIMES - np.eye(4)):
        mass = np.exp(log_p @ without - (grid**2).sum(1) / 8)
        refitted.append(np.log(np.average(np.exp(log_p[:, world]), weights=mass)))

    found = post.loo(DATA)
    assert found.times.tolist() == TIMES.tolist() and found.first_row.tolist() == [0, 9, 23, 26]
    np.testing.assert_allclose(found.pointwise, refitted, atol=0.06)
    assert abs(found.elpd - TIMES @ refitted) < found.standard_error / 5
    assert 1 < found.p_loo < 2.5 and not found.unreliable


def test_arviz_agrees_with_loo_and_can_compare_and_plot(post):
    exported, found = post.to_arviz(DATA), post.loo(DATA)
    theirs = arviz.loo(exported, reff=1.0)
    assert [theirs.elpd_loo, theirs.se, theirs.p_loo] == pytest.approx(
        [found.elpd, found.standard_error, found.p_loo]
    )
    rival = posterior(TWO[1:], DATA, "normal", chains=1, draws=300)
    table = arviz.compare({"both": exported, "one": rival.to_arviz(DATA)})
    paired = found.compare(rival.loo(DATA))
    assert table.index[0] == "both" and paired.difference > 0
    assert [table["elpd_diff"].max(), table["dse"].max()] == pytest.approx(
        [paired.difference, paired.standard_error], abs=0.02
    )
    assert (arviz.bfmi(exported) > 0.7).all()
    replicas = exported.posterior_predictive["broken"].values
    assert replicas.mean() == pytest.approx(
        exported.observed_data["broken"].values.mean(), abs=0.05
    )
    arviz.plot_ppc(exported, num_pp_samples=5)
    arviz.plot_loo_pit(exported, y="broken", n_unif=5)
    pyplot.close("all")


def test_groups_given_facts_and_rows_that_were_left_out():
    rules = Rules.parse("given wet\nconcept a\nconcept b\nwet -> a\nb\na or b @ hard")
    rng = np.random.default_rng(0)
    wet, site = rng.random((2, 300)) < 0.5
    b = np.where(rng.random(300) < np.where(site, 0.9, 0.2), 1.0, 0.0)
    b[:5] = np.nan
    data = {"wet": wet, "a": rng.random(300) < np.where(wet, 0.95, 0.5), "b": b, "site": site * 1}
    post = posterior(rules, data, group="site", missing="marginalise", chains=1, draws=200)
    found, exported = post.loo(data, "marginalise"), post.to_arviz(data, "marginalise")
    fitted = np.flatnonzero(data["a"] + b > 0)
    assert (
        found.rows == len(fitted)
        and exported.log_likelihood["row"].values.tolist() == fitted.tolist()
    )
    assert arviz.loo(exported, reff=1.0).elpd_loo == pytest.approx(found.elpd)
    assert exported.posterior["group_weights"].dims[2:] == ("group", "rule")

    replicas = exported.posterior_predictive["broken"].values.mean((0, 1))
    observed = exported.observed_data["broken"].values
    for own in site[fitted], ~site[fitted], wet[fitted]:
        assert replicas[own].mean() == pytest.approx(observed[own].mean(), abs=0.1)
    shared = posterior(rules, data, missing="marginalise", chains=1, draws=200)
    paired = shared.loo(data, "marginalise").compare(found)
    table = arviz.compare({"groups": exported, "shared": shared.to_arviz(data, "marginalise")})
    assert [-paired.difference, paired.standard_error] == pytest.approx(
        [table["elpd_diff"].max(), table["dse"].max()], abs=0.05
    )
    with pytest.raises(DataError, match="needs its group: pass the column 'site'"):
        post.loo({name: data[name] for name in ("wet", "a", "b")}, "marginalise")


def test_loo_says_when_one_row_decides_a_weight():
    data = {"a": np.arange(200) > 0}
    post = posterior(Rules.parse("concept a\na"), data, "normal", scale=50, chains=1, draws=2000)
    found = post.loo(data)
    assert found.unreliable == 1 and "from row 0" in str(found)


def test_mistakes_are_named(post):
    for call in post.loo, post.to_arviz:
        with pytest.raises(DataError, match="not the 40 rows"):
            call(DATA | {"a": 1 - DATA["a"]})
    with pytest.raises(SettingError, match="rows themselves"):
        post.loo(MLN(TWO).count(DATA))
    with pytest.raises(SettingError, match="exact likelihood"):
        posterior(TWO, DATA, likelihood="pseudo", method="laplace").loo(DATA)


def test_the_command(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "two.rules").write_text(str(TWO))
    (tmp_path / "one.rules").write_text(str(TWO[1:]))
    np.savez("data.npz", **{name: torch.tensor(column).repeat(20) for name, column in DATA.items()})
    words = "posterior two.rules data.npz --method laplace --loo --compare one.rules --json"
    result = json.loads(cli(*words.split()).out)
    assert result["loo"]["table"][0]["rows"] == 800
    assert "The first predicts better" in result["loo_comparison"]["notes"][0]
