"""Whether chains can be trusted: rank-normalised R-hat and sample size (Vehtari et al., 2021)."""

import math
from typing import NamedTuple

import numpy as np
import torch
from pyro.ops.stats import effective_sample_size, gelman_rubin
from torch import Tensor

MAX_R_HAT, MIN_ESS, MAX_DIVERGENT = 1.01, 400, 0.01


class Diagnostics(NamedTuple):
    r_hat: Tensor
    ess: Tensor

    @classmethod
    def of(cls, draws: np.ndarray) -> "Diagnostics":
        """From (chains, draws, variables). Each chain counts as two, to expose a drift."""
        half = draws.shape[1] // 2
        split = np.concatenate([draws[:, :half], draws[:, -half:]])
        bulk, spread = _normal_scores(split), _normal_scores(abs(split - np.median(split, (0, 1))))
        r_hat = torch.maximum(gelman_rubin(bulk), gelman_rubin(spread))
        # Antithetic draws can make the estimate huge or negative; Stan caps it in the same way.
        total = len(split) * half
        ess = 1 / (1 / effective_sample_size(bulk)).clamp_min(1 / (total * math.log10(total)))
        return cls(r_hat.nan_to_num(math.inf, math.inf), ess.nan_to_num(0))

    @property
    def mixed(self) -> bool:
        return bool(self.r_hat.max() < MAX_R_HAT and self.ess.min() >= MIN_ESS)

    def problems(self, labels: list[str], diverged: np.ndarray) -> list[str]:
        problems, worst, least = [], int(self.r_hat.argmax()), int(self.ess.argmin())
        if self.r_hat[worst] >= MAX_R_HAT:
            problems.append(
                f"the chains disagree (R-hat {self.r_hat[worst]:.3f} for '{labels[worst]}'; "
                f"it should be under {MAX_R_HAT}), so take more draws"
            )
        if self.ess[least] < MIN_ESS:
            problems.append(
                f"'{labels[least]}' has only {self.ess[least]:.0f} effective draws of the "
                f"{MIN_ESS} needed, so take more draws"
            )
        if diverged.mean() >= MAX_DIVERGENT:
            problems.append(
                f"{diverged.mean():.1%} of the draws diverged, so raise the target acceptance"
            )
        return problems


def _normal_scores(draws: np.ndarray) -> Tensor:
    """Each draw's rank among all chains, as a normal quantile. Ties share their mean rank."""
    pooled = torch.from_numpy(draws).flatten(0, 1).T.contiguous()
    ordered = pooled.sort().values
    twice = torch.searchsorted(ordered, pooled) + torch.searchsorted(ordered, pooled, right=True)
    share = ((twice.double() + 1) / 2 - 3 / 8) / (pooled.shape[1] + 1 / 4)
    return torch.special.ndtri(share).T.reshape(draws.shape)
