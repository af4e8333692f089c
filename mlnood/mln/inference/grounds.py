"""The rules' atoms, and their ground model under any facts."""

from collections.abc import Iterator
from functools import cached_property
from math import prod

import numpy as np

from mlnood.logic.bundle import bundled, equal_rows
from mlnood.logic.conditioning import conditioned
from mlnood.logic.joins import Joiner
from mlnood.mln.arrays import starts
from mlnood.mln.compiled import CompiledRules
from mlnood.mln.inference.ground_model import GroundModel
from mlnood.mln.network import GroundNetwork
from mlnood.schema import Concept

MAX_WHOLE = 50_000  # groundings, up to which rules are also grounded with no evidence
JOINED_FROM = 200  # groundings of one rule, from which joins are quicker than a look at each


class Grounds:
    def __init__(self, compiled: CompiledRules, masked: frozenset[str]) -> None:
        rules = self.rules = compiled.rules
        self._masked = masked
        counts = [rule.grounding_count for rule in rules]
        self.groundings_per_rule = np.array(counts, float)
        # The thresholds of all groundings together decide a number's intervals.
        numbers = {number.name for number in rules.numbers}
        self._is_joined = np.array(
            [
                count >= JOINED_FROM and numbers.isdisjoint(rule.reads)
                for rule, count in zip(rules, counts, strict=True)
            ],
            bool,
        )
        self._is_small = sum(counts) <= MAX_WHOLE
        if self._is_small:
            self._grounded = np.arange(len(rules))
            self.network = compiled.network(masked)
        else:
            self._grounded = np.flatnonzero(~self._is_joined)
            self.network = GroundNetwork(rules.select(self._grounded).ground(masked))
        program = self.network.program
        self.modelled = self.network.modelled
        self.sizes = np.array(program.sizes)
        self.first_value = starts(self.sizes)
        quantities = [quantity.concept for quantity in program.quantities]
        self.modelled_concepts = [*program.concepts, *quantities]

    @cached_property
    def whole(self) -> GroundModel | None:
        """With no facts; None if that would be large."""
        if not self._is_small:
            return None
        return GroundModel(self.sizes, bundled(conditioned(self.network.program.groundings, {})))

    def given(self, facts: np.ndarray, wanted: np.ndarray) -> GroundModel:
        """What `facts` (-1 where open) leave of the `wanted` rules. False groundings stay."""
        if self.whole is not None and (facts < 0).all() and wanted.all():
            return self.whole
        is_listed = (wanted & ~self._is_joined)[self._grounded]
        listed = [each for each in self.network.program.groundings if is_listed[each.rule]]
        known = {atom: int(facts[atom]) for each in listed for atom in each.atoms}
        left = conditioned(listed, {atom: value for atom, value in known.items() if value >= 0})
        bundles = [each._replace(rules=self._grounded[each.rules]) for each in bundled(left)]
        joined = np.flatnonzero(wanted & self._is_joined)
        if len(joined):
            joiner = Joiner(self.rules.grounder(self._masked), facts[self._in_program])
            for index in joined.tolist():
                for bundle in joiner.ground(self.rules[index], index):
                    bundles.append(bundle._replace(atoms=self._in_program[bundle.atoms]))
        return GroundModel(self.sizes, bundles)

    def models(self, facts: np.ndarray) -> Iterator[tuple[np.ndarray, GroundModel]]:
        """Groups of rows, each with a model that holds for them all. `facts` is (atoms, rows)."""
        if self.whole is not None:
            yield np.arange(facts.shape[1]), self.whole
            return
        for rows in equal_rows(facts.T):
            yield rows, self.given(facts[:, rows[0]], np.ones(len(self.rules), bool))

    @cached_property
    def _in_program(self) -> np.ndarray:
        """For each atom as a grounder numbers them, its number in the program."""
        program = self.network.program
        first: dict[Concept, int] = {}
        for concepts, start in [
            (program.concepts, 0),
            (program.given, program.modelled),
            (program.masks, program.unmasked),
        ]:
            places = start + starts([prod(concept.shape) for concept in concepts])
            first |= dict(zip(concepts, places, strict=False))
        in_order = [*self.rules.concepts, *program.masks]
        ranges = [first[concept] + np.arange(prod(concept.shape)) for concept in in_order]
        return np.concatenate(ranges).astype(np.int32)
