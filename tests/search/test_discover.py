import itertools
import json

import numpy as np
import pytest
import torch
from planted import DECLARED, PLANTED, meanings, outputs, splits

import mlnood
from mlnood import MLN, Detector, Rules, discover, evaluate
from mlnood.search import clock, contrast, labelled

DATA = splits(PLANTED, 1000)
TRAIN, INLIERS, OUTLIERS = DATA
WAYS = {"contrast": (3, {}), "density": (2, {}), "paper": (3, {"method": "paper"})}


def run(way, rules=DECLARED, data=DATA, **settings):
    return discover(rules, *data[: WAYS[way][0]], **WAYS[way][1], **settings)


def rules_of(found):
    """Without the kept rules and the base rates."""
    return found.rules.select(at for finding in found.findings for at in finding.places)


@pytest.fixture(scope="module", params=["contrast", "density"])
def found(request):
    return run(request.param)


def test_planted_rules_are_found_among_decoys(found):
    assert set(meanings(rules_of(found))) == set(meanings(PLANTED)) and not found.associations
    for finding in found.findings:
        assert finding.weight == pytest.approx(3.4, abs=1.2)
        assert finding.gain > 0 and finding.support > 0.9 and finding.stability >= 0.8
        assert finding.confidence > 0.9 and finding.lift > 1.05 and 0.2 < finding.applies <= 1
    sizes = [0, 1, 2, 3] if found.kind == "contrast" else [0, 3]
    assert [step.rules for step in found.trace][:4] == sizes
    assert found.trace[found.trace.chosen].held_out > found.trace[0].held_out


def test_the_written_file_scores_rows_as_the_detector_does(found, tmp_path):
    found.save(tmp_path / "found.rules")
    loaded, rows = Rules.load(tmp_path / "found.rules"), outputs(DECLARED, 300, 9)
    assert loaded == found.rules
    assert torch.allclose(MLN(loaded).score(rows), found.detector.parts(rows)["rules"], atol=1e-5)
    assert ("not a density" in str(found)) == (found.kind == "contrast")
    assert ("fitted against" in found.text) == (found.kind == "contrast")
    trace = json.loads(found.to_json())["trace"]
    assert trace["table"][trace["chosen"]]["rules"] == 3


@pytest.mark.parametrize("way", ["contrast", "density"])
def test_pure_noise_yields_no_rule(way):
    for seed in range(4):
        found = run(way, data=splits(DECLARED, 500, seed))
        assert not found.findings and not found.associations and "No rule helps" in str(found)
    assert found.detector.predict(OUTLIERS).float().mean() <= (0.1 if found.detector.bases else 0)
    assert Rules.parse(found.text) == found.base_rates


@pytest.mark.parametrize("way", ["contrast", "density"])
def test_three_literal_rules(way):
    truth = DECLARED.extend("a and b -> c @ 5\nd xor e xor f @ 3")
    found = run(way, data=splits(truth, 800), size=3, exclude="g")
    if way == "contrast":
        assert set(meanings(found.rules)) == set(meanings(truth))
    else:  # the parity comes as clauses, which make the same model
        assert meanings(truth)[0] in meanings(rules_of(found))
        rows = MLN(truth).sample(2000)
        ours, best = (MLN(rules).surprise(rows)["d"].mean() for rules in (found.rules, truth))
        assert ours < best + 0.02


def test_an_early_proxy_is_removed():
    # The best single rule adds nothing to the two that it stands in for.
    truth = DECLARED.extend("a @ 2\nb @ 2")
    found = run("contrast", data=splits(truth, 8000), candidates=["a and b", "a", "b"])
    assert found.trace[1].change == "+ a and b"
    assert sorted(rule.text for rule in found.rules) == ["a", "b"]


@pytest.mark.parametrize("way", WAYS)
def test_kept_rules_stay_and_excluded_concepts_stay_out(way):
    kept = DECLARED.extend("mine: not b -> not a\ng or not g @ 1.5")
    found = run(way, kept, exclude=["C"], max_rules=1)
    assert [rule.label for rule in found.rules[:2]] == ["mine", "g or not g"]
    assert found.rules[0].weight > 1 and found.rules[1].weight == 1.5
    assert len(found.findings) == 1 and "c" not in found.findings[0].rule.split()
    if way != "paper":
        assert found.findings[0].rule == "e or f"


@pytest.mark.parametrize("way", WAYS)
def test_a_negative_weight_becomes_the_negated_rule(way):
    (finding,) = run(way, candidates="a and not b").findings
    assert (finding.rule, finding.candidate) == ("a -> b", "a and not b") and finding.weight > 2


@pytest.mark.parametrize("way", ["contrast", "density"])
def test_first_order_rules_with_absent_objects(way):
    declared = Rules.parse("domain slot: 0..2\nconcept s(slot)\nconcept c(slot)\nconcept t(slot)")
    data = splits(declared.extend("s(p) -> c(p) @ 4"), 500)
    for seed, rows in enumerate(data):
        rows["slot_mask"] = np.random.default_rng(seed).random((500, 3)) < 0.8
    template = "each x in {s, c, t}, y in {s, c, t}: x(p) -> y(p)"
    for candidates in template, None:
        found = run(way, declared, data, candidates=candidates)
        assert [finding.rule for finding in found.findings] == ["s(p) -> c(p)"]


def test_facts_about_classes_are_found_and_their_frequencies_are_not():
    declared = Rules.parse(
        "concept class: {k, l, m, n, o}\n"
        "concept color: {red, blue, white}\nconcept shape: {u, v, w}"
    )
    facts = zip("klmno", ["red", "red", "red", "blue", "white"], "uuvvw", strict=True)
    texts = [f"class = {k} -> color = {c} and shape = {s}" for k, c, s in facts]
    skewed = declared.extend("".join(f"{t} @ 12\n" for t in texts) + "class = k @ 1.5")
    found = discover(declared, outputs(skewed, 2000, 0))
    worlds = [np.array(meanings(rules)).any(0) for rules in (found.rules, skewed[:5])]
    assert np.array_equal(*worlds)
    assert all(finding.support > 0.99 for finding in found.findings)


@pytest.mark.parametrize("way", WAYS)
def test_a_concept_that_never_varies_is_named(way):
    data = [rows | {"g_logits": torch.full((1000,), -30.0)} for rows in DATA]
    assert "never vary in the training rows: g." in str(run(way, data=data, max_rules=1))


def test_each_outlier_set_and_network_counts():
    breaks_one = outputs(PLANTED.select([1, 2]), 2000, 3)
    breaks_another = outputs(PLANTED.select([0, 2]), 200, 4)
    sets = {"many": breaks_one, "few": breaks_another}
    both = set(meanings(PLANTED[:2]))
    assert set(meanings(discover(DECLARED, TRAIN, INLIERS, sets).rules)) == both
    other = outputs(PLANTED, 1000, 7)
    found = discover(DECLARED, TRAIN, [INLIERS, other], [breaks_one, [breaks_another]])
    assert set(meanings(found.rules)) == both and len(found.detectors) == 2


def test_a_base_is_used_only_if_given():
    data = [
        rows | {"mine_score": torch.linspace(0, 1, 1000) + at // 2} for at, rows in enumerate(DATA)
    ]
    assert not run("contrast", data=data, max_rules=1).detector.bases
    found = run("contrast", data=data, base="mine")
    assert evaluate(*map(found.detector.score, data[1:])).auroc > 0.95 < found.trace[0].score


def test_rows_with_empty_cells_are_left_out_of_a_search_with_outliers():
    random = np.random.default_rng(0)

    def rows(count, agreeing):
        a, c = (random.random((2, count)) < 0.5).astype(float)
        b = np.where(random.random(count) < agreeing, a, 1 - a)
        b[random.random(count) < 0.2] = np.nan
        return {"a": a, "b": b, "c": c, "note": np.full(count, np.nan)}

    declared = Rules.parse("concept a\nconcept b\nconcept c\nconcept note")
    train, outliers = rows(1000, 1), rows(200, 0.5)
    with pytest.raises(mlnood.Error, match="exclude the columns with the most gaps: note, b"):
        discover(declared, train, outliers=outliers)
    found = discover(declared, train, outliers=outliers, exclude="note")
    assert [rule.reads for rule in found.rules] == [{"a", "b"}]
    assert "empty cell in: b." in str(found)
    assert found.held_out.rows == 500
    assert found.findings[0].support == 1
    assert not found.detector.predict(train).any()


def test_p_values_come_from_rows_that_the_search_never_saw(monkeypatch):
    seen, gather = [], contrast.labelled_rows
    monkeypatch.setattr(contrast, "labelled_rows", lambda job: seen.append(gather(job)) or seen[0])
    run("contrast", max_rules=1)
    [rows] = seen
    [calibration] = rows.calibration
    assert calibration.rows == 500
    assert not torch.isin(calibration["a_logits"], rows.sample.outputs["a"].tensor).sum() > 2


@pytest.mark.parametrize("way", WAYS)
def test_ctrl_c_and_the_time_limit_keep_the_best_so_far(way, monkeypatch):
    assert run(way, time_limit=0).stopped == "time limit"
    tick, moves = clock.Clock.tick, itertools.count()

    def interrupting(self, done=0):
        if done and next(moves) == (0 if way == "density" else 1):
            raise KeyboardInterrupt
        tick(self, done)

    monkeypatch.setattr(clock.Clock, "tick", interrupting)
    found = run(way)
    assert found.stopped == "interrupted" and found.findings and "best so far" in str(found)
    assert found.detector.score(OUTLIERS).mean() > found.detector.score(INLIERS).mean()


def test_runs_are_seeded_and_change_nothing(device):
    data = [{name: column.to(device) for name, column in rows.items()} for rows in splits(PLANTED)]
    state, before = torch.get_rng_state(), data[0]["a_logits"].clone()
    first, second = (run("contrast", data=data, max_rules=2) for _ in range(2))
    assert first.text == second.text
    assert torch.equal(state, torch.get_rng_state()) and torch.equal(before, data[0]["a_logits"])
    assert first.detector.score(data[1]).device.type == device


@pytest.mark.parametrize(
    ("data", "settings", "message"),
    [
        (DATA, {"method": "papers"}, "did you mean 'paper'"),
        (DATA, {"metric": "auc"}, "unknown metric"),
        (DATA, {"metric": lambda i, o: float("nan")}, "returned nan"),
        (DATA, {"max_rules": -1}, "max_rules"),
        (DATA, {"size": 1.5}, "whole number"),
        (DATA, {"forms": ["nand"]}, "unknown form"),
        (DATA, {"exclude": ["z"]}, "no concept 'z'"),
        (DATA, {"exclude": 3}, "a list of names"),
        (DATA, {"candidates": "a ->"}, "1"),
        (DATA, {"candidates": "a", "size": 2}, "generated"),
        (DATA[:2], {"method": "paper"}, "needs validation outliers"),
        ((TRAIN, INLIERS, []), {}, "no outliers"),
        ((TRAIN, [INLIERS] * 2, [OUTLIERS] * 3), {}, "do not match"),
        ((TRAIN, INLIERS, outputs(DECLARED, 3, 0)), {}, "5 outliers"),
        ((TRAIN, INLIERS, {"a_logits": torch.zeros(9)}), {}, "no column for concept 'b'"),
    ],
)
def test_mistakes(data, settings, message):
    with pytest.raises(mlnood.Error, match=message):
        discover(DECLARED, *data, **settings)


@pytest.fixture
def files(tmp_path):
    """Each data set as a folder of three uneven shards."""
    (tmp_path / "declared.rules").write_text(str(DECLARED))
    for name, rows in zip(("train", "id", "ood"), DATA, strict=True):
        (tmp_path / name).mkdir()
        for at, part in enumerate([slice(0, 100), slice(100, 650), slice(650, None)]):
            np.savez(tmp_path / name / f"{at}.npz", **{k: v[part] for k, v in rows.items()})
    return tmp_path


def test_command(cli, files):
    words = ["discover", files / "declared.rules", files / "train", "--id", files / "id"]
    made = ["-o", files / "x.rules", "--model", files / "x.mlnood", "--trace", files / "x.csv"]
    done = cli(*words, "--ood", files / "ood", "--forms", "implies,xor", *made)
    assert done.status == 0 and "a -> b" in done.out and "held_out" in done.out
    assert Detector.load(files / "x.mlnood").rules == Rules.load(files / "x.rules")
    assert (files / "x.csv").read_text().startswith("rules,score,held_out,error,change")
    (files / "mine.rules").write_text("a -> b\ng")
    done = cli(*words, "--candidates", files / "mine.rules", "--json")
    assert [row["rule"] for row in json.loads(done.out)["table"]] == ["a -> b"]
    for output in files / "declared.rules", files / "id" / "0.npz":
        assert "also an input" in cli(*words, "-o", output).err


def test_a_cluster_finds_what_one_process_does(files, cli, monkeypatch):
    distributed = pytest.importorskip("distributed")
    monkeypatch.setattr(labelled, "MAX_ROWS", 400)  # a sample must not depend on the shards
    local = {"host": "127.0.0.1", "protocol": "tcp", "dashboard_address": None, "processes": False}
    with (
        distributed.LocalCluster(n_workers=2, threads_per_worker=1, **local) as cluster,
        distributed.Client(cluster, set_as_default=False) as client,
    ):
        tables = [mlnood.load(files / name, client=client) for name in ("train", "id", "ood")]
        for way in WAYS:
            assert run(way, data=tables, max_rules=2).text == run(way, max_rules=2).text
        assert cluster.scheduler.n_tasks > 9
        words = [files / "declared.rules", files / "train", "--max-rules", 1]
        remote = cli("discover", *words, "--scheduler", cluster.scheduler_address)
        assert remote.status == 0 and remote.out == cli("discover", *words).out


def mean_auroc(score, folder, skip=""):
    inliers = score(folder / "test.npz")
    sets = [path for path in folder.glob("ood-*.npz") if path.stem != skip]
    return np.mean([evaluate(inliers, score(path)).auroc for path in sets])


@pytest.mark.parametrize(("attributes", "most", "least"), [(14, 12, 0.98), (40, 20, 0.993)])
def test_faces(shared_data, attributes, most, least):
    folder = shared_data / "faces"
    names = json.loads((folder / "concepts.json").read_text())["concepts"]
    if attributes == 14:
        names = "blond_hair gray_hair receding_hairline heavy_makeup brown_hair young"
        names += " wearing_lipstick mustache male goatee attractive bald no_beard smiling"
        names = names.split()
    declared = Rules.parse("\n".join(f"concept {name}" for name in names))
    found = discover(declared, *(folder / f"{n}.npz" for n in ("train", "val", "ood-textures")))
    assert len(found.rules) <= most
    assert mean_auroc(MLN(found.rules).score, folder, skip="ood-textures") >= least


def test_traffic_signs(shared_data):
    signs, folder = Rules.shipped("gtsrb"), shared_data / "gtsrb"
    found = discover(signs[:0], folder / "train.npz")
    assert {rule.text for rule in found.rules} == {rule.text for rule in signs}
    known = mean_auroc(MLN(signs).fit(folder / "val.npz").score, folder)
    assert mean_auroc(MLN(found.rules).score, folder) > known - 0.003
