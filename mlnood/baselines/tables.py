"""A detector for observed columns, which have no logits or features to judge a row by."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import one_hot

from mlnood.baselines.base import Base, Fitted
from mlnood.baselines.layout import Needs
from mlnood.baselines.views import Views, in_blocks
from mlnood.linalg import linear

_MOST_VALUES = 64  # of a concept; the rarer ones count as one
_AS_STANDARD = math.sqrt(math.pi / 2)  # a normal law's standard deviation over its mean deviation
_FARTHEST = 1e3  # spreads, past which single precision would lose the other columns


@dataclass(eq=False)
class Neighbours(Base):
    """Mean distance to the `k` nearest training rows, in the observed concepts and the numbers.

    A number counts in mean deviations from its median, which a few far values inflate less than
    they do a standard deviation. Two values of a concept add the mean of their surprisals to the
    squared distance, so a rare one is far from all. An empty cell stands at its column's mean.
    At most `rows` training rows are kept, and `k` defaults to a third of their square root.
    """

    name = "neighbours"
    needs = Needs.OBSERVED
    learns = True
    k: int | None = None
    rows: int = 5000

    def _fit(self, views: Views) -> Fitted:
        self._require(1 <= (1 if self.k is None else self.k) <= self.rows, "k between 1 and rows")
        layout = views.layout
        self._require(bool(layout.observed or layout.plain_numbers), "observed columns")
        fitted = {}
        for at, concept in enumerate(layout.observed):
            counts = (
                views.evidence.outputs[concept.name]
                .values()
                .bincount(minlength=len(concept.values))
            )
            ranks = counts.argsort(descending=True, stable=True).argsort()
            seen = int(counts.count_nonzero())
            fitted[f"slots{at}"] = ranks.clamp(max=min(seen, _MOST_VALUES))
        cells = _cells(views, fitted)
        finite = cells.nan_to_num(torch.nan, torch.nan, torch.nan)
        mean = finite.nanmean(0).nan_to_num()
        deviations = (finite - finite.nanmedian(0).values).abs()
        spread = _AS_STANDARD * deviations.nanmean(0).nan_to_num()
        numbers = len(layout.plain_numbers)
        shares = mean[numbers:].clamp(0.5 / (views.rows + 1), 0.99)
        spread[numbers:] = (-shares.log() / 2).rsqrt()
        fitted |= {"mean": mean, "spread": spread.where(spread > 0, 1)}
        return fitted | {"bank": _points(views.sample(self.rows), fitted)}

    def _score(self, views: Views, fitted: Fitted) -> Tensor:
        bank, points = fitted["bank"], _points(views, fitted)
        halves = bank.square().sum(1) / 2
        k = min(self.k or math.ceil(len(bank) ** 0.5 / 3), len(bank))

        def mean_distance(block: Tensor) -> Tensor:
            nearest = linear(block, bank).sub_(halves).topk(k).indices
            # The product only picks them. Its rounding would part rows that are equal.
            return (bank[nearest] - block[:, None]).norm(dim=2).mean(1)

        return in_blocks(mean_distance, points, width=len(bank) + k * bank.shape[1])


def _cells(views: Views, fitted: Fitted) -> Tensor:
    """The numbers, and then a slot for each common value of each concept. NaN where empty."""
    evidence, columns = views.evidence, []
    for number in views.layout.plain_numbers:
        measured = evidence.numbers[number.name]
        columns.append((measured.value.detach()[:, None], measured.missing))
    for at, concept in enumerate(views.layout.observed):
        output, slots = evidence.outputs[concept.name], fitted[f"slots{at}"]
        width = min(len(concept.values), _MOST_VALUES + 1)
        columns.append((one_hot(slots[output.values()], width), output.missing))
    blocks = []
    for cells, missing in columns:
        cells = cells.double()
        blocks.append(cells if missing is None else cells.masked_fill(missing[:, None], torch.nan))
    return torch.cat(blocks, 1)


def _points(views: Views, fitted: Fitted) -> Tensor:
    standardised = (_cells(views, fitted) - fitted["mean"]) / fitted["spread"]
    return standardised.nan_to_num_(0).clamp_(-_FARTHEST, _FARTHEST).float()
