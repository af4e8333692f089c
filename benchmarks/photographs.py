"""From folders of traffic signs to caught faults, by the manual's commands with no options.

The signs have class labels only. Half of the test signs are the inliers, and their red and blue
ones, with those channels exchanged, are the faults. `fit` calibrates on the other half.
About 9,000 pictures go through the default model, which takes a CPU core 20 minutes or more.
"""

import tempfile
from contextlib import chdir
from pathlib import Path

import numpy as np
from common import arrays, show
from PIL import Image

import mlnood
from mlnood import nn
from mlnood.cli import main

RULES = "rules/gtsrb.rules"
OUTLIERS = ["recoloured", "belgian", "other"]


def write_folders():
    data, rules = arrays("gtsrb", "images"), mlnood.Rules.load(RULES)
    names = np.array(rules.concepts[0].values)
    test, labels = data["test_images"][1::2], data["test_labels"][1::2]
    is_red_or_blue = nn.derive_labels(rules, {"class": labels})["color"].numpy() < 2
    is_belgian = data["ood_source"] == "belgium_signs"
    write("train", data["train_images"], names[data["train_labels"]])
    write("val", data["test_images"][::2], names[data["test_labels"][::2]])
    write("test", test, names[labels])
    write("recoloured", test[is_red_or_blue, :, :, ::-1])
    write("belgian", data["ood_images"][is_belgian])
    write("other", data["ood_images"][~is_belgian])


def write(folder, pictures, classes=None):
    for index, pixels in enumerate(pictures):
        path = Path(folder, "" if classes is None else classes[index], f"{index:04}.png")
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(path)


def run(command):
    print(f"$ mlnood {command}", flush=True)
    if main(command.split()):
        raise SystemExit(1)


def measure(route, network, model):
    for name in ["test", *OUTLIERS]:
        run(f"extract {network} {name} -o {name}.npz")
    detector = mlnood.Detector.load(model)
    inliers = detector.assess("test.npz")
    records = []
    for name in OUTLIERS:
        outliers = detector.assess(f"{name}.npz")
        result = mlnood.evaluate(inliers.score, outliers.score)
        records.append(
            {
                "outliers": name,
                "AUROC": 100 * result.auroc,
                "FPR95": 100 * result.fpr95,
                "flagged": 100 * outliers.outlier.double().mean().item(),
                "inliers flagged": 100 * inliers.outlier.double().mean().item(),
            }
        )
    show(f"{route}; per cent, flagged at alpha = 0.05", records, ".1f")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch, chdir(scratch):
        write_folders()
        run(f"train {RULES} train -o signs.network")
        run("extract signs.network val -o val.npz --head head.npz")
        run(f"fit {RULES} val.npz --head head.npz -o fitted.mlnood")
        measure("train, extract and fit", "signs.network", "fitted.mlnood")
        run(f"learn {RULES} train -o learned.mlnood")
        measure("learn", "learned.mlnood.network", "learned.mlnood")
