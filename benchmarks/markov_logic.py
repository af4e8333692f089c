"""Fitting and scoring beside the published method, and how they scale."""

import json
import random
import resource
from concurrent.futures import ProcessPoolExecutor
from itertools import combinations
from multiprocessing import get_context

import numpy as np
import published
import torch
from common import DATA, arrays, seconds, show

from mlnood import MLN, Rules


def versus(job, ours, theirs, target):
    return {
        "job": job,
        "ours (ms)": ours * 1e3,
        "baseline (ms)": theirs * 1e3,
        "times faster": theirs / ours,
        "target": target,
    }


def peak_megabytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def alone(job):
    """Run in a new process, whose peak memory is then the job's own."""
    with ProcessPoolExecutor(1, mp_context=get_context("forkserver")) as pool:
        return pool.submit(job).result()


def sign_logits(rules, rows):
    return {f"{c.name}_logits": torch.randn(rows, len(c.values)).mul_(3) for c in rules.concepts}


def traffic_signs():
    val, rules = arrays("gtsrb", "val"), Rules.shipped("gtsrb")
    facts = json.loads((DATA / "gtsrb/concepts.json").read_text())
    names, sizes = ["class", "color", "shape"], [43, 4, 5]

    def function(sign, color, shape):
        return lambda z: (z[:, 0] != sign) | ((z[:, 1] == color) & (z[:, 2] == shape))

    functions = [
        function(
            index, *(facts["concepts"][n].index(facts["knowledge"][sign][n]) for n in names[1:])
        )
        for index, sign in enumerate(facts["concepts"]["class"])
    ]
    worlds = torch.from_numpy(np.stack([val[f"{name}_logits"].argmax(1) for name in names], 1))

    def observed(rows):
        return {name: rows[:, index].contiguous() for index, name in enumerate(names)}

    train, mln = observed(worlds), MLN(rules).fit(val)
    yield versus(
        "fit 43 traffic-sign rules",
        seconds(lambda: MLN(rules).fit(train), 20),
        seconds(lambda: published.fit_weights(functions, sizes, worlds), 3),
        100,
    )
    for job, rows, repeats, target in [("a million rows", 10**6, 10, 15), ("one row", 1, 1000, 5)]:
        some = worlds[torch.randint(len(worlds), (rows,))]
        data = observed(some)
        yield versus(
            f"hard reading, {job}",
            seconds(lambda data=data: mln.score(data, "hard"), repeats),
            seconds(lambda z=some: published.log_potential(functions, mln.weights, z), repeats),
            target,
        )
    logits = sign_logits(rules, 10**6)
    yield versus(
        "expected reading, a million rows (baseline: their softmaxes)",
        seconds(lambda: mln.score(logits)),
        seconds(lambda: [column.softmax(1) for column in logits.values()]),
        0.5,
    )


def declarations(count):
    return "".join(f"concept c{index}\n" for index in range(count))


def eighteen_concepts():
    pairs = random.Random(0).sample(list(combinations(range(18), 2)), 40)
    rules = Rules.parse(declarations(18) + "".join(f"c{a} -> c{b}\n" for a, b in pairs))
    data = MLN(rules.with_weights(np.random.default_rng(0).normal(0.5, 1, 40))).sample(10_000)
    worlds = torch.stack(list(data.values()), 1).long()
    functions = [lambda z, a=a, b=b: (z[:, a] == 0) | (z[:, b] == 1) for a, b in pairs]
    return versus(
        "fit 40 rules over 18 concepts",
        seconds(lambda: MLN(rules).fit(data)),
        seconds(lambda: published.fit_weights(functions, [2] * 18, worlds), 1),
        100,
    )


def narrow_rules(concepts, rules, width=10):
    """Random three-literal rules, each inside one clique of a random `width`-tree."""
    rng, cliques = random.Random(0), [list(range(width + 1))]
    for concept in range(width + 1, concepts):
        cliques.append([*rng.sample(rng.choice(cliques), width), concept])
    lines = set()
    while len(lines) < rules:
        chosen = sorted(rng.sample(rng.choice(cliques), 3))
        lines.add("{} and {} -> {}\n".format(*(rng.choice(["", "not "]) + f"c{c}" for c in chosen)))
    return declarations(concepts) + "".join(sorted(lines))


def fit_record(job, rules, data, planted=None):
    mln = MLN(rules)
    record = {"job": job, "seconds": seconds(lambda: mln.fit(data), 1), "peak MB": peak_megabytes()}
    result = mln.fit_result
    record |= {"method": result.method, "steps": result.iterations, "converged": result.converged}
    if planted is not None:
        record["median weight error"] = float(np.median(np.abs(mln.weights.numpy() - planted)))
    return record


def three_hundred_concepts():
    rules, planted = (
        Rules.parse(narrow_rules(300, 1000)),
        np.random.default_rng(0).normal(1, 1, 1000),
    )
    data = MLN(rules.with_weights(planted)).sample(200_000)
    return fit_record("300 concepts, 1,000 rules, 200,000 rows", rules, data, planted)


def all_pairs_of_faces():
    names = json.loads((DATA / "faces/concepts.json").read_text())["concepts"]
    text = "".join(f"concept {name}\n" for name in names)
    text += "".join(f"{a} -> {b}\n" for a, b in combinations(names, 2))
    return fit_record(
        "780 pairs of 40 face attributes", Rules.parse(text), arrays("faces", "train")
    )


def extra_memory():
    rules = Rules.shipped("gtsrb")
    mln, logits = MLN(rules.with_weights([1] * len(rules))), sign_logits(rules, 4 * 10**6)
    before = peak_megabytes()
    mln.score(logits)
    return {"rows": 4 * 10**6, "input MB": 4 * 52 * 4.0, "extra MB": peak_megabytes() - before}


def twenty_digits():
    text = "domain slot: 0..19\nconcept digit(slot): 0..9\nsum(digit(s) for s in slot) = 90 @ 1"
    mln, logits = MLN(Rules.parse(text)), torch.randn(1000, 20, 10, dtype=torch.float64) * 3
    total = np.ones(1)
    for digit in logits[0].softmax(-1).numpy():
        total = np.convolve(total, digit)
    return {
        "ms for 1,000 rows": 1e3 * seconds(lambda: mln.score({"digit_logits": logits})),
        "error": abs(mln.score({"digit_logits": logits})[0].item() - (1 - total[90])),
    }


def scaling():
    def times(count, rows):
        text = narrow_rules(300, count)
        mln = MLN(Rules.parse(text).with_weights(np.ones(count)))
        data = {f"c{index}_logits": torch.randn(rows) for index in range(300)}
        return {
            "load": seconds(lambda: Rules.parse(text), 3),
            "expected": seconds(lambda: mln.score(data), 3),
            "hard": seconds(lambda: mln.score(data, "hard"), 3),
        }

    base = times(1000, 10_000)
    yield {"size": "1,000 rules, 10,000 rows (seconds)"} | base
    for name, size in {"rules": (10_000, 10_000), "rows": (1000, 100_000)}.items():
        ratios = {job: time / base[job] for job, time in times(*size).items()}
        yield {"size": f"ten times the {name} (ratio; target 12)"} | ratios


if __name__ == "__main__":
    torch.manual_seed(0)
    arrays("gtsrb", "val")
    show(
        "Large fits (target: under 1,000 MB)",
        [alone(three_hundred_concepts), alone(all_pairs_of_faces)],
    )
    show("Memory of the expected reading", [alone(extra_memory)])
    show("Beside the published method", [*traffic_signs(), eighteen_concepts()])
    show("A sum over 20 digits, against a convolution", [twenty_digits()])
    show("Scaling", list(scaling()))
