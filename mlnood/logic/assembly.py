"""Join the groundings of all rules into one program.

Each grounding was compiled alone, over its own cuts. Here a quantity gets the cuts of all the
rules, each diagram is widened to the finer intervals, and the given atoms move behind the others.
"""

from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Sequence
from functools import cached_property
from itertools import compress
from math import prod

import numpy as np

from mlnood.display import listing
from mlnood.logic import limits
from mlnood.logic import quantities as q
from mlnood.logic.ground import Draft, Grounder
from mlnood.logic.program import Diagram, Grounding, Program, Quantity
from mlnood.logic.rule import Rule
from mlnood.logic.syntax import quote
from mlnood.logic.vocabulary import Vocabulary
from mlnood.schema import Concept, Number

# For a layer that reads a quantity: where its own cuts stand among all, and how many those are.
Widening = tuple[tuple[int, ...], int]


class Assembly:
    def __init__(self, vocabulary: Vocabulary, masks: Sequence[Concept]) -> None:
        self._vocabulary, self._masks = vocabulary, tuple(masks)
        self._concepts = [each for each in vocabulary.concepts.values() if not each.given]
        self._given = [each for each in vocabulary.concepts.values() if each.given]
        self._drafts: list[Draft] = []
        self._cuts: dict[q.Sum, set[q.Cut]] = defaultdict(set)
        self._reads: Counter[q.Sum] = Counter()
        self._cells = 0  # the sum of cuts × reads, which is about the size of the widened layers
        self._widened: dict[tuple[Diagram, tuple[Widening | None, ...]], Diagram] = {}

    @classmethod
    def of(cls, vocabulary: Vocabulary, rules: Sequence[Rule], grounder: Grounder) -> "Assembly":
        assembly = cls(vocabulary, list(grounder.masks.values()))
        for index, rule in enumerate(rules):
            try:
                assembly.add(rule.ground(grounder, index))
            except limits.TooLarge as error:
                raise rule.error(str(error)) from None
        return assembly

    def add(self, draft: Draft) -> None:
        """Take the next rule. All of them come before any result is asked for."""
        self._drafts.append(draft)
        if not draft.scales:
            return
        reads = Counter(~atom for each in draft.groundings for atom in each.atoms if atom < 0)
        for index, (quantity, own_cuts) in enumerate(draft.scales):
            cuts = self._cuts[quantity]
            self._cells -= len(cuts) * self._reads[quantity]
            cuts.update(own_cuts)
            self._reads[quantity] += reads[index]
            self._cells += len(cuts) * self._reads[quantity]
            q.check_cuts(len(cuts))
        for amount, limit, what in [
            (len(self._cuts), limits.QUANTITIES, "the number of quantities"),
            (self._cells, limits.PROGRAM_SIZE, "the number of ground terms"),
        ]:
            if amount > limit:
                raise limits.TooLarge(f"takes {what} to {amount:,}, past the limit of {limit:,}")

    def program(self) -> Program:
        return Program(
            concepts=tuple(self._concepts),
            masks=self._masks,
            groundings=tuple(each for groundings in self.by_rule() for each in groundings),
            rules=len(self._drafts),
            quantities=tuple(each for each in self._quantities.values() if not each.given),
            given=tuple(self._given),
            given_quantities=tuple(each for each in self._quantities.values() if each.given),
        )

    def by_rule(self) -> list[Sequence[Grounding]]:
        """Each rule's groundings, over the program's atoms."""
        if not self._cuts and not self._given:
            return [draft.groundings for draft in self._drafts]
        return [self._finished(draft) for draft in self._drafts]

    def query(self, rule: Rule, draft: Draft) -> Grounding:
        """A further formula over the program's atoms. It can bring no threshold of its own."""
        for quantity, cuts in draft.scales:
            known = self._quantities.get(quantity)
            if known is None:
                name = q.show(quantity, self._leaf_name)
                raise rule.error_here(f"no rule compares {name}, so the model knows nothing of it")
            if not set(cuts) <= set(known.cuts):
                raise rule.error_here(
                    f"the model tells values of {known.name} apart only as its rules do: "
                    + listing(known.concept.values)
                )
        return self._finished(draft)[0]

    @cached_property
    def _quantities(self) -> dict[q.Sum, Quantity]:
        """Those that differ only in their objects come together, to be computed as one array."""
        alike = defaultdict(list)
        numbers = self._vocabulary.numbers
        for expression, unsorted in self._cuts.items():
            form, leaves = q.template(expression)
            given = all(numbers[leaf.name].given for leaf in leaves if leaf.kind == "number")
            cuts, name = tuple(sorted(unsorted)), q.show(expression, self._leaf_name)
            alike[form, cuts].append(Quantity(expression, cuts, name, given))
        return {each.expression: each for family in alike.values() for each in family}

    def _leaf_name(self, leaf: q.Leaf) -> str:
        known = self._vocabulary
        if leaf.kind == "mask":
            return cell_name(known.domains[leaf.name].mask, leaf.cell)
        if leaf.kind == "number":
            return cell_name(known.numbers[leaf.name], leaf.cell)
        concept = known.concepts[leaf.name]
        name = cell_name(concept, leaf.cell)
        if leaf.table == concept.values:
            return name
        counted = compress(concept.values, leaf.table)
        return f"({name} in {{{', '.join(map(quote, counted))}}})"

    @cached_property
    def _numbering(self) -> tuple[list[int], dict[q.Sum, int]]:
        """The program's number for each atom of the vocabulary or a mask, and for each quantity."""
        declared = self._vocabulary.atoms
        of_atom, of_quantity, used = [0] * declared, {}, 0
        for concepts, given in (self._concepts, False), (self._given, True):
            for concept in concepts:
                first, count = self._vocabulary.first_atom[concept.name], prod(concept.shape)
                of_atom[first : first + count] = range(used, used + count)
                used += count
            for quantity in self._quantities.values():
                if quantity.given == given:
                    of_quantity[quantity.expression] = used
                    used += 1
        of_atom += range(used, used + sum(mask.shape[0] for mask in self._masks))
        return of_atom, of_quantity

    def _finished(self, draft: Draft) -> list[Grounding]:
        of_atom, of_quantity = self._numbering
        of_scale = [of_quantity[scale.quantity] for scale in draft.scales]
        widenings = [self._widening(scale) for scale in draft.scales]
        finished = []
        for rule, binding, atoms, diagram in draft.groundings:
            numbered = tuple([of_atom[atom] if atom >= 0 else of_scale[~atom] for atom in atoms])
            by_layer = tuple([None if atom >= 0 else widenings[~atom] for atom in atoms])
            finished.append(Grounding(rule, binding, numbered, self._widen(diagram, by_layer)))
        return finished

    def _widening(self, scale: q.Scale) -> Widening | None:
        cuts = self._quantities[scale.quantity].cuts
        if len(cuts) == len(scale.cuts):
            return None
        return tuple(bisect_left(cuts, cut) for cut in scale.cuts), len(cuts)

    def _widen(self, diagram: Diagram, by_layer: tuple[Widening | None, ...]) -> Diagram:
        if not any(by_layer):
            return diagram
        if (diagram, by_layer) not in self._widened:
            layers = list(diagram.layers)
            for index, widening in enumerate(by_layer):
                if widening:
                    # Fine interval i lies above the first i cuts, and so above those of its own.
                    own_cuts, all_cuts = widening
                    coarse = np.searchsorted(own_cuts, np.arange(all_cuts + 1))
                    layers[index] = layers[index][:, coarse]
            self._widened[diagram, by_layer] = Diagram(diagram.start, tuple(layers))
        return self._widened[diagram, by_layer]


def cell_name(declared: Concept | Number, cell: int) -> str:
    """Such as `level(left)`."""
    if not declared.domains:
        return declared.name
    indices = np.unravel_index(cell, declared.shape)
    objects = [str(domain.objects[i]) for domain, i in zip(declared.domains, indices, strict=True)]
    return f"{declared.name}({', '.join(objects)})"
