"""What a search returns: the rules with their evidence, the path to them, and a detector."""

import textwrap
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

from mlnood.detector import Detector
from mlnood.display import Records, Tabular, counted, printable
from mlnood.files import PathLike, write_text
from mlnood.logic import Rules


@dataclass(frozen=True)
class Step:
    rules: int  # found so far; kept rules are not counted
    score: float  # on the rows that the search saw
    held_out: float | None  # on rows that it did not see
    error: float | None  # the standard error of `held_out`
    change: str  # a line for each rule added (+) or removed (-)


@dataclass(frozen=True, repr=False)
class Trace(Tabular, Sequence[Step]):
    """Score against the number of rules, from none upwards."""

    metric: str
    steps: list[Step]
    chosen: int  # the step that is the result

    def __len__(self) -> int:
        return len(self.steps)

    def __getitem__(self, index: Any) -> Any:
        return self.steps[index]

    def records(self) -> Records:
        records = [asdict(step) for step in self.steps]
        for column in ("held_out", "error"):
            if all(record[column] is None for record in records):
                for record in records:
                    del record[column]
        return records

    def notes(self) -> list[str]:
        return [
            f"Scores are {self.metric}. The result has {counted(self[self.chosen].rules, 'rule')}."
        ]

    def to_dict(self) -> dict[str, Any]:
        return {"metric": self.metric, "chosen": self.chosen} | super().to_dict()


@dataclass(frozen=True)
class Finding:
    """One found rule."""

    rule: str
    weight: float  # positive
    gain: float
    support: float  # the share of training rows in which it holds
    stability: float | None  # None if the search was cut short
    candidate: str  # what was tried, of which `rule` may be the negation
    index: int  # of the candidate, in the order given or generated


_ABOUT = {
    "contrast": [
        "The weights were fitted against the validation outliers. They are log-odds of being an "
        "outlier under the expected reading, not a density of the in-distribution data: keep them "
        "fixed. Outliers of other kinds may break other rules: test on some.",
        "gain: log-likelihood lost without the rule, in nats a row. "
        "stability: share of cross-validation searches that found it, or a near twin.",
    ],
    "density": [
        "The rules were chosen by penalised pseudo-likelihood, with no outliers. The weights "
        "maximise the likelihood of the training rows.",
        "gain: log pseudo-likelihood lost without the rule, in nats a row. "
        "stability: share of resamples in which the gain still pays the rule's penalty.",
    ],
    "paper": [
        "The rules were chosen by one greedy pass, for the hard reading. The weights maximise the "
        "likelihood of the training rows.",
        "gain: change for the better in the validation metric when the rule was added. "
        "stability: share of resamples in which that still exceeds min_gain.",
    ],
}


@dataclass(frozen=True, repr=False)
class Discovery(Tabular):
    rules: Rules  # the declarations, the kept rules, then the found ones; every weight is fixed
    findings: list[Finding]
    detectors: dict[str, Detector]  # one for each network
    trace: Trace
    kind: str  # "contrast", "density" or "paper"
    candidates: int
    stopped: str | None  # "interrupted" or "time limit", if it was cut short
    remarks: list[str]

    @property
    def detector(self) -> Detector:
        """Fitted and calibrated; with several networks, for the first."""
        return next(iter(self.detectors.values()))

    def records(self) -> Records:
        names = ("rule", "weight", "gain", "support", "stability")
        return [{name: getattr(finding, name) for name in names} for finding in self.findings]

    def notes(self) -> list[str]:
        notes = [self._headline()]
        if self.stopped:
            notes.append(f"Stopped early ({self.stopped}): this is the best so far, unchecked.")
        weights, columns = _ABOUT[self.kind]
        if self.findings:
            notes += [weights, f"{columns} support: share of training rows in which it holds."]
        elif self._kept and self.kind == "contrast":
            notes.append(weights)
        return notes + self.remarks

    @property
    def _kept(self) -> int:
        """How many of the rules were given, and not found."""
        return len(self.rules) - len(self.findings)

    def _headline(self) -> str:
        found = f"Found {counted(len(self.findings), 'rule')}" if self.findings else "No rule helps"
        found += f" among {self.candidates:,} candidates"
        if self._kept:
            found += f", and kept {self._kept}"
        step = self.trace[self.trace.chosen]
        scores = f"{self.trace.metric} {step.score:.4g}"
        if step.held_out is not None:
            scores += f", held out {step.held_out:.4g}"
        return f"{found}: {scores}."

    def to_dict(self) -> dict[str, Any]:
        facts = {"kind": self.kind, "candidates": self.candidates, "stopped": self.stopped}
        return facts | super().to_dict() | {"rules": str(self.rules), "trace": self.trace.to_dict()}

    @property
    def text(self) -> str:
        """A commented rule file that stands alone."""
        kept = self._kept
        lines = [
            f"# {line}" for note in self.notes() for line in textwrap.wrap(printable(note), 98)
        ]
        lines += ["", str(self.rules[:kept])]
        for rule, finding in zip(self.rules[kept:], self.findings, strict=True):
            stability = "" if finding.stability is None else f", stability {finding.stability:.0%}"
            lines += [f"# gain {finding.gain:.3g}, support {finding.support:.1%}{stability}"]
            lines += [str(rule)]
        return "\n".join(lines).rstrip() + "\n"

    def save(self, path: PathLike) -> None:
        """Write the rule file. For the detector, there is `detector.save`."""
        write_text(path, self.text)
