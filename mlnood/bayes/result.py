"""`Posterior`: the draws of the weights, with all that a user can build from them."""

from collections import Counter
from dataclasses import fields
from itertools import compress
from typing import TYPE_CHECKING, Any, Self

from mlnood import storage
from mlnood.bayes import comparison, intervals, predictive
from mlnood.bayes.draws import WeightDraws
from mlnood.bayes.summary import Summary
from mlnood.display import Records, Tabular
from mlnood.errors import SettingError, import_extra
from mlnood.files import PathLike
from mlnood.logic import Rules

if TYPE_CHECKING:
    from mlnood.detector import Detector

_KIND = "posterior"  # of saved file


class Posterior(WeightDraws, Tabular):
    """The posterior of the rules' weights. It prints as its `summary`.

    `WeightDraws` lists its fields, such as `samples`, and its statistics, such as `mean`.
    """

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

    # Uses of the draws

    def prune(self) -> Rules:
        """The supported rules as they were written, ready to fit. `str` gives their rule file."""
        return self.rules.select(self.supported.nonzero()[:, 0].tolist())

    def detector(
        self, data: Any, train: Any = None, head: Any = None, **settings: Any
    ) -> "Detector":
        """A `Detector(rules, **settings)` with the mean weights, calibrated on `data`."""
        from mlnood.detector import Detector  # slow to load, and nothing else here needs it

        return Detector(self.mln(), **settings).fit(data, train=train, head=head)

    def score(
        self, data: Any, reading: str = "expected", level: float = 0.9, missing: str = "error"
    ) -> intervals.Interval:
        """Each row's `MLN.score`, with a credible interval for the uncertainty in the weights."""
        return intervals.score(self, data, reading, level, missing)

    def explain(
        self, data: Any, reading: str = "expected", level: float = 0.9, missing: str = "error"
    ) -> list[intervals.IntervalExplanation]:
        """`MLN.explain` under the mean weights, with a credible interval on every term."""
        return intervals.explain(self, data, reading, level, missing)

    def check(
        self, data: Any, level: float = 0.9, seed: int = 0, missing: str = "error"
    ) -> predictive.PredictiveCheck:
        """How often each rule is broken in `data`, beside what the posterior predicts."""
        return predictive.check(self, data, level, seed, missing)

    def compare(self, other: "Posterior", data: Any) -> comparison.RuleSetComparison:
        """Which of two rule sets better predicts `data`, rows that neither was fitted to."""
        if not isinstance(other, Posterior):
            raise SettingError("compare takes another posterior, then held-out data")
        return comparison.compare(self, other, data)

    # Export

    def to_arviz(self) -> Any:
        """The free weights as ArviZ's InferenceData, or as its DataTree from version 1."""
        arviz = import_extra("arviz", "arviz")
        groups = {
            "posterior": {
                "weights": self.samples[..., self.free].numpy(),
                "prior_scales": self.prior_scales[..., self.free].numpy(),
            },
            "sample_stats": {"diverging": self.diverged.numpy().copy()},
        }
        coords = {"rule": list(compress(_distinct(self.labels), self.free))}
        dims = {name: ["rule"] for name in groups["posterior"]}
        if arviz.__version__.startswith("0."):
            return arviz.from_dict(**groups, coords=coords, dims=dims)
        return arviz.from_dict(groups, coords=coords, dims=dims)

    def save(self, path: PathLike) -> None:
        state = {field.name: getattr(self, field.name) for field in fields(self)}
        state["rules"] = str(self.rules)
        storage.save(path, _KIND, state)

    @classmethod
    def load(cls, path: PathLike) -> Self:
        with storage.opened(path, _KIND) as state:
            state["rules"] = Rules.parse(state["rules"], includes=False)
            loaded = cls(**state)
            loaded.to_dict()  # reads every field, so that a misshapen one is reported here
            return loaded


def _distinct(labels: list[str]) -> list[str]:
    """A label that several rules share gains each one's place in the file, counted from 1."""
    times = Counter(labels)
    return [
        f"{label} (rule {place})" if times[label] > 1 else label
        for place, label in enumerate(labels, 1)
    ]
