"""Rows that repeat each other: exactly, or nearly, as the frames of one video do.

A detector that has learned from a row finds its copies too ordinary. So copies have to be held out
together. They are recognised by their content, and the order of the rows plays no part.
"""

import math

import numpy as np
import torch
from torch import Tensor

from mlnood.baselines import Layout, Views
from mlnood.data import Evidence
from mlnood.testtime.graph import nearest_neighbours, whitened_directions

_ALIKE = 0.6  # the least cosine of near copies, once whitening has taken out what rows share
_NEIGHBOURS = 8  # of each row that are considered; longer runs are linked through their members
_WIDEST = 256  # features; wider ones are projected, which keeps their angles


def fingerprints(evidence: Evidence, layout: Layout) -> Tensor:
    """A hash of each row's features or, with none, of its outputs."""
    if evidence.features is not None:
        arrays = [evidence.features]
    else:
        outputs = [each for each in evidence.outputs.values() if each.concept in layout.predicted]
        arrays = [each.tensor for each in outputs or evidence.outputs.values()]
    if not arrays:  # nothing shows which rows are equal, so no two may match
        return torch.from_numpy(np.random.default_rng().integers(2**62, size=evidence.rows))
    cells = torch.cat([array.reshape(evidence.rows, -1).float() for array in arrays], dim=1)
    multipliers = np.full(cells.shape[1], 0x2545F4914F6CDD1D).cumprod()  # odd, and wrapping around
    hashes = np.einsum("nd,d->n", cells.numpy(force=True).view(np.int32), multipliers)
    return torch.from_numpy(hashes)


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


def groups_of_copies(evidence: Evidence, layout: Layout, prints: Tensor) -> np.ndarray:
    """A number for each row, which its copies share. Groups are numbered by their content.

    A group's size is limited: a row that recurs more often is simply common, like a blank frame.
    """
    rows = evidence.rows
    order = prints.argsort(stable=True)
    ordered_prints = prints[order].numpy()
    repeats = np.flatnonzero(ordered_prints[1:] == ordered_prints[:-1])
    links = [np.c_[repeats, repeats + 1]]
    points = _points(evidence, layout)
    if points is not None and rows > 2 * _NEIGHBOURS:
        links.append(_near_copies(points.cpu()[order]))
    largest = max(1, min(rows // 4, round(2 * math.sqrt(rows))))
    groups = np.empty(rows, np.int64)
    groups[order.numpy()] = _join(rows, np.concatenate(links), largest)
    return groups


def _points(evidence: Evidence, layout: Layout) -> Tensor | None:
    views = Views(evidence, layout)
    if evidence.features is not None:
        return views.features
    if layout.plain and all(concept.name in evidence.outputs for concept in layout.plain):
        return views.all_logits
    return None


def _near_copies(points: Tensor) -> np.ndarray:
    """Pairs of rows, the most alike first."""
    from scipy.special import betaincinv

    rows, width = points.shape
    if width > _WIDEST:
        points = points @ torch.randn(width, _WIDEST, generator=torch.Generator().manual_seed(0))
    directions = whitened_directions(points)
    cosines, nearest = nearest_neighbours(directions, _NEIGHBOURS)
    # In few dimensions, unrelated rows are close by chance. This cosine befalls one row in ten.
    half_dimensions = max(directions.shape[1] - 1, 1) / 2
    by_chance = 1 - 2 * betaincinv(half_dimensions, half_dimensions, 0.1 / rows)
    row, place = (cosines > max(_ALIKE, by_chance)).nonzero().T
    most_alike_first = cosines[row, place].argsort(descending=True, stable=True)
    return torch.stack([row, nearest[row, place]], 1)[most_alike_first].numpy()


def _join(rows: int, links: np.ndarray, largest: int) -> np.ndarray:
    """Kruskal's algorithm, which passes over any link that would make a group too large."""
    leader, size = list(range(rows)), [1] * rows

    def leader_of(row: int) -> int:
        while leader[row] != row:
            leader[row] = leader[leader[row]]  # shortens the path for the next search
            row = leader[row]
        return row

    for one, other in links.tolist():
        first, second = sorted((leader_of(one), leader_of(other)))
        if first != second and size[first] + size[second] <= largest:
            leader[second] = first
            size[first] += size[second]
    return np.unique([leader_of(row) for row in range(rows)], return_inverse=True)[1]
