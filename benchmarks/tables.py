"""Discovery without outliers on public tables, against what a user would try first.

python benchmarks/tables.py          all test rows
python benchmarks/tables.py --odd    only the odd ones, on which no default was chosen
"""

import argparse
import resource
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
import simple
from common import DATA, arrays, outlier_sets, show
from sklearn.metrics import average_precision_score

import mlnood
from mlnood import MLN, Rules
from mlnood.cli import main as command

FOLDER = DATA / "tables"
TABLES = ("cmc", "flare", "chess", "u2r", "bank", "thyroid", "mammography", "ionosphere")
ERROR_RATE = 0.03  # about the share of hospital.csv's cells that are wrong


def timed(job, *arguments, **settings):
    """The result, and the seconds of processor time that it took."""
    start = time.process_time()
    result = job(*arguments, **settings)
    return result, time.process_time() - start


def declarations(path):
    with tempfile.TemporaryDirectory() as folder:
        command(["init", str(path), "-o", f"{folder}/declared.rules"])
        return Rules.load(Path(folder, "declared.rules"))


def outliers(rows):
    records, rates = [], []
    for name in TABLES:
        path = FOLDER / f"{name}.parquet"
        train, test, odd = simple.split(path)
        found, took = timed(mlnood.discover, declarations(path), train, exclude="is_outlier")
        scores = simple.outlier_scores(train, test)
        scores["rules"] = MLN(found.rules).score(test).numpy()
        scores["detector"] = found.detector.score(test).numpy()
        odd = odd[rows]
        results = {
            label: mlnood.evaluate(each[rows][~odd], each[rows][odd])
            for label, each in scores.items()
        }
        alarms = found.detector.predict(test).numpy()[rows][~odd].mean()
        aurocs = {label: 100 * result.auroc for label, result in results.items()}
        extras = {"false alarms at 5%": 100 * float(alarms), "seconds": took}
        records.append({"table": name} | aurocs | extras)
        rates.append({"table": name} | {k: 100 * result.fpr95 for k, result in results.items()})
    for title, lines in {
        "AUROC. Target: 80 for the rules, and 82 (goal 84) for the detector; 20 s each": records,
        "FPR95": rates,
    }.items():
        means = {key: float(np.mean([line[key] for line in lines])) for key in list(lines[0])[1:]}
        show(title, [*lines, {"table": "mean"} | means], floats=".1f")


def adult():
    path = FOLDER / "adult.parquet"
    found, took = timed(mlnood.discover, declarations(path), path)
    record = {
        "rules": len(found.findings),
        "associations": len(found.associations),
        "seconds": took,
        "peak MB so far": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024,
    }
    show("Adult. Target: 30 s and 2000 MB", [record])


def hospital():
    path = FOLDER / "hospital.csv"
    given, true = (
        pd.read_csv(FOLDER / name, dtype=str, keep_default_na=False).to_numpy()
        for name in ("hospital.csv", "hospital_true.csv")
    )
    names = [name.casefold() for name in pd.read_csv(path, nrows=0)]
    start = time.process_time()
    rules = declarations(path)
    mln = MLN(mlnood.discover(rules, path).rules)
    surprises = mln.surprise(path, missing="marginalise")
    inferred = mln.infer(path, error_rate=ERROR_RATE)
    took = time.process_time() - start

    surprise, repaired = np.zeros(given.shape), given.copy()
    for at, name in enumerate(names):
        if name in surprises:
            surprise[:, at] = surprises[name].nan_to_num(0)
            repaired[:, at] = inferred_words(rules.concept(name), inferred[name], given[:, at])
    records = []
    for label, columns in {
        "all": np.ones(len(names), bool),
        "those that init declares": np.array([name in surprises for name in names]),
    }.items():
        wrong, changed = (given != true)[:, columns], (repaired != given)[:, columns]
        mended = (changed & (repaired == true)[:, columns]).sum()
        precision = average_precision_score(wrong.ravel(), surprise[:, columns].ravel())
        records.append(
            {
                "columns": label,
                "wrong cells": int(wrong.sum()),
                "average precision": 100 * float(precision),
                "repair precision": float(100 * mended / changed.sum()),
                "repair recall": float(100 * mended / wrong.sum()),
                "seconds": took,
            }
        )
    show("Hospital. Target: 85, 90 and 90, in a minute", records, floats=".1f")


def inferred_words(concept, indices, given):
    """Empty cells stay empty, and a word that only differs in case or spaces stays as it is."""
    words = np.array([str(value) for value in concept.values], object)[indices]
    is_same = words == np.array([word.strip().casefold() for word in given], object)
    return np.where(is_same | (given == ""), given, words)


def densities():
    records = []
    for name in "nltcs", "plants", "jester":
        data = arrays("tables", f"density-{name}")
        train, test = (
            {f"x{at}": column for at, column in enumerate(data[part].T)}
            for part in ("train", "test")
        )
        rules = Rules.parse("\n".join(f"concept {column}" for column in train))
        found, ours = timed(mlnood.discover, rules, train)
        (weights, bias), theirs = timed(simple.neighbourhoods, data["train"])
        surprises = MLN(found.rules).surprise(test).values()
        records.append(
            {
                "set": name,
                "rules and associations": len(found.findings) + len(found.associations),
                "ours": -float(sum(each.mean() for each in surprises)),
                "neighbourhoods": float(simple.pseudo_log_likelihood(weights, bias, data["test"])),
                "our seconds": ours,
                "its seconds": theirs,
            }
        )
    show("Test pseudo-log-likelihood. Target: within 1%; on jester no slower (goal: half)", records)


def faces(rows):
    train, test = arrays("faces", "train"), arrays("faces", "test")
    names = [key.removesuffix("_logits") for key in train if key.endswith("_logits")]
    found = mlnood.discover(Rules.parse("\n".join(f"concept {name}" for name in names)), train)
    records = []
    for label, model in {"rules": MLN(found.rules), "detector": found.detector}.items():
        usual = model.score(test)[rows]
        sets = outlier_sets("faces").values()
        results = [mlnood.evaluate(usual, model.score(each)[rows]) for each in sets]
        auroc, fpr95 = 100 * np.mean([(each.auroc, each.fpr95) for each in results], 0)
        records.append({"score": label, "AUROC": float(auroc), "FPR95": float(fpr95)})
    show("Faces, 40 attributes, no outliers. Target: 87 for the detector", records, floats=".1f")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--odd", action="store_true", help="judge on the odd test rows only")
    judged = slice(1, None, 2) if parser.parse_args().odd else slice(None)
    if not FOLDER.exists():
        print(f"skipped: no real data at {FOLDER}; set MLNOOD_DATA")
        sys.exit(0)
    outliers(judged)
    adult()
    hospital()
    densities()
    faces(judged)
