"""The compiled form of rules, which scoring, fitting, search and the Pyro models all read.

A *world* gives a value to every *atom*, such as `color` or `friends(anna, bob)`. A *grounding*
is a rule with objects in place of its free variables; its truth is a decision diagram over the
few atoms that it reads.
"""

from dataclasses import dataclass
from functools import cached_property
from itertools import product
from typing import NamedTuple

import numpy as np

from mlnood.schema import Concept, Value


class Atom(NamedTuple):
    concept: Concept
    objects: tuple[Value, ...]

    def __str__(self) -> str:
        arguments = ", ".join(map(str, self.objects))
        return f"{self.concept.name}({arguments})" if self.objects else self.concept.name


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

    concepts: tuple[Concept, ...]  # as declared
    masks: tuple[Concept, ...]  # `Domain.mask` of each domain whose objects may be absent
    groundings: tuple[Grounding, ...]  # in the order of their rules
    rules: int

    @cached_property
    def atoms(self) -> tuple[Atom, ...]:
        """Concept by concept, then mask by mask; the last argument varies fastest."""
        return tuple(
            Atom(concept, objects)
            for concept in self.concepts + self.masks
            for objects in product(*(domain.objects for domain in concept.domains))
        )

    @cached_property
    def groundings_per_rule(self) -> np.ndarray:
        rule_of = np.array([grounding.rule for grounding in self.groundings], np.int64)
        return np.bincount(rule_of, minlength=self.rules)

    @cached_property
    def sizes(self) -> tuple[int, ...]:
        """How many values each atom has."""
        return tuple(len(atom.concept.values) for atom in self.atoms)
