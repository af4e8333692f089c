"""The compiled form of rules, which scoring, fitting, search and the Pyro models all read.

A *world* gives a value to every *atom*, such as `color` or `friends(anna, bob)`. A *grounding*
is a rule with objects in place of its free variables; its truth is a decision diagram over the
few atoms that it reads. A *quantity* that rules compare with thresholds, such as `speed`, is an
atom too, whose values are the intervals between those thresholds.
"""

from dataclasses import dataclass
from functools import cached_property
from itertools import product
from math import prod
from typing import NamedTuple

import numpy as np

from mlnood.logic.quantities import Cut, Sum
from mlnood.schema import Concept, Value


class Atom(NamedTuple):
    concept: Concept
    objects: tuple[Value, ...]

    def __str__(self) -> str:
        arguments = ", ".join(map(str, self.objects))
        return f"{self.concept.name}({arguments})" if self.objects else self.concept.name


@dataclass(frozen=True, eq=False)
class Quantity:
    """Arithmetic on numbers, with all the cuts that the rules put on it, in rising order."""

    expression: Sum
    cuts: tuple[Cut, ...]
    name: str  # the expression, as it would be written in a rule
    given: bool  # whether all of its numbers are

    @cached_property
    def concept(self) -> Concept:
        """Its values are the intervals, each named by a formula such as `3 < speed <= 5`."""
        intervals = tuple(self.between(value, value) for value in range(len(self.cuts) + 1))
        return Concept(self.name, intervals, given=self.given)

    def between(self, first: int, last: int) -> str:
        """A formula for the intervals from `first` to `last`, which must not be all of them."""
        if last == len(self.cuts):
            low = self.cuts[first - 1]
            return f"{self.name} {'>' if low.strict else '>='} {low}"
        high = self.cuts[last]
        below_high = f"{self.name} {'<=' if high.strict else '<'} {high}"
        if first == 0:
            return below_high
        low = self.cuts[first - 1]
        if low.threshold == high.threshold:
            return f"{self.name} = {low}"
        return f"{low} {'<' if low.strict else '<='} {below_high}"


@dataclass(frozen=True, eq=False)
class Diagram:
    """A minimal layered decision diagram: an automaton that reads one atom in each layer.

    From state `start`, each layer moves to state `layer[state, value]`. The state after the last
    layer is the truth value, 0 or 1. So `start` is 0 unless there are no layers, when it is the
    constant truth value. Groundings of the same shape share one `Diagram` object.
    """

    start: int
    layers: tuple[np.ndarray, ...]  # each (states, values), of int64


class Grounding(NamedTuple):
    rule: int  # index into the rules
    binding: tuple[tuple[str, Value], ...]  # (variable, object), for explanations
    atoms: tuple[int, ...]  # distinct indices into `Program.atoms`, one for each layer
    diagram: Diagram


@dataclass(frozen=True, eq=False)
class Program:
    """Ground rules. Those that always hold are kept, since they count towards log Z."""

    concepts: tuple[Concept, ...]  # as declared, without the given ones
    masks: tuple[Concept, ...]  # `Domain.mask` of each domain whose objects may be absent
    groundings: tuple[Grounding, ...]  # in the order of their rules
    rules: int
    quantities: tuple[Quantity, ...] = ()  # without the given ones
    given: tuple[Concept, ...] = ()
    given_quantities: tuple[Quantity, ...] = ()

    @cached_property
    def modelled(self) -> int:
        """How many atoms the model gives probabilities to. The rest are always observed."""
        return sum(prod(concept.shape) for concept in self.concepts) + len(self.quantities)

    @cached_property
    def unmasked(self) -> int:
        """How many atoms come before the masks."""
        given = sum(prod(concept.shape) for concept in self.given) + len(self.given_quantities)
        return self.modelled + given

    @cached_property
    def quantity_at(self) -> dict[int, Quantity]:
        """Every quantity, by the number of its atom."""
        modelled = enumerate(self.quantities, self.modelled - len(self.quantities))
        given = enumerate(self.given_quantities, self.unmasked - len(self.given_quantities))
        return dict(modelled) | dict(given)

    @cached_property
    def atoms(self) -> tuple[Atom, ...]:
        """Concepts, quantities, the given ones of both, masks. The last argument varies fastest."""
        return tuple(
            Atom(concept, objects)
            for concept in self._in_order
            for objects in product(*(domain.objects for domain in concept.domains))
        )

    @cached_property
    def groundings_per_rule(self) -> np.ndarray:
        rule_of = np.array([grounding.rule for grounding in self.groundings], np.int64)
        return np.bincount(rule_of, minlength=self.rules)

    @cached_property
    def sizes(self) -> tuple[int, ...]:
        """How many values each atom has."""
        sizes: list[int] = []
        for concept in self._in_order:
            sizes += [len(concept.values)] * prod(concept.shape)
        return tuple(sizes)

    @property
    def _in_order(self) -> list[Concept]:
        modelled = [*self.concepts, *(quantity.concept for quantity in self.quantities)]
        given = [*self.given, *(quantity.concept for quantity in self.given_quantities)]
        return [*modelled, *given, *self.masks]
