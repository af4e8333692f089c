"""Rules about numbers, beside the same comparisons written out in pandas."""

import time

import numpy as np
import pandas as pd
import torch
from common import show

from mlnood import MLN, Detector, Rules

NUMBERS, RULES = 20, 100


def cpu_seconds(job):
    """Both sides use one thread, so this is their wall time without the waits for other work."""
    start = time.process_time()
    job()
    return time.process_time() - start


def random_frame(rng, rows):
    return pd.DataFrame({f"x{index}": rng.normal(size=rows) for index in range(NUMBERS)})


def workloads(rng):
    """Each rule's text, and a function from a frame to the rows that break it."""

    def bound(index, least=1):
        name, threshold = f"x{index % NUMBERS}", round(rng.uniform(least, least + 2), 3)
        if rng.random() < 0.5:
            return f"{name} <= {threshold}", lambda frame: frame[name] > threshold
        return f"{name} >= {-threshold}", lambda frame: frame[name] < -threshold

    def either(index):
        (first, breaks_first), (second, breaks_second) = bound(index), bound(rng.integers(NUMBERS))
        return f"{first} or {second}", lambda frame: breaks_first(frame) & breaks_second(frame)

    yield "100 bounds, often broken", [bound(index) for index in range(RULES)]
    yield "100 bounds, rarely broken", [bound(index, least=2.5) for index in range(RULES)]
    yield "100 rules of two bounds", [either(index) for index in range(RULES)]


def compare(name, rules, frame, weights, repeats):
    declarations = "".join(f"number {column}\n" for column in frame)
    parsed = Rules.parse(declarations + "\n".join(text for text, _ in rules))
    mln = MLN(parsed.with_weights(weights))

    def written_out():
        pairs = zip(weights, rules, strict=True)
        return sum(weight * breaks(frame) for weight, (_, breaks) in pairs)

    def in_place():
        """NumPy adds the weight only where the rule breaks, which is quicker if that is rare."""
        total = np.zeros(len(frame))
        for weight, (_, breaks) in zip(weights, rules, strict=True):
            np.add(total, weight, out=total, where=breaks(frame).to_numpy())
        return total

    def comparisons_alone():
        for _, breaks in rules:
            breaks(frame)

    np.testing.assert_allclose(mln.score(frame), written_out(), atol=1e-9)
    detector = Detector(mln).fit(random_frame(np.random.default_rng(1), 5000))
    jobs = {
        "mlnood": lambda: mln.score(frame),
        "pandas": written_out,
        "pandas, adding in place": in_place,
        "comparisons alone": comparisons_alone,
        "detector": lambda: detector.score(frame),
    }
    rounds = [{job: cpu_seconds(run) for job, run in jobs.items()} for _ in range(repeats)]
    times = {job: 1e3 * min(each[job] for each in rounds) for job in jobs}
    best = min(times["pandas"], times["pandas, adding in place"])
    return {"rules": name, "rows": len(frame)} | times | {"times faster": best / times["mlnood"]}


if __name__ == "__main__":
    torch.set_num_threads(1)  # as pandas has
    rng = np.random.default_rng(0)
    frame = random_frame(rng, 10**6)
    weights = rng.uniform(1, 5, RULES)
    records = [
        compare(name, rules, frame[:rows], weights, repeats)
        for name, rules in workloads(rng)
        for rows, repeats in [(10**6, 15), (1, 50)]
    ]
    show("Threshold rules over 20 numbers, in ms (target: as fast; goal: twice)", records)
