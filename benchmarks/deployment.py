"""The default detector in service: its speed beside release 0.1.0's, and at ImageNet's size.

    python benchmarks/deployment.py [signs|wide|growth|processes]

Each release runs in a process of its own, on the same made-up rows. 0.1.0 comes from git's history.
"""

import json
import os
import subprocess
import sys
import tarfile
import tempfile
import time
from io import BytesIO
from pathlib import Path

import numpy as np
import torch
from common import seconds, show

import mlnood

ROOT, RELEASE = Path(__file__).parents[1], "a2196a9"


def classifier(rows, classes, width, seed=0):
    random = np.random.default_rng(seed)
    means = np.random.default_rng(0).standard_normal((classes, width), "f4")
    features = means[random.integers(classes, size=rows)]
    features += random.standard_normal((rows, width), "f4")
    return {"features": features, "class_logits": features @ means.T * (12 / width)}


def signs(rows, seed=0):
    """With the shapes of the traffic-sign networks' outputs."""
    data = classifier(rows, 43, 128, seed)
    return data | {
        "color_logits": data["features"][:, :4] * 3,
        "shape_logits": data["features"][:, 4:9] * 3,
    }


def signs_detector():
    return mlnood.Detector(mlnood.Rules.shipped("gtsrb")).fit(signs(4000))


# Jobs that both releases run. Each returns seconds by name.


def score_signs():
    detector, one, many = signs_detector(), signs(1, 1), signs(1_000_000, 1)
    return {
        "signs: fit 4,000 rows": seconds(signs_detector, 3),
        "signs: one row": seconds(lambda: detector.score(one), 1000),
        "signs: a million rows": seconds(lambda: detector.score(many), 3),
    }


def fit_wide():
    rows, detector = classifier(10_000, 1000, 2048), mlnood.Detector()
    found = {"1,000 classes, 2,048 features: fit": seconds(lambda: detector.fit(rows), 1)}
    return found | {"the same: score 10,000 rows": seconds(lambda: detector.score(rows), 2)}


def keep_scoring():
    """Waits for a line, so that several processes can start together."""
    detector = signs_detector()
    batches = {rows: signs(rows, 1) for rows in (1, 1000, 50_000)}
    print("ready", flush=True)
    sys.stdin.readline()
    found = {}
    for rows, batch in batches.items():
        start, calls = time.perf_counter(), 0
        while time.perf_counter() - start < 3:
            detector.score(batch)
            calls += 1
        found[f"{rows:,} at a time"] = (time.perf_counter() - start) / calls
    return found


def started(job, package):
    command = [sys.executable, __file__, "--job", job.__name__]
    environment = os.environ | {"PYTHONPATH": str(package)}
    return subprocess.Popen(
        command, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    )


def beside_release(job, release, turns=1):
    """The two take turns, and each keeps its best times, since the machine's speed wanders."""
    old, new = {}, {}
    for package, best in [(release, old), (ROOT, new)] * turns:
        for name, taken in json.loads(started(job, package).communicate()[0]).items():
            best[name] = min(taken, best.get(name, taken))
    return [
        {"job": name, "0.1.0": 1e3 * old[name], "now": 1e3 * new[name]}
        | {"times as fast": old[name] / new[name]}
        for name in new
    ]


def floor(data):
    """The default's softmaxes and matrix products, and nothing else."""
    from mlnood.linalg import linear  # which 0.1.0 lacks, and it runs this file too

    tensors = {name: torch.from_numpy(array) for name, array in data.items()}
    shapes = [(52, 52), (43, 52), (64, 128), (180, 180), (43, 180)]
    rows = min(len(data["features"]), 5000)
    products = [(torch.randn(rows, width), torch.randn(height, width)) for height, width in shapes]

    def work():
        for start in range(0, len(data["features"]), 5000):
            for name in ("class_logits", "color_logits", "shape_logits"):
                tensors[name][start : start + 5000].T.softmax(0)
            for block, matrix in products:
                linear(block, matrix)

    return work


def on_signs(release):
    import onnxruntime

    from mlnood.export import to_onnx

    records = beside_release(score_signs, release, turns=3)
    one = signs(1, 1)
    to_onnx(signs_detector(), release / "signs.onnx")
    session = onnxruntime.InferenceSession(release / "signs.onnx")
    exported = 1e3 * seconds(lambda: session.run(None, one), 1000)
    before = records[1]["0.1.0"]
    records[1]["floor"] = 1e3 * seconds(floor(one), 1000)
    records[2]["floor"] = 1e3 * seconds(floor(signs(1_000_000, 1)), 3)
    records.append({"job": "signs: one row, in onnxruntime", "now": exported})
    records[-1]["times as fast"] = before / exported
    show("Traffic signs (ms)", records, ".3g")


def at_imagenet_size(release):
    sys.path.append(str(ROOT / "tests"))
    from peer import pytorch_ood

    records, peer = beside_release(fit_wide, release), pytorch_ood()
    rows = classifier(10_000, 1000, 2048)
    features = torch.from_numpy(rows["features"])
    labels = torch.from_numpy(rows["class_logits"].argmax(1))
    weight, bias = torch.randn(1000, 2048), torch.zeros(1000)

    def fit_theirs():
        peer.ViM(None, 1000, weight, bias).fit_features(features, labels)
        peer.Mahalanobis(None).fit_features(features, labels)

    records[0]["pytorch-ood's ViM and Mahalanobis"] = 1e3 * seconds(fit_theirs, 1)
    show("10,000 rows (ms)", records, ".4g")


def growth(_release):
    rows = classifier(3000, 10_000, 64)
    del rows["features"]
    records = [{"job": "10,000 classes", "fit": seconds(lambda: mlnood.Detector().fit(rows), 1)}]
    for concepts in (500, 5000):
        logits = np.random.default_rng(0).standard_normal((concepts, 3000), "f4")
        data = {f"c{index}_logits": column for index, column in enumerate(logits)}
        lines = [f"concept c{index}" for index in range(concepts)]
        lines += [f"c{index} -> c{index + 1}" for index in range(0, concepts, 2)]
        detector = mlnood.Detector(mlnood.Rules.parse("\n".join(lines)))
        record = {"job": f"{concepts:,} Boolean concepts, in pairs"}
        record["fit"] = seconds(lambda detector=detector, data=data: detector.fit(data), 1)
        record["score"] = seconds(lambda detector=detector, data=data: detector.score(data), 2)
        records.append(record)
    show("3,000 rows (s)", records, ".3g")


def processes(release):
    def together(package, count):
        running = [started(keep_scoring, package) for _ in range(count)]
        for process in running:
            process.stdout.readline()
        for process in running:
            print(file=process.stdin, flush=True)
        return [json.loads(process.stdout.read()) for process in running]

    records = []
    for name, package in {"0.1.0": release, "now": ROOT}.items():
        [alone], both = together(package, 1), together(package, 2)
        shares = {job: 100 * alone[job] / max(each[job] for each in both) for job in alone}
        records.append({"release": name} | shares)
    show("The slower of two processes, in per cent of the speed of one alone", records, ".0f")


PARTS = {"signs": on_signs, "wide": at_imagenet_size, "growth": growth, "processes": processes}


def main(names):
    archive = subprocess.run(["git", "archive", RELEASE], cwd=ROOT, capture_output=True, check=True)
    with tempfile.TemporaryDirectory() as folder:
        with tarfile.open(fileobj=BytesIO(archive.stdout)) as files:
            files.extractall(folder, filter="data")
        for name in names or PARTS:
            PARTS[name](Path(folder))


if __name__ == "__main__":
    if sys.argv[1:2] == ["--job"]:
        print(json.dumps(globals()[sys.argv[2]]()))
    else:
        main(sys.argv[1:])
