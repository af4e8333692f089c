"""From a raw score to its surprisal: −log of the share of in-distribution rows that score as high.

Both tails here rise with the score, stay finite, and are the same at any scale of the scores.
"""

import math
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

TAIL = 0.05  # the share of rows that the exponential tail is fitted to
ROUNDING = 1e-12  # scores this close, in proportion, differ only by the order of a sum
LARGEST = 1e200  # raw scores are clipped to this size
_STEEP = 1e3  # past this surprisal, growth is logarithmic, so none reaches a million


@dataclass(frozen=True)
class Empirical:
    """Straight lines through the observed shares, continued by an exponential tail."""

    knots: Tensor
    heights: Tensor

    @classmethod
    def fit(cls, scores: np.ndarray) -> Self:
        scores = np.sort(scores)
        n, slack = len(scores), ROUNDING * np.abs(scores)
        last = max(n - 1 - max(int(n * TAIL), 3), 0)
        edge, tail = (
            scores[last],
            scores[scores.searchsorted(scores[last] + slack[last], "right") :],
        )
        picked = np.append((n * (1 - np.geomspace(1, TAIL, 128))).astype(int).clip(max=last), last)
        below = np.unique(scores.searchsorted(scores[picked] - slack[picked]))  # starts of ties
        # With nothing above the edge, the tail starts just past it, at the share of no row.
        scale = np.mean(tail - edge) if len(tail) else (edge - scores[0] or abs(edge) or 1.0)
        start = tail[0] if len(tail) else edge + 1e-6 * scale + 1e3 * slack[last]
        heights = np.log((n + 2) / (1 + np.append(n - below, len(tail))))
        # Far-flung knots on both sides keep the order of scores that no calibration row had.
        steps = np.arange(1, 17)
        far = _STEEP**steps
        knots = [
            (scores[0] - (start - scores[0]) * far / _STEEP)[::-1],
            scores[below],
            [start],
            start + scale * far,
        ]
        heights = np.concatenate(
            [heights[0] / (1 + steps[::-1]), heights, heights[-1] + _STEEP * steps]
        )
        return cls(torch.from_numpy(np.concatenate(knots)), torch.from_numpy(heights))

    def __call__(self, scores: Tensor) -> Tensor:
        found = np.interp(scores.numpy(force=True), self.knots.numpy(), self.heights.numpy())
        return torch.from_numpy(found).to(scores.device)


@dataclass(frozen=True)
class GEV:
    """The paper's generalised extreme value law. A positive shape is a heavy tail."""

    shape: float
    location: float
    scale: float

    @classmethod
    def fit(cls, scores: np.ndarray) -> Self:
        """Maximum likelihood of the counts between quantiles, which ties cannot make infinite."""
        from scipy.optimize import minimize

        scores = np.sort(scores)
        edges = np.unique(
            np.quantile(scores, np.sin(np.linspace(0, np.pi / 2, 130)[1:-1]) ** 2, method="lower")
        )
        edges = edges[edges < scores[-1]]
        centre = float(np.median(scores))
        apart = np.abs(scores - centre)
        spread = float(np.median(apart[apart > 0])) if apart.any() else abs(centre) or 1.0
        if len(edges) < 3:  # too few distinct scores for three parameters
            return cls(0.0, centre, spread)
        shares = np.diff(scores.searchsorted(edges, "right"), prepend=0, append=len(scores)) / len(
            scores
        )
        edges = (edges - centre) / spread

        def loss(x: Any) -> float:
            z = x[0] * (edges - x[1]) / math.exp(x[2])
            if not -1 < x[0] < 10 or x[0] == 0 or z.min() <= -1:
                return math.inf
            below = np.exp(-np.exp(np.minimum(-np.log1p(z) / x[0], 500)))
            return float(-shares @ np.log(np.diff(below, prepend=0, append=1).clip(1e-300)))

        def start(shape: float) -> list[float]:
            """Near the median, and wide enough that every edge is in the law's support."""
            location = edges[0] + 0.8 * (0 - edges[0]) if shape > 0 else -0.3
            return [shape, location, math.log(1.5 * max(np.max(-shape * (edges - location)), 0.3))]

        first = np.array(min(map(start, (-0.4, -0.1, 0.1, 0.3, 0.7, 1.5, 3)), key=loss))
        simplex = first + np.vstack([np.zeros(3), 0.1 * np.eye(3)])
        options = {"initial_simplex": simplex, "xatol": 1e-3, "fatol": 1e-6}
        shape, location, log_scale = minimize(
            loss, first, method="Nelder-Mead", options=options
        ).x.tolist()
        return cls(shape, centre + spread * location, spread * math.exp(log_scale))

    def __call__(self, scores: Tensor) -> Tensor:
        z = (scores - self.location) / self.scale
        if self.shape > 0:
            z = (self.shape * z).clamp_(min=-1).log1p_() / self.shape
        elif self.shape < 0:
            # A bounded law gives p = 0 past its end, so from p = 10⁻⁶ on we follow its tangent.
            last = 1e-6**-self.shape
            inside = (1 + self.shape * z).clamp_(min=last)
            z = (inside.log() + (1 + self.shape * z - inside) / last) / self.shape
        z = z.where(z < _STEEP, _STEEP * (1 + (z.clamp(max=LARGEST) / _STEEP).log()))
        return z.where(z > 30, -(-(-(-z).exp()).expm1()).log())  # −log(1 − F), for F = exp(−e⁻ᶻ)


@dataclass(frozen=True)
class Scaled:
    """No calibration: the paper adds the rules' score as it is."""

    factor: float = 1.0

    def __call__(self, scores: Tensor) -> Tensor:
        return scores * self.factor


Tail = Empirical | GEV | Scaled
TAILS = {kind.__name__: kind for kind in (Empirical, GEV, Scaled)}
