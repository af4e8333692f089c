"""The posterior of rule weights: whether it can be believed, and how long it takes.

    python benchmarks/posterior.py [decoys] [coverage] [groups] [pseudo] [signs] [jester]

Everything runs on one core, timed by the processor's clock.
"""

import os
import sys
import time
from dataclasses import replace
from itertools import combinations

if hasattr(os, "sched_setaffinity"):  # before the libraries count their threads
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})

import numpy as np
import torch
from common import arrays, show

from mlnood import MLN, Rules, posterior
from mlnood.bayes.priors import WeightPrior

SIGNS = Rules.shipped("gtsrb")
SHORT = {"chains": 1, "draws": 400, "warmup": 50}


def timed(job, *args, **settings):
    start = time.process_time()
    return job(*args, **settings), time.process_time() - start


def signs():
    counts, records = MLN(SIGNS).count(arrays("gtsrb", "val")), []
    for copies in (1, 1000):
        more = replace(counts, rows=copies * counts.rows, false=copies * counts.false)
        post, seconds = timed(posterior, SIGNS, more, workers=1)
        records.append(
            {
                "rows": more.rows,
                "draws": post.diverged.numel(),
                "seconds": seconds,
                "largest R-hat": float(post.r_hat.max()),
                "least ESS": float(post.ess.min()),
                "divergent": int(post.diverged.sum()),
            }
        )
    show(
        "Traffic signs, defaults (targets: R-hat < 1.01, < 1% divergent, flat time)", records, ".5g"
    )


def over_pairs(concepts, pairs, connective, singles=False):
    """A rule for each pair of the concepts x0, x1, ..., after one for each concept if `singles`."""
    lines = [f"concept x{index}" for index in range(concepts)]
    if singles:
        lines += [f"x{index}" for index in range(concepts)]
    return Rules.parse("\n".join(lines + [f"x{a} {connective} x{b}" for a, b in pairs]))


def random_pairs(concepts, count, rng):
    return rng.permutation(list(combinations(range(concepts), 2)))[:count]


def implications(concepts, count, rng):
    return over_pairs(concepts, random_pairs(concepts, count, rng), "->")


def density_table(name):
    """A benchmark's training rows, and its pairs of columns from the most correlated."""
    matrix = arrays("tables", f"density-{name}")["train"].astype(bool)
    pairs = np.transpose(np.triu_indices(matrix.shape[1], 1))
    strength = abs(np.corrcoef(matrix.T)[tuple(pairs.T)])
    data = {f"x{index}": column for index, column in enumerate(matrix.T)}
    return data, pairs[np.argsort(-strength)]


def decoys():
    records = []
    for seed in range(5):
        rng = np.random.default_rng(seed)
        rules, planted = implications(11, 50, rng), np.append(rng.uniform(1, 2, 10), np.zeros(40))
        post = posterior(rules, MLN(rules.with_weights(planted)).sample(2000, seed), workers=1)
        records.append(
            {
                "seed": seed,
                "planted kept": int(post.supported[:10].sum()),
                "decoys kept": int(post.supported[10:].sum()),
                "draws": post.diverged.numel(),
                "largest R-hat": float(post.r_hat.max()),
                "divergent": int(post.diverged.sum()),
            }
        )
    show("10 planted rules among 40 decoys, 2,000 rows (target: 9 or more, 2 or fewer)", records)


def share_covered(post, planted):
    low, high = post.interval(0.9)
    return float(((low < planted) & (planted < high)).double().mean())


def coverage_line(name, shares):
    error = float(np.std(shares) / len(shares) ** 0.5)
    return {
        "case": name,
        "data sets": len(shares),
        "covered": float(np.mean(shares)),
        "standard error": error,
    }


def coverage():
    """Weights are planted from the prior, for which a right posterior covers at its stated rate."""
    rng, records = np.random.default_rng(0), []
    torch.manual_seed(0)
    for prior in "horseshoe", "normal", "laplace":
        shares = []
        for seed in range(80):
            rules = implications(6, 8, rng)
            planted = WeightPrior(list(rules), prior, 2)()
            data = MLN(rules.with_weights(planted)).sample(500, seed)
            shares.append(
                share_covered(posterior(rules, data, prior, seed, scale=2, **SHORT), planted)
            )
        records.append(coverage_line(prior, shares))
    show("90% intervals of 8 rules (target: close to 0.9)", records, ".3f")


def in_groups(rules, weights, rows, seed):
    return {
        str(group): MLN(rules.with_weights(own)).sample(rows, seed * len(weights) + group)
        for group, own in enumerate(weights)
    }


def groups_covered(post, weights):
    return np.mean(list(map(share_covered, post.groups.values(), weights)))


def three_differ(seed):
    """30 rules in 8 groups of 2,000 rows. In group 3, the first three weights move by 1.5."""
    rng = np.random.default_rng(seed)
    rules, weights = implications(10, 30, rng), torch.tensor(rng.normal(0, 0.5, 30)).repeat(8, 1)
    weights[3, :3] += torch.tensor([1.5, -1.5, 1.5])
    return rules, weights, in_groups(rules, weights, 2000, seed)


def groups():
    records = []
    for seed in range(5):
        rules, _, data = three_differ(seed)
        post, seconds = timed(posterior, rules, data, workers=1)
        named = {(each["group"], each["rule"]) for each in post.differences().records()}
        planted = {("3", rule.label) for rule in rules[:3]}
        records.append(
            {
                "seed": seed,
                "planted named": len(named & planted),
                "others named": len(named - planted),
                "draws": post.diverged.numel(),
                "trusted": not post.problems,
                "seconds": seconds,
            }
        )
    show("3 of 30 rules differ in 1 of 8 groups, defaults (target: 3, and at most 1)", records)

    sparse, from_prior, of_population = [], [], []
    for seed in range(20):
        rules, weights, data = three_differ(seed)
        sparse.append(groups_covered(posterior(rules, data, seed=seed, **SHORT), weights))
    torch.manual_seed(0)
    for seed in range(50):
        rules = implications(6, 8, np.random.default_rng(seed))
        planted = WeightPrior(list(rules), "normal", 1, groups=6)().view(7, 8)
        weights = planted[0] + planted[1:]
        post = posterior(
            rules, in_groups(rules, weights, 300, seed), "normal", seed, scale=1, **SHORT
        )
        from_prior.append(groups_covered(post, weights))
        of_population.append(share_covered(post, planted[0]))
    records = [
        coverage_line("groups' weights, as above", sparse),
        coverage_line("groups' weights, from the prior", from_prior),
        coverage_line("the population's, from the prior", of_population),
    ]
    show("90% intervals with groups (target: 0.85 to 0.95)", records, ".3f")


def unadjusted_share(rules, data, planted):
    """What the pseudo-likelihood's own curvature would cover."""
    mln = MLN(rules)
    counts = mln.count(data, "pseudo")
    weights = mln.fit(counts, "pseudo").weights
    precision = torch.eye(len(rules)) / 25 - mln.likelihood(counts, "pseudo").hessian(weights)
    deviations = precision.inverse().diagonal().sqrt()
    return float(((weights - planted).abs() < 1.645 * deviations).double().mean())


def pseudo():
    rng, records = np.random.default_rng(0), []
    dense = over_pairs(10, random_pairs(10, 30, rng), "<->", singles=True)
    people = Rules.parse("""
        domain p: 0..199
        concept smokes(p)
        concept cancer(p)
        concept coughs(p)
        smokes(x) -> cancer(x)
        smokes(x) <-> coughs(x)
        cancer(x) <-> coughs(x)
    """)
    cases = {
        "40 rules, 2,000 rows": (dense, 2000, 40),
        "40 rules, 300 rows": (dense, 300, 40),
        "3 rules, one world of 200 people": (people, 1, 150),
    }
    for name, (rules, rows, data_sets) in cases.items():
        shares, unadjusted = [], []
        for seed in range(data_sets):
            planted = torch.tensor(rng.normal(0, 0.5, len(rules)))
            data = MLN(rules.with_weights(planted)).sample(rows, seed)
            post = posterior(rules, data, "normal", seed, likelihood="pseudo", **SHORT)
            shares.append(share_covered(post, planted))
            unadjusted.append(unadjusted_share(rules, data, planted))
        records.append(coverage_line(name, shares) | {"unadjusted": float(np.mean(unadjusted))})
    show("90% intervals under pseudo-likelihood (target: 0.85 to 0.95)", records, ".3f")

    data, pairs = density_table("nltcs")
    rules = over_pairs(16, pairs[:40], "<->", singles=True)
    exact, adjusted = (
        posterior(rules, data, "normal", likelihood=each, workers=1) for each in ("exact", "pseudo")
    )
    record = {
        "hold the exact mean": round(56 * share_covered(adjusted, exact.mean)),
        "unadjusted": round(56 * unadjusted_share(rules, data, exact.mean)),
        "width over the exact one's": float((adjusted.sd / exact.sd).mean()),
    }
    show("56 rules on NLTCS, which no such model made: the pseudo-likelihood's intervals", [record])


def jester():
    data, pairs = density_table("jester")
    cases = {
        "the most correlated pairs": over_pairs(100, pairs[:400], "<->"),
        "random pairs": implications(100, 400, np.random.default_rng(0)),
    }
    records = []
    for name, rules in cases.items():
        post, seconds = timed(posterior, rules, data, workers=1)
        records.append(
            {
                "rules": name,
                "draws": post.diverged.numel(),
                "largest R-hat": float(post.r_hat.max()),
                "least ESS": float(post.ess.min()),
                "trusted": not post.problems,
                "seconds": seconds,
            }
        )
    show("400 pairwise rules on Jester, defaults (target: trusted, in under 60 s)", records, ".5g")


if __name__ == "__main__":
    parts = {part.__name__: part for part in (decoys, coverage, groups, pseudo, signs, jester)}
    for name in sys.argv[1:] or parts:
        parts[name]()
