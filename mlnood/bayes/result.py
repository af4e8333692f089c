"""`Posterior`: the draws of the weights, with all that a user can build from them."""

from dataclasses import fields
from typing import TYPE_CHECKING, Any, Self

from mlnood import storage
from mlnood.bayes import comparison, contrast, export, intervals, loo, predictive
from mlnood.bayes.contrast import Contrast, Differences
from mlnood.bayes.draws import Groups, WeightDraws
from mlnood.bayes.loo import LeaveOneOut
from mlnood.bayes.summary import Summary
from mlnood.devices import cpu_by_default
from mlnood.display import Records, Tabular
from mlnood.errors import SettingError
from mlnood.files import PathLike
from mlnood.logic import Rules

if TYPE_CHECKING:
    from mlnood.detector import Detector

_KIND = "posterior"  # of saved file


@cpu_by_default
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

    def loo(self, data: Any, missing: str = "error") -> LeaveOneOut:
        """How well each of the fitted rows is predicted from all others. It needs ArviZ."""
        return loo.loo(self, data, missing)

    # Groups

    def contrast(self, first: Any, second: Any = None, *, level: float = 0.9) -> Contrast:
        """How the weights differ between two groups, or between this posterior and another.

        One group alone is set against the typical group.
        """
        if isinstance(first, Posterior) and second is None:
            return contrast.between(self, first, ("the first", "the second"), level)
        if isinstance(first, Posterior) or isinstance(second, Posterior):
            raise SettingError("contrast takes the names of groups, or else one other posterior")
        first = self.groups.name_of(first)
        if second is None:
            return self.differences(level).contrasts[first]
        second = self.groups.name_of(second)
        return contrast.between(self.groups[first], self.groups[second], (first, second), level)

    def differences(self, level: float = 0.9) -> Differences:
        """Each rule that weighs differently in some group than in the typical group."""
        return contrast.differences(self, level)

    # Export

    def to_arviz(self, data: Any = None, missing: str = "error", seed: int = 0) -> Any:
        """The draws as ArviZ's InferenceData, or as its DataTree from version 1.

        Given the fitted rows, it also holds their log-likelihoods and predictive draws.
        """
        return export.to_arviz(self, data, missing, seed)

    def save(self, path: PathLike) -> None:
        state = _state(self) | {"rules": str(self.rules)}
        state["groups"] = {name: _state(each) for name, each in self.groups.items()}
        storage.save(path, _KIND, state)

    @classmethod
    def load(cls, path: PathLike) -> Self:
        with storage.opened(path, _KIND) as state:
            rules = Rules.parse(state.pop("rules"), includes=False)
            groups = {name: cls(rules, **own) for name, own in state.pop("groups").items()}
            loaded = cls(rules, groups=Groups(groups), **state)
            loaded.to_dict()  # reads every field, so that a misshapen one is reported here
            return loaded


def _state(posterior: Posterior) -> dict[str, Any]:
    """Without the rules, which groups share, and the groups."""
    names = [field.name for field in fields(posterior) if field.name not in ("rules", "groups")]
    return {name: getattr(posterior, name) for name in names}
