"""What each idea for the default detector gives on the development rows: mean AUROC / FPR95.

python benchmarks/default_ideas.py
"""

import copy
from itertools import product

import numpy as np
import torch
from common import show
from paper_tables import Study, cell, take
from scipy.optimize import minimize_scalar, nnls

from mlnood import Detector, Rules
from mlnood.baselines import KNN
from mlnood.detector.tails import Empirical

DEFAULT = ["energy", "pattern", "vim", "joint"]


def bases(*names, **settings):
    return lambda study, rules: study.scores(rules, list(names), **settings)


def without_train(study, rules):
    return list(map(Detector(rules).fit(study.val).score, study.sets))


def tempered(choose):
    """Every concept's logits divided by the temperature that `choose` gives it."""

    def run(study, rules):
        keys = [key for key in study.val if key.endswith("_logits")]
        heat = {key: choose(study.val[key], study.val.get(key[:-6] + "labels")) for key in keys}
        train, val, *sets = (
            data | {key: data[key].astype("f4") / heat[key] for key in keys}
            for data in (study.train, study.val, *study.sets)
        )
        head = {key: array / heat["class_logits"] for key, array in study.head.items()}
        return list(map(Detector(rules).fit(val, train=train, head=head).score, sets))

    return run


def likeliest_temperature(logits, labels):
    if labels is None:
        return 1.0
    logits, labels = torch.tensor(logits).double(), torch.tensor(labels).long()
    loss = torch.nn.functional.cross_entropy
    return minimize_scalar(lambda t: float(loss(logits / t, labels)), bounds=(0.1, 10)).x


def combined(combine):
    """The default's surprisals, (parts, rows), combined in another way. Validation comes first."""

    def run(study, rules):
        detector, everything = study.fit(rules), [study.val, *study.sets]
        parts = [torch.stack([*detector.parts(data, True).values()]) for data in everything]
        classes = [torch.tensor(data["class_logits"].argmax(1)) for data in everything]
        return combine(parts, classes)[1:]

    return run


def largest(parts, classes):
    return [part.amax(0) for part in parts]


def decorrelated(parts, classes):
    """The non-negative weights that best tell an equal rise in every part from their noise."""
    root = np.linalg.cholesky(np.corrcoef(parts[0]))
    weights = nnls(root.T, np.linalg.solve(root, np.ones(len(root))))[0]
    return [torch.tensor(weights) @ part for part in parts]


def per_class(parts, classes):
    """Each part less its predicted class's mean, shrunk by 30 rows, and calibrated again."""
    member = torch.nn.functional.one_hot(classes[0], 43).double()
    means = (parts[0] - 1) @ member / (member.sum(0) + 30)
    parts = [part - means[:, chosen] for part, chosen in zip(parts, classes, strict=True)]
    tails = [Empirical.fit(row.numpy()) for row in parts[0]]
    return [sum(tail(row) for tail, row in zip(tails, part, strict=True)) for part in parts]


IDEAS = {
    "the default": bases(*DEFAULT),
    "energy, vim, knn, expected reading": bases("energy", "vim", "knn", reading="expected"),
    **{f"without {out}": bases(*(n for n in DEFAULT if n != out)) for out in DEFAULT},
    "expected reading for map": bases(*DEFAULT, reading="expected"),
    "mahalanobis_unit for joint": bases(*DEFAULT[:3], "mahalanobis_unit"),
    "10 neighbours for joint": bases(*DEFAULT[:3], KNN(k=10)),
    "mahalanobis_unit as well": bases(*DEFAULT, "mahalanobis_unit"),
    "temperatures fitted to labels": tempered(likeliest_temperature),
    "temperature 2": tempered(lambda logits, labels: 2.0),
    "calibration for each class": combined(per_class),
    "weights from the parts' correlation": combined(decorrelated),
    "squared surprisals for the sum": combined(lambda parts, _: [p.square().sum(0) for p in parts]),
    "the largest surprisal for the sum": combined(largest),
    "the default, without train or head": without_train,
    "the default, without features": bases("energy", "pattern"),
}


def main():
    signs, cifar = Study("gtsrb", "even"), Study("cifar10", "even")
    painted = copy.copy(signs)
    blue_or_red = take(signs.sets[0], signs.sets[0]["color_labels"] < 2)
    swapped = blue_or_red | {"color_logits": blue_or_red["color_logits"][:, [1, 0, 2, 3]]}
    painted.sets = [signs.sets[0], swapped]
    columns = {
        "signs": (signs, Rules.shipped("gtsrb")),
        "signs, supervised": (signs, Rules.shipped("gtsrb_supervised")),
        "signs, red and blue swapped": (painted, Rules.shipped("gtsrb")),
        "CIFAR-10, no rules": (cifar, None),
    }
    records = {idea: {"idea": idea} for idea in IDEAS}
    for idea, column in product(IDEAS, columns):
        records[idea][column] = cell(IDEAS[idea](*columns[column]))
    show("Development rows: AUROC / FPR95", list(records.values()))


if __name__ == "__main__":
    main()
