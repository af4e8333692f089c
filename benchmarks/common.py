"""What the benchmarks share: the real data, timing, and the printed table."""

import os
import sys
import time
from pathlib import Path

import numpy as np

from mlnood.display import table

DATA = Path(os.environ.get("MLNOOD_DATA", Path(__file__).parents[2] / "shared/data"))


def arrays(folder, name):
    """One file of real network outputs. Without the data the benchmark is skipped."""
    path = DATA / folder / f"{name}.npz"
    if not path.exists():
        print(f"skipped: no real data at {path}; set MLNOOD_DATA")
        sys.exit(0)
    return dict(np.load(path))


def outlier_sets(folder):
    paths = sorted((DATA / folder).glob("ood-*.npz"))
    return {path.stem.removeprefix("ood-"): arrays(folder, path.stem) for path in paths}


def seconds(job, repeats=5):
    """The shortest wall time of several runs: the one least disturbed by other work."""
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        job()
        times.append(time.perf_counter() - start)
    return min(times)


def show(title, records, floats=".4g"):
    print(f"\n{title}\n{table(records, floats=floats)}", flush=True)
