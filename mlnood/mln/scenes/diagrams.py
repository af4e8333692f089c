"""The decision diagrams of many groundings in one pool, which is worked on level by level.

A diagram leads to 1 if its grounding is false. Nodes 0 and 1 are those ends. Every other node asks
whether a box is real, through a *link*: one for each doubtful box of each grounding.
"""

from collections import defaultdict
from functools import cached_property

import numpy as np


class Builder:
    """With `only_false`, what can be worked out at once becomes a factor on the grounding's
    diagram and gets no nodes. That is quicker, but of use only for `Diagrams.false`.
    """

    def __init__(self, real: np.ndarray, only_false: bool) -> None:
        self.real, self.only_false = real, only_false
        self.groundings, self.links, self.nodes = 0, 0, 2
        self._columns: dict[str, list[np.ndarray]] = defaultdict(lambda: [np.zeros(0, np.int64)])
        ends = np.arange(2)
        self._append(node_link=0, low=ends, high=ends, height=0)

    def _append(self, **columns: np.ndarray | int) -> None:
        for name, column in zip(columns, np.broadcast_arrays(*columns.values()), strict=True):
            self._columns[name].append(column.ravel())

    def add_links(self, groundings: np.ndarray, boxes: np.ndarray) -> np.ndarray:
        """`groundings` count from the first that is still to be added."""
        real = self.real[boxes]
        self._append(link_grounding=self.groundings + groundings, link_box=boxes, link_real=real)
        self.links += len(real)
        return np.arange(self.links - len(real), self.links)

    def add_nodes(
        self, links: np.ndarray, low: np.ndarray, high: np.ndarray, height: np.ndarray | int
    ) -> np.ndarray:
        """A node goes to `high` if its box is real. Its height is above that of both children."""
        self._append(node_link=links, low=low, high=high, height=height)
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


class Diagrams:
    def __init__(self, built: Builder) -> None:
        self.rule, self.image, self.root = map(built.column, ["rule", "image", "root"])
        self.link_grounding, self.link_box = map(built.column, ["link_grounding", "link_box"])
        self._built, self._factor = built, built.column("factor")
        self._link, self._low, self._high = map(built.column, ["node_link", "low", "high"])
        self._height, self._link_real = built.column("height"), built.column("link_real")

    @cached_property
    def subject_grounding(self) -> np.ndarray:
        return self._built.column("subject_grounding")

    @cached_property
    def subject_box(self) -> np.ndarray:
        return self._built.column("subject_box")

    @cached_property
    def _levels(self) -> list[tuple[np.ndarray, ...]]:
        """From the bottom up: the nodes, their links and their children."""
        order = np.argsort(self._height.astype(np.int16), kind="stable")
        levels = np.split(order, np.cumsum(np.bincount(self._height)))[1:]
        return [(at, self._link[at], self._low[at], self._high[at]) for at in levels if len(at)]

    def _upwards(self, real: np.ndarray) -> np.ndarray:
        false = np.zeros(len(self._low))
        false[1] = 1
        for nodes, links, low, high in self._levels:
            if_absent = false[low]
            false[nodes] = if_absent + real[links] * (false[high] - if_absent)
        return false

    def false(self) -> np.ndarray:
        """P(false) of each grounding."""
        return self._factor * self._upwards(self._link_real)[self.root]

    def with_slopes(self, real: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """P(false) under other probabilities at the links, and its slope in each of those."""
        false, slopes = self._upwards(real), np.zeros(len(real))
        reached = np.zeros(len(false))
        reached[self.root] = 1
        for nodes, links, low, high in reversed(self._levels):
            here = reached[nodes]
            np.add.at(slopes, links, here * (false[high] - false[low]))
            np.add.at(reached, high, here * real[links])
            np.add.at(reached, low, here * (1 - real[links]))
        return false[self.root], slopes

    def false_in(self, groundings: np.ndarray, bit_of_link: np.ndarray, worlds: int) -> np.ndarray:
        """(groundings, worlds), where a world's number says by its bits which boxes are real."""
        nodes = np.repeat(self.root[groundings, None], worlds, 1)
        while nodes.max(initial=0) > 1:
            is_real = np.arange(worlds) & bit_of_link[self._link[nodes]]
            nodes = np.where(is_real, self._high[nodes], self._low[nodes])
        return nodes
