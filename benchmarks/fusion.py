"""The default fusion beside its bases alone and its rules alone, and what known outliers add.

    python benchmarks/fusion.py [all|even|odd]

Cells are AUROC / FPR95 in per cent, averaged over the outlier sets that a line names. The fusion
was chosen on the even rows of the test and outlier sets.
"""

import sys

import numpy as np
from common import DATA, arrays, outlier_sets, show
from paper_tables import ROWS, cell, each_set, take

from mlnood import Detector, Rules

KNOWN, DRAWS = 30, 5  # outliers shown to the fit, and how often they are drawn

# The folder, its rules, and the outlier sets if not all.
TASKS = {
    "digits, wrong sums": ("combinations/digits", None, None),
    "small signs, recoloured": ("combinations/small_signs", None, ["recoloured"]),
    "words, recoloured": ("combinations/words", None, ["recoloured"]),
    "small signs, other": ("combinations/small_signs", None, ["belgium_signs", "not_signs"]),
    "words, Belgian signs": ("combinations/words", None, ["belgium_signs"]),
    "fashion, new classes": ("combinations/fashion", None, None),
    "traffic signs": ("gtsrb", "gtsrb", None),
    "traffic signs, supervised": ("gtsrb", "gtsrb_supervised", None),
    "faces": ("faces", "celeba", None),
}


class Task:
    def __init__(self, folder, shipped, names, rows):
        self.val = arrays(folder, "val")
        self.rules = (
            Rules.shipped(shipped) if shipped else Rules.load(DATA / folder / "rules.rules")
        )
        self.test = take(arrays(folder, "test"), ROWS[rows])
        sets = outlier_sets(folder)
        self.outliers = {name: take(sets[name], ROWS[rows]) for name in names or sets}
        files = {name: DATA / folder / f"{name}.npz" for name in ("train", "head")}
        self.more = {name: path for name, path in files.items() if path.exists()}

    def fit(self, rules=True, base="auto", **more):
        detector = Detector(self.rules if rules else self.rules[:0], base)
        return detector.fit(self.val, **self.more | more)

    def scores(self, detector, sets=None):
        return [detector.score(data) for data in (self.test, *(sets or self.outliers.values()))]


def defaults(tasks):
    records = []
    for name, task in tasks.items():
        default, bases, rules = map(task.scores, (task.fit(), task.fit(False), task.fit(base=None)))
        best_error = 100 - max(each_set(bases).mean(), each_set(rules).mean())
        record = {"outliers": name, "default": cell(default)}
        record |= {"bases alone": cell(bases), "rules alone": cell(rules)}
        record["error over the better"] = (100 - each_set(default).mean()) / best_error
        if task.more:
            record["without train or head"] = cell(task.scores(task.fit(train=None, head=None)))
        records.append(record)
    show("The default fusion", records, floats=".2f")


def kinds(tasks):
    """How the flagged outliers are explained. All but those of the first three tasks are new."""
    records = []
    for name, task in tasks.items():
        detector = task.fit()
        explained = [why for data in task.outliers.values() for why in detector.explain(data)]
        flagged = [why.kind == "combination" for why in explained if why.p_value <= 0.05]
        share = 100 * float(np.mean(flagged))
        records.append({"outliers": name, "flagged": len(flagged), "called a combination": share})
    show("The kind of each flagged outlier, in per cent", records, floats=".0f")


def with_known_outliers(tasks):
    """The rest of each kind, against the better of the bases alone and the rules alone."""
    records = []
    for name, task in tasks.items():
        alone = task.fit(False), task.fit(base=None)
        for kind, outliers in task.outliers.items():
            draws = [one_draw(task, alone, outliers, seed) for seed in range(DRAWS)]
            taught, better = np.mean(draws, 0)
            records.append(
                {
                    "data": name,
                    "kind": kind,
                    "taught": "{:.2f} / {:.1f}".format(*taught),
                    "the better part": "{:.2f} / {:.1f}".format(*better),
                    "gain in AUROC": float(taught[0] - better[0]),
                    "gain in FPR95": float(better[1] - taught[1]),
                }
            )
    show(f"After {KNOWN} known outliers, over {DRAWS} draws", records, floats=".2f")


def one_draw(task, alone, outliers, seed):
    """(AUROC, FPR95) of the taught detector, and of whichever of `alone` has the higher AUROC."""
    rows = len(next(iter(outliers.values())))
    order = np.random.default_rng(seed).permutation(rows)
    taught = task.fit(outliers=take(outliers, order[:KNOWN]))
    figures = []
    for detector in (taught, *alone):
        scores = task.scores(detector, [take(outliers, order[KNOWN:])])
        figures.append((each_set(scores)[0], each_set(scores, "fpr95")[0]))
    return figures[0], max(figures[1:])


def main(rows="all"):
    tasks = {name: Task(*task, rows) for name, task in TASKS.items()}
    defaults(tasks)
    del tasks["traffic signs, supervised"]
    kinds(tasks)
    with_known_outliers(tasks)


if __name__ == "__main__":
    main(*sys.argv[1:])
