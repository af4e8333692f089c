"""Scenes in chunks of whole images: in memory, streamed from shards, and on a cluster."""

import pickle

import numpy as np
import polars as pl
import pytest

import mlnood
from mlnood import MLN, Rules, detections
from mlnood.data import carried

RULES = Rules.parse("""domain box: detections
concept kind(box): {person, helmet}
given night
worn: kind(b) = helmet -> exists p: kind(p) = person and overlaps(b, p)
night -> count(kind(b) = person for b in box) < 2
""")
WEIGHTED = MLN(RULES.with_weights([2, 1]))


def lines(is_shuffled):
    rng, count = np.random.default_rng(0), 120
    image = rng.integers(30, size=count)
    image = image if is_shuffled else np.sort(image)
    x, y = 10 * rng.random((2, count))
    frame = pl.DataFrame(
        {"image": [f"{each:03}" for each in image], "night": image % 2 == 0, "x1": x, "y1": y}
        | {"x2": x + 4, "y2": y + 4, "score": rng.random(count)}
        | {"kind": rng.choice(["person", "helmet"], count), "real_labels": rng.random(count) < 0.5}
    )
    no_box = pl.DataFrame({"image": ["empty"], "night": [True]})
    at = frame["image"].rle()[0]["len"]
    return pl.concat([frame[:at], no_box, frame[at:]], how="diagonal")


def results(source):
    scenes = detections(source)
    objects, explanations = WEIGHTED.objects(scenes), WEIGHTED.explain(scenes)
    assert [each.row for each in explanations] == list(range(scenes.rows))
    fits = [MLN(RULES).fit(scenes, objective=each).weights for each in ("likelihood", "labels")]
    numbers = [WEIGHTED.score(scenes), objects.real, objects.box, *fits]
    return [each.image for each in explanations], objects.image, np.concatenate(numbers)


def assert_same(found, expected):
    assert found[:2] == expected[:2]
    assert found[2] == pytest.approx(expected[2])


def write_shards(frame, folder, suffix, by_image=False):
    half = frame["image"].rle_id().search_sorted(15) if by_image else 62
    assert by_image or set(frame["image"][:half]) & set(frame["image"][half:])
    for number, part in enumerate([frame[:half], frame[half:]]):
        getattr(part, f"write_{suffix}")(folder / f"{number}.{suffix}")


@pytest.fixture
def small_chunks(monkeypatch):
    def shrink():
        monkeypatch.setattr("mlnood.data.scenes.CHUNK_LINES", 40)
        monkeypatch.setattr("mlnood.data.shards.READ_AT_ONCE_BYTES", 0)

    return shrink


@pytest.mark.parametrize(("is_shuffled", "suffix"), [(False, "csv"), (True, "parquet")])
def test_chunks_and_shards_give_what_the_whole_does(tmp_path, small_chunks, is_shuffled, suffix):
    frame = lines(is_shuffled)
    whole = results(frame)
    assert whole[1] == frame.drop_nulls()["image"].to_list()
    write_shards(frame, tmp_path, suffix)
    small_chunks()
    assert len(list(detections(tmp_path).chunks())) >= 3
    assert_same(results(frame), whole)
    assert_same(results(tmp_path), whole)


def test_a_bad_line_in_a_shard_is_named(tmp_path, small_chunks):
    frame = lines(False)
    frame[100, "kind"] = "dog"
    write_shards(frame, tmp_path, "csv")
    small_chunks()
    with pytest.raises(mlnood.Error, match=r"1\.csv, row 38 \(line 40\).*dog"):
        WEIGHTED.score(tmp_path)


def test_on_a_cluster(tmp_path):
    distributed = pytest.importorskip("distributed")
    frame = lines(False)
    whole = results(frame)
    settings = {"processes": False, "n_workers": 1, "dashboard_address": None}
    settings |= {"host": "127.0.0.1", "protocol": "tcp"}
    settings["scheduler_kwargs"] = {"dashboard_address": "127.0.0.1:0"}
    with distributed.Client(**settings, set_as_default=False) as client:
        for by_image in True, False:
            write_shards(frame, tmp_path, "csv", by_image)
            assert_same(results(mlnood.load(tmp_path, client)), whole)
        scenes = mlnood.load(detections(frame), client)
        where = scenes.map(lambda chunk: distributed.get_worker().address, rows=20)
        assert len(list(where)) == 2


def test_scenes_are_a_table_of_images():
    scenes = detections(lines(True))
    scores = WEIGHTED.score(scenes)
    for rows in [5, 2, 5], slice(3, None, 4), (scores > 1).numpy():
        part = pickle.loads(pickle.dumps(scenes.take(rows)))
        assert WEIGHTED.score(part).tolist() == pytest.approx(scores[rows].tolist())
        assert carried(part, ["image"])["image"] == np.array(scenes.images)[rows].tolist()
    assert WEIGHTED.score(scenes.take([])).shape == (0,)
    assert scenes["night"].tolist() == [x == "empty" or int(x) % 2 == 0 for x in scenes.images]
    with pytest.raises(mlnood.Error, match="'x1' stands for the whole image"):
        scenes["x1"]
