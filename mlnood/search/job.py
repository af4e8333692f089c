"""What each of the three searches is given, and what it hands back."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from mlnood.data import Evidence, Table
from mlnood.detector import Detector
from mlnood.logic import Rules
from mlnood.search.candidates import Candidates
from mlnood.search.result import Step, Trace
from mlnood.search.sets import Metric, Outputs
from mlnood.search.stepwise import Clock, Fit

RESAMPLES = 25


@dataclass(frozen=True)
class Selection:
    chosen: Sequence[int]
    gains: Sequence[float] | np.ndarray
    stability: Sequence[float] | np.ndarray | None
    trace: Trace
    tried: int
    # Of the open kept rules, then the chosen ones; negative to negate. None to fit the likelihood.
    weights: np.ndarray | None = None
    calibration: list[Table] | None = None  # for each network, if not all of its inliers


@dataclass
class Job:
    candidates: Candidates
    networks: dict[str, Outputs]
    metric: Metric
    most: float  # rules to find
    min_gain: float
    min_support: float
    seed: int
    clock: Clock
    kind: str  # "contrast", "density" or "paper"
    base: Any
    target: str | None
    head: Any

    @property
    def rules(self) -> Rules:
        """The declarations and the kept rules."""
        return self.candidates.explicit[: self.candidates.kept]

    @cached_property
    def open(self) -> np.ndarray:
        """The kept rules whose weights are to be learned."""
        return np.flatnonzero([rule.weight is None for rule in self.rules])

    @cached_property
    def simple(self) -> np.ndarray:
        """By id: whether a rule is soft, has the default prior, and reads no concept's objects."""
        explicit, program = self.candidates.explicit, self.candidates.explicit.ground()
        simple = self.candidates.groundings() == 1
        simple[: len(explicit)] &= np.array([not (r.hard or r.prior) for r in explicit], bool)
        for grounding in program.groundings:
            if grounding.binding or any(program.atoms[at].objects for at in grounding.atoms):
                simple[grounding.rule] = False
        return simple

    def with_rules(self, ids: Sequence[int]) -> Rules:
        """The kept rules, then these candidates as they were given."""
        return self.rules.with_rules([*self.rules, *map(self.candidates.rule, ids)])

    def oriented(self, inside: Evidence) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The ids of the candidates that hold often enough in these rows, or whose negations do.

        With them come, by id, -1 where it is the negation, and the number of exceptions.
        """
        ids, cases = self.candidates.distinct(), self.candidates.groundings() * inside.rows
        false = np.zeros(len(cases))
        false[ids] = self.candidates.totals(ids, inside)
        signs = np.where(false > cases / 2, -1, 1).astype(np.float32)
        exceptions = np.minimum(false, cases - false)
        return ids[(1 - exceptions / cases >= self.min_support)[ids]], signs, exceptions

    def trace(
        self,
        metric: str,
        path: list[Fit],
        signs: np.ndarray,
        scores: np.ndarray,
        held_out: Sequence[Sequence[float]] | None,
        chosen: int,
    ) -> Trace:
        """`held_out` has a mean and a standard error for each fit."""
        ids = sorted({index for fit in path for index in fit.chosen})
        rules = zip(ids, self.with_rules(ids)[self.candidates.kept :], strict=True)
        text = {i: rule.negated() if signs[i] < 0 else rule.text for i, rule in rules}
        steps = []
        for at, fit in enumerate(path):
            before = path[max(at - 1, 0)].chosen
            change = [f"+ {text[index]}" for index in fit.chosen if index not in before]
            change += [f"- {text[index]}" for index in before if index not in fit.chosen]
            mean, error = (None, None) if held_out is None else held_out[at]
            steps.append(Step(len(fit.chosen), float(scores[at]), mean, error, "\n".join(change)))
        return Trace(metric, steps, chosen)

    def detector(self, rules: Rules, outputs: Outputs, inliers: Table | None) -> Detector:
        """The paper's is fitted on the training rows, and the others on unseen ones if possible."""
        method = "paper" if self.kind == "paper" else "default"
        detector = Detector(rules, self.base, target=self.target, method=method)
        if self.kind == "paper" or inliers is None:
            return detector.fit(outputs.train, head=self.head)
        train = None if outputs.inliers is None else outputs.train
        return detector.fit(inliers, train=train, head=self.head)

    def base_scores(self, outputs: Outputs) -> Callable[[Table, np.ndarray], np.ndarray]:
        """What the base detectors add to the score of some of a table's rows."""
        if self.base is None:
            return lambda table, rows: np.zeros(len(rows))
        detector = self.detector(self.rules[:0], outputs, outputs.inliers)

        def surprisal(table: Table, rows: np.ndarray) -> np.ndarray:
            return detector.scored(table).surprisals.sum(0).numpy()[rows]

        return surprisal
