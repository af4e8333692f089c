"""Constraint discovery on the faces, against the published greedy search.

python benchmarks/discovery.py           times the published search on 1 candidate in 28
python benchmarks/discovery.py --full    runs all of it, which takes many minutes
"""

import argparse
import resource
import time
from itertools import product

import numpy as np
import published
import torch
from common import arrays, outlier_sets, seconds, show

import mlnood
from mlnood.baselines import Ensemble

FOURTEEN = [
    *("blond_hair", "gray_hair", "receding_hairline", "heavy_makeup", "brown_hair", "young"),
    *("wearing_lipstick", "mustache", "male", "goatee", "attractive", "bald", "no_beard"),
    "smiling",
]
STRIDE = 28


def declare(names):
    return mlnood.Rules.parse("\n".join(f"concept {name}" for name in names))


def quality(score, test, sets):
    results = [mlnood.evaluate(score(test), score(each)) for each in sets]
    return {
        "AUROC": 100 * float(np.mean([result.auroc for result in results])),
        "FPR95": 100 * float(np.mean([result.fpr95 for result in results])),
    }


def published_inputs(data):
    logits = {f"{name}_logits": data[f"{name}_logits"] for name in FOURTEEN}
    worlds = torch.from_numpy(np.stack(list(logits.values()), 1) > 0).long()
    return worlds, Ensemble().score(logits).double().numpy()


def published_candidates():
    literals = [
        lambda worlds, at=at, value=value: worlds[:, at] == value
        for value in (1, 0)
        for at in range(len(FOURTEEN))
    ]
    pairs = product(literals, literals)
    return literals + [lambda worlds, a=a, b=b: ~a(worlds) | b(worlds) for a, b in pairs]


def published_seconds(sets, accepted, full):
    """A refit's cost grows with the rules kept so far, so a short pass would be too quick.
    The estimate times the published refit and scoring with the rules that we have kept by then."""
    candidates, sizes = published_candidates(), [2] * len(FOURTEEN)
    train, inliers, outliers = map(published_inputs, sets)
    start = time.perf_counter()
    if full:
        kept, best = published.greedy_search(candidates, sizes, train, inliers, outliers)
        print(f"published: {len(kept)} rules, validation AUROC {100 * best:.2f}")
        return time.perf_counter() - start
    gev, sampled = published.stats.genextreme.fit(train[1]), range(STRIDE // 2, 812, STRIDE)
    published.fit_weights(candidates[:1], sizes, train[0])  # the optimiser's imports
    start = time.perf_counter()
    for index in sampled:
        rules = [candidates[at] for at in accepted if at < index] + [candidates[index]]
        weights = published.fit_weights(rules, sizes, train[0])
        scores = (published.combined_score(rules, weights, *d, gev) for d in (inliers, outliers))
        published.auroc(*scores)
    return (time.perf_counter() - start) * len(candidates) / len(sampled)


def main(full):
    train, val, test = (arrays("faces", name) for name in ("train", "val", "test"))
    others = outlier_sets("faces")
    sets = train, val, others.pop("textures")
    forty = [key.removesuffix("_logits") for key in train if key.endswith("_logits")]
    searches = {
        "paper, 14": (FOURTEEN, sets, {"method": "paper", "base": "ensemble"}, 5, "200, goal 1000"),
        "default, 14": (FOURTEEN, sets, {}, 2, ""),
        "default, 40": (forty, sets, {}, 2, "20, under 2000 MB"),
        "default, 40, size 3": (forty, sets, {"size": 3}, 1, "finishes"),
    }
    records, found = [], {}
    for label, (names, data, options, repeats, target) in searches.items():

        def search(label=label, names=names, data=data, options=options):
            found[label] = mlnood.discover(declare(names), *data, **options)

        took = seconds(search, repeats)
        records.append(
            {
                "search, attributes": label,
                "candidates": found[label].candidates,
                "rules": len(found[label].rules),
                **quality(found[label].detector.score, test, others.values()),
                "seconds": took,
                "peak MB so far": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024,
                "ratio": None,
                "target": target,
            }
        )
    accepted = [finding.index for finding in found["paper, 14"].findings]
    theirs = published_seconds(sets, accepted, full)
    for record in records:
        record["ratio"] = round(theirs / record["seconds"])
    how = "measured in full" if full else f"an ESTIMATE, from 1 candidate in {STRIDE}"
    show(f"Faces. Ratios are to the published search on 14: {theirs:.0f} s, {how}", records)

    signs, train, test = (
        mlnood.Rules.shipped("gtsrb"),
        arrays("gtsrb", "train"),
        arrays("gtsrb", "test"),
    )
    took = seconds(lambda: found.update(signs=mlnood.discover(signs[:0], train)), 1)
    records, others = [], outlier_sets("gtsrb").values()
    for label, mln, time_taken in [
        ("rules/gtsrb.rules", mlnood.MLN(signs).fit(train), None),
        ("found", mlnood.MLN(found["signs"].rules), took),
    ]:
        same = len({rule.text for rule in mln.rules} & {rule.text for rule in signs})
        scores = quality(mln.score, test, others)
        record = {"rules": label, "count": len(mln.rules), "in gtsrb.rules": same, **scores}
        records.append(record | {"seconds": time_taken})
    show("Traffic signs, with no outliers. Target: within 0.3 AUROC", records)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--full", action="store_true", help="run the whole published search")
    main(parser.parse_args().full)
