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
PRINCIPAL_AXES = 128  # whitening the rest would mostly enlarge noise
ALL_PAIRS_ROWS = 16_384  # up to this many rows, all pairs are compared
CELL_ROWS = 4096  # beyond that, only pairs within cells of at most this many rows


class Graph:
    """Links two rows once for each metric in which each is among the other's nearest.

    The mutual rule matters: a lone outlier has nearest rows too, but they do not choose it back,
    so it stays unlinked and is not averaged away.
    """

    def __init__(self, features: Tensor) -> None:
        rows = len(features)
        k = min(NEIGHBOURS, math.isqrt(rows) // 2)
        # For each metric, (rows, k) row numbers; `rows` itself marks a place with no link.
        self.links = [_mutual_neighbours(points, k) for points in _embeddings(features)]
        self.degree = self.neighbour_sums(features.new_ones(rows, dtype=torch.float64))

    def neighbour_sums(self, values: Tensor) -> Tensor:
        """For each row, the sum of `values` over its links."""
        padded = functional.pad(values, (0, 1))  # so that a place with no link adds zero
        sums = torch.zeros_like(values)
        for links in self.links:
            for rows in cached_blocks(links):
                neighbours = links[rows]
                linked_values = padded.index_select(0, neighbours.flatten())
                sums[rows] += linked_values.view(neighbours.shape).sum(1)
        return sums


def whitened_directions(features: Tensor) -> Tensor:
    """The rows at unit length, once their leading principal axes have been given equal spread."""
    points, variances = _principal_components(features, Tensor.double)
    return _on_sphere(points * variances**-0.5)


def nearest_neighbours(points: Tensor, k: int, all_pairs: int = CELL_ROWS) -> tuple[Tensor, Tensor]:
    """Each row's k largest cosines with other rows, and those rows.

    Of more than `all_pairs` rows, only those in the same cell are compared.
    """
    count = len(points)
    cosines = points.new_empty(count, k)
    nearest = points.new_empty(count, k, dtype=torch.int32)
    all_rows = torch.arange(count, device=points.device)
    for cell in _cells(points, all_rows) if count > all_pairs else [all_rows]:
        cosines[cell], within_cell = _nearest(points[cell], k)
        nearest[cell] = cell[within_cell].int()
    return cosines, nearest


def _embeddings(features: Tensor) -> Iterator[Tensor]:
    """The rows on a unit sphere in three ways, whose mistakes differ.

    A classifier's features vary most between classes, and what outliers share lies in the quiet
    directions: so whiten fully, by half, and after a square root that mutes the loudest features.
    """
    points, variances = _principal_components(features, Tensor.double)
    yield _on_sphere(points * variances**-0.5)
    yield _on_sphere(points * variances**-0.25)
    points, variances = _principal_components(features, _signed_root)
    yield _on_sphere(points * variances**-0.5)


def _signed_root(features: Tensor) -> Tensor:
    return features.double().abs().sqrt_().copysign_(features)


def _on_sphere(points: Tensor) -> Tensor:
    """Scales the points to unit length, in place."""
    return points.div_(lengths(points)[:, None])


def _principal_components(
    features: Tensor, transform: Callable[[Tensor], Tensor]
) -> tuple[Tensor, Tensor]:
    """Float32 coordinates on the leading principal axes, and those axes' shrunk variances.

    `transform` gives float64. It is applied block by block, so that no whole copy is made.
    """
    count, width = features.shape
    if count < width:  # the same geometry in fewer columns
        features = torch.linalg.qr(transform(features).T, mode="r").R.T
        transform = Tensor.double
    row_blocks = cached_blocks(features, at_least=4096)
    gram = Gram.empty(features.shape[1], features.device)
    for rows in row_blocks:
        block = transform(features[rows])
        gram.add(block, scores=block[:, 0])  # any scores will do, as their moments go unused

    variances, axes = torch.linalg.eigh(gram.feature_scatter / count)
    variances = variances[-PRINCIPAL_AXES:].clamp_min(0)
    mean_variance = variances.mean().item() or 1.0
    axes = axes[:, -PRINCIPAL_AXES:] / math.sqrt(mean_variance)
    centred_blocks = (transform(features[rows]) - gram.feature_mean for rows in row_blocks)
    points = torch.cat([product(block, axes).float() for block in centred_blocks])
    # The fewer the rows, the more the small variances are underestimated.
    shrunk = variances / mean_variance + len(variances) / count + 1e-3
    return points, shrunk.float()


def _mutual_neighbours(points: Tensor, k: int) -> Tensor:
    cosines, links = nearest_neighbours(points, k, ALL_PAIRS_ROWS)
    least_chosen = cosines.amin(1)  # a row chooses every row that is at least this similar
    for rows in cached_blocks(links):
        chosen_back = cosines[rows] >= least_chosen[links[rows]] - 1e-6
        links[rows] = links[rows].where(chosen_back, len(points))
    return links


def _cells(points: Tensor, rows: Tensor) -> Iterator[Tensor]:
    """Halve the rows across their widest direction until each part is small."""
    if len(rows) <= CELL_ROWS:
        yield rows
        return
    for half in _along_widest_direction(points, rows).chunk(2):
        yield from _cells(points, half)


def _along_widest_direction(points: Tensor, rows: Tensor) -> Tensor:
    """The rows, in the order of their first principal component."""
    centred = points[rows]
    centred -= centred.mean(0)
    scatter = product(centred.T, centred).double()
    widest = torch.linalg.eigh(scatter).eigenvectors[:, -1]
    return rows[(centred @ widest.float()).argsort()]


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
