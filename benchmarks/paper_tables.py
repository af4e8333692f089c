"""The Markov logic paper's table and ablations beside ours, and the detector's quality targets.

    python benchmarks/paper_tables.py [all|even|odd]

Defaults were chosen on the even rows of the test and outlier sets. Figures are in per cent, and
averaged over the outlier sets; brackets hold 95% bootstrap intervals of the AUROC.
"""

import sys

import numpy as np
import published
import torch
from common import arrays, outlier_sets, show
from scipy import stats

from mlnood import MLN, Detector, Rules
from mlnood.detector.tails import GEV, Empirical
from mlnood.metrics import bootstrap, evaluate

ROWS = {"all": slice(None), "even": slice(0, None, 2), "odd": slice(1, None, 2)}

# Kirchheim and Ortmeier's AUROC alone, with rules and with supervision, from other networks.
PAPER = {
    "msp": (98.96, 99.60, 99.90),
    "ensemble": (99.80, 99.88, 99.96),
    "energy": (99.05, 99.50, 99.77),
    "dice": (99.04, 99.50, 99.77),
    "she": (84.13, 95.04, 99.83),
    "react": (96.85, 99.09, 99.92),
    "mahalanobis": (99.23, 99.72, 99.96),
    "vim": (99.47, 99.80, 99.96),
}


class Study:
    """One folder's data. Scores are lists: the test rows' first, then each outlier set's."""

    def __init__(self, folder, rows):
        self.train = arrays(folder, "train")
        self.head = None if folder == "faces" else arrays(folder, "head")
        sets = {"test": arrays(folder, "test"), **outlier_sets(folder)}
        self.sets = [take(data, ROWS[rows]) for data in sets.values()]
        self.names = list(sets)[1:]
        if folder == "cifar10":  # it has no validation file, so half the test rows calibrate
            self.val, self.sets[0] = (take(self.sets[0], ROWS[half]) for half in ("even", "odd"))
        else:
            self.val = arrays(folder, "val")

    def fit(self, rules, base="auto", **settings):
        return Detector(rules, base, **settings).fit(self.val, train=self.train, head=self.head)

    def scores(self, rules, base="auto", **settings):
        return list(map(self.fit(rules, base, **settings).score, self.sets))

    def raw(self, rules, base):
        """A base's own scores on the validation rows, and on the sets."""
        detector = self.fit(rules.select([]), base)
        val, *sets = (detector.parts(data)[base] for data in (self.val, *self.sets))
        return val.numpy(), sets


def take(data, rows):
    return {key: array[rows] for key, array in data.items()}


def each_set(scores, metric="auroc"):
    return 100 * np.array([getattr(evaluate(scores[0], s), metric) for s in scores[1:]])


def cell(scores, interval=False):
    bounds = ""
    if interval:
        bounds = " [{:.2f}, {:.2f}]".format(*100 * np.array(bootstrap(*scores, draws=500)["auroc"]))
    return f"{each_set(scores).mean():.2f}{bounds} / {each_set(scores, 'fpr95').mean():.1f}"


def published_fusion(signs, supervised):
    """The published code's own rules, weights and GEV, as a function of a base's scores."""
    concepts = ("class", "color", "shape")
    facts = np.unique(np.stack([signs.train[f"{c}_labels"] for c in concepts], 1), axis=0).tolist()
    rules = [
        lambda z, fact=fact: (z[:, 0] != fact[0]) | ((z[:, 1] == fact[1]) & (z[:, 2] == fact[2]))
        for fact in facts
    ] + [lambda z: z[:, 3] == 1] * supervised

    def worlds(data):
        columns = [data[f"{concept}_logits"].argmax(1) for concept in concepts]
        return torch.tensor(np.stack(columns + [data["is_sign_logits"] > 0] * supervised, 1))

    weights = published.fit_weights(rules, [43, 4, 5] + [2] * supervised, worlds(signs.val))

    def fuse(val, sets):
        gev = stats.genextreme.fit(val)
        return [
            published.combined_score(rules, weights, worlds(data), base.numpy(), gev)
            for data, base in zip(signs.sets, sets, strict=True)
        ]

    return fuse


def main_table(signs, plain, supervised):
    """Prints the table, and returns the published code's scores with energy and the rules."""
    fusions = [published_fusion(signs, with_sign) for with_sign in (False, True)]
    records, theirs = [], {}
    for base, figures in PAPER.items():
        sets = signs.raw(plain, base)[1]
        alone = {"detector": base, "rules": "none", "in the paper": figures[0]}
        records.append(alone | dict.fromkeys(["published code", "method=paper"], cell(sets)))
        records[-1]["our fusion"] = cell(sets, True)
        for label, rules, fuse, figure in zip(
            ("rules", "supervised"), (plain, supervised), fusions, figures[1:], strict=True
        ):
            theirs[base, label] = fuse(*signs.raw(rules, base))
            records.append(
                {"detector": base, "rules": label, "in the paper": figure}
                | {"published code": cell(theirs[base, label])}
                | {"method=paper": cell(signs.scores(rules, base, method="paper"), True)}
                | {"our fusion": cell(signs.scores(rules, base), True)}
            )
    for label, rules in {
        "none": plain.select([]),
        "rules": plain,
        "supervised": supervised,
    }.items():
        scores = signs.scores(rules)
        records.append({"detector": "default", "rules": label, "our fusion": cell(scores, True)})
    show("Traffic signs: AUROC / FPR95", records, ".2f")
    return theirs


def targets(signs, plain, supervised, theirs):
    default, energy = signs.scores(plain), theirs["energy", "rules"]
    with_sign, energy_with_sign = signs.scores(supervised), theirs["energy", "supervised"]
    columns = {"published energy": energy, "default": default}
    columns |= {"published, supervised": energy_with_sign, "default, supervised": with_sign}
    records = [
        {"outliers": name} | {key: cell([s[0], s[at]]) for key, s in columns.items()}
        for at, name in enumerate(signs.names, 1)
    ]
    show("Each outlier set: AUROC / FPR95", records)

    lines = []
    for base in ("msp", "energy", "ensemble"):
        ours = each_set(signs.scores(plain, base, method="paper")).mean()
        gap = ours - each_set(theirs[base, "rules"]).mean()
        lines.append((f"method=paper with {base}, less the published code", gap, "within 0.15"))
    test = arrays("gtsrb", "test")
    order = np.random.default_rng(0).permutation(len(test["features"]))
    first, second = (take(test, half) for half in np.array_split(order, 2))
    halves = Detector(plain).fit(first, train=signs.train, head=signs.head)
    detector = signs.fit(plain)
    drift = detector.drift(test)
    lines += [
        ("rules alone", each_set(signs.scores(plain, None)).mean(), "98.4"),
        ("default", each_set(default).mean(), "99.50; goal 99.62"),
        ("default, supervised", each_set(with_sign).mean(), "99.65; goal 99.72"),
        ("worst set, less published energy", min(each_set(default) - each_set(energy)), "-0.1"),
        ("the same, supervised", min(each_set(with_sign) - each_set(energy_with_sign)), "-0.1"),
        (
            "flagged in one half of test, fitted on the other",
            100 * halves.drift(second).flagged,
            "4 to 6",
        ),
        (
            "the same, cross-fitted without train",
            100 * Detector(plain).fit(first).drift(second).flagged,
            "4 to 6",
        ),
        (
            f"flagged in test, fitted on val (drift noticed: {drift.drifted})",
            100 * drift.flagged,
            "",
        ),
        (
            "in one half after calibrating on the other",
            100 * detector.calibrate(first).drift(second).flagged,
            "4 to 6",
        ),
    ]
    show(
        "Targets",
        [dict(zip(("", "measured", "target"), line, strict=True)) for line in lines],
        ".2f",
    )


def rules_left_out(signs, rules):
    records, random = [], np.random.default_rng(0)
    for count in (0, 11, 22, 32, 43):
        draws = 3 if 0 < count < len(rules) else 1
        subsets = [
            rules.select(sorted(random.permutation(43)[:count].tolist())) for _ in range(draws)
        ]
        records.append({"rules kept": count})
        for label, base, method in [
            ("msp", "msp", "paper"),
            ("energy", "energy", "paper"),
            ("default", "auto", "default"),
        ]:
            runs = [signs.scores(subset, base, method=method) for subset in subsets]
            means = [
                np.mean([each_set(run, metric) for run in runs]) for metric in ("auroc", "fpr95")
            ]
            records[-1][label] = "{:.2f} / {:.1f}".format(*means)
    show("Rules left out at random, mean of three draws: AUROC / FPR95", records)


def distributions(signs, rules):
    def scipy_tail(law):
        def fit(val):
            with np.errstate(invalid="ignore"):
                frozen = law(*law.fit((val - val.mean()) / val.std()))
            return lambda x: (
                -torch.tensor(frozen.logsf((x.numpy() - val.mean()) / val.std())).clamp(min=-1e6)
            )

        return fit

    tails = {
        "GEV": GEV.fit,
        "normal": scipy_tail(stats.norm),
        "log-normal": scipy_tail(stats.lognorm),
        "generalised normal": scipy_tail(stats.gennorm),
        "uniform": scipy_tail(stats.uniform),
        "empirical, exponential tail": Empirical.fit,
        "none": lambda val: lambda x: x,
    }
    mln = MLN(rules).fit(signs.val)
    hard = [mln.score(data, "hard") for data in signs.sets]
    records = [{"distribution": name} for name in tails]
    for base in ("msp", "ensemble", "energy", "vim"):
        val, sets = signs.raw(rules, base)
        for record, fit in zip(records, tails.values(), strict=True):
            tail = fit(val)
            record[base] = cell([h + tail(x) for h, x in zip(hard, sets, strict=True)])
    show("The distribution fitted to the base, with the hard reading: AUROC / FPR95", records)


def faces_table(faces):
    rules, records = Rules.shipped("celeba"), []
    for base in ("ensemble", "mahalanobis", "mahalanobis_unit", "she", "knn", "pattern", "auto"):
        records.append(
            {"detector": base, "alone": cell(faces.scores(rules.select([]), base), True)}
        )
        if base != "auto":
            records[-1]["method=paper"] = cell(faces.scores(rules, base, method="paper"), True)
        records[-1]["our fusion"] = cell(faces.scores(rules, base), True)
    alone = {
        "method=paper": faces.scores(rules, None, method="paper"),
        "our fusion": faces.scores(rules, None),
    }
    records.append({"detector": "rules alone"} | {k: cell(s, True) for k, s in alone.items()})
    declared = {concept.name for concept in rules.concepts}
    others = {key[:-7] for key in faces.val if key.endswith("_logits")} - declared
    wide = rules.extend("\n".join(f"concept {name}" for name in sorted(others)))
    for base in ("ensemble", "auto"):
        runs = {"alone": faces.scores(None, base), "our fusion": faces.scores(wide, base)}
        records.append(
            {"detector": f"{base}, all 40"} | {k: cell(s, True) for k, s in runs.items()}
        )
    show("Faces, with celeba.rules (the ensemble is MSP here): AUROC / FPR95", records)


def main(rows):
    signs = Study("gtsrb", rows)
    plain, supervised = Rules.shipped("gtsrb"), Rules.shipped("gtsrb_supervised")
    targets(signs, plain, supervised, main_table(signs, plain, supervised))
    rules_left_out(signs, plain)
    distributions(signs, plain)
    faces_table(Study("faces", rows))


if __name__ == "__main__":
    main(sys.argv[1] if len(sys.argv) > 1 else "all")
