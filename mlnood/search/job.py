"""What each of the three searches is given, and what those with outliers hand back."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

import numpy as np

from mlnood.data import Evidence, Output, Table
from mlnood.detector import Detector
from mlnood.logic import Rule, Rules, quote
from mlnood.logic.formula import constant
from mlnood.search.candidates import Candidates
from mlnood.search.clock import Clock
from mlnood.search.metric import Metric
from mlnood.search.result import Step, Trace
from mlnood.search.sets import NetworkSets
from mlnood.search.stepwise import Fit

T = TypeVar("T")

HARD_WEIGHT = 20.0  # nats for breaking a hard rule: certainty, as far as a search can tell


@dataclass(frozen=True)
class Selection:
    """The candidates that a search chose, with a gain and a stability for each."""

    chosen: Sequence[int]
    gains: Sequence[float] | np.ndarray
    stability: Sequence[float] | np.ndarray | None
    trace: Trace
    tried: int  # how many candidates
    # Of the unweighted kept rules, then of the chosen ones; a negative one negates its rule.
    # None if they are to be fitted by maximum likelihood.
    weights: np.ndarray | None = None
    calibration: list[Table] | None = None  # for each network, if not all of its inliers
    gaps: Sequence[str] = ()  # the concepts and numbers that have empty cells


class Oriented(NamedTuple):
    """Each candidate or its negation, whichever holds more often."""

    ids: np.ndarray  # of those that hold often enough
    signs: np.ndarray  # by id: -1 where it is the negation
    exceptions: np.ndarray  # by id: how many groundings are false, in all the rows


@dataclass
class Job:
    """The checked arguments of `discover`."""

    candidates: Candidates
    networks: dict[str, NetworkSets]
    metric: Metric
    max_rules: float  # to find, besides those that are kept
    min_gain: float
    min_support: float
    seed: int
    clock: Clock
    kind: str  # "contrast", "density" or "paper"
    base: Any
    target: str | None
    head: Any
    generates: bool  # whether it makes its own candidates
    size: int  # the most literals in one of those

    @property
    def rules(self) -> Rules:
        """The declarations and the kept rules."""
        return self.candidates.explicit[: self.candidates.kept]

    @cached_property
    def searched_names(self) -> set[str]:
        """The concepts and numbers that a candidate or a kept rule may read."""
        allowed = self.candidates.explicit.names - self.candidates.excluded
        return allowed.union(*(rule.reads for rule in self.rules))

    @cached_property
    def unweighted(self) -> np.ndarray:
        """The kept rules whose weights are to be learned."""
        return np.flatnonzero([rule.weight is None for rule in self.rules])

    @cached_property
    def is_groupable(self) -> np.ndarray:
        """By id: whether a rule is soft, has the default prior, and reads only plain concepts.

        Those have no arguments, and are not given.
        """
        explicit = self.candidates.explicit
        not_plain = {number.name for number in explicit.numbers}
        not_plain |= {concept.name for concept in explicit.concepts if concept.given}
        groupable = (self.candidates.groundings() == 1) & ~self.candidates.read_any(not_plain)
        for index, rule in enumerate(explicit):
            if rule.hard or rule.prior:
                groupable[index] = False
        program = explicit.ground()
        for grounding in program.groundings:
            if grounding.binding or any(program.atoms[at].objects for at in grounding.atoms):
                groupable[grounding.rule] = False
        return groupable

    def with_rules(self, ids: Sequence[int]) -> Rules:
        """The kept rules, then these candidates as they were given."""
        return self.rules.with_rules([*self.rules, *map(self.candidates.rule, ids)])

    def oriented(self, inliers: Evidence) -> Oriented:
        ids = self.candidates.distinct()
        cases = self.candidates.groundings() * inliers.rows
        false = np.zeros(len(cases))
        false[ids] = self.candidates.totals(ids, inliers)
        signs = np.where(false > cases / 2, -1, 1).astype(np.float32)
        exceptions = np.minimum(false, cases - false)
        support = 1 - exceptions / cases
        return Oriented(ids[support[ids] >= self.min_support], signs, exceptions)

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

    def remarks(self, train: Evidence) -> list[str]:
        concepts, numbers = self.rules.concepts, self.rules.numbers
        if not self.generates:
            untried = []
        elif self.kind == "paper":
            untried = [each.name for each in concepts if each.domains]
            untried += [each.name for each in numbers]
        else:
            untried = [each.name for each in concepts if len(each.domains) > 2]
            untried += [each.name for each in numbers if each.domains]
        unvarying = [name for name, output in train.outputs.items() if not _varies(output)]
        lists = {
            "These concepts never vary in the training rows": unvarying,
            "For these, only your own candidates are tried": untried,
        }
        return [
            f"{what}: {', '.join(map(quote, names))}." for what, names in lists.items() if names
        ]

    def detector(
        self, rules: Rules, sets: NetworkSets, inliers: Table | None, gaps: bool
    ) -> Detector:
        """The paper's is fitted on the training rows, and any other on unseen ones if possible."""
        method = "paper" if self.kind == "paper" else "default"
        missing = "marginalise" if gaps else "error"
        detector = Detector(rules, self.base, target=self.target, method=method, missing=missing)
        if self.kind == "paper" or inliers is None:
            return detector.fit(sets.train, head=self.head)
        train = None if sets.inliers is None else sets.train
        return detector.fit(inliers, train=train, head=self.head)

    def base_scores(
        self, sets: NetworkSets, gaps: bool = False
    ) -> Callable[[Table, np.ndarray], np.ndarray]:
        """What the base detectors add to the score of some of a table's rows."""
        if self.base is None:
            return lambda table, rows: np.zeros(len(rows))
        detector = self.detector(self.rules[:0], sets, sets.inliers, gaps)

        def surprisal(table: Table, rows: np.ndarray) -> np.ndarray:
            return detector.scored(table).surprisals.sum(0).numpy()[rows]

        return surprisal


def _varies(output: Output) -> bool:
    values = output.values() if output.missing is None else output.values()[~output.missing]
    return len(values.unique()) > 1


def at_least_one(rules: Rules) -> Rules:
    """With no rule and no base there is still a detector: one that scores every row alike."""
    return rules if len(rules) else rules.with_rules([Rule(constant(True), weight=0.0)])


def first(items: list[T], most: float) -> list[T]:
    """At most so many, where the limit may be infinite."""
    return items[: int(min(most, len(items)))]
