"""Which rows of a batch are alike: mutual nearest neighbours under three metrics."""

import math
from collections.abc import Callable, Iterator

import torch
from torch import Tensor
from torch.nn import functional

from mlnood.linalg import cached_blocks, lengths, product, top_k
from mlnood.memory import SMALL, blocks, rows_at_once
from mlnood.testtime.gram import Gram

NEIGHBOURS = 30
AXES = 128  # principal axes kept: whitening the rest would mostly enlarge noise
EXACT = 16_384  # up to this many rows, all pairs are compared
CELL = 4096  # beyond that, only pairs within cells of at most this many rows


class Graph:
    """Links two rows once for each metric in which each is among the other's nearest.

    The mutual rule matters: a lone outlier has nearest rows too, but they do not choose it back,
    so it stays unlinked and is not averaged away.
    """

    def __init__(self, features: Tensor) -> None:
        rows = len(features)
        k = min(NEIGHBOURS, math.isqrt(rows) // 2)
        # One table of row numbers for each metric; `rows` itself marks an empty place.
        self.links = [_mutual(points, k) for points in _views(features)]
        self.degree = self.sums(features.new_ones(rows, dtype=torch.float64))

    def sums(self, values: Tensor) -> Tensor:
        """For each row, the sum of `values` over its links."""
        padded, total = functional.pad(values, (0, 1)), torch.zeros_like(values)
        for table in self.links:
            for rows in cached_blocks(table):
                part = table[rows]
                total[rows] += padded.index_select(0, part.flatten()).view(part.shape).sum(1)
        return total


def _views(features: Tensor) -> Iterator[Tensor]:
    """The rows on a unit sphere in three ways, whose mistakes differ.

    A classifier's features vary most between classes, and what outliers share lies in the quiet
    directions: so whiten fully, by half, and after a square root that mutes the loudest features.
    """
    points, variances = _principal(features, Tensor.double)
    yield _sphere(points, variances**-0.5)
    yield _sphere(points, variances**-0.25)
    points, variances = _principal(features, lambda z: z.double().abs().sqrt_().copysign_(z))
    yield _sphere(points, variances**-0.5)


def _sphere(points: Tensor, stretch: Tensor) -> Tensor:
    stretched = points * stretch
    return stretched.div_(lengths(stretched)[:, None])


def _principal(features: Tensor, view: Callable[[Tensor], Tensor]) -> tuple[Tensor, Tensor]:
    """Float32 coordinates on the leading principal axes, and those axes' shrunk variances."""
    count, width = features.shape
    if count < width:  # the same geometry in fewer columns
        features, view = torch.linalg.qr(view(features).T, mode="r").R.T, Tensor.double
    gram, pieces = (
        Gram.empty(features.shape[1], features.device),
        cached_blocks(features, at_least=4096),
    )
    for rows in pieces:
        gram.add(block := view(features[rows]), block[:, 0])
    variances, axes = torch.linalg.eigh(gram.scatter[:-1, :-1] / count)
    variances, axes = variances[-AXES:].clamp_min(0), axes[:, -AXES:]
    typical = variances.mean().item() or 1.0
    axes = axes / math.sqrt(typical)
    points = [product(view(features[rows]) - gram.mean[:-1], axes).float() for rows in pieces]
    # The fewer the rows, the more the small variances are underestimated.
    return torch.cat(points), (variances / typical + len(variances) / count + 1e-3).float()


def _mutual(points: Tensor, k: int) -> Tensor:
    count = len(points)
    table = points.new_empty(count, k, dtype=torch.int32)
    everyone = torch.arange(count, device=points.device)
    for cell in _cells(points, everyone) if count > EXACT else [everyone]:
        similarity, nearest = _nearest(points[cell], k)
        chosen_back = similarity >= similarity.amin(1)[nearest] - 1e-6
        table[cell] = cell[nearest].where(chosen_back, count).int()
    return table


def _cells(points: Tensor, rows: Tensor) -> Iterator[Tensor]:
    """Halve the rows across their widest direction until each part is small."""
    if len(rows) <= CELL:
        yield rows
        return
    part = points[rows]
    part -= part.mean(0)
    widest = torch.linalg.eigh(product(part.T, part).double()).eigenvectors[:, -1]
    order = (part @ widest.float()).argsort()
    del part
    for half in rows[order].chunk(2):
        yield from _cells(points, half)


def _nearest(points: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """Each row's k largest cosines with other rows, and those rows."""
    found = []
    size = rows_at_once(len(points), SMALL, at_least=256, device=points.device)
    for rows in blocks(len(points), size):
        cosines = product(points[rows], points.T)
        cosines.diagonal(rows.start).fill_(-2)  # a row is not its own neighbour
        found.append(top_k(cosines, k, group=8))
    similarity, nearest = zip(*found, strict=True)
    return torch.cat(similarity), torch.cat(nearest)
