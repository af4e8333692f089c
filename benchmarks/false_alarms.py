"""Every promise about false alarms, on simulated networks of many sizes and with awkward rows.

    python benchmarks/false_alarms.py [WORD]      only the cases whose name holds WORD

A cell is the rate reached, in per cent, over fresh calibration sets. It is marked with ! if it is
above its promise by more than three standard errors, or if `predict` is needlessly cautious.
"""

import sys
import warnings
from dataclasses import dataclass, replace

import numpy as np
from common import show

from mlnood import Detector, Rules

PROMISES = {"predict": 0.05, "refined": 0.05, "calibrate": 0.05, "fdr": 0.1}
PROMISES |= {"drift": 0.01, "monitor": 0.01}
INLIERS, OUTLIERS, STREAM = 1200, 150, 3000  # rows


@dataclass(frozen=True)
class Case:
    rows: int = 500
    classes: int = 10
    width: int = 64
    ties: str = ""  # "twentieths", "observed" or "blank"
    copies: str = ""  # "twice", "five times" or "resampled"
    order: str = ""  # "sorted", "frames" or "shuffled frames"
    fits: int = 60

    @property
    def rules(self):
        """Each class has one of three colours."""
        lines = [f"concept class: 0..{self.classes - 1}", "concept color: 0..2"]
        for color in range(min(3, self.classes)):
            classes = ", ".join(map(str, range(color, self.classes, 3)))
            lines.append(f"class in {{{classes}}} -> color = {color}")
        return Rules.parse("\n".join(lines))

    def draw(self, random, rows, odd=False):
        """Network outputs. Outliers are one cluster of their own, in any colour."""
        width = self.width or 16
        means = np.random.default_rng(0).standard_normal((self.classes + 1, width), "f4")
        frames = 30 if "frames" in self.order else 1
        objects = -(-rows // frames)

        def noise(columns):
            of_object = random.standard_normal((objects, columns), "f4").repeat(frames, 0)[:rows]
            if frames == 1:
                return of_object
            return 0.95 * of_object + 0.3 * random.standard_normal((rows, columns), "f4")

        labels = random.integers(self.classes, size=objects).repeat(frames)[:rows]
        features = means[np.full(rows, -1) if odd else labels] + 1.5 * noise(width)
        data = {
            "class_logits": features @ means[:-1].T * (12 / width),
            "color_logits": 5 * np.eye(3, dtype="f4")[labels % 3] + 1.3 * noise(3),
        }
        return self._tied(random, data | ({"features": features} if self.width else {}), odd)

    def _tied(self, random, data, odd):
        if self.ties == "blank" and not odd:
            is_blank = random.random(len(data["class_logits"])) < 0.1
            for array in data.values():
                array[is_blank] = -2 - np.linspace(0, 1, array.shape[1])
        if self.ties in ("twentieths", "observed"):
            for concept in ("class", "color"):
                logits = data.pop(f"{concept}_logits").astype(float)
                if self.ties == "observed":
                    data[concept] = logits.argmax(1)
                    continue
                weights = np.exp(logits - logits.max(1, keepdims=True))
                votes = random.multinomial(20, weights / weights.sum(1, keepdims=True))
                data[f"{concept}_probs"] = votes / 20
        return data

    def calibration_rows(self, random):
        times = {"twice": 2, "five times": 5}.get(self.copies, 1)
        data = self.draw(random, self.rows // times)
        chosen = np.tile(np.arange(self.rows // times), times)
        if self.copies == "resampled":
            chosen = random.choice(chosen, self.rows)
        if self.order == "sorted":
            chosen = data["class_logits"].argmax(1).argsort()
        if self.order == "shuffled frames":
            chosen = random.permutation(chosen)
        return {key: array[chosen] for key, array in data.items()}


USUAL = Case()
CASES = {
    "20 rows": replace(USUAL, rows=20, fits=150),
    "100 rows": replace(USUAL, rows=100, fits=100),
    "200 rows": replace(USUAL, rows=200, fits=100),
    "500 rows": USUAL,
    "2,000 rows": replace(USUAL, rows=2000, fits=20),
    "20,000 rows": replace(USUAL, rows=20_000, fits=4),
    "2 classes": replace(USUAL, classes=2),
    "100 classes": replace(USUAL, classes=100, fits=30),
    "500 classes": replace(USUAL, classes=500, fits=12),
    "2,500 classes, 2,500 rows": replace(USUAL, classes=2500, rows=2500, width=0, fits=3),
    "no features": replace(USUAL, width=0),
    "4 features": replace(USUAL, width=4),
    "512 features": replace(USUAL, width=512, fits=12),
    "2,048 features, 2,000 rows": replace(USUAL, width=2048, rows=2000, fits=3),
    "ties: probabilities in twentieths": replace(USUAL, ties="twentieths", width=0),
    "ties: observed values": replace(USUAL, ties="observed", width=0),
    "ties: a tenth are one blank row": replace(USUAL, ties="blank", fits=40),
    "duplicates: each row twice": replace(USUAL, copies="twice", fits=40),
    "duplicates: each row five times": replace(USUAL, copies="five times"),
    "duplicates: drawn with replacement": replace(USUAL, copies="resampled", fits=40),
    "order: sorted by class": replace(USUAL, order="sorted", fits=40),
    "order: runs of 30 frames": replace(USUAL, order="frames", rows=3000, fits=20),
    "order: those frames shuffled": replace(USUAL, order="shuffled frames", rows=3000, fits=20),
}


def one_fit(case, random):
    """The rate of each kind of false alarm, for one calibration set."""
    detector = Detector(case.rules).fit(case.calibration_rows(random))
    clean, odd = case.draw(random, INLIERS), case.draw(random, OUTLIERS, odd=True)
    mixed = {key: np.concatenate([clean[key], odd[key]]) for key in clean}
    alarms = detector.predict(mixed, fdr=PROMISES["fdr"])
    rates = {
        "predict": detector.predict(clean).double().mean(),
        "fdr": alarms[:INLIERS].sum() / max(1, alarms.sum()),
        "drift": bool(detector.drift(clean)),
        "monitor": detector.monitor().update(case.draw(random, STREAM)),
    }
    if case.width:
        rates["refined"] = detector.refined(mixed).outlier[:INLIERS].double().mean()
    detector.calibrate(case.calibration_rows(random))
    rates["calibrate"] = detector.predict(clean).double().mean()
    return {name: float(rate) for name, rate in rates.items()}


def measure(case, seed=0):
    """For each promise, the mean rate and its standard error."""
    random = np.random.default_rng(seed)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # few rows cannot reach every rate, and say so
        runs = [one_fit(case, random) for _ in range(case.fits)]
    found = {}
    for name, promise in PROMISES.items():
        if name not in runs[0]:
            continue
        rates = np.array([run[name] for run in runs])
        is_yes_or_no = name in ("drift", "monitor")
        variance = promise * (1 - promise) if is_yes_or_no else rates.var(ddof=1)
        found[name] = rates.mean(), (variance / len(rates)) ** 0.5
    return found


def broken_promises(case, found):
    broken = [name for name, (rate, error) in found.items() if rate > PROMISES[name] + 3 * error]
    if case.rows >= 500 and not case.ties and found["predict"][0] < PROMISES["predict"] / 2:
        broken.append("predict")
    return broken


def main(word=""):
    records = [{"case": "(promised)"} | {name: f"{100 * p:.1f}" for name, p in PROMISES.items()}]
    for title, case in CASES.items():
        if word not in title:
            continue
        found = measure(case)
        broken = broken_promises(case, found)
        record = {"case": title}
        for name, (rate, error) in found.items():
            mark = " !" if name in broken else ""
            record[name] = f"{100 * rate:.1f} ± {100 * error:.1f}{mark}"
        records.append(record | {"fits": case.fits})
        print(*records[-1].values(), sep=" | ", file=sys.stderr, flush=True)
    show("False alarms, in per cent", records)


if __name__ == "__main__":
    main(*sys.argv[1:])
