"""What the search's model is about: its values, their base rates, and the tests to combine."""

from dataclasses import dataclass
from itertools import groupby

import numpy as np
from scipy import sparse

from mlnood.logic.bundle import bundled
from mlnood.mln.arrays import starts
from mlnood.mln.network import GroundNetwork
from mlnood.mln.pseudo import option_changes
from mlnood.schema import Concept
from mlnood.search.density.columns import UNKNOWN, Column, Test, counts_of, looked_up, most_common
from mlnood.search.density.determined import Determination
from mlnood.search.job import HARD_WEIGHT
from mlnood.search.literals import is_denial, value_of

UNSEEN = 0.5  # rows that each value is credited with, so that none is impossible
_RARE = 5  # rows; values with fewer are pooled, and get a base rate but no rule
_MOST_VALUES = 100  # of one column that are not pooled


class Design:
    """The *targets* are the atoms whose values the model predicts, each from all the others.

    Their values stand end to end, with one *place* for each, or for a pool of rare ones.
    """

    def __init__(
        self,
        network: GroundNetwork,
        columns: list[Column],
        determined: list[Determination],
        cells: np.ndarray,
        read_by_rules: set[int],
    ) -> None:
        self.network = network
        self.counts = {column: counts_of(column, cells) for column in columns}
        children = {each.child.atom for each in determined}
        self.targets = [atom for atom in range(network.modelled) if atom not in children]

        own_places = {atom: np.arange(network.sizes[atom]) for atom in self.targets}
        for column in columns:
            if column.atom in own_places and column.atom not in read_by_rules:
                own_places[column.atom] = _pooled(column, self.counts[column])
        self.sizes = [int(own.max()) + 1 for own in own_places.values()]
        self.first_place = starts(self.sizes)
        self.size = int(self.first_place[-1])
        self.places = {
            atom: first + own
            for first, (atom, own) in zip(self.first_place, own_places.items(), strict=False)
        }
        self._share_rates(columns, cells)
        self._choose_tests(columns, determined)

    def runs(self) -> list[tuple[slice, int]]:
        """The places of neighbouring targets of one size, and that size."""
        found, first = [], 0
        for size, run in groupby(self.sizes):
            end = first + size * len(list(run))
            found.append((slice(first, end), size))
            first = end
        return found

    def _share_rates(self, columns: list[Column], cells: np.ndarray) -> None:
        """A base rate for each place, but the atoms of one relation share theirs.

        An object's relation to itself is a case apart, which has base rates of its own.
        """
        program = self.network.program
        is_column = {column.atom for column in columns}
        first_rate: dict[tuple[str, bool], int] = {}
        self.rate_of = np.full(self.size, UNKNOWN)  # arithmetic in a kept rule has no base rate
        rates = 0
        for atom, first, size in zip(self.targets, self.first_place, self.sizes, strict=False):
            if atom in is_column or atom not in program.quantity_at:
                concept, objects = program.atoms[atom]
                kind = concept.name, is_within_domain(concept) and objects[0] == objects[1]
                if kind not in first_rate:
                    first_rate[kind], rates = rates, rates + size
                self.rate_of[first : first + size] = first_rate[kind] + np.arange(size)
        placed = np.flatnonzero(self.rate_of != UNKNOWN)
        entries = np.ones(len(placed)), (placed, self.rate_of[placed])
        self.rates = sparse.csr_array(entries, shape=(self.size, rates))

        taken = self.taken(cells)
        counts = np.bincount(taken[taken != UNKNOWN], minlength=self.size) @ self.rates + UNSEEN
        totals = np.add.reduceat(counts, list(first_rate.values())) if rates else counts
        self.shares = counts / totals.repeat(np.diff([*first_rate.values(), rates]))

    def _choose_tests(self, columns: list[Column], determined: list[Determination]) -> None:
        """A test of a determined column counts as one of the column that it descends from."""
        descent = {column: (column, np.arange(column.size)) for column in columns}
        for each in determined:
            root, of_parent = descent[each.parent]
            descent[each.child] = root, looked_up(each.usual, of_parent, UNKNOWN)

        self.tests: list[Test] = []
        self._truths: list[np.ndarray] = []  # by the root's value
        roots, seen = [], set()
        for column in sorted(columns, key=lambda column: descent[column][0] is not column):
            root, values = descent[column]
            for test in _tests_of(column, self.counts[column]):
                truth = looked_up(test.by_value(), values, False)
                if root.atom in self.places:
                    place = self.places[root.atom]
                    truth &= np.bincount(place)[place] == 1  # a pool holds all sorts
                # The root's own test says better what a descendant's only repeats or denies.
                of_common = truth[self.counts[root] >= _RARE]
                is_repeat = column is not root and (root, of_common.tobytes()) in seen
                if truth.any() and not is_repeat:
                    seen |= {(root, of_common.tobytes()), (root, (~of_common).tobytes())}
                    self.tests.append(test)
                    self._truths.append(truth)
                    roots.append(root.atom)
        self.roots = np.array(roots, int)
        self.is_modelled = self.roots < self.network.modelled
        masks = np.zeros((len(roots), self.size), np.float32)
        for index in np.flatnonzero(self.is_modelled):
            masks[index, self.places[roots[index]][self._truths[index]]] = 1
        self.masks = sparse.csr_array(masks)  # the places at which each test holds

    def tests_in(self, conjunction: tuple[int, ...]) -> list[Test]:
        return [self.tests[value_of(each)]._replace(denied=is_denial(each)) for each in conjunction]

    def taken(self, cells: np.ndarray) -> np.ndarray:
        """The place of each target's value, or UNKNOWN: (targets, rows)."""
        rows = [looked_up(self.places[atom], cells[atom], UNKNOWN) for atom in self.targets]
        return np.array(rows, np.int32).reshape(len(self.targets), cells.shape[1])

    def truth(self, cells: np.ndarray) -> np.ndarray:
        """Of each test, (tests, rows). It is false in an empty cell."""
        pairs = zip(self._truths, self.roots, strict=True)
        rows = [looked_up(truth, cells[root], False) for truth, root in pairs]
        return np.array(rows, bool).reshape(len(self.tests), cells.shape[1])


def is_within_domain(concept: Concept) -> bool:
    """Whether it relates two objects of one domain, which has several."""
    domains = concept.domains
    return len(domains) == 2 and domains[0] == domains[1] and len(domains[0].objects) > 1


def _pooled(column: Column, counts: np.ndarray) -> np.ndarray:
    """A place for each value, the rare ones sharing the last."""
    if column.cuts or column.size == 2:
        return np.arange(column.size)
    common = _common(counts)
    places = np.full(column.size, len(common))
    places[common] = np.arange(len(common))
    return places


def _common(counts: np.ndarray) -> np.ndarray:
    values = most_common(counts, _MOST_VALUES)
    return np.sort(values[counts[values] >= _RARE])


def _tests_of(column: Column, counts: np.ndarray) -> list[Test]:
    rows = counts.sum()
    if column.cuts:
        below = counts.cumsum()[:-1]
        firsts = 1 + np.flatnonzero((below >= _RARE) & (rows - below >= _RARE))
        return [Test(column, first, column.size - 1) for first in firsts.tolist()]
    values = _common(counts)
    values = values[rows - counts[values] >= _RARE]
    if np.count_nonzero(counts) == 2:  # the one only denies the other
        values = values[-1:]
    return [column.has(value) for value in values.tolist()]


@dataclass(frozen=True)
class Rows:
    """Distinct rows, in the forms that the model reads. Rows are the last axis."""

    times: np.ndarray  # how often each occurs
    taken: np.ndarray  # (targets, rows)
    counted: np.ndarray  # (places, rows): `times` where the place's target is known, and else 0
    truth: np.ndarray  # (tests, rows)
    is_known: np.ndarray  # (tests, rows)
    # (places × rows, whole rules): how a rule's false groundings would change with that value.
    changes: sparse.csc_array
    fixed: np.ndarray | None  # what the rules with given weights add to the logits

    @classmethod
    def of(
        cls, design: Design, cells: np.ndarray, weights: list[float | None], most: int
    ) -> "Rows":
        """The longest start of the rows that has at most so many distinct ones.

        `weights` are those of the network's first rules, which are the whole ones.
        """
        cells, times = _distinct(design, cells, most, has_rules=bool(weights))
        taken = design.taken(cells)
        changes = _changes(design, cells, len(weights))
        given = np.array([weight or 0.0 for weight in weights]).clip(max=HARD_WEIGHT)
        fixed = None
        if given.any():
            fixed = (changes @ -given).astype(np.float32).reshape(design.size, -1)
        return cls(
            times=times.astype(np.float32),
            taken=taken,
            counted=((taken != UNKNOWN) * times.astype(np.float32)).repeat(design.sizes, 0),
            truth=design.truth(cells),
            is_known=cells[design.roots] != UNKNOWN,
            changes=changes,
            fixed=fixed,
        )


def _distinct(
    design: Design, cells: np.ndarray, most: int, has_rules: bool
) -> tuple[np.ndarray, np.ndarray]:
    telling = cells
    if not has_rules:
        telling = np.vstack([design.taken(cells), cells[design.network.modelled :]])
    by_row = np.ascontiguousarray(telling.T)
    keys = by_row.view(f"V{by_row.shape[1] * by_row.itemsize}").ravel()
    _, first, times = np.unique(keys, return_index=True, return_counts=True)
    if len(first) > most:
        keys = keys[: np.sort(first)[most]]
        _, first, times = np.unique(keys, return_index=True, return_counts=True)
    return cells[:, first], times


def _changes(design: Design, cells: np.ndarray, rules: int) -> sparse.csc_array:
    network, rows = design.network, cells.shape[1]
    shape = design.size * rows, rules
    if not rules:
        return sparse.csc_array(shape, dtype=np.float32)
    groundings = [each for each in network.program.groundings if each.rule < rules]
    found = option_changes(network, bundled(groundings), cells.clip(0)).tocoo()
    value, row = np.divmod(found.row, rows)
    place_of = np.full(network.first_value[network.modelled], UNKNOWN)
    for atom, places in design.places.items():
        place_of[network.values_of(atom)] = places
    kept = place_of[value] != UNKNOWN
    if (cells == UNKNOWN).any():  # a rule says nothing in a row where it would read an empty cell
        reads = np.zeros((rules, len(cells)), np.float32)
        for grounding in groundings:
            reads[grounding.rule, list(grounding.atoms)] = 1
        kept &= (reads @ (cells == UNKNOWN))[found.col, row] == 0
    options = place_of[value[kept]] * rows + row[kept]
    return sparse.csc_array((found.data[kept], (options, found.col[kept])), shape, np.float32)
