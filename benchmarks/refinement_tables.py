"""The refinement paper's tables on real CIFAR-10 outputs, and the same for `refine`.

A batch is the test set and one outlier set. Each cell is AUROC / FPR95 in per cent, averaged over
the outlier sets. The defaults were chosen on the even rows; `--rows odd` uses only the others.
"""

import argparse
from functools import cache, partial
from typing import NamedTuple

import numpy as np
import published
from common import arrays, outlier_sets, show
from sklearn.ensemble import IsolationForest
from sklearn.mixture import GaussianMixture
from sklearn.neighbors import LocalOutlierFactor

import mlnood
from mlnood.baselines import BASES
from mlnood.bayes.shift import shift_posterior

MAIN = ("msp", "energy")
ROWS = {"all": slice(None), "even": slice(0, None, 2), "odd": slice(1, None, 2)}


class Batch(NamedTuple):
    features: np.ndarray
    scores: np.ndarray
    outlier: np.ndarray
    reference: tuple | None


@cache
def scored(folder, base):
    """Features and base scores of the test set, and then of each outlier set."""
    found = []
    for data in [arrays(folder, "test"), *outlier_sets(folder).values()]:
        data = {key: data[key][ROWS[args.rows]] for key in ("features", "class_logits")}
        found.append((data["features"], BASES[base]().score(data).double().numpy()))
    return found


def batches(base, folder="cifar10", share=None, outliers=None, rows=None, reference=False):
    """Shuffled batches. Reference rows are the first 30% of the test set, and leave the batch."""
    (z, s), *sets = scored(folder, base)
    held = int(0.3 * len(z)) * reference
    known, z, s = (z[:held], s[:held]) if reference else None, z[held:], s[held:]
    rng = np.random.default_rng(0)
    for odd_z, odd_s in sets:
        m, n = min(outliers or len(odd_z), len(odd_z)), len(z)
        if reference and not outliers:
            m = int(0.7 * m)  # which keeps the outliers' share
        if share:
            total = min(n / (1 - share), m / share, rows or np.inf)
            m, n = round(total * share), round(total * (1 - share))
        inside, outside = rng.permutation(len(z))[:n], rng.permutation(len(odd_z))[:m]
        order = rng.permutation(n + m)
        features, scores = np.r_[z[inside], odd_z[outside]], np.r_[s[inside], odd_s[outside]]
        yield Batch(features[order], scores[order], order >= n, known)


@cache
def measure(method, base, **batch):
    results = []
    for z, s, outlier, reference in batches(base, **batch):
        refined = np.asarray(method(z, s, reference) if reference else method(z, s))
        result = mlnood.evaluate(refined[~outlier], refined[outlier])
        results.append((100 * result.auroc, 100 * result.fpr95))
    return np.mean(results, axis=0)


def cell(method, base, **batch):
    return "{:.2f} / {:.1f}".format(*measure(method, base, **batch))


def unrefined(_features, scores, _reference=None):
    return scores


def bayes(features, scores):
    return shift_posterior(features, scores).scores


@cache
def online(size):
    return lambda z, s: mlnood.OnlineRTL().update_in_batches(z, s, size)


def in_batches(method, size):
    """Each batch on its own, with no memory of earlier ones."""
    return lambda z, s: np.concatenate(
        [method(z[i : i + size], s[i : i + size]) for i in range(0, len(z), size)]
    )


def published_plus(features, scores):
    return published.rtl_plus(features.astype(float), scores)


def forest(z, _):
    return -IsolationForest(random_state=0).fit(z).score_samples(z)


def lof(z, _):
    return -LocalOutlierFactor().fit(z.astype("float32")).negative_outlier_factor_


def gmm(z, _):
    z = z.astype(float)
    return -GaussianMixture(10, reg_covar=1e-4, tol=0.05, random_state=0).fit(z).score_samples(z)


def few_outliers():
    """Five outliers among 1,000 rows, where refinement has little to gain and must lose nothing."""
    records = []
    for folder in ("cifar10", "gtsrb"):
        test, rng = arrays(folder, "test"), np.random.default_rng(0)
        order = rng.permutation(len(test["features"]))
        calibration, inliers = order[:4000], order[4000:]
        detector = mlnood.Detector().fit({key: array[calibration] for key, array in test.items()})
        caught = []
        for odd in list(outlier_sets(folder).values()) * 8:
            usual = rng.choice(inliers, 995, replace=False)
            five = rng.choice(len(odd["features"]), 5, replace=False)
            batch = {k: np.r_[test[k][usual], odd[k][five]] for k in odd if k in test}
            before, after = detector.assess(batch), detector.refined(batch)
            alone = mlnood.refine(batch["features"], before.score)
            scores = before.score, after.score, alone
            caught.append([(s[995:] > s[:995].quantile(0.95)).double().mean() for s in scores])
        names = ("none", "detector.refined", "refine")
        shares = 100 * np.mean(caught, 0)
        records.append({"data": folder} | dict(zip(names, shares.tolist(), strict=True)))
    show("Five outliers among 1,000 rows: per cent caught at 5% false alarms", records, ".1f")


def main():
    few_outliers()
    methods = {"none": unrefined, "RTL": mlnood.rtl, "RTL++": mlnood.rtl_plus}
    methods |= {"refine": mlnood.refine}
    everything = methods | {"Online RTL, 32 rows": online(32), "shift_posterior": bayes}
    bases = (*MAIN, "odin", "kl")
    show(
        "Refinement of each base score",
        [{"method": k} | {b: cell(f, b) for b in bases} for k, f in everything.items()],
    )
    others = {"Isolation Forest": forest, "LOF": lof, "GMM": gmm, "GradNorm": unrefined}
    show(
        "Other detectors; the first three are fitted on the batch",
        [{"detector": k, "result": cell(f, "gradnorm")} for k, f in others.items()],
    )
    show(
        "Batch size",
        [
            {"rows": size}
            | {f"online, {b}": cell(online(size), b) for b in MAIN}
            | {f"RTL on each, {b}": cell(in_batches(mlnood.rtl, size), b) for b in MAIN}
            for size in (32, 64, 128, 256, 512, 1024)
        ],
    )
    show(
        "RTL++: the share p of rows kept",
        [
            {"p": p} | {b: cell(partial(mlnood.rtl_plus, keep=p), b) for b in MAIN}
            for p in (0.2, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 1.0)
        ],
    )
    show(
        "The outliers' share of the batch",
        [
            {"base": b, "share": f"{share:.0%}"}
            | {k: cell(f, b, share=share) for k, f in methods.items()}
            for b in MAIN
            for share in (0.01, 0.05, 0.3, 0.5)
        ],
    )
    show(
        "Small batches, a sixth of them outliers",
        [
            {"base": b, "rows": rows}
            | {k: cell(f, b, share=1 / 6, rows=rows) for k, f in methods.items()}
            for b in MAIN
            for rows in (120, 480, 1920)
        ],
    )
    few = 100 if args.rows == "all" else 50
    cases = {
        "CIFAR-10": {},
        "CIFAR-10, with reference": {"reference": True},
        f"CIFAR-10, {few} outliers": {"outliers": few},
        f"signs, {few} outliers": {"folder": "gtsrb", "outliers": few},
        f"signs, {few} outliers, with reference": {
            "folder": "gtsrb",
            "outliers": few,
            "reference": True,
        },
    }
    records = []
    for name, batch in cases.items():
        for b in MAIN:
            least = measure(unrefined, b, **batch)[0] - 0.3
            least = least if "outliers" in batch else 95 if batch else 94
            found = {k: cell(methods[k], b, **batch) for k in ("none", "refine")}
            records.append({"batch": name, "base": b, **found, "at least": least})
    show("refine against its targets (the goal on CIFAR-10 is 96.7)", records, ".2f")

    def mean(method):
        return float(np.mean([measure(method, b)[0] for b in MAIN]))

    peer, plus = mean(published_plus) if args.published else 91.7, mean(mlnood.rtl_plus)
    source = "published RTL++" + ("" if args.published else ", as recorded on all rows")
    show(
        "AUROC over MSP and energy: each at most 0.3 below its peer",
        [
            {"method": "rtl_plus", "AUROC": plus, "peer": source, "its AUROC": peer},
            {
                "method": "shift_posterior",
                "AUROC": mean(bayes),
                "peer": "rtl_plus",
                "its AUROC": plus,
            },
        ],
        ".2f",
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", choices=ROWS, default="all")
    parser.add_argument(
        "--published",
        action="store_true",
        help="run published.rtl_plus: ten calls of 31 s and 4 GB",
    )
    args = parser.parse_args()
    main()
