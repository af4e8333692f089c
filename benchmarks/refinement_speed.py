"""Time and memory of the refinement methods, beside scikit-learn and the published RTL++.

Large cases run in a process of their own, whose peak memory is read from Linux's /proc.
"""

import argparse
import multiprocessing
import re
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import published
from common import seconds, show

import mlnood
from mlnood.bayes.shift import shift_posterior


def batch(rows, width):
    """Rectified float32 features of ten classes, and scores of which a tenth are shifted."""
    rng = np.random.default_rng(0)
    centres = rng.standard_normal((10, width), dtype="float32")
    z = np.empty((rows, width), dtype="float32")
    for part in np.array_split(z, max(rows // 1000, 1)):
        noise = rng.standard_normal(part.shape, dtype="float32")
        part[:] = (centres[rng.integers(10, size=len(part))] + noise).clip(0)
    fit = z @ rng.standard_normal(width, dtype="float32") / width**0.5
    return z, fit + 0.3 * rng.normal(size=rows) + 3 * (rng.random(rows) < 0.1)


def resident(field):
    return 1024 * int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1])


def alone(name, rows, width):
    """Seconds, and the peak of the input and all that the call adds, over the input's size."""
    method = getattr(mlnood, name)
    method(*batch(200, 8))  # so that imports are not counted
    z, s = batch(rows, width)
    before, size = resident("VmRSS"), z.nbytes + s.nbytes
    elapsed = seconds(lambda: method(z, s), 1)
    return elapsed, 1 + (resident("VmHWM") - before) / size


def versus(name, data, ours, peer_name, peer, target):
    size = "{:,} × {:,} {}".format(*data[0].shape, data[0].dtype)
    times = {"ours (s)": ours, "peer": peer_name, "peer (s)": peer}
    return {"method": name, "input": size, **times, "ratio": peer / ours, "target": target}


def rtl_record(data, repeats, target):
    ours, peer = (seconds(lambda f=f: f(*data), repeats) for f in (mlnood.rtl, published.rtl))
    return versus("rtl", data, ours, "scikit-learn", peer, target)


def online_record(width, size, updates):
    z, s = batch(size * updates, width)
    online, last = mlnood.OnlineRTL(), []
    elapsed = seconds(lambda: last.append(online.update_in_batches(z, s, size)[-size:]), 1)
    return {
        "width": width,
        "batch": size,
        "updates": updates,
        "ms each": 1000 * elapsed / updates,
        "ms to solve afresh": 1000 * seconds(lambda: online.line, 3),
        "last error": (last[0] - mlnood.rtl(z, s)[-size:]).abs().max().item(),
    }


def main(shrink, updates):
    z, s = batch(12_000 // shrink, 64)
    records = [rtl_record((z.astype(t), s), 30, 5) for t in ("float16", "float32", "float64")]
    records.append(rtl_record(batch(60_000 // shrink, 2048 // shrink), 1, 2.5))
    data = z.astype(float), s
    peer = seconds(lambda: published.rtl_plus(*data), 1)
    for method, target in ((mlnood.rtl_plus, 300), (shift_posterior, 5)):
        ours = seconds(lambda method=method: method(*data), 3)
        records.append(versus(method.__name__, data, ours, "published RTL++", peer, target))
    show("Against the peers", records)

    records = []
    for name, rows, width, target in [
        ("rtl_plus", 60_000, 2048 // shrink, 3),
        ("rtl_plus", 1_000_000, 64, 3),
        ("refine", 12_000, 64, None),
        ("refine", 100_000, 64, None),
        ("refine", 1_000_000, 64, None),
    ]:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            elapsed, memory = pool.submit(alone, name, rows // shrink, width).result()
        size = {"method": name, "rows": rows // shrink, "width": width}
        records.append(size | {"seconds": elapsed, "memory / input": memory, "target": target})
    show("Large inputs", records)

    cases = [(64, 1, updates), (64, 32, 1000), (512, 1, 2000), (2048, 8, 600)]
    show("OnlineRTL", [online_record(w // shrink, size, n // shrink) for w, size, n in cases])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="an eighth of each size")
    parser.add_argument("--updates", type=int, default=20_000, help="of one row, for OnlineRTL")
    args = parser.parse_args()
    main(8 if args.quick else 1, args.updates)
