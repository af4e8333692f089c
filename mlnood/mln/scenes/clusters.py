"""What is in doubt about some scenes, split into clusters that can be solved alone.

A box is in one of several *states*: absent, or real as one of its variants. Doubtful boxes that
groundings link form a cluster.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from mlnood.data.ranges import runs
from mlnood.memory import SMALL
from mlnood.mln.scenes.diagrams import ENDS, Diagrams
from mlnood.mln.scenes.facts import Facts

MOST_LISTED = 10  # a cluster has its worlds listed if they are at most 2 to this power


class States(NamedTuple):
    """First each variant, and then each box's absence. An impossible one has a weight of -inf."""

    box: np.ndarray
    log_weight: np.ndarray
    variants: int

    @classmethod
    def of(cls, facts: Facts, temperature: float = 1) -> "States":
        """As the detector has them, with the scores' log-odds divided by the temperature."""
        score = facts.box_score
        with np.errstate(divide="ignore"):
            log_odds = (np.log(score) - np.log1p(-score)) / temperature
            real = np.log(facts.share) - np.logaddexp(0, -log_odds)[facts.box_of]
        log_weight = np.append(real, -np.logaddexp(0, log_odds))
        return cls(np.append(facts.box_of, np.arange(len(score))), log_weight, len(real))

    def merged(self, linked: np.ndarray, combine: Callable) -> tuple["States", np.ndarray]:
        """Variants that are not `linked` act as an absence, so its state stands in for them.

        Also gives each state's stand-in. `combine` is `log_sums` or `largest`.
        """
        stand_in = self.variants + self.box
        stand_in[linked] = linked
        return self._replace(log_weight=combine(self.log_weight, stand_in, len(stand_in))), stand_in


def largest(values: np.ndarray, group: np.ndarray, groups: int) -> np.ndarray:
    found = np.full(groups, -np.inf)
    np.maximum.at(found, group, values)
    return found


def log_sums(logs: np.ndarray, group: np.ndarray, groups: int) -> np.ndarray:
    shift = np.nan_to_num(largest(logs, group, groups), neginf=0)
    with np.errstate(divide="ignore"):
        return shift + np.log(np.bincount(group, np.exp(logs - shift[group]), groups))


class Listing(NamedTuple):
    """Some clusters, with all of their worlds."""

    clusters: "Clusters"
    is_in: np.ndarray  # (states, worlds)
    log_weight: np.ndarray  # (clusters, worlds)


@dataclass
class Clusters:
    """Their possible states are sorted by cluster and then by box. Both count from 0."""

    diagrams: Diagrams
    weights: np.ndarray  # by grounding
    of_grounding: np.ndarray
    link_state: np.ndarray
    state: np.ndarray  # by state, as are the rest: its number in `States`
    log_weight: np.ndarray
    box: np.ndarray
    of_state: np.ndarray

    @classmethod
    def of(cls, diagrams: Diagrams, weights: np.ndarray, states: States) -> "Clusters":
        """Every grounding must have a link, and the states must be `merged`."""
        from scipy import sparse
        from scipy.sparse.csgraph import connected_components

        # Each grounding joins its boxes to the one that it asks for first.
        link_box, boxes = states.box[diagrams.link_box], len(states.box) - states.variants
        first_box = link_box[diagrams.link[diagrams.root - ENDS]]
        ends = first_box[diagrams.link_grounding], link_box
        graph = sparse.coo_array((np.ones(len(link_box), bool), ends), shape=(boxes, boxes))
        _, component = connected_components(graph, directed=False)

        is_linked = np.bincount(link_box, minlength=boxes) > 0
        state = np.flatnonzero(is_linked[states.box] & (states.log_weight > -np.inf))
        state = state[np.lexsort([states.box[state], component[states.box[state]]])]
        place = np.zeros(len(states.box), np.int64)
        place[state] = np.arange(len(state))
        box, of_state = _numbered(states.box[state]), _numbered(component[states.box[state]])
        link_state = place[diagrams.link_box]
        of_grounding = of_state[link_state[diagrams.link[diagrams.root - ENDS]]]
        log_weight = states.log_weight[state]
        return cls(diagrams, weights, of_grounding, link_state, state, log_weight, box, of_state)

    def __len__(self) -> int:
        return int(self.of_state[-1]) + 1 if len(self.state) else 0

    @property
    def boxes(self) -> int:
        return int(self.box[-1]) + 1 if len(self.state) else 0

    def only(
        self, is_kept: np.ndarray, groundings: np.ndarray | bool = True
    ) -> tuple["Clusters", np.ndarray]:
        """Some clusters, perhaps with only some of their `groundings`; and which links stay."""
        groundings, states = is_kept[self.of_grounding] & groundings, is_kept[self.of_state]
        diagrams, links = self.diagrams.only(groundings)
        number = np.cumsum(is_kept) - 1
        kept = Clusters(
            diagrams=diagrams,
            weights=self.weights[groundings],
            of_grounding=number[self.of_grounding[groundings]],
            link_state=(np.cumsum(states) - 1)[self.link_state[links]],
            state=self.state[states],
            log_weight=self.log_weight[states],
            box=_numbered(self.box[states]),
            of_state=number[self.of_state[states]],
        )
        return kept, links

    @cached_property
    def of_box(self) -> np.ndarray:
        return self.of_state[np.searchsorted(self.box, np.arange(self.boxes))]

    @cached_property
    def bits(self) -> np.ndarray:
        """Of each cluster: the logarithm to base 2 of its number of worlds, rounded up."""
        return np.ceil(np.bincount(self.of_box, np.log2(np.bincount(self.box))) - 1e-9)

    @property
    def is_small(self) -> np.ndarray:
        return self.bits <= MOST_LISTED

    def listings(self) -> Iterator[Listing]:
        """Of the small clusters, in batches of about the same size."""
        small, _ = self.only(self.is_small)
        for bits in np.unique(small.bits):
            alike, _ = small.only(small.bits == bits)
            links = np.bincount(alike.of_state[alike.link_state])
            for start, stop in runs(links << int(bits), 4 * SMALL):
                numbers = np.arange(len(alike))
                yield alike.only((start <= numbers) & (numbers < stop))[0].listing(1 << int(bits))

    def listing(self, worlds: int) -> Listing:
        """A world's number has a digit for each box, which is the place of its state."""
        from scipy import sparse

        sizes = np.bincount(self.box)
        digit = np.arange(len(self.box)) - (np.cumsum(sizes) - sizes)[self.box]
        place = np.arange(self.boxes) - np.searchsorted(self.of_box, self.of_box)
        stride, own_worlds = np.zeros(self.boxes, np.int16), np.ones(len(self), np.int16)
        for at in range(place.max() + 1):
            boxes = np.flatnonzero(place == at)
            stride[boxes] = own_worlds[self.of_box[boxes]]
            own_worlds[self.of_box[boxes]] *= sizes[boxes].astype(np.int16)
        numbers = np.arange(worlds, dtype=np.int16)
        digits = numbers // stride[:, None] % sizes[:, None].astype(np.int16)
        is_in = digits[self.box] == digit[:, None]

        def summed(amounts: np.ndarray, cluster: np.ndarray, is_true: np.ndarray) -> np.ndarray:
            places = cluster, np.arange(len(amounts))
            return sparse.csr_array((amounts, places), (len(self), len(amounts))) @ is_true

        is_false = self.diagrams.false_in(is_in[self.link_state])
        log_weight = summed(self.log_weight, self.of_state, is_in)
        log_weight -= summed(self.weights, self.of_grounding, is_false)
        log_weight[numbers >= own_worlds[:, None]] = -np.inf
        return Listing(self, is_in, log_weight)


def deciding(diagrams: Diagrams, weights: np.ndarray) -> tuple[Diagrams, np.ndarray]:
    """The groundings whose cost depends on the doubtful boxes, and their weights."""
    matters = (diagrams.root >= ENDS) & (weights != 0)
    return diagrams.only(matters)[0], weights[matters]


def _numbered(keys: np.ndarray) -> np.ndarray:
    """The number of each key's run of equal ones."""
    return np.cumsum(np.diff(keys, prepend=-1) != 0) - 1
