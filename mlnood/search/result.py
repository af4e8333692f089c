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
        unchecked = ("held_out", "error")
        absent = [name for name in unchecked if all(getattr(s, name) is None for s in self.steps)]
        return [{k: v for k, v in asdict(step).items() if k not in absent} for step in self.steps]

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
        kept, step = len(self.rules) - len(self.findings), self.trace[self.trace.chosen]
        found = f"Found {counted(len(self.findings), 'rule')}" if self.findings else "No rule helps"
        scores = f"{self.trace.metric} {step.score:.4g}"
        if step.held_out is not None:
            scores += f", held out {step.held_out:.4g}"
        notes = [f"{found} among {self.candidates:,} candidates{f', and kept {kept}' * bool(kept)}"]
        notes[0] += f": {scores}."
        if self.stopped:
            notes.append(f"Stopped early ({self.stopped}): this is the best so far, unchecked.")
        weights, columns = _ABOUT[self.kind]
        if self.findings:
            notes += [weights, f"{columns} support: share of training rows in which it holds."]
        elif kept and self.kind == "contrast":
            notes.append(weights)
        return notes + self.remarks

    def to_dict(self) -> dict[str, Any]:
        facts = {"kind": self.kind, "candidates": self.candidates, "stopped": self.stopped}
        return facts | super().to_dict() | {"rules": str(self.rules), "trace": self.trace.to_dict()}

    @property
    def text(self) -> str:
        """A commented rule file that stands alone."""
        kept = len(self.rules) - len(self.findings)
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
