"""RTL and RTL++ (Fan et al., CVPR 2024): regress a batch's scores on its features.

Each method is written once against a `Source`, so it runs unchanged on a batch in memory, on a
stream of chunks and on a cluster. Jobs are partials of top-level functions, so that they pickle.
"""

import math
from dataclasses import dataclass
from functools import partial, reduce
from operator import add
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mlnood.checks import check_count, check_number
from mlnood.linalg import cached_blocks, doubles, lengths, native
from mlnood.testtime.batch import Source, checked, in_memory
from mlnood.testtime.gram import Gram, Linear

WIDE = 512  # features from which forming the Gram matrix is most of the work
HUBER = 1.345  # robust deviations: 95% as efficient as least squares when the noise is normal
NORMAL_MAD = 0.6744897501960817  # the median absolute deviation of a standard normal


def rtl(features: Any, scores: Any) -> Tensor:
    """Refined scores: the least-squares fit, with an intercept, of `scores` on `features`."""
    z, s = checked(features, scores)
    if 1 < len(z) <= z.shape[1] / 2:
        # With few rows the same projection is cheaper from the n × n matrix of their products.
        centred = z.double() - z[0].double()
        centred -= centred.mean(0)
        centred /= lengths(centred.T)
        products = centred @ centred.T
        projection = products @ torch.linalg.pinv(products, rtol=1e-13, hermitian=True)
        return projection @ (s - s.mean()) + s.mean()
    fitted = _mixed_precision(z, s) if z.is_cpu and len(z) > z.shape[1] >= WIDE else None
    return Gram.of(z, s).solve()(z) if fitted is None else fitted


def _mixed_precision(features: Tensor, scores: Tensor) -> Tensor | None:
    """The float64 fit by iterative refinement from a float32 Gram matrix, which costs half.

    None if the features are too ill-conditioned, or out of float32's range.
    """
    z, s, width = native(features), native(scores - scores.mean()), features.shape[1]
    gram, buffer = Gram.empty(width, features.device), np.empty((8192, width), "float32")
    mean = z.mean(0, dtype="float64")
    centre = mean.astype(np.promote_types(z.dtype, "float32"))
    with np.errstate(all="ignore"):
        for rows in cached_blocks(features, at_least=len(buffer)):
            block = np.subtract(z[rows], centre, out=buffer[: len(z[rows])])
            native(gram.scatter)[:-1, :-1] += block.T @ block
    gram.weight, gram.mean[:-1] = len(z), torch.from_numpy(mean)
    matrix, factors = gram.correlation()
    lower, failed = torch.linalg.cholesky_ex(matrix)
    dropped = z[:, native(factors) == 0]
    if failed or not lower.diagonal().min() > 1e-2 or (dropped != dropped[0]).any():
        return None

    slope, fitted = np.zeros(width), np.empty_like(s)
    for _ in range(8):
        pull, intercept = np.zeros(width), -mean @ slope
        for rows in cached_blocks(features):
            block = doubles(features[rows])
            fitted[rows] = block @ slope + intercept
            pull += (s[rows] - fitted[rows]) @ block
        pull -= mean * (s - fitted).sum()
        step = torch.cholesky_solve((factors * torch.from_numpy(pull))[:, None], lower)
        step = native(factors * step[:, 0])
        if step @ pull <= 1e-18 * (s @ s):  # the sum of squares left to explain
            return torch.from_numpy(fitted) + scores.mean()
        slope += step
    return None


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


def rtl_over(source: Source) -> Linear:
    """RTL's line, from one pass over the rows."""
    return reduce(add, source(Gram.of)).solve()


def rtl_plus_over(
    source: Source, keep: float = 0.8, lam: float | None = None, dims: int | None = None
) -> ShiftFit:
    """RTL++ in some fifteen passes over the rows, holding a few numbers for each."""
    check_number("keep, the share of rows,", keep, above=0, at_most=1)
    if lam is not None:
        check_number("lam", lam, above=0)
    if dims is not None:
        check_count("dims", dims)

    gram = reduce(add, source(partial(Gram.of, unit=True)))
    whitener = gram.whitener(dims)
    line = gram.line(whitener @ (gram.scatter[:-1, -1] @ whitener))
    left = gather(source, partial(residuals, line))
    if not len(left):
        return ShiftFit(left, left, left.bool(), lam or 0.0, line, converged=True)

    rounding = 1e-9 * (gram.scatter[-1, -1] / gram.weight).sqrt() + 1e-14 * gram.mean[-1].abs()
    lam = HUBER * robust_deviation(left) if lam is None else float(lam)
    converged = True
    if left.abs().max() > max(lam, float(rounding)):  # otherwise γ = 0 is already the optimum
        line, converged = _huber(source, gram, whitener, line, lam)
        left = gather(source, partial(residuals, line))

    # |γ| rises with |residual|, which also orders the rows tied at γ = 0.
    last = max(1, math.floor(keep * len(left) + 1e-9))
    cut = max(left.abs().kthvalue(last).values, rounding).item()
    final = reduce(add, source(partial(_kept_gram, line, cut))).solve()
    refined = gather(source, partial(predict, final))
    return ShiftFit(refined, left - left.clamp(-lam, lam), left.abs() <= cut, lam, final, converged)


def gather(source: Source, job: Any) -> Tensor:
    """One number for each row."""
    return torch.cat(list(source(job)))


def predict(line: Linear, features: Tensor, _scores: Tensor) -> Tensor:
    return line(features)


def residuals(line: Linear, features: Tensor, scores: Tensor) -> Tensor:
    """What a line on the unit-length features leaves of the scores."""
    left = scores - line.intercept
    for rows in cached_blocks(features):
        block = doubles(features[rows])
        native(left)[rows] -= block @ native(line.coefficients) / lengths(block)
    return left


def robust_deviation(values: Tensor) -> float:
    """The median absolute deviation on a normal's scale; the mean one if most values are tied."""
    gaps = (values - values.median()).abs()
    median, mean = gaps.median().item(), gaps.mean().item()
    return median / NORMAL_MAD if median > 1e-9 * mean else mean * math.sqrt(math.pi / 2)


def _kept_gram(line: Linear, cut: float, features: Tensor, scores: Tensor) -> Gram:
    return Gram.of(features, scores, residuals(line, features, scores).abs() <= cut)


def _huber(
    source: Source, gram: Gram, whitener: Tensor, start: Linear, lam: float
) -> tuple[Linear, bool]:
    """Minimising over γ leaves Huber's loss in the line, which needs no n × n matrix.

    In whitened coordinates the loss's Hessian is near the identity, so L-BFGS needs few passes
    and, unlike reweighted least squares, no further Gram matrix.
    """
    from scipy.optimize import minimize

    rows, centre = gram.weight, gram.mean[:-1]
    axes = whitener * math.sqrt(rows)

    def line(point: np.ndarray) -> Linear:
        step = lam * torch.tensor(point, device=centre.device)
        slope = axes @ step[:-1]
        offset = (step[-1] - centre @ slope).item()
        return Linear(start.coefficients + slope, start.intercept + offset)

    def loss(point: np.ndarray) -> tuple[float, np.ndarray]:
        sums = reduce(add, source(partial(_huber_sums, line(point), lam))) / rows
        pull = torch.cat([(sums[:-2] - sums[-2] * centre) @ axes, sums[-2:-1]])
        return sums[-1].item(), -pull.cpu().numpy()

    options = {"gtol": 1e-8, "ftol": 0, "maxcor": 30, "maxfun": 2000}
    origin = np.zeros(axes.shape[1] + 1)
    found = minimize(loss, origin, jac=True, method="L-BFGS-B", options=options)
    return line(found.x), bool(np.abs(found.jac).max() < 1e-5)


def _huber_sums(line: Linear, lam: float, features: Tensor, scores: Tensor) -> Tensor:
    """[Zᵀψ, Σψ, loss] for the residuals in units of λ, with ψ their values clipped to ±1."""
    found = scores.new_zeros(features.shape[1] + 2)
    sums, slope, target = native(found), native(line.coefficients), native(scores)
    for rows in cached_blocks(features):
        block = doubles(features[rows])
        norms = lengths(block)
        left = (target[rows] - line.intercept - block @ slope / norms) / lam
        clipped = left.clip(-1, 1)
        sums[:-2] += (clipped / norms) @ block
        sums[-2] += clipped.sum()
        sums[-1] += clipped @ (left - clipped / 2)
    return found
