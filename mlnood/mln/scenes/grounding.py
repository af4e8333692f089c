"""From a rule and some scenes to a decision diagram for each grounding that can be false.

Such a grounding is false if the boxes that it binds are real and its body fails. Where the body
only counts boxes, its diagram keeps the counts. Any other body is tried in every world of the
doubtful boxes that it can meet.
"""

from typing import NamedTuple

import numpy as np

from mlnood.data.ranges import runs, spread
from mlnood.logic.formula import Term, head_and_body
from mlnood.logic.geometry import is_box
from mlnood.memory import SMALL
from mlnood.mln.scenes import analysis
from mlnood.mln.scenes.diagrams import Builder
from mlnood.mln.scenes.evaluation import Bindings
from mlnood.mln.scenes.worlds import TooManyError, Worlds

MOST_TRIED = 14  # doubtful boxes of one grounding whose worlds are all tried
MOST_NODES = 3 * 10**7


class Members(NamedTuple):
    """The boxes that groundings' quantifiers can meet, sorted by grounding."""

    grounding: np.ndarray
    box: np.ndarray
    counts_for: np.ndarray  # (members, quantifiers)
    is_doubtful: np.ndarray  # a box that the grounding binds is not, since it has to be real


def ground(formula: Term, rule: int, worlds: Worlds, built: Builder) -> None:
    """`worlds` hold the boxes that may be real."""
    variables, body = head_and_body(formula)
    _, rows = worlds.join(worlds.each(), variables, analysis.conditions(body, False))
    _Grounder(body, rows, worlds, built).add(rule)


class _Grounder:
    def __init__(self, body: Term, rows: Bindings, worlds: Worlds, built: Builder) -> None:
        self.body, self.rows, self.worlds = body, rows, worlds
        self.built, self.real = built, built.real
        self.bound = [boxes for variable, boxes in rows.of.items() if is_box(variable)]
        self.quantifiers = analysis.box_quantifiers(body)
        self.roots, self.factors = np.zeros(rows.size, np.int64), np.ones(rows.size)

    def add(self, rule: int) -> None:
        rows, built = self.rows, self.built
        heights = np.zeros(rows.size, np.int64)
        if not self.quantifiers:  # then the conditions have kept just the false groundings
            self.roots[:] = 1
        elif self._has_closed_form():
            self.roots[:] = 1
            self.factors = self._false_by_any()
        else:
            heights = self._by_members()
        self._ask_for_bound_boxes(heights)
        for boxes in self.bound:
            built.add_subjects(np.arange(rows.size), boxes)
        built.add_groundings(rule, self.worlds.images[rows.world], self.roots, self.factors)

    def _has_closed_form(self) -> bool:
        """A grounding that binds no box needs its members, which take the blame."""
        if not self.built.only_false or not self.bound or self.worlds.facts.has_variants:
            return False
        return analysis.asks_for_any(self.quantifiers)

    def _false_by_any(self) -> np.ndarray:
        """P(the body is false), where all that matters is whether any of some boxes is real."""
        [quantifier], rows, worlds = self.quantifiers, self.rows, self.worlds
        log_of_none = np.minimum(worlds.summed(quantifier, rows, self.built.log_absent), 0.0)
        for bound in self.bound:  # such a box is real, and may be one of them
            itself = Bindings(rows.world, rows.of | {quantifier.args[1]: bound})
            counted, _ = worlds.meeting(analysis.conditions_to_count(quantifier), itself)
            log_of_none[counted] = -np.inf
        false_if_none, false_if_any = (
            ~worlds.values(self.body, rows, {quantifier: np.float64(count)}) for count in (0, 1)
        )
        return false_if_none * np.exp(log_of_none) - false_if_any * np.expm1(log_of_none)

    def _by_members(self) -> np.ndarray:
        """Each doubtful box gets a link of its own. Gives the heights."""
        only_counts = all(map(analysis.is_plain_count, self.quantifiers))
        members = self._members(only_counts)
        doubtful = np.bincount(members.grounding[members.is_doubtful], minlength=self.rows.size)
        if only_counts:
            self._by_counting(members, doubtful)
        else:
            self._by_trying(members, doubtful)
        if not self.bound:
            self.built.add_subjects(members.grounding, members.box)
        return doubtful

    def _members(self, only_counts: bool) -> Members:
        boxes = max(len(self.real), 1)
        keys = []
        for quantifier in self.quantifiers:
            if only_counts:
                parent, inner, _ = self.worlds.counted(quantifier, self.rows)
                keys.append(parent * boxes + inner.of[quantifier.args[1]])
            else:
                keys.append(self._met(quantifier, self.rows, np.arange(self.rows.size) * boxes))
        distinct = np.sort(np.concatenate(keys))
        distinct = distinct[np.diff(distinct, prepend=-1) > 0]
        counts_for = np.zeros((len(distinct), len(keys)), np.int64)
        for column, own in enumerate(keys):
            counts_for[np.searchsorted(distinct, own), column] = 1
        grounding, box = np.divmod(distinct, boxes)
        is_doubtful = self.real[box] < 1
        for bound in self.bound:
            is_doubtful &= box != bound[grounding]
        return Members(grounding, box, counts_for, is_doubtful)

    def _met(self, quantifier: Term, rows: Bindings, offsets: np.ndarray) -> np.ndarray:
        """Each box that it or a quantifier inside it may bind, plus the offset of its row."""
        parent, inner = self.worlds.candidates(quantifier, rows)
        body, *variables = quantifier.args
        found = [offsets[parent] + inner.of[each] for each in variables if is_box(each)]
        for nested in analysis.box_quantifiers(body):
            found.append(self._met(nested, inner, offsets[parent]))
        return np.concatenate(found)

    def _refuse(self, grounding: int, complaint: str) -> TooManyError:
        return TooManyError(self.worlds.images[self.rows.world[grounding]], complaint)

    def _by_counting(self, members: Members, doubtful: np.ndarray) -> None:
        def tally(chosen: np.ndarray) -> np.ndarray:
            grounding, size = members.grounding[chosen], self.rows.size
            columns = members.counts_for[chosen].T
            return np.column_stack([np.bincount(grounding, each, size) for each in columns])

        sure, possible = tally(~members.is_doubtful), tally(members.is_doubtful)
        highest = np.array([analysis.highest_count(each, self.body) for each in self.quantifiers])
        shapes = 1 + np.minimum(possible, (highest - sure).clip(min=0))
        nodes = shapes.prod(1) * doubtful
        if self.built.nodes + nodes.sum() > MOST_NODES:
            complaint = f"needs more than {MOST_NODES:,} steps to count its doubtful boxes"
            raise self._refuse(int(nodes.argmax()), complaint)

        boxes, steps = members.box[members.is_doubtful], members.counts_for[members.is_doubtful]
        first = np.cumsum(doubtful) - doubtful
        for group in _alike(shapes):
            shape = shapes[group[0]].astype(int)
            states = np.indices(tuple(shape)).reshape(len(shape), -1)  # how many more are real
            table = self._false_by_counts(group, sure[group], states)
            self.roots[group] = table[:, 0]
            varies = table.min(1) != table.max(1)
            if not varies.any():
                continue
            group, table = group[varies], table[varies]

            owner, member = spread(first[group], doubtful[group])
            height = (first[group] + doubtful[group])[owner] - member
            # Each member has a node for each state, which leads to those of the next member. The
            # last state can only stay as it is, so it needs none.
            width = table.shape[1] - 1
            own = self.built.nodes + np.arange(len(member) * width).reshape(len(member), width)
            following = table[owner]
            np.copyto(following[:, :width], own + width, where=height[:, None] > 1)
            raised = states[:, None, :width] + steps[member].T[:, :, None]
            after = np.ravel_multi_index(tuple(raised), tuple(shape), mode="clip")
            high = np.take_along_axis(following, after, 1)
            links = self.built.add_links(group[owner], boxes[member])
            self.built.add_nodes(links[:, None], following[:, :width], high, height[:, None])
            self.roots[group] = own[height == doubtful[group][owner], 0]

    def _false_by_counts(
        self, group: np.ndarray, sure: np.ndarray, states: np.ndarray
    ) -> np.ndarray:
        """(groundings, states)."""
        known = {
            quantifier: (sure[:, column, None] + states[column]).ravel()
            for column, quantifier in enumerate(self.quantifiers)
        }
        rows = self.rows.take(np.repeat(group, states.shape[1]))
        holds = self.worlds.values(self.body, rows, known)
        return (~holds).reshape(len(group), states.shape[1]).astype(np.int64)

    def _by_trying(self, members: Members, doubtful: np.ndarray) -> None:
        if doubtful.max(initial=0) > MOST_TRIED:
            raise self._refuse(
                int(doubtful.argmax()),
                f"meets {doubtful.max()} doubtful boxes in a sum or in nested quantifiers, and the "
                f"limit is {MOST_TRIED}; narrow it, drop low scores, or use the hard reading",
            )
        counts = np.bincount(members.grounding, minlength=self.rows.size)
        first, first_doubtful = np.cumsum(counts) - counts, np.cumsum(doubtful) - doubtful
        place = np.cumsum(members.is_doubtful) - 1 - first_doubtful[members.grounding]
        bit = np.where(members.is_doubtful, 1 << place.clip(min=0), 0)
        boxes = members.box[members.is_doubtful]
        for alike in _alike(doubtful[:, None]):
            bits = int(doubtful[alike[0]])
            for start, stop in runs((1 + counts[alike]) ** 2 << bits, SMALL):
                group = alike[start:stop]
                grounding = np.repeat(group, 1 << bits)
                world, member = spread(first[grounding], counts[grounding])
                is_real = (world & bit[member]) == bit[member]
                nodes = self._false_among(grounding, members.box[member[is_real]], world[is_real])
                nodes = nodes.reshape(len(group), -1)
                for level in range(bits):
                    links = self.built.add_links(group, boxes[first_doubtful[group] + level])
                    low, high = nodes[:, ::2], nodes[:, 1::2]
                    nodes = self.built.add_nodes(links[:, None], low, high, level + 1)
                self.roots[group] = nodes[:, 0]
                if self.built.nodes > MOST_NODES:
                    raise self._refuse(group[0], f"needs more than {MOST_NODES:,} trials")

    def _false_among(
        self, groundings: np.ndarray, boxes: np.ndarray, world_of: np.ndarray
    ) -> np.ndarray:
        """With a world of its own for each of the groundings."""
        rows = self.rows.take(groundings)
        tried = Worlds(self.worlds.facts, self.worlds.images[rows.world], boxes, world_of)
        holds = tried.values(self.body, Bindings(np.arange(rows.size), rows.of))
        return (~holds).astype(np.int64)

    def _ask_for_bound_boxes(self, heights: np.ndarray) -> None:
        """A grounding holds if a box that it binds is not real. Two variables may bind one box."""
        for position, boxes in enumerate(self.bound):
            matters = (self.roots > 0) & (self.real[boxes] < 1)
            for earlier in self.bound[:position]:
                matters &= boxes != earlier
            if self.built.only_false:
                self.factors *= np.where(matters, self.real[boxes], 1)
                continue
            group = np.flatnonzero(matters)
            links = self.built.add_links(group, boxes[group])
            height = np.where(self.roots[group] > 1, heights[group], 0) + position + 1
            holds = np.zeros(len(group), np.int64)
            self.roots[group] = self.built.add_nodes(links, holds, self.roots[group], height)


def _alike(rows: np.ndarray) -> list[np.ndarray]:
    """The numbers of the rows, in groups of equal ones."""
    order = np.lexsort(rows.T)
    changes = np.diff(rows[order], axis=0).any(1)
    return np.split(order, 1 + np.flatnonzero(changes)) if len(order) else []
