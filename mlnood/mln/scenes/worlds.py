"""Binding variables to the real boxes of many worlds at once, by joins."""

import operator
from collections.abc import Iterator, Sequence
from functools import cached_property, reduce
from typing import NamedTuple

import numpy as np

from mlnood.data.ranges import runs, spread
from mlnood.errors import TooWideError
from mlnood.logic import formula as f
from mlnood.logic.formula import Term, Variable
from mlnood.logic.geometry import is_box
from mlnood.memory import CACHED
from mlnood.mln.scenes import analysis
from mlnood.mln.scenes.analysis import Condition, free_variables
from mlnood.mln.scenes.evaluation import Bindings, Evaluator, Known
from mlnood.mln.scenes.facts import Facts
from mlnood.mln.scenes.geometry import Pairs
from mlnood.mln.scenes.touching import Touching

MOST_TESTED = 10**9  # bindings of one quantifier that are put to its conditions
MOST_OPEN = 10**7  # and that meet them
_BLOCK = CACHED // 4  # bindings, each of which takes several numbers
_KEYS_FOR_EACH_BOX = 16  # up to which a table of all keys is quicker than sorting them
_TOO_FEW_TO_SWEEP = 2**12  # pairs

Choices = tuple[np.ndarray, np.ndarray]  # rows of some bindings, each with a box or a value


class TooManyError(TooWideError):
    """A rule is past a limit on one image. Whoever knows both by name says so."""

    def __init__(self, image: int, complaint: str) -> None:
        super().__init__(complaint)
        self.image = int(image)


class _Offer(NamedTuple):
    """What a variable may bind. The choices lie in groups, and each row takes those of one."""

    choices: np.ndarray
    group_of_choice: np.ndarray
    group_of_row: np.ndarray
    groups: int
    agreement: tuple[str, Variable] | None = None  # a row's group has this concept of this box

    def sums(self, amounts: np.ndarray | None = None) -> np.ndarray:
        """For each row: the number of its choices, or the sum of their amounts."""
        return np.bincount(self.group_of_choice, amounts, self.groups).take(self.group_of_row)

    def blocks(self) -> Iterator[Choices]:
        """Each row with each of its choices."""
        choices = self.choices.take(np.argsort(self.group_of_choice, kind="stable"))
        sizes = np.bincount(self.group_of_choice, minlength=self.groups)
        starts, counts = (np.cumsum(sizes) - sizes)[self.group_of_row], sizes[self.group_of_row]
        for start, stop in runs(counts, _BLOCK):
            row, place = spread(starts[start:stop], counts[start:stop])
            yield start + row, choices.take(place)


class _Overlap(NamedTuple):
    """The conditions that read only how the box of `variable` overlaps that of `other`."""

    variable: Variable
    other: Variable
    conditions: list[Condition]


class Worlds(Evaluator):
    """Each is an image with some of its boxes. `boxes` lists those, sorted by their `world_of`."""

    _is_one_for_each_image = False

    def __init__(
        self, facts: Facts, images: np.ndarray, boxes: np.ndarray, world_of: np.ndarray
    ) -> None:
        super().__init__(facts, images)
        self.boxes, self.world_of = boxes, world_of

    @classmethod
    def of(cls, facts: Facts, images: range, is_present: np.ndarray) -> "Worlds":
        """One for each of these images."""
        first, last = facts.first_box[[images.start, images.stop]]
        boxes = first + np.flatnonzero(is_present[first:last])
        numbers = np.arange(images.start, images.stop)
        worlds = cls(facts, numbers, boxes, facts.image_of[boxes] - images.start)
        worlds._is_one_for_each_image = True
        return worlds

    def each(self) -> Bindings:
        return Bindings(np.arange(len(self.images)), {})

    # Quantifiers

    def _total(self, quantifier: Term, rows: Bindings) -> np.ndarray:
        parent, _, amounts = self.counted(quantifier, rows)
        return np.bincount(parent, amounts, rows.size).astype(float)

    def counted(self, quantifier: Term, rows: Bindings) -> tuple[np.ndarray, Bindings, np.ndarray]:
        """Its witnesses, counterexamples or terms: the row of each, its binding and its amount."""
        parent, inner = self.candidates(quantifier, rows)
        if analysis.is_plain_count(quantifier):  # then its conditions are all that it says
            return parent, inner, np.ones(inner.size)
        amounts = self.values(quantifier.args[0], inner)
        if type(quantifier) is f.ForAll:
            amounts = ~amounts
        kept = np.flatnonzero(amounts)
        return parent[kept], inner.take(kept), amounts[kept]

    def candidates(self, quantifier: Term, rows: Bindings) -> tuple[np.ndarray, Bindings]:
        """The bindings that may count, whichever boxes are real."""
        return self.join(rows, quantifier.args[1:], analysis.conditions_to_count(quantifier))

    def summed(self, quantifier: Term, rows: Bindings, amounts: np.ndarray) -> np.ndarray:
        """For each row, the sum of the amounts of the boxes that a plain count counts.

        If it counts all that lie apart, this takes the whole and subtracts those that it does not.
        """
        variable, conditions = quantifier.args[1], analysis.conditions_to_count(quantifier)
        if any(variable not in free_variables(each.formula) for each in conditions):
            parent, inner = self.candidates(quantifier, rows)
            return np.bincount(parent, amounts.take(inner.of[variable]), rows.size)
        alone = [each for each in conditions if free_variables(each.formula) <= {variable}]
        together = [each for each in conditions if each not in alone]
        offer, together = self._offer(rows, variable, alone, together)
        whole = offer.sums(amounts.take(offer.choices))
        if not together:
            return whole
        overlap = self._overlap(offer, variable, together)
        if overlap and overlap.conditions == together and self._is_met_apart(overlap):
            row, box = self._touching_choices(rows, offer, overlap, are_met=False)
            is_any_left = offer.sums() > np.bincount(row, minlength=rows.size)  # else just rounding
            return is_any_left * (whole - np.bincount(row, amounts.take(box), rows.size))
        row, box = self._chosen(rows, variable, offer, together)
        return np.bincount(row, amounts.take(box), rows.size)

    # Joins

    def join(
        self, rows: Bindings, variables: Sequence[Variable], conditions: Sequence[Condition]
    ) -> tuple[np.ndarray, Bindings]:
        """Extend the rows by each variable in turn, and test each condition as early as can be.

        Gives the row from which each new binding comes, and those bindings.
        """
        waiting = list(conditions)

        def due(bound: set[Variable]) -> list[Condition]:
            ready = [each for each in waiting if free_variables(each.formula) <= bound]
            waiting[:] = [each for each in waiting if each not in ready]
            return ready

        parent, rows = self.meeting(due(set(rows.of)), rows)
        for variable in variables:
            alone, together = due({variable}), due({variable, *rows.of})
            offer, together = self._offer(rows, variable, alone, together)
            row, choice = self._chosen(rows, variable, offer, together)
            parent, rows = parent.take(row), rows.take(row)
            rows.of[variable] = choice
        return parent, rows

    def meeting(
        self, conditions: Sequence[Condition], rows: Bindings
    ) -> tuple[np.ndarray, Bindings]:
        """Which of the rows meet the conditions, and those."""
        places = np.arange(rows.size)
        for stage in analysis.in_stages(tuple(conditions)):
            kept = np.flatnonzero(self._are_met(stage, rows))
            places, rows = places.take(kept), rows.take(kept)
        return places, rows

    def _are_met(
        self, conditions: Sequence[Condition], rows: Bindings, known: Known | None = None
    ) -> np.ndarray:
        met = (self.values(formula, rows, known) == truth for formula, truth in conditions)
        return reduce(operator.and_, met)

    def _offer(
        self, rows: Bindings, variable: Variable, alone: list[Condition], together: list[Condition]
    ) -> tuple[_Offer, list[Condition]]:
        """With the conditions that its choices have still to meet."""
        if not is_box(variable):
            codes = self.facts.codes(variable.values)
            offer = _Offer(codes, np.zeros(len(codes), int), np.zeros(rows.size, int), 1)
            return offer, alone + together
        _, fitting = self.meeting(alone, Bindings(self.world_of, {variable: self.boxes}))
        offer = _Offer(fitting.of[variable], fitting.world, rows.world, len(self.images))
        for condition in together:
            concept = analysis.compared_concept(condition)
            if concept in self.facts.indices and variable in free_variables(condition.formula):
                [other] = free_variables(condition.formula) - {variable}
                offer = self._by_value(offer, concept, rows.of[other])
                others = [each for each in together if each is not condition]
                return offer._replace(agreement=(concept, other)), others
        return offer, together

    def _by_value(self, offer: _Offer, concept: str, box_of_row: np.ndarray) -> _Offer:
        """Narrowed, so that each row takes only the boxes that agree with its own in a concept."""
        indices, kinds = self.facts.indices[concept], len(self.facts.rules.concept(concept).values)
        offered = offer.group_of_choice * kinds + indices.take(offer.choices)
        wanted = offer.group_of_row * kinds + indices.take(box_of_row)
        if offer.groups * kinds <= _KEYS_FOR_EACH_BOX * len(offered):
            return _Offer(offer.choices, offered, wanted, offer.groups * kinds)
        keys, groups = np.unique(np.concatenate([offered, wanted]), return_inverse=True)
        return _Offer(offer.choices, groups[: len(offered)], groups[len(offered) :], len(keys))

    def _chosen(
        self, rows: Bindings, variable: Variable, offer: _Offer, conditions: list[Condition]
    ) -> Choices:
        """Each row with each of its choices that meets the conditions."""

        def refusal(complaint: str) -> TooManyError:
            return TooManyError(self.images[rows.world[offer.sums().argmax()]], complaint)

        overlap = self._overlap(offer, variable, conditions)
        if overlap and not self._is_met_apart(overlap):
            blocks = iter([self._touching_choices(rows, offer, overlap, are_met=True)])
            conditions = [each for each in conditions if each not in overlap.conditions]
        elif offer.sums().sum() > MOST_TESTED:
            raise refusal(f"has to test more than {MOST_TESTED:,} combinations of boxes")
        else:
            blocks = offer.blocks()

        found, count = [(np.zeros(0, int), offer.choices[:0])], 0
        for row, choice in blocks:
            found.append(self._kept(conditions, rows, row, variable, choice))
            count += len(found[-1][0])
            if count > MOST_OPEN:
                raise refusal(f"leaves more than {MOST_OPEN:,} combinations of boxes open")
        row, choice = map(np.concatenate, zip(*found, strict=True))
        return row, choice

    def _kept(
        self,
        conditions: Sequence[Condition],
        rows: Bindings,
        row: np.ndarray,
        variable: Variable,
        choice: np.ndarray,
    ) -> Choices:
        """Of these rows, each with its choice for the variable, those that meet the conditions."""
        for stage in analysis.in_stages(tuple(conditions)):
            longer = rows.take(row)
            longer.of[variable] = choice
            kept = np.flatnonzero(self._are_met(stage, longer))
            row, choice = row.take(kept), choice.take(kept)
        if self.facts.has_variants and is_box(variable):
            for other in filter(is_box, rows.of):
                bound = rows.of[other].take(row)
                are_rivals = self.facts.box_of[bound] == self.facts.box_of[choice]
                kept = np.flatnonzero(~are_rivals | (bound == choice))
                row, choice = row.take(kept), choice.take(kept)
        return row, choice

    # Conditions on overlap, which only the boxes that touch need to be asked

    @cached_property
    def _touching(self) -> Touching:
        return Touching(self.facts, self.boxes)

    def _overlap(
        self, offer: _Offer, variable: Variable, conditions: list[Condition]
    ) -> _Overlap | None:
        """If there are such conditions, and the pairs that touch are fewer than those on offer."""
        found = [each for each in conditions if analysis.overlap_terms(each.formula)]
        found = [each for each in found if variable in free_variables(each.formula)]
        if not found or not self._is_one_for_each_image:
            return None
        pair = free_variables(found[0].formula)
        other, *more = pair - {variable}
        if more or (offer.agreement and offer.agreement[1] != other):
            return None
        on_offer = offer.sums().sum()
        if on_offer < _TOO_FEW_TO_SWEEP + 2 * len(self.boxes):
            return None
        if on_offer < self._touching.cost or self._touching.pairs is None:
            return None
        return _Overlap(variable, other, [x for x in found if free_variables(x.formula) == pair])

    def _is_met_apart(self, overlap: _Overlap) -> bool:
        known = {}
        for term in _terms(overlap):
            known[term] = np.float64(0) if type(term) is f.Measure else np.bool_(type(term) is f.Ne)
        return bool(self._are_met(overlap.conditions, Bindings(np.zeros(1, int), {}), known)[0])

    def _touching_choices(
        self, rows: Bindings, offer: _Offer, overlap: _Overlap, are_met: bool
    ) -> Choices:
        """Those whose boxes touch, and that meet the conditions or else that do not."""
        variable, other, conditions = overlap
        of_pairs = [term for term in _terms(overlap) if type(term) in (f.Measure, f.Relation)]

        def test(pairs: Pairs, swapped: bool) -> np.ndarray:
            first, second = (variable, other) if swapped else (other, variable)
            known = {x: pairs.measure(x.args[0].name, x.args[1] != first) for x in of_pairs}
            bindings = Bindings(np.broadcast_to(0, len(pairs.a)), {first: pairs.a, second: pairs.b})
            return self._are_met(conditions, bindings, known) == are_met

        bound, choice = self._touching.where(test, offer.agreement[0] if offer.agreement else None)
        boxes = len(self.facts.box_of)
        if len(offer.choices) < len(self.boxes):
            is_offered = np.bincount(offer.choices, minlength=boxes) > 0
            kept = np.flatnonzero(is_offered.take(choice))
            bound, choice = bound.take(kept), choice.take(kept)

        of_rows = rows.of[other]
        if np.array_equal(of_rows, self.boxes) and of_rows[-1] - of_rows[0] < len(of_rows):
            return bound - of_rows[0], choice  # the usual case: a row for each box in turn
        counts = np.bincount(of_rows, minlength=boxes)
        if counts.take(bound).sum() > MOST_OPEN:
            complaint = f"leaves more than {MOST_OPEN:,} combinations of boxes open"
            raise TooManyError(self.facts.image_of[counts.argmax()], complaint)
        pair, place = spread((np.cumsum(counts) - counts).take(bound), counts.take(bound))
        return np.argsort(of_rows, kind="stable").take(place), choice.take(pair)


def _terms(overlap: _Overlap) -> set[Term]:
    return {x for each in overlap.conditions for x in analysis.overlap_terms(each.formula) or ()}
