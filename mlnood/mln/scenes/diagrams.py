"""The decision diagrams of many groundings in one pool, which is worked on level by level.

A diagram leads to 1 if its grounding is false. Nodes 0 and 1 are those ends. Every other node asks
whether a box is real, through a *link*: one for each doubtful box of each grounding.
"""

from collections import defaultdict
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise

import numpy as np

ENDS = 2
_LOG_OF_ZERO = -1024  # as far as doubles can tell


@dataclass
class Diagrams:
    """The arrays by node leave out the ends, and are sorted by height.

    A node goes to `high` if its box is real, and otherwise to `low`. That may ask for a further
    variant of the same box. `absent` is where it gets to if none of them is real.
    """

    root: np.ndarray  # by grounding
    link_grounding: np.ndarray
    link_box: np.ndarray
    link: np.ndarray  # by node, as are the rest
    low: np.ndarray
    high: np.ndarray
    absent: np.ndarray | None  # None if no box has variants, since it then equals `low`
    height: np.ndarray

    @cached_property
    def levels(self) -> list[slice]:
        starts = np.flatnonzero(np.diff(self.height, prepend=0)).tolist()
        return [slice(*ends) for ends in pairwise([*starts, len(self.height)])]

    def with_nodes(self, nodes: np.ndarray) -> tuple["Diagrams", np.ndarray]:
        """Just these, numbered in this order, with their links; and which links those were."""
        number = np.ones(ENDS + len(self.low), np.int64)
        number[0], number[ENDS + nodes] = 0, ENDS + np.arange(len(nodes))
        old_link = self.link.take(nodes)
        is_new = np.diff(old_link, prepend=-1) != 0  # the nodes of one link are neighbours
        links = old_link[is_new]
        kept = Diagrams(
            root=number.take(self.root),
            link_grounding=self.link_grounding.take(links),
            link_box=self.link_box.take(links),
            link=np.cumsum(is_new) - 1,
            low=number.take(self.low.take(nodes)),
            high=number.take(self.high.take(nodes)),
            absent=None if self.absent is None else number.take(self.absent.take(nodes)),
            height=self.height.take(nodes),
        )
        return kept, links

    def only(self, is_kept: np.ndarray) -> tuple["Diagrams", np.ndarray]:
        """Those of some groundings, and which links are theirs."""
        is_link_kept = is_kept.take(self.link_grounding)
        kept, links = self.with_nodes(np.flatnonzero(is_link_kept.take(self.link)))
        link_grounding = (np.cumsum(is_kept) - 1).take(kept.link_grounding)
        return replace(kept, root=kept.root[is_kept], link_grounding=link_grounding), links

    def _upwards(self, real: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """P(false) from each node and end, and each node's gain in it if its box is real."""
        false, gain = np.empty(ENDS + len(real)), np.empty(len(real))
        false[:ENDS] = 0, 1
        for level in self.levels:
            if_low = false.take(self.low[level])
            if_absent = if_low if self.absent is None else false.take(self.absent[level])
            np.subtract(false.take(self.high[level]), if_absent, out=gain[level])
            np.add(if_low, real[level] * gain[level], out=false[ENDS:][level])
        return false, gain

    def false(self, link_real: np.ndarray) -> np.ndarray:
        """P(false) of each grounding, under these probabilities at the links."""
        return self._upwards(link_real.take(self.link))[0].take(self.root)

    def with_slopes(self, link_real: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The same, and its slope in each of those probabilities."""
        real = link_real.take(self.link)
        false, gain = self._upwards(real)
        reached = np.zeros(len(false))
        reached[self.root] = 1
        for level in reversed(self.levels):
            here = reached[ENDS:][level].copy()
            if_real = here * real[level]
            np.add.at(reached, self.high[level], if_real)
            if self.absent is None:
                np.add.at(reached, self.low[level], here - if_real)
            else:
                np.add.at(reached, self.low[level], here)
                np.subtract.at(reached, self.absent[level], if_real)
        slopes = np.bincount(self.link, reached[ENDS:] * gain, len(link_real))
        return false.take(self.root), slopes

    def false_in(self, is_real: np.ndarray) -> np.ndarray:
        """(groundings, worlds), from whether each link's box is real in them: (links, worlds)."""
        false = np.empty((ENDS + len(self.low), is_real.shape[1]), bool)
        false[0], false[1] = False, True
        for level in self.levels:
            real, low, high = is_real[self.link[level]], self.low[level], self.high[level]
            false[ENDS:][level] = (real & false[high]) | (~real & false[low])
        return false[self.root]


class Builder:
    """Gathers groundings. It takes the variants of a box to be independent, and `Groundings` then
    makes them rivals; for that, a diagram has to ask for them one after the other.

    With `only_false`, what can be worked out at once becomes a factor on the grounding's diagram
    and gets no nodes. That is quicker, but of use only for `Groundings.false`.
    """

    def __init__(self, real: np.ndarray, only_false: bool) -> None:
        self.real, self.only_false = real, only_false
        self.groundings, self.links, self.nodes = 0, 0, ENDS
        self._columns: dict[str, list[np.ndarray]] = defaultdict(lambda: [np.zeros(0, np.int64)])

    @cached_property
    def log_absent(self) -> np.ndarray:
        """It is finite even for a sure box, so that sums of these can be subtracted."""
        with np.errstate(divide="ignore"):
            return np.log1p(-self.real).clip(min=_LOG_OF_ZERO)

    def _append(self, **columns: np.ndarray | int) -> None:
        for name, column in zip(columns, np.broadcast_arrays(*columns.values()), strict=True):
            self._columns[name].append(column.reshape(-1))

    def add_links(self, groundings: np.ndarray, boxes: np.ndarray) -> np.ndarray:
        """`groundings` count from the first that is still to be added."""
        self._append(link_grounding=self.groundings + groundings, link_box=boxes)
        self.links += len(boxes)
        return np.arange(self.links - len(boxes), self.links)

    def add_nodes(
        self, links: np.ndarray, low: np.ndarray, high: np.ndarray, height: np.ndarray | int
    ) -> np.ndarray:
        """A node goes to `high` if its box is real. Its height is above that of both children."""
        self._append(link=links, low=low, high=high, height=height)
        self.nodes += low.size
        return np.arange(self.nodes - low.size, self.nodes).reshape(low.shape)

    def add_subjects(self, groundings: np.ndarray, boxes: np.ndarray) -> None:
        """The boxes that these groundings are about, which share the blame."""
        self._append(subject_grounding=self.groundings + groundings, subject_box=boxes)

    def add_groundings(
        self, rule: int, images: np.ndarray, roots: np.ndarray, factors: np.ndarray
    ) -> None:
        self._append(rule=rule, image=images, root=roots, factor=factors)
        self.groundings += len(roots)

    def column(self, name: str) -> np.ndarray:
        return np.concatenate(self._columns[name])


class Groundings:
    """Those that can be false in a run of images, each with its `rule` and `image`."""

    def __init__(self, built: Builder, box_of: np.ndarray | None) -> None:
        """`box_of` gives the box of each variant, if there are variants."""
        self.rule, self.image, self._built = built.column("rule"), built.column("image"), built
        self._box_of = box_of
        names = "root", "link_grounding", "link_box", "link", "low", "high", "height"
        self.diagrams = Diagrams(**{name: built.column(name) for name in names}, absent=None)
        if len(self.diagrams.low):
            self.diagrams = _reduced(self.diagrams)
            if box_of is not None:
                _make_rivals(self.diagrams, box_of)

    def false(self) -> np.ndarray:
        """P(false) of each."""
        link_real = self._built.real.take(self.diagrams.link_box)
        return self._built.column("factor") * self.diagrams.false(link_real)

    def subjects(self) -> tuple[np.ndarray, np.ndarray]:
        """Pairs of a grounding and a box that it is about."""
        grounding, variant = map(self._built.column, ["subject_grounding", "subject_box"])
        if self._box_of is None:
            return grounding, variant
        keys = grounding * len(self._box_of) + self._box_of[variant]
        one_for_each_box = np.sort(np.unique(keys, return_index=True)[1])
        return grounding[one_for_each_box], variant[one_for_each_box]


def _reduced(built: Diagrams) -> Diagrams:
    """Sorted by height, and without the nodes whose answer makes no difference."""
    height = built.height.astype(np.min_scalar_type(built.height.max()))  # which sorts by radix
    diagrams, _ = built.with_nodes(np.argsort(height, kind="stable"))
    stand_in = np.arange(ENDS + len(height))
    for level in diagrams.levels:
        low = diagrams.low[level] = stand_in.take(diagrams.low[level])
        high = diagrams.high[level] = stand_in.take(diagrams.high[level])
        np.copyto(stand_in[ENDS:][level], low, where=low == high)
    diagrams.root = stand_in.take(diagrams.root)
    return diagrams.with_nodes(np.flatnonzero(diagrams.low != diagrams.high))[0]


def _make_rivals(diagrams: Diagrams, box_of: np.ndarray) -> None:
    """Once a variant is real, pass over the questions for the others of its box."""
    box = np.append([-1] * ENDS, box_of[diagrams.link_box[diagrams.link]])
    absent = np.arange(len(box))
    for level in diagrams.levels:
        own, low, high = box[ENDS:][level], diagrams.low[level], diagrams.high[level]
        absent[ENDS:][level] = np.where(box[low] == own, absent[low], low)
        diagrams.high[level] = np.where(box[high] == own, absent[high], high)
    diagrams.absent = absent[ENDS:]
