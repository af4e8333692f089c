"""What a search returns: the rules with their evidence, the path to them, and a detector."""

import textwrap
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from mlnood.data import Scenes, Table
from mlnood.detector import Detector
from mlnood.devices import cpu_by_default
from mlnood.display import Records, Tabular, counted, listing, printable, prose, table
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
    support: float  # the share of in-distribution rows in which it holds
    stability: float | None  # None if the search was cut short
    candidate: str  # what was tried, of which `rule` may be the negation
    index: int | None  # of the candidate, in the order given or listed; None if it was grown
    places: range  # among the result's rules; only "a determines b" takes more than one
    applies: float | None  # these three are as in `Figures`, on rows that did not choose it
    confidence: float | None
    lift: float | None

    def record(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in _COLUMNS}

    def comment(self) -> str:
        figures = [
            ("applies", self.applies, ".1%"),
            ("confidence", self.confidence, ".1%"),
            ("lift", self.lift, ".3g"),
            ("gain", self.gain, ".3g"),
            ("stability", self.stability, ".0%"),
        ]
        words = ", ".join(f"{name} {x:{form}}" for name, x, form in figures if x is not None)
        return f"{self.rule}: {words}" if len(self.places) > 1 else words


_COLUMNS = ("rule", "applies", "confidence", "lift", "weight", "gain", "support", "stability")
_SHOWN_COLUMNS = ("applies", "confidence", "lift", "weight", "gain", "stability")
_SHOWN_RULES, _SHOWN_ASSOCIATIONS = 12, 5  # so that the first screen holds them

TOO_FEW = "Too few rows to hold any out: calibrate the detector on new ones."
_FIGURES = (
    "applies: share of rows in which the premise holds. confidence: share of those in which the "
    "rule holds. lift: that, over what chance would give."
)
_ASSOCIATIONS = (
    "Associations are tendencies, not facts: not (a and b) says that a and b are together less "
    "often than all else in the model would have them. Their figures are those of a -> not b. "
    "Those with a lift under 1 only offset other rules, and come last."
)
_ABOUT = {
    "contrast": [
        "The weights were fitted against the validation outliers. They are log-odds of being an "
        "outlier under the expected reading, not a density of the in-distribution data: keep them "
        "fixed. Outliers of other kinds may break other rules: test on some.",
        "gain: log-likelihood lost without the rule, in nats a row. "
        "stability: share of cross-validation searches that found it, or a near twin.",
    ],
    "density": [
        "The rules were chosen and weighted by pseudo-likelihood, with no outliers, for what they "
        "add to the base rates.",
        "gain: log pseudo-likelihood lost without the rule, in nats a row. "
        "stability: chance that its gain pays its penalty in a resample.",
    ],
    "scenes": [
        "The rules were chosen by counting boxes. Each weight is the log-odds that the rule holds "
        "where it applies, and the figures count boxes or, for a count, images.",
        "gain: what the premise adds to the log-likelihood of the conclusion, in nats an image.",
    ],
    "paper": [
        "The rules were chosen by one greedy pass, for the hard reading. The weights maximise the "
        "likelihood of the training rows.",
        "gain: change for the better in the validation metric when the rule was added. "
        "stability: share of resamples in which that still exceeds min_gain.",
    ],
}


@cpu_by_default
@dataclass(frozen=True, repr=False)
class Discovery(Tabular):
    # The declarations, the kept rules, and then the findings, associations, bounds and base rates.
    # Every weight is fixed.
    rules: Rules
    kept: int  # how many of the rules were given, and not found
    findings: list[Finding]
    detectors: dict[str, Detector]  # one for each network
    trace: Trace
    kind: str  # "contrast", "density", "scenes" or "paper"
    candidates: int
    stopped: str | None  # "interrupted" or "time limit", if it was cut short
    remarks: list[str]
    held_out: Table | Scenes | None  # in-distribution rows that chose no rule and no weight
    associations: list[Finding] = field(default_factory=list)  # too weak to be called rules
    bounds: list[Finding] = field(default_factory=list)  # of numbers

    @property
    def detector(self) -> Detector:
        """Fitted and calibrated; with several networks, for the first."""
        return next(iter(self.detectors.values()))

    @property
    def base_rates(self) -> Rules:
        """How common each value is. Only a search without outliers has any."""
        found = [*self.findings, *self.associations, *self.bounds]
        return self.rules[found[-1].places.stop if found else self.kept :]

    def records(self) -> Records:
        return [finding.record() for finding in self.findings]

    def notes(self) -> list[str]:
        notes = [self._headline()]
        if self.stopped:
            notes.append(f"Stopped early ({self.stopped}): this is the best so far.")
        weights, columns = _ABOUT[self.kind]
        if self.findings or self.associations:
            rows = "the training rows" if self.held_out is None else "rows that did not choose it"
            notes += [weights, f"{_FIGURES} All three are from {rows}. {columns}"]
        elif self.kept and self.kind == "contrast":
            notes.append(weights)
        if self.associations:
            notes.append(_ASSOCIATIONS)
        return notes + self.remarks

    def _headline(self) -> str:
        found = f"Found {counted(len(self.findings), 'rule')}"
        if self.associations:
            found += f" and {counted(len(self.associations), 'association')}"
        elif not self.findings:
            found = "No rule helps"
        found += f" among {counted(self.candidates, 'candidate')}"
        if self.kept:
            found += f", and kept {self.kept}"
        step = self.trace[self.trace.chosen]
        scores = f"{self.trace.metric} {step.score:.4g}"
        if step.held_out is not None:
            scores += f", held out {step.held_out:.4g}"
        return f"{found}: {scores}."

    def _first_screen(self, as_html: bool) -> list[str]:
        """Without outliers there may be thousands of findings, of which the best come first."""
        most = _SHOWN_RULES if self.kind in ("density", "scenes") else len(self.findings)
        parts = []
        for heading, findings, shown in [
            ("rule", self.findings, most),
            ("association", self.associations, _SHOWN_ASSOCIATIONS),
        ]:
            records = [
                {heading: each.rule} | {name: getattr(each, name) for name in _SHOWN_COLUMNS}
                for each in findings[:shown]
            ]
            parts.append(table(records, floats=".3g", as_html=as_html))
            if len(findings) > shown:
                parts.append(prose([f"... and {len(findings) - shown:,} more."], as_html=as_html))
        notes = self.notes()
        if self.bounds:
            notes.insert(1, f"Bounds: {listing(each.rule for each in self.bounds)}.")
        return list(filter(None, [*parts, prose(notes, as_html=as_html)]))

    def __repr__(self) -> str:
        return "\n\n".join(self._first_screen(as_html=False))

    def _repr_html_(self) -> str:
        return "".join(self._first_screen(as_html=True))

    def to_dict(self) -> dict[str, Any]:
        facts = {"kind": self.kind, "candidates": self.candidates, "stopped": self.stopped}
        others = {
            "associations": [each.record() for each in self.associations],
            "bounds": [each.record() for each in self.bounds],
            "rules": str(self.rules),
            "trace": self.trace.to_dict(),
        }
        return facts | super().to_dict() | others

    @property
    def text(self) -> str:
        """A commented rule file that stands alone."""
        lines = [line for note in self.notes() for line in _comment(note)]
        lines += ["", str(self.rules[: self.kept])]
        for finding in self.findings:
            lines += [*_comment(finding.comment()), *self._lines_of(finding)]
        if self.associations:
            lines += ["", "# Associations"]
        for finding in self.associations:
            lines += [*_comment(finding.comment()), *self._lines_of(finding)]
        if self.bounds:
            lines += ["", "# Bounds"]
        for finding in self.bounds:
            lines += self._lines_of(finding)
        if len(self.base_rates):
            lines += ["", "# Base rates: each weight is what a less common value costs"]
        lines += map(str, self.base_rates)
        return "\n".join(lines).rstrip() + "\n"

    def _lines_of(self, finding: Finding) -> list[str]:
        return [str(self.rules[at]) for at in finding.places]

    def save(self, path: PathLike) -> None:
        """Write the rule file. For the detector, there is `detector.save`."""
        write_text(path, self.text)


def _comment(text: str) -> list[str]:
    return [f"# {line}" for line in textwrap.wrap(printable(text), 98)]
