"""The search without outliers, on tables with planted rules."""

import numpy as np
import polars as pl
import pytest
import torch
from scipy.special import log_softmax

import mlnood
from mlnood import MLN, Detector, Rules, discover
from mlnood.logic import formula as f
from mlnood.search.density.thresholds import cut_between, roundest
from mlnood.search.figures import tallies
from mlnood.search.sets import read


def texts(findings):
    return [each.rule for each in findings]


def surprise(rules, rows):
    return float(sum(each.mean() for each in MLN(rules).surprise(rows).values()))


STAFF = Rules.parse("""
    concept job: {nurse, pilot, clerk, cook, ...}
    concept site: {north, south, west}
    concept nights
    concept union
    number age
""")


def staff(rows, seed):
    random = np.random.default_rng(seed)
    job = random.choice(["nurse", "pilot", "clerk", "cook"], rows, p=[0.4, 0.1, 0.3, 0.2])
    site = random.choice(["north", "south", "west"], rows)
    site[(job == "pilot") & (random.random(rows) < 0.99)] = "west"
    age = random.integers(18, 70, rows)
    nights = random.random(rows) < np.where(job == "nurse", 0.7, 0.3)  # only a tendency
    union = random.random(rows) < np.where(age > 50, 0.99, 0.4)
    return {"job": job, "site": site, "nights": nights, "union": union, "age": age}


@pytest.fixture(scope="module")
def found():
    return discover(STAFF, staff(4000, 0))


def test_facts_are_rules_and_tendencies_are_associations(found):
    assert texts(found.findings) == ["age > 50 -> union", "job = pilot -> site = west"]
    assert texts(found.associations) == ["not (job = nurse and not nights)"]
    assert texts(found.bounds) == ["age >= 18", "age <= 70"]
    pilots = found.findings[1]
    assert pilots.applies == pytest.approx(0.1, abs=0.03) and pilots.confidence > 0.95
    assert pilots.lift == pytest.approx(1 / 0.4, rel=0.15)
    assert found.associations[0].confidence == pytest.approx(0.7, abs=0.06)
    assert "association" in str(found) and "<table" in found._repr_html_()
    assert Rules.parse(found.text) == found.rules


def test_the_figures_are_those_of_the_held_out_rows(found):
    assert found.held_out.rows == 800
    rules = found.rules.select(finding.places[0] for finding in found.findings)
    for finding, tally in zip(found.findings, tallies(rules, read(rules, found.held_out))):  # noqa: B905
        assert (finding.applies, finding.confidence, finding.lift) == pytest.approx(tally.figures())


@pytest.mark.parametrize("seed", range(3))
def test_the_written_rules_have_the_pseudo_likelihood_that_the_search_reports(seed):
    """Rewording moves weights between rules and base rates, which must change nothing."""
    declared = Rules.parse("concept a\nconcept b\nconcept c\nconcept d: {u, v, w}\nconcept e: 1..2")
    weights = np.random.default_rng(seed).choice([-2, 1, 4], 5)
    planted = ["a -> b", "b xor c", "d = u or a", "d = v and c -> e = 1", "e = 2 -> d != w"]
    truth = MLN(declared.extend("\n".join(planted)).with_weights(weights))
    train, inliers = dict(truth.sample(3000, seed=1)), dict(truth.sample(3000, seed=2))
    found = discover(declared, train, inliers)
    assert surprise(found.rules, inliers) == pytest.approx(-found.trace[-1].held_out, abs=2e-3)
    assert surprise(found.rules, inliers) < surprise(truth.rules, inliers) + 0.03


def test_every_implication_is_true_of_new_rows():
    random = np.random.default_rng(0)
    mixing = random.normal(size=(3, 12))

    def rows(count):
        odds = 4 * random.normal(size=(count, 3)) @ mixing + np.linspace(-4, 4, 12)
        return {f"x{at}": each for at, each in enumerate((random.logistic(odds) > 0).T)}

    found = discover(Rules.parse("\n".join(f"concept x{at}" for at in range(12))), rows(4000))
    implications = found.rules.with_rules(r for r in found.rules if type(r.formula) is f.Implies)
    assert len(implications) >= 4 and found.associations
    new = read(implications, mlnood.load(rows(20_000)))
    assert all(tally.is_borne_out for tally in tallies(implications, new))
    assert len(str(found).splitlines()) < 35


def test_your_own_weak_candidate_is_not_written_as_an_implication():
    found = discover(STAFF, staff(2000, 0), candidates="job = nurse -> nights")
    assert not found.findings and texts(found.associations) == ["not (job = nurse and not nights)"]


def test_a_search_with_no_time_gives_the_base_rates():
    train, test = staff(3000, 0), staff(3000, 1)
    found = discover(STAFF, train, exclude="age", time_limit=0)
    assert found.stopped == "time limit" and not found.findings
    independent = 0
    for name in "job", "site", "nights", "union":
        values, counts = np.unique(train[name], return_counts=True)
        independent -= log_softmax(np.log(counts))[values.searchsorted(test[name])].mean()
    assert surprise(found.rules, test) == pytest.approx(independent, abs=0.005)


def test_nothing_is_found_in_a_table_of_noise():
    declared = Rules.parse("""
        domain slot: 0..3
        concept wide: 0..29
        concept skewed: 0..9
        concept flag
        concept lit(slot)
        concept near(slot, slot)
        number x
        number y
    """)
    for seed in range(5):
        random = np.random.default_rng(seed)
        rows = {
            "wide": random.integers(30, size=600),
            "skewed": random.geometric(0.5, 600).clip(max=9),
            "flag": random.random(600) < 0.05,
            "lit": random.random((600, 4)) < 0.3,
            "near": random.random((600, 4, 4)) < 0.2,
            "x": random.normal(size=600),
            "y": 5 + random.exponential(size=600),
        }
        found = discover(declared, rows)
        assert not found.findings and not found.associations


def test_p_values_are_honest_with_no_further_step():
    rates = []
    for seed in range(8):
        detector = discover(STAFF, staff(500, seed)).detector
        rates.append(float(detector.predict(staff(1000, 100 + seed), alpha=0.1).float().mean()))
    assert 0.05 < np.mean(rates) < 0.12


def test_the_detector_has_a_base_for_observed_columns_and_is_saved_whole(found, tmp_path):
    assert list(found.detector.bases) == ["neighbours"]
    rows = staff(4, 1) | {"age": np.array([30, 30, 30, 400]), "union": np.ones(4, bool)}
    rows |= {"job": np.array(["cook", "pilot", "spy", "cook"]), "site": np.array(["north"] * 4)}
    assert found.detector.predict(rows).tolist() == [False, True, True, True]
    found.detector.save(tmp_path / "a.mlnood")
    assert torch.equal(Detector.load(tmp_path / "a.mlnood").score(rows), found.detector.score(rows))
    assert not discover(STAFF, staff(200, 0), base=[]).detector.bases


def test_empty_cells_are_left_out_of_the_counts():
    rows, random = staff(4000, 0), np.random.default_rng(1)
    rows["age"] = np.where(random.random(4000) < 0.2, np.nan, rows["age"])
    rows["site"] = np.where(random.random(4000) < 0.2, "", rows["site"])
    found = discover(STAFF.extend("job = cook -> site = north"), rows)
    assert texts(found.findings) == ["age > 50 -> union", "job = pilot -> site = west"]
    assert abs(found.rules[0].weight) < 0.4
    assert found.detector.score(rows).isfinite().all()


def test_an_excluded_column_is_not_needed_and_any_other_is():
    rows = staff(500, 0)
    del rows["site"], rows["age"]
    assert "site" not in discover(STAFF, rows, exclude=["site", "age"]).text
    for excluded, needed in ("site", "age"), ("age", "site"):
        with pytest.raises(mlnood.Error, match=f"no column for .* '{needed}'"):
            discover(STAFF, rows, exclude=excluded)


# Numbers


@pytest.mark.parametrize(
    ("low", "high", "round"),
    [(117.3, 121.8, 120), (-3, 8, 0), (0.0312, 0.0377, 0.035), (-1260, -1190, -1200), (7, 7, 7)],
)
def test_the_roundest_number(low, high, round):
    assert roundest(low, high).value == round


def test_a_cut_parts_its_neighbours():
    assert [tuple(cut_between(*pair)) for pair in [(19, 20), (20, 21)]] == [(20, False), (20, True)]


def trips(rows, seed):
    random = np.random.default_rng(seed)
    start, speed, celsius = random.uniform(0, 1000, rows), *random.normal(100, 30, (2, rows))
    return {
        "start": start,
        "end": start + random.exponential(200, rows),
        "speed": speed,
        "overtaking": random.random(rows) < np.where(speed > 120, 0.99, 0.2),
        "celsius": celsius,
        "fahrenheit": (1.8 * celsius + 32).round(),
    }


TRIPS = Rules.parse(
    "concept overtaking\n"
    + "\n".join(f"number {name}" for name in ("start", "end", "speed", "celsius", "fahrenheit"))
)


def test_cut_points_orders_and_lines():
    found = discover(TRIPS, trips(3000, 0))
    assert set(texts(found.findings)) == {
        "start <= end",
        "speed > 120 -> overtaking",
        "abs(fahrenheit - 1.8 * celsius - 32) <= 1",
    }
    assert {"start >= 0", "start <= 1000"} <= set(texts(found.bounds))


def test_numbers_serve_the_search_with_outliers():
    odd = trips(500, 2)
    odd["end"][:250] = odd["end"][250:]
    odd["overtaking"][250:] = False
    found = discover(TRIPS, trips(1500, 0), trips(1000, 1), odd, max_rules=3)
    assert {"start <= end", "speed > 120 -> overtaking"} <= set(texts(found.findings))


# Columns that determine others


def test_a_wide_column_that_determines_another_is_one_finding_and_repairs_it():
    random = np.random.default_rng(0)
    code = random.integers(400, size=6000)
    town = code // 10
    wrong = random.random(6000) < 0.01
    rows = {"code": code, "town": np.where(wrong, (town + 7) % 40, town), "flag": wrong[::-1]}
    found = discover(Rules.parse("concept code: 0..399\nconcept town: 0..39\nconcept flag"), rows)
    (finding,) = found.findings
    assert finding.rule == "code determines town" and len(finding.places) == 40
    assert finding.confidence == pytest.approx(0.99, abs=0.01) and not found.associations
    assert Rules.parse(found.text) == found.rules
    surprises = MLN(found.rules).surprise(rows)["town"].numpy()
    assert mlnood.evaluate(surprises[~wrong], surprises[wrong]).auroc > 0.99


def wards(rows, seed):
    random = np.random.default_rng(seed)
    age = random.integers(0, 95, rows)
    ward = np.where(age < 16, "children", random.choice(["heart", "lungs", "eyes"], rows))
    return {"age": age, "ward": ward, "tall": (age >= 16) & (random.random(rows) < 0.9)}


@pytest.mark.parametrize("seed", [0, 1])
def test_columns_that_are_tied_keep_the_shares_that_the_rows_have(seed):
    declared = Rules.parse("number age\nconcept ward: {children, heart, lungs, eyes}\nconcept tall")
    rows = wards(3000, seed)
    mln = MLN(discover(declared, rows, base=[]).rules)
    assert mln.marginals()["ward"][0] == pytest.approx(16 / 95, abs=0.03)
    repaired = mln.infer(rows, error_rate=0.05)
    assert (repaired["ward"] == repaired.predicted["ward"]).all()


def test_a_threshold_is_written_as_one_and_outranks_a_weak_order():
    random = np.random.default_rng(0)
    age, height = random.integers(0, 60, 2000) // 3 * 3, random.uniform(55, 200, 2000)
    rows = {"age": age, "height": height, "adult": age >= 30}
    declared = Rules.parse("number age\nnumber height\nconcept adult")
    found = discover(declared, rows, max_rules=1, base=[])
    assert texts(found.findings) == ["adult <-> age >= 30"]


def test_a_short_delay_between_timestamps_gives_a_tight_line_and_an_order():
    random = np.random.default_rng(0)
    start = 1.7e9 + random.integers(0, 10**6, 1000)
    rows = {"start": start, "end": start + random.integers(0, 200, 1000)}
    found = discover(Rules.parse("number start\nnumber end"), rows, base=[])
    assert texts(found.findings) == ["abs(end - start - 100) <= 200", "start <= end"]


def test_a_column_that_one_value_leaves_open_is_not_called_determined():
    random = np.random.default_rng(0)
    status = random.choice(["open", "sent", "back"], 3000, p=[0.2, 0.7, 0.1])
    rows = {"status": status, "paid": (status != "open") | (random.random(3000) < 0.3)}
    found = discover(Rules.parse("concept status: {open, sent, back}\nconcept paid"), rows)
    assert not any("determines" in text for text in texts(found.findings))
    assert found.detector.predict({"status": ["sent"], "paid": [False]}).all()


def test_no_row_stands_out_by_a_given_fact_alone():
    random = np.random.default_rng(0)
    limit = random.choice([50, 80, 130], 3000)
    rows = {"limit": limit, "speed": limit * random.uniform(0.6, 1, 3000)}
    found = discover(Rules.parse("given number limit\nnumber speed"), rows, base=[])
    scores = MLN(found.rules).score(rows).numpy()
    assert np.ptp([scores[limit == each].mean() for each in (50, 80, 130)]) < 0.1
    assert not any("limit" in text for text in texts(found.bounds))


def test_inliers_need_every_column():
    inliers = {name: column for name, column in staff(50, 1).items() if name != "site"}
    with pytest.raises(mlnood.Error, match="no column for concept 'site'"):
        discover(STAFF, staff(200, 0), inliers)


def test_a_slip_is_repaired_and_a_rare_value_is_not():
    words = ["general hospital"] * 480 + ["gxneral hospital"] * 3 + ["military unit"] * 17
    values = '"general hospital", "gxneral hospital", "military unit", a, b, c, d'
    found = discover(Rules.parse(f"concept kind: {{{values}}}"), {"kind": np.array(words)})
    rows = {"kind": np.array(["gxneral hospital", "military unit"])}
    assert MLN(found.rules).infer(rows, error_rate=0.01)["kind"].tolist() == [0, 2]


# First-order rules

PEOPLE = Rules.parse("""
    domain person: {a, b, c, d}
    concept smokes(person)
    concept ill(person)
    concept knows(person, person)
""")


def test_clauses_over_a_relation():
    random = np.random.default_rng(0)
    smokes = random.random((800, 4)) < 0.5
    knows = np.triu(random.random((800, 4, 4)) < 0.6, 1)
    knows = (knows | knows.swapaxes(1, 2)) & (smokes[:, :, None] == smokes[:, None])
    ill = random.random((800, 4)) < np.where(smokes, 0.98, 0.3)
    found = discover(PEOPLE, {"smokes": smokes, "ill": ill, "knows": knows})
    assert {"smokes(p) -> ill(p)", "knows(p, q) -> knows(q, p)"} <= set(texts(found.findings))
    assert {rule.text: rule.weight for rule in found.base_rates}["not knows(p, p)"] > 4
    assert any("knows" in rule and rule.count("smokes") == 2 for rule in texts(found.findings))
    assert Rules.parse(found.text) == found.rules


def test_counts_and_exists():
    random = np.random.default_rng(0)
    smokes = random.random((600, 4)).argsort(1) < 2
    knows = random.random((600, 4, 4)) < 0.15
    ill = knows.any(2) & (random.random((600, 4)) < 0.7)
    found = discover(PEOPLE, {"smokes": smokes, "ill": ill, "knows": knows})
    assert set(texts(found.findings)) == {
        "count(smokes(p) for p in person) = 2",
        "ill(p) -> (exists q in person: knows(p, q))",
    }


def test_one_large_world_is_enough():
    random = np.random.default_rng(0)
    smokes = random.random((1, 300)) < 0.4
    rows = {"smokes": smokes, "ill": smokes | (random.random((1, 300)) < 0.2)}
    found = discover(Rules.parse("domain n: 1..300\nconcept smokes(n)\nconcept ill(n)"), rows)
    assert texts(found.findings) == ["smokes(p) -> ill(p)"]
    assert found.held_out is None and "Too few rows" in str(found)


# Real tables


def test_hospital(shared_data, cli, tmp_path):
    path = shared_data / "tables/hospital.csv"
    cli("init", path, "-o", tmp_path / "hospital.rules")
    found = discover(Rules.load(tmp_path / "hospital.rules"), path)
    assert sum(" determines " in rule for rule in texts(found.findings)) >= 10
    given, true = (
        pl.read_csv(path.with_name(name), infer_schema=False).to_numpy()
        for name in ("hospital.csv", "hospital_true.csv")
    )
    surprises = MLN(found.rules).surprise(path, missing="marginalise")
    names = [name.casefold() for name in pl.read_csv(path, infer_schema=False).columns]
    cells = np.nan_to_num([surprises.get(name, np.zeros(1000)) for name in names]).T
    assert mlnood.evaluate(cells[given == true], cells[given != true]).aupr_out > 0.9


def test_density(shared_data):
    data = np.load(shared_data / "tables/density-nltcs.npz")
    train, test = ({f"x{at}": x for at, x in enumerate(data[k].T)} for k in ("train", "test"))
    found = discover(Rules.parse("\n".join(f"concept {name}" for name in train)), train)
    assert surprise(found.rules, test) < 5.0


def test_faces(shared_data):
    train, test, odd = (shared_data / f"faces/{n}.npz" for n in ("train", "test", "ood-scenes"))
    names = [key.removesuffix("_logits") for key in np.load(train) if key.endswith("_logits")]
    detector = discover(Rules.parse("\n".join(f"concept {n}" for n in names)), train).detector
    assert mlnood.evaluate(detector.score(test), detector.score(odd)).auroc > 0.87
