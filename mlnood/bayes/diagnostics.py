"""Whether chains can be trusted: rank-normalised R-hat and sample size (Vehtari et al., 2021)."""

import math
from typing import NamedTuple, Self

import numpy as np
import torch
from pyro.ops.stats import autocovariance, gelman_rubin
from scipy.special import ndtri
from torch import Tensor

MAX_R_HAT = 1.01
MIN_ESS = 400
MAX_DIVERGENT = 0.01  # as a share of the draws


class Diagnostics(NamedTuple):
    """Each tensor has an entry for each variable."""

    r_hat: Tensor  # near 1 if the chains agree
    ess: Tensor  # the effective sample size: how many independent draws would say as much

    @classmethod
    def of(cls, draws: np.ndarray) -> Self:
        """From draws of shape (chains, draws, variables)."""
        # The halves of a chain count as two chains, so that a drift shows as a disagreement.
        half = draws.shape[1] // 2
        halves = np.concatenate([draws[:, :half], draws[:, -half:]])
        bulk = _normal_scores(halves)
        spread = _normal_scores(abs(halves - np.median(halves, (0, 1))))
        r_hat = torch.maximum(gelman_rubin(bulk), gelman_rubin(spread))

        # Negatively correlated draws can make the estimate huge or negative, so it is capped, as
        # in Stan.
        total = len(halves) * half
        ess = total / _correlation_time(bulk).clamp_min(1 / math.log10(total))

        # Chains that never moved give NaN, which counts as the worst result.
        return cls(r_hat.nan_to_num(nan=math.inf, posinf=math.inf), ess.nan_to_num(nan=0))

    @classmethod
    def not_applicable(cls, variables: int) -> Self:
        """NaN throughout, for draws that come from no Markov chain."""
        return cls(*torch.full((2, variables), math.nan, dtype=torch.float64))

    @property
    def mixed(self) -> bool:
        return bool(self.r_hat.max() < MAX_R_HAT and self.ess.min() >= MIN_ESS)

    def problems(self, labels: list[str], diverged: np.ndarray) -> list[str]:
        """Each reason not to trust the run, with its remedy. `labels` name the variables."""
        problems = []
        worst = int(self.r_hat.argmax())
        if self.r_hat[worst] >= MAX_R_HAT:
            problems.append(
                f"the chains disagree (R-hat {self.r_hat[worst]:.3f} for {labels[worst]}; "
                f"it should be under {MAX_R_HAT}), so take more draws"
            )
        slowest = int(self.ess.argmin())
        if self.ess[slowest] < MIN_ESS:
            problems.append(
                f"{labels[slowest]} has only {self.ess[slowest]:.0f} effective draws of the "
                f"{MIN_ESS} needed, so take more draws"
            )
        if diverged.mean() >= MAX_DIVERGENT:
            problems.append(
                f"{diverged.mean():.1%} of the draws diverged, so raise the target acceptance"
            )
        return problems


def _correlation_time(draws: Tensor) -> Tensor:
    """How many draws say as much as one independent draw, by Geyer's initial monotone sequence.

    Pyro's `effective_sample_size` takes memory in the square of the chains' length.
    """
    length = draws.shape[1]
    within = draws.var(1).mean(0)
    overall = within * (length - 1) / length + draws.mean(1).var(0)
    correlations = 1 - (within - autocovariance(draws, dim=1).mean(0)) / overall
    correlations[0] = 1
    pairs = correlations[: length // 2 * 2].unflatten(0, (-1, 2)).sum(1)
    return 2 * (pairs[0] + pairs[1:].clamp_min(0).cummin(0).values.sum(0)) - 1


def _normal_scores(draws: np.ndarray) -> Tensor:
    """Each draw's rank among all chains, as a normal quantile. Ties share their mean rank.

    SciPy's `rankdata` takes twice as long, and importing it half as long as a small posterior.
    """
    pooled = np.ascontiguousarray(draws.reshape(-1, draws.shape[2]).T)  # (variables, all draws)
    order, count = pooled.argsort(), pooled.shape[1]
    ordered, places = np.take_along_axis(pooled, order, 1), np.arange(count)
    is_first, is_last = np.ones((2, *pooled.shape), bool)  # of a run of equal draws
    is_first[:, 1:] = is_last[:, :-1] = ordered[:, 1:] != ordered[:, :-1]
    first = np.maximum.accumulate(places * is_first, 1)
    last = np.minimum.accumulate(np.where(is_last, places, count)[:, ::-1], 1)[:, ::-1]

    # A mean rank is whole or half, so a table holds every score.
    ranks = 1 + np.arange(2 * count - 1) / 2
    scores = ndtri((ranks - 3 / 8) / (count + 1 / 4))  # Blom's offsets keep it off 0 and 1
    result = np.empty(pooled.shape)
    np.put_along_axis(result, order, scores[first + last], 1)
    return torch.from_numpy(result.T.reshape(draws.shape))
