"""Every public call at one row, a thousand and a million, beside its floor. Synthetic data.

python benchmarks/interfaces.py [cuda]
"""

import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path

import numpy as np
import torch
from common import seconds, show
from markov_logic import narrow_rules

import mlnood

DEVICE = sys.argv[1] if len(sys.argv) > 1 else "cpu"
SIZES = (1, 1000, 1_000_000)
WIDTH = 64


def signs(rules, rows):
    """Outputs of a good classifier: 43 clusters of features, and logits for each concept."""
    classifier = torch.Generator().manual_seed(0)
    centres = torch.randn(43, WIDTH, generator=classifier)
    worlds = mlnood.MLN(rules.with_weights([9] * len(rules))).sample(rows, seed=rows)
    data = {"features": torch.randn(rows, WIDTH).add_(centres[worlds["class"]])}
    for concept in rules.concepts:
        logits = torch.randn(rows, len(concept.values)).mul_(1.5)
        logits[torch.arange(rows), worlds[concept.name]] += 9
        data[f"{concept.name}_logits"] = logits
    return {name: column.to(DEVICE) for name, column in data.items()}


def milliseconds(job):
    def finished():
        job()
        if DEVICE != "cpu":
            torch.accelerator.synchronize()

    first = seconds(finished, 1)
    return 1e3 * (first if first > 5 else seconds(finished, max(1, min(50, int(0.3 / first)))))


def timed(jobs, sets):
    """A job is a function of a data set, with the fewest rows that it accepts."""
    return [
        {"call": name}
        | {
            f"{rows:,} rows": milliseconds(lambda d=data, j=job: j(d)) if rows >= least else None
            for rows, data in sets.items()
        }
        for name, (job, least) in jobs.items()
    ]


def rule_jobs(rules, mln):
    return {
        "floor: the softmaxes": (
            lambda d: [
                v.softmax(1) if v.ndim > 1 else v.sigmoid() for k, v in d.items() if k != "features"
            ],
            1,
        ),
        **{f"MLN.score, {r}": (lambda d, r=r: mln.score(d, r), 1) for r in ("hard", "expected")},
        "MLN.count": (mlnood.MLN(rules).count, 1),
    }


def few_rules():
    rules = mlnood.Rules.shipped("gtsrb")
    sets, val = {rows: signs(rules, rows) for rows in SIZES}, signs(rules, 5000)
    detector, online = mlnood.Detector(rules).fit(val), mlnood.OnlineRTL()
    mln, module = detector.mln, detector.module().to(DEVICE)

    def refining(method):
        return lambda d: method(d["features"], d["class_logits"][:, 0])

    jobs = rule_jobs(rules, mln) | {
        "MLN.score, map": (lambda d: mln.score(d, "map"), 1),
        "MLN.infer": (mln.infer, 1),
        "MLN.log_prob": (mln.log_prob, 1),
        "MLN.surprise": (mln.surprise, 1),
        "MLN.fit": (lambda d: mlnood.MLN(rules).fit(d), 1),
        "Detector.fit": (lambda d: mlnood.Detector(rules).fit(d), 1000),
        "Detector.score": (detector.score, 1),
        "Detector.assess": (detector.assess, 1),
        "Detector.predict, fdr": (lambda d: detector.predict(d, fdr=0.1), 1),
        "Detector.module()": (module, 1),
        "Detector.explain, top 1": (lambda d: str(detector.explain(d, top=1)), 1),
        "Detector.drift": (detector.drift, 1),
        "Monitor.update": (lambda d: detector.monitor().update(d), 1),
        "evaluate": (lambda d: mlnood.evaluate(d["features"][:, 0], d["features"][:, 1]), 1),
        "floor: the features' Gram matrix": (lambda d: d["features"].T @ d["features"], 1),
        "rtl": (refining(mlnood.rtl), 1),
        "rtl_plus": (refining(mlnood.rtl_plus), 1),
        "OnlineRTL.update": (refining(online.update), 1),
        "refine": (refining(mlnood.refine), 1),
    }
    show(f"43 rules, {WIDTH} features, on {DEVICE} (ms)", timed(jobs, sets), ".3g")
    return sets, val


def many_rules():
    rules = mlnood.Rules.parse(narrow_rules(300, 1000))
    mln = mlnood.MLN(rules.with_weights(np.ones(len(rules))))
    sets = {
        rows: {f"c{index}_logits": torch.randn(rows, device=DEVICE) for index in range(300)}
        for rows in SIZES
    }
    records = timed(rule_jobs(rules, mln), sets)
    del sets[SIZES[-1]]
    records += timed({"MLN.score, map": (lambda d: mln.score(d, "map"), 1)}, sets)
    show(f"1,000 rules over 300 concepts, on {DEVICE} (ms)", records, ".3g")


def commands(sets, val):
    def run(*words):
        start = time.perf_counter()
        subprocess.run([sys.executable, *words], check=True, capture_output=True, cwd=folder)
        return time.perf_counter() - start

    with tempfile.TemporaryDirectory() as folder:
        for name, data in {**sets, "val": val}.items():
            np.savez(Path(folder, f"{name}.npz"), **data)
        lines = {
            "floor: import torch": ["-c", "import torch"],
            "import mlnood": ["-c", "import mlnood"],
            **{
                line: ["-m", "mlnood", *line.split()]
                for line in (
                    "--help",
                    "check rules/gtsrb.rules",
                    "fit rules/gtsrb.rules val.npz -o model",
                    *(f"score model {rows}.npz -o scores.parquet" for rows in SIZES),
                    "explain model 1000.npz",
                    *(f"infer model {rows}.npz -o found.parquet" for rows in SIZES),
                    "monitor model 1000.npz",
                    "export model -o model.onnx",
                    "eval model --id val.npz --ood 1000.npz",
                    "report model --id val.npz --ood 1000.npz -o report.html",
                    "demo",
                )
            },
        }
        show("Commands", [{"command": k, "seconds": run(*v)} for k, v in lines.items()], ".3g")


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    torch.manual_seed(0)
    data = few_rules()
    many_rules()
    if DEVICE == "cpu":
        commands(*data)
