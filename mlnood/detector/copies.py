"""Rows that repeat each other: exactly, or nearly, as the frames of one video do.

A detector that has learned from a row finds its copies too ordinary. So copies have to be held out
together. They are recognised by their content, and the order of the rows plays no part.
"""

import math

import numpy as np
import torch
from torch import Tensor

from mlnood.baselines import Layout, Views
from mlnood.baselines.gaussian import class_means
from mlnood.data import Evidence
from mlnood.testtime.graph import nearest_neighbours, whitened_directions

# The least cosine of near copies, after whitening. Rows of one class are alike in any case, so less
# is asked of what is left once the class's mean is taken out. That alone would miss the copies that
# make up a whole class.
_ALIKE, _ALIKE_WITHIN_CLASS = 0.8, 0.3
_MOST_OF_A_CLASS = 2 / 3  # that loose likeness may join; the rest is left to learn the class from
_NEIGHBOURS = 8  # of each row that are considered; longer runs are linked through their members
_TOO_MANY_FOR_CHANCE = 8  # distinct rows, whose counts would then hardly share a divisor
_WIDEST = 256  # features; wider ones are projected, which keeps their angles


def content(evidence: Evidence, layout: Layout) -> Tensor | None:
    """Each row's features or, with none, its outputs side by side; None if it has neither."""
    if evidence.features is not None:
        return evidence.features.float()
    predicted = {concept.name for concept in layout.predicted}
    arrays = [output.tensor for name, output in evidence.outputs.items() if name in predicted]
    if not arrays:  # a table of observed values
        arrays = [each.tensor for each in evidence.outputs.values()]
        arrays += [each.value for each in evidence.numbers.values()]
    if not arrays:
        return None
    return torch.cat([array.reshape(evidence.rows, -1).float() for array in arrays], dim=1)


def fingerprints(evidence: Evidence, layout: Layout) -> Tensor:
    """A hash of each row's content."""
    cells = content(evidence, layout)
    if cells is None:  # nothing shows which rows are equal, so no two may match
        return torch.from_numpy(np.random.default_rng().integers(2**62, size=evidence.rows))
    cells = cells.contiguous()
    multipliers = np.full(cells.shape[1], 0x2545F4914F6CDD1D).cumprod()  # odd, and wrapping around
    hashes = np.einsum("nd,d->n", cells.numpy(force=True).view(np.int32), multipliers)
    return torch.from_numpy(hashes)


def times_given(prints: Tensor) -> int:
    """How often the whole data set was given: 2 if each of its rows is there twice."""
    times = prints.unique(return_counts=True)[1].numpy()
    return int(np.gcd.reduce(times)) if len(times) >= _TOO_MANY_FOR_CHANCE else 1


def given_again(prints: Tensor, earlier: Tensor) -> Tensor:
    """Which rows are the very rows with the `earlier` fingerprints, and not just equal to them.

    Where outputs are coarse, or one blank frame recurs, fresh rows equal earlier ones by chance.
    The earlier rows show how often: by Good and Turing's estimate, about twice as often as one of
    their own prints is repeated.
    """
    none = torch.zeros(len(prints), dtype=torch.bool)
    if not len(earlier):
        return none
    distinct, times = earlier.unique(return_counts=True)
    is_rarest = times == times.min()  # once, unless every row was given several times
    matches = torch.isin(prints, distinct[is_rarest])
    repeated_share = 1 - is_rarest.double().mean()
    beyond_chance = matches.double().mean() > 3 * repeated_share
    return matches if beyond_chance and times.min() <= math.sqrt(len(earlier)) else none


def groups_of_copies(evidence: Evidence, layout: Layout, prints: Tensor, near: bool) -> np.ndarray:
    """A number for each row, which its copies share, and with `near` its near copies too.

    Groups are numbered by their content. Their size is limited: a row that recurs more often is
    simply common, like a blank frame.
    """
    rows = evidence.rows
    order = prints.argsort(stable=True)
    ordered_prints = prints[order].numpy()
    repeats = np.flatnonzero(ordered_prints[1:] == ordered_prints[:-1])
    largest = _largest_group(rows)
    groups = _Groups(rows)
    groups.join(np.c_[repeats, repeats + 1], np.full(rows, largest))

    views = Views(evidence, layout)
    points = _points(views) if near else None
    if points is not None and rows > 2 * _NEIGHBOURS:
        points, classes = _narrowed(points.cpu()[order]), views.labels.cpu()[order]
        groups.join(_near_copies(points, _ALIKE), np.full(rows, largest))
        most_of_class = classes.bincount()[classes].numpy() * _MOST_OF_A_CLASS
        links = _near_copies(_less_class_means(points, classes), _ALIKE_WITHIN_CLASS)
        groups.join(links, most_of_class.clip(max=largest))
    return groups.numbers()[order.argsort().numpy()]


def groups_of_near_copies(features: Tensor) -> np.ndarray:
    """A number for each row, shared only by rows that are plainly alike."""
    rows = len(features)
    groups = _Groups(rows)
    if rows > 2 * _NEIGHBOURS:
        groups.join(_near_copies(_narrowed(features), _ALIKE), np.full(rows, _largest_group(rows)))
    return groups.numbers()


def _largest_group(rows: int) -> int:
    return max(1, min(rows // 4, round(2 * math.sqrt(rows))))


def _points(views: Views) -> Tensor | None:
    evidence, layout = views.evidence, views.layout
    if evidence.features is not None:
        return views.features
    if layout.plain and all(concept.name in evidence.outputs for concept in layout.plain):
        return views.all_logits
    return None


def _narrowed(points: Tensor) -> Tensor:
    if points.shape[1] <= _WIDEST:
        return points
    generator = torch.Generator().manual_seed(0)
    return points @ torch.randn(points.shape[1], _WIDEST, generator=generator)


def _less_class_means(points: Tensor, classes: Tensor) -> Tensor:
    """A small class's mean is shrunk, or its few rows would come out as each other's opposites."""
    centred = points - points.mean(0)
    means, counts = class_means(centred, classes, int(classes.max()) + 1)
    shrunk = means * (counts / (counts + 5))[:, None]
    return centred - shrunk[classes]


def _near_copies(points: Tensor, least_cosine: float) -> np.ndarray:
    """Pairs of rows, the most alike first."""
    from scipy.special import betaincinv

    directions = whitened_directions(points)
    cosines, nearest = nearest_neighbours(directions, _NEIGHBOURS)
    # In few dimensions, unrelated rows are close by chance. This cosine befalls one row in ten.
    half_dimensions = max(directions.shape[1] - 1, 1) / 2
    by_chance = 1 - 2 * betaincinv(half_dimensions, half_dimensions, 0.1 / len(points))
    row, place = (cosines > max(least_cosine, by_chance)).nonzero().T
    other = nearest[row, place].long()
    # Two rows that have each other among their nearest make one pair, not two.
    is_first = (row < other) | (nearest[other] != row[:, None]).all(1)
    pairs, likeness = torch.stack([row, other], 1)[is_first], cosines[row, place][is_first]
    return pairs[likeness.argsort(descending=True, stable=True)].numpy()


class _Groups:
    """Disjoint sets of rows, each known by its first row."""

    def __init__(self, rows: int) -> None:
        self.leader, self.size = list(range(rows)), [1] * rows

    def join(self, links: np.ndarray, largest: np.ndarray) -> None:
        """Kruskal's algorithm, passing over a link whose group would be too large for its rows."""
        leader, size = self.leader, self.size
        limits = largest[links].max(1).tolist()
        for one, other, limit in zip(*links.T.tolist(), limits, strict=True):
            if leader[one] == leader[other]:  # as most links are, once the groups have formed
                continue
            first, second = sorted((self._leader_of(one), self._leader_of(other)))
            if first != second and size[first] + size[second] <= limit:
                leader[second] = first
                size[first] += size[second]

    def numbers(self) -> np.ndarray:
        leaders = [self._leader_of(row) for row in range(len(self.leader))]
        return np.unique(leaders, return_inverse=True)[1]

    def _leader_of(self, row: int) -> int:
        leader = self.leader
        while leader[row] != row:
            leader[row] = leader[leader[row]]  # shortens the path for the next search
            row = leader[row]
        return row
