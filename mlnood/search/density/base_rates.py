"""What each value costs on its own: a number's bounds, and a rule against each rarer value."""

import math
from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from mlnood.logic import Rule, Rules
from mlnood.logic import formula as f
from mlnood.schema import Concept
from mlnood.search.density.columns import Column, Test, among
from mlnood.search.density.design import UNSEEN, Design, is_within_domain
from mlnood.search.density.quantified import letters_for, variable
from mlnood.search.density.slips import slip_energies

_SWEEPS = 3  # over the given columns, each of which takes what the others leave
_SHRINKING = 2  # rows of average score that each given value is credited with
_LEAST_OFFSET = 0.5  # nats between two given values, from which levelling them is worth rules


def weighted(formula: f.Formula, weight: float) -> Rule:
    return Rule(formula, weight=float(f"{weight:.4g}"))


class BaseRates:
    """`fitted` has the energy of each of the design's places. Wording the rules adds to them."""

    def __init__(self, design: Design, fitted: np.ndarray) -> None:
        self._design, self._fitted = design, fitted
        self._energies: dict[Column, np.ndarray] = {}
        for column, counts in design.counts.items():
            if column.atom in design.places:
                places = design.places[column.atom]
                pool, rows = places - places.min(), counts + UNSEEN
                share_of_pool = rows / np.bincount(pool, rows)[pool]
                self.add(column, fitted[places] - np.log(share_of_pool))
                self.add(column, slip_energies(column, counts))

    def add(self, column: Column, energies: np.ndarray) -> None:
        if not column.declared.given:
            self._energies[column] = self._energies.get(column, 0) + energies

    def level(self, given: list[Column], cells: np.ndarray, scores: np.ndarray) -> None:
        """Give each given value the cost under which its rows score as others do, on average.

        A reading has no log Z, so rows would otherwise stand out by their given facts alone.
        """
        residuals = scores - scores.mean()
        offsets = {column: np.zeros(column.size) for column in given}
        for column in given * _SWEEPS:
            values = cells[column.atom]
            counts = np.bincount(values, minlength=column.size)
            excess = np.bincount(values, residuals, column.size) / (counts + _SHRINKING)
            if column.cuts:  # an interval with no rows is taken to be like those beside it
                seen = np.flatnonzero(counts)
                excess = np.interp(np.arange(column.size), seen, excess[seen])
            offsets[column] -= excess
            residuals -= excess[values]
        self._energies |= {c: each for c, each in offsets.items() if np.ptp(each) > _LEAST_OFFSET}

    def of_columns(self) -> tuple[dict[Test, Rule], list[Rule]]:
        """The bounds, each under the test that it states; and the other rules.

        A class that a network predicts has none: its outputs allow for how common a class is.
        """
        bounds: dict[Test, Rule] = {}
        rules: list[Rule] = []
        for column, counts in self._design.counts.items():
            is_class = column.predicted and column.size > 2
            if column not in self._energies or is_class:
                continue
            energies = self._energies[column] - self._energies[column].min()
            rarer = np.delete(np.arange(column.size), energies.argmin()).tolist()
            if not column.cuts:
                rules += _against_values(column, rarer, energies)
                continue
            for interval in rarer:
                test = column.has(interval).opposite()
                is_outside = interval in (0, column.size - 1) and not counts[interval]
                if is_outside and not column.declared.given:
                    bounds[test] = weighted(test.formula(), energies[interval])
                else:
                    rules.append(weighted(test.formula(), round(energies[interval], 3)))
        return bounds, rules

    def of_relations(self, declared: Rules, excluded: set[str]) -> list[Rule]:
        letters = letters_for(declared) if declared.domains else []
        places, first_atom = self._design.places, 0
        rules: list[Rule] = []
        for concept in self._design.network.program.concepts:
            if concept.domains and concept.name not in excluded:
                variables = list(map(variable, letters, concept.domains))
                first = self._fitted[places[first_atom]]
                if is_within_domain(concept):  # its first atom relates an object to itself
                    second = self._fitted[places[first_atom + 1]]
                    rules += _against_facts(concept, variables, second)
                    rules += _against_facts(concept, variables[:1] * 2, first - second)
                else:
                    rules += _against_facts(concept, variables, first)
            first_atom += math.prod(concept.shape)
        return rules


def _against_values(column: Column, values: list[int], energies: np.ndarray) -> Iterator[Rule]:
    """Values that cost the same share a rule."""
    by_weight = defaultdict(list)
    for value in values:
        if weight := round(energies[value], 3):
            by_weight[weight].append(value)
    for weight, alike in by_weight.items():
        if len(alike) == 1:
            yield weighted(column.has(alike[0]).opposite().formula(), weight)
        else:
            yield weighted(f.Not(among(column, np.array(alike))), weight)


def _against_facts(
    concept: Concept, arguments: list[f.Variable], energies: np.ndarray
) -> Iterator[Rule]:
    subject = f.atom(concept, *arguments)
    for value, weight in enumerate((energies - energies.min()).round(3)):
        if concept.boolean:
            body = f.Not(subject) if value else subject
        else:
            body = f.Ne(subject, f.constant(concept.values[value]))
        if weight:
            yield weighted(f.Groundings(body, *dict.fromkeys(arguments)), weight)
