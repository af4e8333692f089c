"""From a raw score to its surprisal: −log of the share of in-distribution rows that score as high.

Every tail here rises with the score and stays finite.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from mlnood.linalg import count_up_to

TAIL_SHARE = 0.05  # of the rows, to which the exponential tail is fitted
LARGEST_RAW = 1e200  # raw scores are clipped to this size
_STEEP = 1e3  # past this surprisal, growth is logarithmic, so none reaches a million
_FEWEST_IN_TAIL = 3


class Empirical(nn.Module):
    """Straight lines through the observed shares, continued by an exponential tail."""

    knots: Tensor
    heights: Tensor

    def __init__(self, knots: Tensor, heights: Tensor) -> None:
        super().__init__()
        self.register_buffer("knots", knots)
        self.register_buffer("heights", heights)

    @classmethod
    def fit(cls, scores: np.ndarray, bounded: bool = False) -> Self:
        """A `bounded` score, such as the rules' reading, has no tail to extrapolate.

        Its top scores crowd against a ceiling, and an exponential through them would find a score
        just above the ceiling absurdly rare. So it follows the observed shares to their end.
        """
        scores = np.sort(scores)
        rows = len(scores)
        in_tail = max(0 if bounded else int(rows * TAIL_SHARE), _FEWEST_IN_TAIL)
        edge_at = max(rows - 1 - in_tail, 0)
        knots, heights = _bulk(scores, edge_at)

        edge, lowest = scores[edge_at], scores[0]
        tail = scores[scores.searchsorted(knots[-1], "right") :]
        if bounded:
            scale = max(scores[-1] - lowest, 1.0)  # the reading is in nats
        else:
            scale = np.mean(tail - edge) if len(tail) else (edge - lowest or abs(edge) or 1.0)
        # With nothing above the edge, the tail starts just past it, at the share of no row.
        # A reading gets some room, since the same broken rule costs a little more after a refit.
        room = scale * (0.5 if bounded else 1e-6)
        start = tail[0] if len(tail) else knots[-1] + room
        start_height = np.log((rows + 2) / (1 + len(tail)))

        # Far-flung knots on both sides keep the order of scores that no calibration row had.
        steps = np.arange(1, 17)
        below = knots[0] - (start - knots[0]) * _STEEP ** (steps[::-1] - 1.0)
        beyond = start + scale * _STEEP**steps
        all_knots = np.r_[below, knots, start, beyond]
        all_heights = np.r_[
            heights[0] / (1 + steps[::-1]), heights, start_height, start_height + _STEEP * steps
        ]
        return cls(torch.from_numpy(all_knots), torch.from_numpy(all_heights))

    def forward(self, scores: Tensor) -> Tensor:
        return Stacked([self])(scores.reshape(1, -1)).view(scores.shape)

    def state(self) -> dict[str, Any]:
        return {"knots": self.knots, "heights": self.heights}


class Stacked(nn.Module):
    """Several empirical tails as one, from (parts, rows) to the same, in a handful of steps."""

    lowest: Tensor
    highest: Tensor
    inner_knots: Tensor
    lines: Tensor
    first_line: Tensor

    def __init__(self, tails: Sequence[Empirical]) -> None:
        super().__init__()
        knots = [tail.knots for tail in tails]
        self.register_buffer("lowest", torch.stack([each[:1] for each in knots]))
        self.register_buffer("highest", torch.stack([each[-1:] for each in knots]))
        inner = pad_sequence([each[1:-1] for each in knots], True, padding_value=math.inf)
        self.register_buffer("inner_knots", inner)
        lines = []  # for each segment: where it starts, its height there, and its slope
        for tail in tails:
            slopes = (tail.heights.diff() / tail.knots.diff()).nan_to_num(0, 0, 0)
            lines.append(torch.stack([tail.knots[:-1], tail.heights[:-1], slopes], dim=1))
        padded = pad_sequence(lines, batch_first=True)
        self.register_buffer("lines", padded.flatten(0, 1))
        self.register_buffer("first_line", torch.arange(len(tails))[:, None] * padded.shape[1])

    def forward(self, scores: Tensor) -> Tensor:
        scores = scores.clamp(self.lowest, self.highest)
        segment = count_up_to(self.inner_knots, scores)
        start, height, slope = torch.embedding(self.lines, segment.add_(self.first_line)).unbind(2)
        return torch.addcmul(height, slope, scores.sub_(start))


def _bulk(scores: np.ndarray, edge_at: int) -> tuple[np.ndarray, np.ndarray]:
    """Knots and their surprisals, from the lowest of the sorted scores to the one at `edge_at`.

    Each step is nearly level for as far as single precision can move a score. Otherwise a row
    that is repeated could land on either side of its own step, as batch sizes round differently.
    """
    rows = len(scores)
    shares = np.geomspace(1, (rows - edge_at) / rows, 128)
    picked = np.unique(scores[(rows * (1 - shares)).round().astype(int).clip(max=edge_at)])
    rounding = rounding_error(picked, scores)
    lows, highs = picked - rounding, picked + rounding
    apart = lows[1:] > highs[:-1]  # steps that touch become one
    lows, highs = lows[np.r_[True, apart]], highs[np.r_[apart, True]]
    heights = np.log((rows + 2) / (1 + rows - scores.searchsorted(lows)))
    return np.c_[lows, highs].ravel(), np.c_[heights, heights + 1e-3 / rows].ravel()


def rounding_error(scores: np.ndarray, all_sorted: np.ndarray) -> np.ndarray:
    """How far single precision can move each of `scores`, given all of that part's scores."""
    rows = len(all_sorted)
    spread = all_sorted[3 * rows // 4] - all_sorted[rows // 4]
    return 1e-5 * np.abs(scores) + 1e-4 * spread + 1e-300


class GEV(nn.Module):
    """The paper's generalised extreme value law. A positive shape is a heavy tail."""

    def __init__(self, shape: float, location: float, scale: float) -> None:
        super().__init__()
        self.shape, self.location, self.scale = shape, location, scale

    @classmethod
    def fit(cls, scores: np.ndarray) -> Self:
        """Maximum likelihood of the counts between quantiles, which ties cannot make infinite."""
        scores = np.sort(scores)
        levels = np.sin(np.linspace(0, np.pi / 2, 130)[1:-1]) ** 2  # closer towards both ends
        edges = np.unique(np.quantile(scores, levels, method="lower"))
        edges = edges[edges < scores[-1]]
        centre = float(np.median(scores))
        apart = np.abs(scores - centre)
        spread = float(np.median(apart[apart > 0])) if apart.any() else abs(centre) or 1.0
        if len(edges) < 3:  # too few distinct scores for three parameters
            return cls(0.0, centre, spread)
        counts = np.diff(scores.searchsorted(edges, "right"), prepend=0, append=len(scores))
        shape, location, log_scale = _fit_gev((edges - centre) / spread, counts / len(scores))
        return cls(shape, centre + spread * location, spread * math.exp(log_scale))

    def forward(self, scores: Tensor) -> Tensor:
        z = (scores - self.location) / self.scale
        if self.shape > 0:
            z = (self.shape * z).clamp_(min=-1).log1p_() / self.shape
        elif self.shape < 0:
            # A bounded law gives p = 0 past its end, so from p = 10⁻⁶ on we follow its tangent.
            last = 1e-6**-self.shape
            inside = (1 + self.shape * z).clamp_(min=last)
            z = (inside.log() + (1 + self.shape * z - inside) / last) / self.shape
        z = z.where(z < _STEEP, _STEEP * (1 + (z.clamp(max=LARGEST_RAW) / _STEEP).log()))
        survival = -torch.expm1(-torch.exp(-z))  # 1 − F, for F = exp(−e⁻ᶻ)
        return z.where(z > 30, -survival.log())

    def state(self) -> dict[str, Any]:
        return {"shape": self.shape, "location": self.location, "scale": self.scale}


def _fit_gev(edges: np.ndarray, shares: np.ndarray) -> list[float]:
    """The shape, location and log scale that best give these shares between the edges."""
    from scipy.optimize import minimize

    def loss(parameters: Any) -> float:
        shape, location, log_scale = parameters
        z = shape * (edges - location) / math.exp(log_scale)
        if not -1 < shape < 10 or shape == 0 or z.min() <= -1:
            return math.inf
        below = np.exp(-np.exp(np.minimum(-np.log1p(z) / shape, 500)))
        return float(-shares @ np.log(np.diff(below, prepend=0, append=1).clip(1e-300)))

    def start(shape: float) -> list[float]:
        """Near the median, and wide enough that every edge is in the law's support."""
        location = edges[0] + 0.8 * (0 - edges[0]) if shape > 0 else -0.3
        return [shape, location, math.log(1.5 * max(np.max(-shape * (edges - location)), 0.3))]

    first = np.array(min(map(start, (-0.4, -0.1, 0.1, 0.3, 0.7, 1.5, 3)), key=loss))
    simplex = first + np.vstack([np.zeros(3), 0.1 * np.eye(3)])
    options = {"initial_simplex": simplex, "xatol": 1e-3, "fatol": 1e-6}
    return minimize(loss, first, method="Nelder-Mead", options=options).x.tolist()


class Scaled(nn.Module):
    """No calibration: the paper adds the rules' score as it is."""

    def __init__(self, factor: float = 1.0) -> None:
        super().__init__()
        self.factor = factor

    def forward(self, scores: Tensor) -> Tensor:
        return scores * self.factor

    def state(self) -> dict[str, Any]:
        return {"factor": self.factor}


Tail = Empirical | GEV | Scaled
TAILS: dict[str, Callable[..., Tail]] = {kind.__name__: kind for kind in (Empirical, GEV, Scaled)}
