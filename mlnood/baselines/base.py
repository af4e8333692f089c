"""What every base detector shares: fitting, scoring in chunks on any device, and saving."""

import copy
from abc import ABC, abstractmethod
from dataclasses import asdict, dataclass
from typing import Any, ClassVar, Self

import torch
from torch import Tensor

from mlnood.baselines.batch import Batch, Layout
from mlnood.data import as_table
from mlnood.errors import SettingError

Fitted = dict[str, Tensor]


@dataclass(eq=False)
class Base(ABC):
    """A base detector. Its fields are its settings; all that it learns is a few named tensors."""

    name: ClassVar[str]
    learns = False  # if so, it scores the rows that it was fitted on too well

    def __post_init__(self) -> None:
        self.layout: Layout | None = None
        self._fitted: dict[str, Fitted] = {} if self.learns else {"cpu": {}}  # for each device

    def fit(self, data: Any, *, head: Any = None, target: str | None = None) -> Self:
        """Learn from in-distribution rows. Without labels, the predicted classes stand in."""
        table = as_table(data)
        batch = Batch(table, Layout.of(table, target=target, head=head))
        vars(self).update(vars(self.fitted_on(batch)))
        return self

    def score(self, data: Any) -> Tensor:
        """The detector's own uncalibrated score for each row."""
        table = as_table(data)
        layout = self.layout or Layout.of(table)
        return torch.cat([self(Batch(chunk, layout)) for chunk in table.chunks(layout.chunk_rows)])

    def fitted_on(self, batch: Batch) -> Self:
        """A fitted copy."""
        fitted = copy.copy(self)
        fitted.layout = batch.layout
        fitted._fitted = {"cpu": {key: t.cpu().contiguous() for key, t in self._fit(batch).items()}}
        return fitted

    def __call__(self, batch: Batch) -> Tensor:
        if not self._fitted:
            raise SettingError(f"fit the '{self.name}' detector before scoring with it")
        device = str(batch.table.device)
        if device not in self._fitted:
            self._fitted[device] = {key: t.to(device) for key, t in self._fitted["cpu"].items()}
        return self._score(batch, self._fitted[device])

    def _fit(self, batch: Batch) -> Fitted:
        return {}

    @abstractmethod
    def _score(self, batch: Batch, fitted: Fitted) -> Tensor: ...

    def _require(self, holds: bool, what: str) -> None:
        if not holds:
            raise SettingError(f"{self!r} needs {what}")

    def state(self) -> dict[str, Any]:
        return {"name": self.name, "settings": asdict(self), "fitted": self._fitted["cpu"]}

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> Self:
        base = cls(**state["settings"])
        base._fitted = {"cpu": dict(state["fitted"])}
        return base
