"""Rules about scenes on real boxes: what they find, and their speed beside a NumPy loop."""

import resource
import sys
import time
from functools import partial
from itertools import product
from pathlib import Path

import numpy as np
import polars as pl
from cleanlab.object_detection.rank import compute_overlooked_box_scores
from common import DATA, show

from mlnood import MLN, Detector, Rules, detections
from mlnood.metrics import evaluate

HERE = Path(__file__).parent
CORNERS = ["x1", "y1", "x2", "y2"]
IS_EVEN = pl.col("image").str.tail(1).cast(int) % 2 == 0


def boxes(name):
    path = DATA / "scenes" / f"{name}.parquet"
    if not path.exists():
        print(f"skipped: no real data at {path}; set MLNOOD_DATA")
        sys.exit(0)
    return pl.read_parquet(path)


def auroc(labels, scores):
    return evaluate(scores[labels == 0], scores[labels == 1]).auroc


def quality(usual, unusual):
    found = evaluate(usual, unusual)
    return f"{100 * found.auroc:.2f} / {100 * found.fpr95:.1f}"


def overlooked(frame, others, alpha):
    """ObjectLab's ranking of the proposals. It has no score for those that touch a label."""
    labels, predictions, lines = [], [], []
    for _, image in frame.with_row_index().group_by("image", maintain_order=True):
        labelled = image.filter(pl.col("kind").is_in(["pedestrian", "person_sitting", *others]))
        classes = labelled["kind"].is_in(others).to_numpy().astype(int)
        labels.append({"bboxes": labelled[CORNERS].to_numpy(), "labels": classes})
        found = image.filter(pl.col("kind").is_in(["proposal", "matched"]))
        predictions.append([found[[*CORNERS, "score"]].to_numpy(), np.zeros((0, 5))])
        lines += found["index"].to_list()
    qualities = compute_overlooked_box_scores(
        labels=labels, predictions=predictions, alpha=alpha, high_probability_threshold=0.0
    )
    ranking = np.zeros(len(frame))
    ranking[lines] = -np.concatenate(qualities)
    return ranking


def missing_labels():
    frame = boxes("kitti_missing_labels")
    scenes, rules = detections(frame), Rules.load(HERE / "kitti.rules")
    labels, real = scenes.boxes.real_labels(), np.zeros(len(frame))
    for fold in range(5):
        held_out = np.arange(scenes.rows) % 5 == fold
        mln = MLN(rules).fit(scenes.take(~held_out), objective="labels")
        real[held_out[scenes.boxes.image_of]] = mln.objects(scenes.take(held_out)).real

    # ObjectLab gets its best: which labels it sees, its alpha, and where its gaps are ranked.
    peers = []
    for others, alpha in product([[], ["cyclist", "car", "dontcare"]], [0.1, 0.9]):
        ranking = overlooked(frame, others, alpha)
        for gaps in scenes.boxes.score - 2, scenes.boxes.score + 1:
            peers.append(np.where(np.isnan(ranking), gaps, ranking))
    rankings = {
        "the detector's score": scenes.boxes.score,
        "cleanlab's ObjectLab": max(peers, key=lambda ranking: auroc(labels, ranking)),
        f"{len(rules)} rules": real,
    }
    sets = {"all images": labels}
    sets["odd images"] = np.where(frame.select(IS_EVEN).to_series(), np.nan, labels)
    records = [
        {"ranking": name} | {of: quality(each[x == 0], each[x == 1]) for of, x in sets.items()}
        for name, each in rankings.items()
    ]
    show("KITTI's missing labels, in five folds by image (AUROC / FPR95)", records)


def false_detections():
    rules, records = Rules.load(HERE / "voc.rules"), []
    for name in "voc_yolov2", "voc_yolov3":
        frame = boxes(name).filter(pl.col("score") >= 0.1)
        mln = MLN(rules).fit(frame.filter(IS_EVEN), objective="labels")
        test = detections(frame.filter(~IS_EVEN))
        labels = test.boxes.real_labels()
        rankings = {"score": test.boxes.score, f"{len(rules)} rules": mln.objects(test).real}
        found = {by: quality(-x[labels == 1], -x[labels == 0]) for by, x in rankings.items()}
        records.append({"boxes": name} | found)
    show("False detections, fitted on even images and tested on odd ones (AUROC / FPR95)", records)


def planted_faults():
    frame, rng = boxes("voc_people").with_row_index(), np.random.default_rng(0)
    rules = Rules.load(HERE.parent / "examples/body_parts.rules")
    detector, test = Detector(rules).fit(frame.filter(IS_EVEN)), frame.filter(~IS_EVEN)

    def one_in_each_image(*kinds):
        fitting = test.filter(pl.col("kind").is_in(kinds)).sample(fraction=1, shuffle=True, seed=0)
        return pl.col("index").is_in(fitting.unique("image", keep="first")["index"].to_list())

    is_moved, corners = one_in_each_image("head", "hand", "foot"), []
    for low, high, side in ("x1", "x2", "width"), ("y1", "y2", "height"):
        room = pl.col(side) - (pl.col(high) - pl.col(low))
        shift = (pl.Series(rng.random(len(test))) * room - pl.col(low)) * is_moved
        corners += [(pl.col(end) + shift).alias(end) for end in (low, high)]
    faults = {
        "none": test,
        "a part moved to a random place": test.with_columns(corners),
        "a person removed": test.filter(~one_in_each_image("person")),
    }
    usual, records = detector.score(test).numpy(), []
    for name, faulty in faults.items():
        scores, _, flagged = detector.assess(faulty, 0.05)
        found = {"AUROC / FPR95": quality(usual, scores)}
        found["% flagged at 0.05"] = 100 * float(flagged.double().mean())
        records.append({"planted fault": name} | found)
    show("People's parts, fitted on even images and tested on odd ones", records, ".1f")


def by_loop(frame, names, weights):
    """The expected reading of the first ten rules in voc.rules, image by image."""
    kinds = frame["kind"].cast(pl.Enum(names)).to_physical().to_numpy()
    corners, scores = frame[CORNERS].to_numpy(), frame["score"].to_numpy()
    areas = (corners[:, 2] - corners[:, 0]) * (corners[:, 3] - corners[:, 1])
    shares = areas / (frame["width"] * frame["height"]).to_numpy()
    is_chair, is_table, is_person = (
        kinds == names.index(name) for name in ("chair", "diningtable", "person")
    )
    is_mount = np.isin(kinds, [names.index(name) for name in ("bicycle", "horse", "motorbike")])
    ends = np.cumsum(frame["image"].rle().struct.field("len").to_numpy()).tolist()
    readings = []
    for own in map(slice, [0, *ends], ends):
        p, kind, area, share = scores[own], kinds[own], areas[own], shares[own]
        x1, y1, x2, y2 = corners[own].T
        across = np.maximum(np.minimum(x2[:, None], x2) - np.maximum(x1[:, None], x1), 0)
        down = np.maximum(np.minimum(y2[:, None], y2) - np.maximum(y1[:, None], y1), 0)
        both = across * down
        iou, overlaps = both / (area[:, None] + area - both), both > 0
        same, weaker = kind[:, None] == kind, p[:, None] < p
        twin, log_absent = same & weaker, np.log1p(-np.minimum(p, 1 - 1e-16))
        false = [
            p.sum(),
            p @ (twin & (iou >= 0.3)) @ p,
            p @ (twin & (both >= 0.8 * area[:, None])) @ p,
            p @ (twin & (both >= 0.8 * area)) @ p,
            p @ (~same & weaker & (iou >= 0.7)) @ p,
            p @ (share <= 0.005),
            p @ (share <= 0.1),
            p @ np.exp((same & ~overlaps) @ log_absent),
            (p * is_chair[own]) @ np.exp(overlaps @ (log_absent * is_table[own])),
            (p * is_mount[own]) @ np.exp(overlaps @ (log_absent * is_person[own])),
        ]
        readings.append(weights @ false)
    return np.array(readings)


def cpu_seconds(*jobs, repeats=5):
    """The best of each, taken in turns."""
    times = np.zeros((repeats, len(jobs)))
    for turn, (column, job) in product(range(repeats), enumerate(jobs)):
        start = time.process_time()
        job()
        times[turn, column] = time.process_time() - start
    return times.min(0)


def speed():
    frame, rules = boxes("voc_yolov2"), Rules.load(HERE / "voc.rules")[:10]
    tenth = frame.filter(pl.col("image").rle_id() % 10 == 0)
    mln, names = MLN(rules).fit(frame, objective="labels"), list(rules.concept("kind").values)
    detector = Detector(rules).fit(frame)
    jobs = {
        "Detector.fit": lambda: Detector(rules).fit(frame),
        "MLN.fit to labels": lambda: MLN(rules).fit(frame, objective="labels"),
        "Detector.score": lambda: detector.score(frame),
        "MLN.score": lambda: mln.score(frame),
        "MLN.score, a tenth of the images": lambda: mln.score(tenth),
        "a NumPy loop over the images": lambda: by_loop(frame, names, mln.weights.numpy()),
    }
    slower = {
        "MLN.objects": lambda: mln.objects(frame),
        "MLN.score, map reading": lambda: mln.score(frame, "map"),
    }
    times = [*cpu_seconds(*jobs.values()), *cpu_seconds(*slower.values(), repeats=2)]
    records = [
        {"job": name, "CPU seconds": float(seconds)}
        for name, seconds in zip([*jobs, *slower], times, strict=True)
    ]
    show(f"Ten rules on {len(frame):,} boxes", records, ".3f")
    differences = np.abs(mln.score(frame).numpy() - by_loop(frame, names, mln.weights.numpy()))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    print(f"Scores differ from the loop's by up to {differences.max():.1g}. Peak: {peak:.2f} GB.")


def crowds():
    """One image, whose area grows with its boxes, so that each overlaps about three others."""
    rules, rng, records = Rules.load(HERE / "voc.rules")[:10], np.random.default_rng(0), []
    mln = MLN(rules.with_weights([1] * len(rules)))
    for count in 1_000, 10_000:
        x, y = rng.uniform(0, 1.2 * count**0.5, (2, count))
        table = {"image": [0] * count, "kind": rng.integers(20, size=count)}
        table |= {"score": rng.random(count), "x1": x, "y1": y, "x2": x + 1, "y2": y + 1}
        [seconds] = cpu_seconds(partial(mln.score, table))
        records.append({"boxes": count, "CPU seconds": float(seconds)})
    show("MLN.score with the same rules on one crowded image", records, ".4f")


if __name__ == "__main__":
    speed()
    crowds()
    missing_labels()
    false_detections()
    planted_faults()
