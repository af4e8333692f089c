"""Inference for each row: corrections, speed beside peers, UW-CSE, and the approximate engine.

    python benchmarks/inference.py [signs] [marginals] [repairs] [advisers] [samplers] [trust]
                                   [graphs]

The peers are PySDD with KLay, and python-sat's RC2. Each gets the best settings that we found.
"""

import json
import operator
import resource
import sys
import time
import warnings
from contextlib import nullcontext
from functools import reduce
from itertools import combinations
from unittest.mock import patch

import networkx
import numpy as np
import torch
from common import DATA, arrays, seconds, show
from scipy.special import logsumexp, softmax

from mlnood import MLN, Rules, evaluate
from mlnood.logic import alchemy, dimacs
from mlnood.logic.source import Source
from mlnood.mln.inference import sampler

AREAS = ["ai", "graphics", "language", "systems", "theory"]
OUTPUTS = ["class_logits", "color_logits", "shape_logits"]


def sign_logits(rows):
    test = arrays("gtsrb", "test")
    return {name: torch.tensor(test[name]).float()[np.arange(rows) % 12630] for name in OUTPUTS}


def signs():
    val, test = arrays("gtsrb", "val"), arrays("gtsrb", "test")
    labels = torch.tensor(test["class_labels"])
    probs = torch.tensor(test["class_logits"]).double().softmax(1)
    is_wrong = probs.argmax(1) != labels

    def record(name, classes, doubt):
        found = evaluate(doubt[~is_wrong], doubt[is_wrong])
        errors = int((classes != labels).sum())
        return {"": name, "errors": errors, "AUROC": 100 * found.auroc, "FPR95": 100 * found.fpr95}

    records = [record("the network (MSP)", probs.argmax(1), -probs.amax(1))]
    for objective in "labels", "likelihood":
        mln = MLN(Rules.shipped("gtsrb")).fit(val, objective=objective)
        found = mln.infer(test)
        records.append(
            record(f"infer, fitted to {objective}", found["class"], found.wrong["class"])
        )
    show("Class errors on 12,630 traffic signs, and how well they are spotted", records, ".2f")

    records = []
    for rows in 1, 1000, 1_000_000:
        data = sign_logits(rows)
        calls = mln.score, mln.infer, mln.log_prob, mln.surprise
        times = {call.__name__: 1e3 * seconds(lambda c=call, d=data: c(d), 3) for call in calls}
        records.append({"rows": rows, **times, "infer / score": times["infer"] / times["score"]})
    show(
        "Milliseconds on the signs (target: infer within 5 times score on a million rows)", records
    )


def road():
    """The ROAD-R requirements as rules and as clauses, and rows of random logits."""
    source = Source.read(DATA / "mln/road_r.cnf")
    clauses = [list(map(int, line.split()[:-1])) for line in source.text.splitlines()[1:] if line]
    logits = 3 * torch.randn(10_000, 41, generator=torch.Generator().manual_seed(0))
    return dimacs.convert(source), clauses, {"x_logits": logits}


def signs_circuit(weights):
    """One rule at most can be broken, so Z is linear in the rules' probabilities of that."""
    from pysdd.sdd import SddManager, Vtree

    facts = json.loads((DATA / "gtsrb/concepts.json").read_text())
    values, sdd = facts["concepts"], SddManager.from_vtree(Vtree(52, vtree_type="right"))
    broken = []
    for index, sign in enumerate(values["class"]):
        color = sdd.literal(44 + values["color"].index(facts["knowledge"][sign]["color"]))
        shape = sdd.literal(48 + values["shape"].index(facts["knowledge"][sign]["shape"]))
        broken.append(sdd.literal(1 + index) & ~(color & shape))
    lost = -torch.expm1(-weights.float())
    return broken, lambda x: x.softmax(1), lambda roots: 1 - roots @ lost


def road_circuit(clauses):
    from pysdd.sdd import SddManager, Vtree

    sdd = SddManager.from_vtree(Vtree(41, vtree_type="balanced"))
    root = reduce(operator.and_, (reduce(operator.or_, map(sdd.literal, c)) for c in clauses))
    root.ref()
    for _ in range(3):
        sdd.minimize()
    return [root], torch.sigmoid, lambda roots: roots[:, 0]


def klay_marginals(circuit, compiled):
    """The marginals are the probabilities plus the derivative of log Z by the logits."""
    import klay

    formulas, to_probs, to_z = circuit
    layers = klay.Circuit()
    for formula in formulas:
        layers.add_sdd(formula)
    module = layers.to_torch_module(semiring="real", compile=compiled)

    def of_batch(columns):
        logits = [column.clone().requires_grad_() for column in columns]
        probs = torch.cat([to_probs(each) for each in logits], 1)
        slopes = torch.autograd.grad(to_z(module(probs, 1 - probs)).log().sum(), logits)
        return probs.detach() + torch.cat(slopes, 1)

    def of_data(data, size):
        batches = zip(*(column.split(size) for column in data.values()), strict=True)
        return torch.cat([of_batch(batch) for batch in batches])

    return of_data


def marginals():
    fitted = MLN(Rules.shipped("gtsrb")).fit(arrays("gtsrb", "val"))
    text, clauses, logits = road()
    jobs = {
        "traffic signs": (
            str(fitted.rules.with_weights(fitted.weights)),
            lambda: signs_circuit(fitted.weights),
            sign_logits(200_000),
        ),
        "road_r.cnf": (text, lambda: road_circuit(clauses), logits),
    }
    records = [record for name, job in jobs.items() for record in compare_marginals(name, *job)]
    show("Marginals for each row (target: twice as fast)", records)


def compare_marginals(name, text, build_circuit, data):
    mln, circuit = MLN(Rules.parse(text)), build_circuit()
    found, plain = mln.infer(data), klay_marginals(circuit, False)
    ours = torch.cat([found[key] for key in found if key.endswith("_probs")], 1)
    assert (ours - plain(data, 1000)).abs().mean() < 1e-5
    eager, size = min((seconds(lambda s=s: plain(data, s), 2), s) for s in (250, 1000, 5000))
    compiled = klay_marginals(circuit, True)
    peer = min(eager, seconds(lambda: compiled(data, size), 3))
    times = {
        "marginals": (seconds(lambda: mln.infer(data, best="marginal")), peer),
        "with compilation": (
            seconds(lambda: MLN(Rules.parse(text)).infer(data, best="marginal"), 3),
            seconds(lambda: klay_marginals(build_circuit(), False)(data, size), 3),
        ),
        "ours with best worlds too": (seconds(lambda: mln.infer(data)), peer),
    }
    for job, (own, theirs) in times.items():
        yield {
            "rules": name,
            "rows": len(ours),
            "job": job,
            "ours (ms)": 1e3 * own,
            "KLay (ms)": 1e3 * theirs,
            "times faster": theirs / own,
        }


def repairs():
    from pysat.examples.rc2 import RC2, RC2Stratified
    from pysat.formula import WCNF

    text, clauses, data = road()
    logits = data["x_logits"]

    def solve(row, solver, **options):
        problem = WCNF()
        problem.extend(clauses)
        for variable, logit in enumerate(row.tolist(), 1):
            problem.append([variable if logit > 0 else -variable], 1 + round(abs(logit) * 1e4))
        with solver(problem, **options) as search:
            return [literal > 0 for literal in search.compute()]

    best = MLN(Rules.parse(text)).infer(data)["x"].bool()
    kept = [torch.stack([best[:, abs(x) - 1] == (x > 0) for x in c]).any(0) for c in clauses]
    theirs = torch.tensor([solve(row, RC2) for row in logits[:300]])
    assert ((logits[:300] * best[:300]).sum(1) >= (logits[:300] * theirs).sum(1) - 1e-4).all()
    peer = min(
        seconds(lambda s=solver, a=adapt: [solve(row, s, adapt=a) for row in logits[:300]], 2) / 300
        for solver in (RC2, RC2Stratified)
        for adapt in (False, True)
    )
    own = seconds(lambda: MLN(Rules.parse(text)).infer(data), 3) / len(logits)
    record = {
        "rows that keep all 243 clauses": int(torch.stack(kept).all(0).sum()),
        "ours, with compilation (µs a row)": 1e6 * own,
        "RC2 (µs a row)": 1e6 * peer,
        "times faster": peer / own,
        "target": 2,
    }
    show("Best worlds of 10,000 rows on road_r.cnf", [record], ".1f")


def advisers():
    from sklearn.metrics import auc, average_precision_score, precision_recall_curve

    def read(name):
        return Source.read(DATA / "mln/uw_cse" / name)

    evidence, answers = ([read(f"{a}{ending}.db") for a in AREAS] for ending in ("", "-answers"))
    _, rules, data = alchemy.convert(read("uw.mln"), evidence, labels=answers)
    records = []
    for index, area in enumerate(AREAS):
        own = {name: column[[index]] for name, column in data.items()}
        others = {name: np.delete(column, index, 0) for name, column in data.items()}
        start = time.perf_counter()
        mln = MLN(rules).fit(others, objective="labels")
        fitted = time.perf_counter()
        found = mln.infer(own)
        inferred = time.perf_counter()
        pairs = np.ix_(own["person_mask"][0], own["person_mask"][0])
        truth = own["advisedby_labels"][0][pairs].ravel()
        probs = found["advisedby_probs"][0].numpy()[pairs].ravel()
        precision, recall, _ = precision_recall_curve(truth, probs)
        records.append(
            {
                "area": area,
                "area under PR": float(auc(recall, precision)),
                "average precision": float(average_precision_score(truth, probs)),
                "stated error": found.quality.error,
                "fit (s)": fitted - start,
                "infer (s)": inferred - fitted,
                "peak so far (GB)": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20,
            }
        )
    means = {key: float(np.mean([each[key] for each in records])) for key in list(records[0])[1:3]}
    show("advisedBy, leaving one area out (published: 0.215)", [*records, {"area": "mean"} | means])


def belief_propagation(mln, logits):
    """Loopy, damped and in logs, on a table for each grounding: P(true) for each Boolean atom."""
    factors = []
    for rule, _, atoms, diagram in mln.rules.ground().groundings:
        truth = reduce(lambda state, layer: layer[state], diagram.layers, 0)
        factors.append((list(atoms), np.where(truth, 0, -min(float(mln.weights[rule]), 50))))
    beliefs = np.stack([0 * logits, logits], 1)
    messages = [np.zeros((len(atoms), 2)) for atoms, _ in factors]
    for _ in range(100):
        for (atoms, table), sent in zip(factors, messages, strict=True):
            incoming = beliefs[atoms] - sent
            joint = table + sum(np.ix_(*incoming))
            axes = range(len(atoms))
            new = np.array([logsumexp(joint, tuple(b for b in axes if b != a)) for a in axes])
            new -= incoming
            change = (new - new.max(1, keepdims=True) - sent) / 2
            beliefs[atoms] += change
            sent += change
    return softmax(beliefs, 1)[:, 1]


def hard_models(rng):
    links = [(a, a + 1) for a in range(1, 37) if a % 6] + [(a, a + 6) for a in range(1, 31)]
    sparse = [pair for pair in combinations(range(1, 37), 2) if rng.random() < 0.12]
    triples = [rng.choice(36, 3, replace=False) + 1 for _ in range(45)]
    return {
        "weak grid": [f"x({a}) <-> x({b}) @ 0.5" for a, b in links],
        "strong grid": [f"x({a}) <-> x({b}) @ 2" for a, b in links],
        "frustrated grid": [f"x({a}) <-> x({b}) @ {rng.normal(0, 2):.2f}" for a, b in links],
        "hard exclusions": [f"not x({a}) or not x({b}) @ hard" for a, b in sparse],
        "hard clauses": [f"x({a}) and x({b}) -> x({c}) @ hard" for a, b, c in triples],
        "hard equalities": [f"x({a}) <-> x({a + 1}) @ hard" for a in range(1, 36) if a % 12],
        "hard parities": [f"x({a}) xor x({a + 1}) xor x({a + 2}) @ hard" for a in range(1, 35, 2)],
    }


def without_groups():
    """As if the ties were too wide to eliminate, which those of a model with an answer are not."""
    return patch("mlnood.mln.inference.groups.MOST_ATOMS", 0)


def booleans(lines):
    return MLN(Rules.parse("domain i: 1..36\nconcept x(i)\n" + "\n".join(lines)))


def sampled(lines, data):
    """Each row's largest error of a marginal, and whether the row is trusted."""
    exact = booleans(lines).infer(data, method="exact")
    found = booleans(lines).infer(data, method="approximate")
    return (found["x_probs"] - exact["x_probs"]).abs().amax(1), found.error <= 0.02


def samplers(rows=5):
    """Plain Gibbs is our engine with no blocks, groups or resampling, at the same effort."""
    rng, records = np.random.default_rng(0), []
    for name, lines in hard_models(rng).items():
        data = {"x_logits": rng.normal(0, 0.5, (rows, 36))}
        mln = booleans(lines)
        exact = mln.infer(data, method="exact")["x_probs"].numpy()
        propagated = np.array([belief_propagation(mln, row) for row in data["x_logits"]])
        start = time.process_time()
        errors, is_trusted = sampled(lines, data)
        taken = time.process_time() - start
        with (
            without_groups(),
            patch("mlnood.mln.inference.blocks.MOST_VALUES", 0),
            patch.object(sampler.Chains, "_resample", lambda _, weights: np.arange(len(weights))),
        ):
            plain, _ = sampled(lines, data)
        records.append(
            {
                "model": name,
                "belief propagation": float(np.abs(propagated - exact).max()),
                "plain Gibbs": float(plain.max()),
                "ours": float(errors.max()),
                "rows trusted": int(is_trusted.sum()),
                "trusted, yet off by 0.02": int((errors[is_trusted] > 0.02).sum()),
                "s a row": taken / rows,
            }
        )
    show(f"The largest error of a marginal, over {rows} rows of 36 Booleans", records, ".3f")


def trust(rows=20):
    """Whether the first full round trusts a wrong answer, from weak to sure evidence."""
    rng, records = np.random.default_rng(0), []
    models = hard_models(rng) | {
        "hard implications": [f"x({a}) -> x({a + 1}) @ hard" for a in range(1, 36)],
        "soft equalities": [f"x({a}) <-> x({a + 1}) @ 12" for a in range(1, 36)],
        "clique": [f"x({a}) <-> x({b}) @ 1" for a, b in combinations(range(1, 15), 2)],
    }
    for name, lines in models.items():
        data = {"x_logits": np.vstack([rng.normal(0, sd, (rows, 36)) for sd in (0.5, 3, 8)])}
        for label, setting in {"with": nullcontext(), "without": without_groups()}.items():
            with setting, patch.object(sampler, "_EFFORTS", sampler._EFFORTS[:1]):
                errors, is_trusted = sampled(lines, data)
            records.append(
                {
                    "model": name,
                    "groups": label,
                    "rows trusted": int(is_trusted.sum()),
                    "trusted, yet off by 0.02": int((errors[is_trusted] > 0.02).sum()),
                    "worst trusted": float((errors * is_trusted).max()),
                }
            )
    show(f"Trust, over {3 * rows} rows of 36 Booleans", records, ".3f")


def graphs():
    """Friends and smokers on random graphs with two friends for each person, on average."""
    records = []
    for people in 34, 300, 1000:
        graph = networkx.gnm_random_graph(people, people, seed=0)
        smokes = np.where(np.arange(people) % 10, np.nan, 1.0)
        row = {"friends": networkx.to_numpy_array(graph)[None], "smokes": smokes[None]}
        text = f"""
            domain person: 1..{people}
            given friends(person, person)
            concept smokes(person)
            concept cancer(person)
            smokes(p) -> cancer(p) @ 1.5
            friends(p, q) -> (smokes(p) <-> smokes(q)) @ 0.3"""
        found = MLN(Rules.parse(text)).infer(row)
        taken = seconds(lambda t=text, r=row: MLN(Rules.parse(t)).infer(r), 2)
        records.append({"people": people, "from text to answer (s)": taken, "exact": found.exact})
    show("Friends and smokers", records)


def main():
    arrays("gtsrb", "val")
    warnings.filterwarnings("ignore", "The probabilities of")
    # The first measures its memory.
    jobs = advisers, signs, marginals, repairs, samplers, trust, graphs
    for job in jobs:
        if job.__name__ in sys.argv[1:] or not sys.argv[1:]:
            job()


if __name__ == "__main__":
    main()
