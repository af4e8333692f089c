"""`mlnood score` on Parquet: its time beside reading the file, and its memory as rows grow.

The rows are synthetic logits for the 52 values of the traffic-sign concepts.
Ten million of them take 2 GB in the temporary folder. `--rows` sets the smaller size.
"""

import argparse
import subprocess
import sys
from contextlib import redirect_stderr
from io import StringIO
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import polars as pl
from common import seconds, show

from mlnood import MLN, Detector, Rules
from mlnood.cli import main
from mlnood.data import as_table

RULES = Rules.shipped("gtsrb")

# A small process starts the command, since a child's peak counts the memory of its parent.
PEAK = """
import resource, subprocess, sys
subprocess.run([sys.executable, "-m", "mlnood", *sys.argv[1:]], check=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


def logits(rows, seed):
    """Confident outputs for signs that obey the rules."""
    random = np.random.default_rng(seed)
    worlds = MLN(RULES.with_weights([10.0] * len(RULES))).sample(10_000, seed)
    picks, columns = random.integers(10_000, size=rows), {}
    for concept in RULES.concepts:
        truth = np.asarray(worlds[concept.name])[picks]
        for index, value in enumerate(concept.values):
            noise = random.standard_normal(rows, dtype=np.float32)
            columns[f"{concept.name}_logits_{value}"] = 2 * noise + np.float32(10) * (
                truth == index
            )
    return pl.DataFrame(columns)


def score(*words):
    with redirect_stderr(StringIO()) as messages:
        if main(["score", *map(str, words)]):
            sys.exit(messages.getvalue())


def peak_megabytes(*words):
    printed = subprocess.check_output([sys.executable, "-c", PEAK, "score", *words])
    return int(printed) / (1e6 if sys.platform == "darwin" else 1e3)


def run(folder, rows):
    small, large, model = folder / "small.parquet", folder / "large.parquet", folder / "model"
    frame, detector = logits(rows, seed=0), Detector(RULES).fit(logits(5_000, seed=1))
    detector.save(model)
    table = as_table(frame)
    arrays = {f"{c.name}_logits": table.output(c).tensor.numpy() for c in RULES.concepts}
    arithmetic, records = seconds(lambda: detector.assess(arrays), repeats=3), []
    for layout, data in {"lists": pl.DataFrame(arrays), "flat": frame}.items():
        data.write_parquet(small)
        read = seconds(lambda: pl.read_parquet(small))
        ours = seconds(lambda: score(model, small, "-o", folder / "scores.parquet"), repeats=3)
        records.append(
            {
                "columns": layout,
                "mlnood score (s)": ours,
                "the same rows in memory (s)": arithmetic,
                "read_parquet (s)": read,
                "ratio": ours / read,
                "target": "at most 2",
            }
        )
    show(f"The default detector on {rows:,} rows, Parquet to Parquet, past start-up", records)

    Detector(detector.mln, base=None, reading="expected").fit(frame[:5_000]).save(folder / "alone")
    ours = seconds(lambda: score(folder / "alone", small, "-o", folder / "scores.parquet"), 3)
    show("The rules alone, flat columns", [{"mlnood score (s)": ours, "ratio": ours / read}])

    pl.concat([frame.lazy()] * 10).sink_parquet(large)
    low, high = (
        peak_megabytes(model, data, "-o", folder / "scores.parquet") for data in (small, large)
    )
    record = {f"{rows:,} rows (MB)": low, f"{10 * rows:,} rows (MB)": high}
    show("Peak memory of mlnood score", [record | {"ratio": high / low, "target": "at most 1.5"}])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    rows = parser.parse_args().rows
    with TemporaryDirectory() as scratch:
        run(Path(scratch), rows)
