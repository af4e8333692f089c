"""RTL and RTL++ (Fan et al., CVPR 2024): regress a batch's scores on its features.

Each method is written once against a `FeatureSource`, so it runs unchanged in memory, on a stream
of chunks and on a cluster. Jobs are partials of top-level functions, so that they pickle.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial, reduce
from operator import add
from typing import Any

import torch
from torch import Tensor

from mlnood.checks import check_count, check_number
from mlnood.linalg import cached_blocks, doubles, lengths, native
from mlnood.testtime.batch import FeatureSource, checked, in_memory
from mlnood.testtime.gram import Gram, Linear
from mlnood.testtime.huber import huber_line
from mlnood.testtime.shortcuts import fit_few_rows, fit_mixed_precision

WIDE_FEATURES = 512  # from this width, forming the Gram matrix is most of the work
HUBER_DEVIATIONS = 1.345  # 95% as efficient as least squares when the noise is normal
NORMAL_MAD = 0.6744897501960817  # the median absolute deviation of a standard normal


def rtl(features: Any, scores: Any) -> Tensor:
    """Refined scores: the least-squares fit, with an intercept, of `scores` on `features`."""
    features, scores = checked(features, scores)
    rows, width = features.shape
    if 1 < rows <= width / 2:
        return fit_few_rows(features, scores)
    if features.is_cpu and rows > width >= WIDE_FEATURES:
        fitted = fit_mixed_precision(features, scores)
        if fitted is not None:
            return fitted
    line = Gram.of(features, scores).solve()
    return line(features)


def rtl_over(source: FeatureSource) -> Linear:
    """RTL's line, from one pass over the rows."""
    return reduce(add, source(Gram.of)).solve()


def rtl_plus(
    features: Any, scores: Any, keep: float = 0.8, lam: float | None = None, dims: int | None = None
) -> Tensor:
    """RTL on the share `keep` of rows that need the smallest shift; see `rtl_plus_fit`."""
    return rtl_plus_fit(features, scores, keep, lam, dims).scores


@dataclass(frozen=True)
class ShiftFit:
    """Everything that RTL++ found."""

    scores: Tensor  # refined
    shift: Tensor  # γ
    kept: Tensor  # Boolean: the rows of the final regression
    lam: float  # λ as used
    line: Linear  # the final regression, to apply to other rows
    converged: bool


def rtl_plus_fit(
    features: Any, scores: Any, keep: float = 0.8, lam: float | None = None, dims: int | None = None
) -> ShiftFit:
    """RTL++ with its shifts and kept rows.

    The shifts γ minimise ½‖s − Zβ − b − γ‖² + λ‖γ‖₁, where Z is the features at unit length,
    reduced to `dims` principal components if given. `lam` is λ in the scores' units; by default,
    1.345 robust deviations of the least-squares residuals. Rows tied at the cut are all kept.
    """
    return rtl_plus_over(in_memory(features, scores), keep, lam, dims)


def rtl_plus_over(
    source: FeatureSource, keep: float = 0.8, lam: float | None = None, dims: int | None = None
) -> ShiftFit:
    """RTL++ in some fifteen passes over the rows, holding a few numbers for each."""
    check_number("keep, the share of rows,", keep, above=0, at_most=1)
    if lam is not None:
        check_number("lam", lam, above=0)
    if dims is not None:
        check_count("dims", dims)

    # Least squares on the unit-length features.
    gram = reduce(add, source(partial(Gram.of, unit=True)))
    whitener = gram.whitener(dims)
    unit_line = gram.line(whitener @ (gram.cross_scatter @ whitener))
    residuals = _for_each_row(source, partial(_residuals, unit_line))
    if not len(residuals):
        empty = residuals
        return ShiftFit(empty, empty, empty.bool(), lam or 0.0, unit_line, converged=True)

    # The shifts are what Huber's regression leaves beyond ±λ.
    lam = HUBER_DEVIATIONS * robust_deviation(residuals) if lam is None else float(lam)
    rounding = _rounding_error(gram)
    converged = True
    if residuals.abs().max() > max(lam, rounding):  # otherwise γ = 0 is already the optimum
        unit_line, converged = huber_line(source, gram, whitener, unit_line, lam)
        residuals = _for_each_row(source, partial(_residuals, unit_line))
    shift = residuals - residuals.clamp(-lam, lam)

    # RTL on the least shifted rows. |γ| rises with |residual|, which also orders those at γ = 0.
    sizes = residuals.abs()
    kept_rows = max(1, math.floor(keep * len(sizes) + 1e-9))
    threshold = max(sizes.kthvalue(kept_rows).values.item(), rounding)
    line = reduce(add, source(partial(_gram_of_kept_rows, unit_line, threshold))).solve()
    refined = _for_each_row(source, partial(_predictions, line))
    return ShiftFit(refined, shift, sizes <= threshold, lam, line, converged)


def robust_deviation(values: Tensor) -> float:
    """The median absolute deviation on a normal's scale; the mean one if most values are tied."""
    gaps = (values - values.median()).abs()
    median, mean = gaps.median().item(), gaps.mean().item()
    if median > 1e-9 * mean:
        return median / NORMAL_MAD
    return mean * math.sqrt(math.pi / 2)


def _rounding_error(gram: Gram) -> float:
    """The size of residual that rounding alone could leave, given the scores' spread and mean."""
    deviation = (gram.scatter[-1, -1] / gram.weight).sqrt()
    return float(1e-9 * deviation + 1e-14 * gram.mean[-1].abs())


def _for_each_row(source: FeatureSource, job: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
    return torch.cat(list(source(job)))


def _predictions(line: Linear, features: Tensor, _scores: Tensor) -> Tensor:
    return line(features)


def _residuals(unit_line: Linear, features: Tensor, scores: Tensor) -> Tensor:
    """What a line on the unit-length features leaves of the scores."""
    residuals = scores - unit_line.intercept
    for rows in cached_blocks(features):
        block = doubles(features[rows])
        native(residuals)[rows] -= block @ native(unit_line.coefficients) / lengths(block)
    return residuals


def _gram_of_kept_rows(
    unit_line: Linear, threshold: float, features: Tensor, scores: Tensor
) -> Gram:
    kept = _residuals(unit_line, features, scores).abs() <= threshold
    return Gram.of(features, scores, weights=kept)
