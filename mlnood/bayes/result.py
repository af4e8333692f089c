"""Draws of the rules' weights, and what can be said or built from them."""

import math
from dataclasses import dataclass, fields
from functools import cached_property
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import torch
from torch import Tensor

from mlnood import storage
from mlnood.bayes import predictive
from mlnood.bayes.intervals import Interval, IntervalExplanation, explain, score, tails
from mlnood.bayes.summary import Summary
from mlnood.display import Records, Tabular
from mlnood.errors import SettingError, import_extra
from mlnood.files import PathLike
from mlnood.logic import Rules
from mlnood.mln import MLN

if TYPE_CHECKING:
    from mlnood.detector import Detector

SURE = 0.95  # the probability at which a rule counts as supported


@dataclass(frozen=True, eq=False, repr=False)
class Posterior(Tabular):
    """Tensors follow the file's order. What only a free weight has is NaN for the other rules."""

    rules: Rules
    samples: Tensor  # (chains, draws, rules); fixed weights are shown, and hard ones are infinite
    prior_scales: Tensor  # each prior's deviation, which under the horseshoe varies with the draw
    information: Tensor  # the likelihood's curvature in each weight, at the mode
    diverged: Tensor  # (chains, draws)
    r_hat: Tensor  # this and `ess` are NaN unless the method is NUTS
    ess: Tensor
    prior: str
    method: str
    exact: bool  # False for pseudo-likelihood
    rows: int
    excluded: int  # rows that break a hard rule or lack a concept
    threshold: float  # the size from which a weight matters
    problems: list[str]  # why the run cannot be trusted; empty if it can

    @property
    def labels(self) -> list[str]:
        return [rule.label for rule in self.rules]

    @property
    def free(self) -> Tensor:
        return torch.tensor([rule.weight is None for rule in self.rules])

    @property
    def mean(self) -> Tensor:
        return torch.where(self.free, self.samples.mean((0, 1)), self.samples[0, 0])

    @property
    def sd(self) -> Tensor:
        return torch.where(self.free, self.samples.std((0, 1)), 0)

    def interval(self, level: float = 0.9) -> tuple[Tensor, Tensor]:
        """The central credible interval of each weight."""
        ends = np.quantile(self.samples.nan_to_num(posinf=0).numpy(), tails(level), axis=(0, 1))
        low, high = torch.where(self.free, torch.from_numpy(ends), self.samples[0, 0])
        return low, high

    @property
    def p_positive(self) -> Tensor:
        return (self.samples > 0).double().mean((0, 1))

    @property
    def p_matters(self) -> Tensor:
        """P(|w| > threshold)."""
        return (self.samples.abs() > self.threshold).double().mean((0, 1))

    @property
    def shrinkage(self) -> Tensor:
        """κ for each draw and rule: 1 where the prior decides the weight, 0 where the data does."""
        return 1 / (1 + self.information * self.prior_scales**2)

    @cached_property
    def supported(self) -> Tensor:
        """The rules whose weight surely matters, with a known sign; and fixed and hard ones.

        Rules that stand in for each other are each in doubt, although one of them is needed. So
        the weakest rule goes first, and the draws of its correlates are moved as if it weighed 0.
        """
        kept, weights = self.free.nonzero()[:, 0], self.samples[..., self.free].flatten(0, 1)
        while len(kept):
            sides = torch.stack([weights > self.threshold, weights < -self.threshold])
            least, weakest = (sides.sum(1).amax(0) / len(weights)).min(0)
            if least >= SURE:
                break
            centred = weights - weights.mean(0)
            cross, norms = centred[:, weakest] @ centred, centred.norm(dim=0)
            correlated = cross.abs() > 0.2 * norms * norms[weakest]  # less may well be noise
            weights = weights - weights[:, weakest, None] * torch.where(
                correlated, cross / cross[weakest], 0
            )
            others = kept != kept[weakest]
            kept, weights = kept[others], weights[:, others]
        return (~self.free).index_fill(0, kept, True)

    def summary(self, level: float = 0.9) -> Summary:
        return Summary(self, level)

    def records(self) -> Records:
        return self.summary().records()

    def notes(self) -> list[str]:
        return self.summary().notes()

    def to_dict(self) -> dict[str, Any]:
        return self.summary().to_dict()

    def __repr__(self) -> str:
        return repr(self.summary())

    def _repr_html_(self) -> str:
        return self.summary()._repr_html_()

    def prune(self) -> Rules:
        """The supported rules as they were written, ready to fit. `str` gives their rule file."""
        return self.rules.select(self.supported.nonzero()[:, 0].tolist())

    # Uses of the draws

    def thinned(self, most: int) -> np.ndarray:
        """At most so many draws, evenly spaced over all chains, (draws, rules)."""
        pooled = self.samples.flatten(0, 1).numpy()
        return pooled[:: math.ceil(len(pooled) / most)]

    def mln(self) -> MLN:
        """The network with the posterior's mean weights."""
        return MLN(self.rules.with_weights(self.mean))

    def detector(
        self, data: Any, train: Any = None, head: Any = None, **settings: Any
    ) -> "Detector":
        """A `Detector(rules, **settings)` with the mean weights, calibrated on `data`."""
        from mlnood.detector import Detector

        return Detector(self.mln(), **settings).fit(data, train=train, head=head)

    def score(
        self, data: Any, reading: str = "expected", level: float = 0.9, missing: str = "error"
    ) -> Interval:
        """Each row's `MLN.score`, with the credible interval that the weights' doubt gives it."""
        return score(self, data, reading, level, missing)

    def explain(
        self, data: Any, reading: str = "expected", level: float = 0.9, missing: str = "error"
    ) -> list[IntervalExplanation]:
        """`MLN.explain` under the mean weights, with a credible interval on every term."""
        return explain(self, data, reading, level, missing)

    def check(
        self, data: Any, level: float = 0.9, seed: int = 0, missing: str = "error"
    ) -> predictive.Check:
        """How often each rule is broken in `data`, beside what the posterior predicts."""
        return predictive.check(self, data, level, seed, missing)

    def compare(self, other: "Posterior", data: Any) -> predictive.Comparison:
        """Which of two rule sets better predicts `data`, rows that neither was fitted to."""
        if not isinstance(other, Posterior):
            raise SettingError("compare takes another posterior, then held-out data")
        return predictive.compare(self, other, data)

    # Export

    def to_arviz(self) -> Any:
        """The free weights as ArviZ's InferenceData, or as its DataTree from version 1."""
        arviz, free = import_extra("arviz", "arviz"), self.free
        groups = {
            "posterior": {
                "weights": self.samples[..., free].numpy(),
                "prior_scales": self.prior_scales[..., free].numpy(),
            },
            "sample_stats": {"diverging": self.diverged.numpy().copy()},
        }
        names: dict[str, Any] = {
            "coords": {"rule": [rule.label for rule in self.rules if rule.weight is None]},
            "dims": {name: ["rule"] for name in groups["posterior"]},
        }
        if arviz.__version__.startswith("0."):
            return arviz.from_dict(**groups, **names)
        return arviz.from_dict(groups, **names)

    def save(self, path: PathLike) -> None:
        state = {field.name: getattr(self, field.name) for field in fields(self)}
        storage.save(path, "posterior", state | {"rules": str(self.rules)})

    @classmethod
    def load(cls, path: PathLike) -> Self:
        with storage.opened(path, "posterior") as state:
            loaded = cls(**state | {"rules": Rules.parse(state["rules"], includes=False)})
            loaded.to_dict()  # reads every field, so that a misshapen one is reported here
            return loaded
