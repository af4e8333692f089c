"""The quality of pytorch-ood 0.4.0's detectors, beside the default detector on the same rows.

    python benchmarks/peer_detectors.py [TASK...]

It runs every detector that works on a classifier's saved logits and pooled features. Each takes
the settings that do best on the even rows of the test and outlier sets, from its own search space
where it has one. Cells are AUROC / FPR95 in per cent, averaged over the outlier sets.
"""

import sys
from functools import partial
from itertools import product
from pathlib import Path

import numpy as np
import torch
from common import DATA, arrays, outlier_sets, show
from fusion import TASKS, Task
from paper_tables import ROWS, Study, cell, each_set
from sklearn.linear_model import LinearRegression

from mlnood import refine

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from peer import pytorch_ood

# The tasks with one classifier and its features. The small signs' classifier sees no colour, so
# on their recoloured copies every detector of it is at chance, which would be no fair comparison.
WITH_RULES = (
    "words, recoloured",
    "words, Belgian signs",
    "small signs, other",
    "traffic signs",
    "fashion, new classes",
)
# Further settings, where a detector has no search space or one that is made for ImageNet.
MORE_SETTINGS = {
    "ASH": {"variant": ["ash-s", "ash-p", "ash-b"]},
    "EnergyBased": {"t": [0.5, 1, 2, 5]},
    "GMM": {"reg": [1e-6, 1e-4, 1e-2]},
    "KNN": {"k": [1, 5, 10, 50, 200]},
    "LTS": {"p": [0.05, 0.1, 0.25, 0.5]},
    "MaxSoftmax": {"t": [1, 10, 1000]},
    "NNGuide": {"k": [1, 10, 50, 200]},
    "OpenMax": {"tailsize": [10, 30], "alpha": [1, 5], "euclid_weight": [0.5]},
}


class Classifier:
    """A classifier's last layer, and what it made of the images that the peers learn from."""

    def __init__(self, folder):
        if (DATA / folder / "train.npz").exists():
            self.train = arrays(folder, "train")
            self.labels = torch.tensor(class_indices(self.train))
            weight, bias = (torch.tensor(arrays(folder, "head")[key]) for key in ("weight", "bias"))
        else:  # as for our default, the calibration rows serve, with their predicted classes
            self.train = arrays(folder, "val")
            self.labels = torch.tensor(self.train["class_logits"].argmax(1))
            weight, bias = recovered_head(folder)
        self.head = torch.nn.Linear(*reversed(weight.shape)).requires_grad_(False)
        self.head.load_state_dict({"weight": weight, "bias": bias})

    def arguments(self):
        """For each detector, the arguments that are not settings."""
        layer = {"w": self.head.weight, "b": self.head.bias}
        on_maps = torch.nn.Sequential(torch.nn.Flatten(), self.head)
        groups = [
            ("MaxSoftmax MaxLogit EnergyBased Entropy GEN KLMatching OpenMax", {"model": None}),
            ("TemperatureScaling", {"model": None}),
            ("Mahalanobis RMD GMM KNN", {"encoder": None}),
            ("ViM DICE", {"encoder": None, **layer}),
            ("SHE NCI NNGuide fDBD LTS PNML", {"encoder": None, "head": self.head}),
            ("ASH SCALE ReAct VRA", {"backbone": None, "head": on_maps}),
        ]
        return {name: arguments for names, arguments in groups for name in names.split()}

    def scores(self, detector, sets):
        api = pytorch_ood("api")
        if isinstance(detector, api.LogitsDetector):
            kind, read = "logits", logits_of
        elif isinstance(detector, api.FeatureMapsDetector):
            kind, read = "feature_maps", maps_of
        else:
            kind, read = "features", features_of
        if detector.requires_fit:
            getattr(detector, f"fit_{kind}")(read(self.train), self.labels)
        predict = getattr(detector, f"predict_{kind}")
        return [predict(read(data)).detach() for data in sets]


def class_indices(data):
    """The labels as places among the logits. Those that are names go by the usual prediction."""
    labels, predicted = data["class_labels"], data["class_logits"].argmax(1)
    if labels.dtype.kind != "U":
        return labels.astype(int)
    places = {name: np.bincount(predicted[labels == name]).argmax() for name in set(labels)}
    return np.array([places[name] for name in labels])


def recovered_head(folder):
    """A last layer that was not saved, by least squares from all the saved logits and features."""
    sets = [arrays(folder, "val"), arrays(folder, "test"), *outlier_sets(folder).values()]
    features, logits = (torch.cat(list(map(read, sets))) for read in (features_of, logits_of))
    line = LinearRegression().fit(features.double(), logits.double())
    return torch.tensor(line.coef_), torch.tensor(line.intercept_)


def logits_of(data):
    return torch.tensor(data["class_logits"]).float()


def maps_of(data):
    return features_of(data)[:, :, None, None]


def features_of(data):
    return torch.tensor(data["features"]).float()


def rows_of(scores, rows):
    return [each[ROWS[rows]] for each in scores]


def settings_of(name, width):
    kind = getattr(pytorch_ood(), name)
    space = {**(kind.hyperparameter_space or {}), **MORE_SETTINGS.get(name, {})}
    if name == "ViM":
        space["d"] = [width * eighths // 8 for eighths in (1, 2, 4, 6)]
    return [dict(zip(space, values, strict=True)) for values in product(*space.values())]


def best_of_each(classifier, sets):
    """Each detector's best run, as (AUROC on the even rows, name, settings, scores), best first."""
    found = []
    for name, arguments in classifier.arguments().items():
        make, runs = partial(getattr(pytorch_ood(), name), **arguments), []
        for settings in settings_of(name, classifier.head.in_features):
            try:
                scores = classifier.scores(make(**settings), sets)
            except (ValueError, RuntimeError) as error:  # such as a class without rows
                print(f"{name} {settings} failed: {str(error).splitlines()[0]}")
                continue
            if all(each.isfinite().all() for each in scores):
                runs.append((each_set(rows_of(scores, "even")).mean(), name, settings, scores))
        if runs:
            found.append(max(runs, key=lambda run: run[0]))
        else:
            print(f"{name} gave no finite scores under any setting")
    return sorted(found, key=lambda run: run[0], reverse=True)


def line(name, scores, settings=None):
    record = {"detector": name, "all rows": cell(scores), "odd rows": cell(rows_of(scores, "odd"))}
    return record | {"settings": str(settings or "")}


def beside_rules(name):
    folder = TASKS[name][0]
    task = Task(*TASKS[name], "all")
    peers = best_of_each(Classifier(folder), [task.test, *task.outliers.values()])
    records = [
        line("our default", task.scores(task.fit())),
        line("the same without rules", task.scores(task.fit(False))),
    ]
    records += [line(peer, scores, settings) for _, peer, settings, scores in peers]
    show(name, records)


def without_rules():
    """CIFAR-10 has one concept and no validation file, so our default calibrates on even rows."""
    sets = [arrays("cifar10", "test"), *outlier_sets("cifar10").values()]
    peers = best_of_each(Classifier("cifar10"), sets)
    study = Study("cifar10", "all")
    inliers, *outliers = study.scores(None)
    records = [line(peer, scores, settings) for _, peer, settings, scores in peers]
    records.insert(0, {"detector": "our default", "all rows": ""})
    records[0]["odd rows"] = cell([inliers, *rows_of(outliers, "odd")])
    show("CIFAR-10", records)

    _, name, _, (inliers, *outliers) = peers[0]
    figures = []
    for data, scores in zip(sets[1:], outliers, strict=True):
        features = torch.cat([features_of(sets[0]), features_of(data)])
        batch = refine(features, torch.cat([inliers, scores])).split([len(inliers), len(scores)])
        figures.append([each_set(batch, metric)[0] for metric in ("auroc", "fpr95")])
    print("{}, refined: {:.2f} / {:.1f}".format(name, *torch.tensor(figures).mean(0)))


def main(*names):
    if pytorch_ood() is None:
        print("skipped: pip install --no-deps pytorch-ood==0.4.0")
        return
    for name in names or (*WITH_RULES, "cifar10"):
        if name == "cifar10":
            without_rules()
        else:
            beside_rules(name)


if __name__ == "__main__":
    main(*sys.argv[1:])
