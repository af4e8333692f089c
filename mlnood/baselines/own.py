"""A user's own detector: a column of scores, a function, or an object of ours or pytorch-ood's."""

import copy
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor, nn

from mlnood.baselines.base import Base, Fitted
from mlnood.baselines.layout import Needs
from mlnood.baselines.views import Views
from mlnood.data import as_tensor
from mlnood.errors import DataError, SettingError

# pytorch-ood's `predict_<input>` and `fit_<input>`, and what each is given. Its ReAct and
# similar detectors take feature maps, of which pooled features are the 1 × 1 case.
_INPUTS = {"logits": "logits", "features": "features", "feature_maps": "features"}
_NEEDS = {"logits": Needs.CONFIDENCE, "features": Needs.FEATURES}


@dataclass(eq=False)
class Column(Base):
    """The scores in `<column>_score`, which must be higher for outliers."""

    name = "column"
    column: str

    @property
    def score_columns(self) -> list[str]:
        return [self.column]

    def _score(self, views: Views, fitted: Fitted) -> Tensor:
        return views.evidence.scores[self.column]


class Own(Base):
    """Wraps a function of the rows, an object with `score(rows)`, or a pytorch-ood detector.

    An object that learns is copied and fitted afresh, so that calibration knows which rows it saw.
    The copy is `detector`. Code cannot be saved: in a file this becomes a `Column`.
    """

    name = "own"

    def __init__(self, label: str, detector: Any) -> None:
        super().__init__()
        self.label, self.detector = label, detector
        self.input = next((kind for kind in _INPUTS if hasattr(detector, f"predict_{kind}")), None)
        needs_whole_maps = type(detector).__name__ == "RankFeat"  # it would remove all of 1 × 1
        if hasattr(detector, "requires_fit") and (self.input is None or needs_whole_maps):
            raise SettingError(
                f"'{label}' needs the network's inputs, not its outputs: run it yourself "
                f"and pass the result as a column '{label}_score'"
            )
        if not (self.input or hasattr(detector, "score") or callable(detector)):
            raise SettingError(f"base {detector!r} is not a name, a function or a detector")
        if self.input == "feature_maps" and isinstance(getattr(detector, "head", None), nn.Linear):
            self.detector = copy.copy(detector)
            self.detector.head = nn.Sequential(nn.Flatten(), detector.head)
        self.learns = getattr(detector, "requires_fit", hasattr(detector, "fit"))
        self.needs = _NEEDS[_INPUTS[self.input]] if self.input else Needs.TABLE

    def __repr__(self) -> str:
        return repr(self.detector)

    def _copy(self) -> Self:
        return type(self)(self.label, self.detector)

    def _input_of(self, views: Views) -> Tensor:
        """A copy, since some of pytorch-ood's detectors write to theirs."""
        assert self.input is not None
        rows = getattr(views, _INPUTS[self.input]).clone()
        return rows[:, :, None, None] if self.input == "feature_maps" else rows

    def _learn(self, views: Views) -> None:
        self.detector = copy.deepcopy(self.detector)
        if self.input:
            getattr(self.detector, f"fit_{self.input}")(self._input_of(views), views.labels.clone())
        else:
            self.detector.fit(views.evidence.table)

    def _score(self, views: Views, fitted: Fitted) -> Tensor:
        if self.input:
            predict = getattr(self.detector, f"predict_{self.input}")
            found = predict(self._input_of(views))
        else:
            found = getattr(self.detector, "score", self.detector)(views.evidence.table)
        scores = as_tensor(found, f"the scores of '{self.label}'").detach()
        if scores.shape != (views.rows,):
            raise DataError(
                f"'{self.label}' gave scores of shape {tuple(scores.shape)} "
                f"for {views.rows} rows; it must give one for each"
            )
        return scores.to(views.evidence.device, torch.float64)

    def state(self) -> dict[str, Any]:
        return Column(self.label).state()
