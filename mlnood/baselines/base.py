"""What every base detector shares: fitting, scoring in chunks on any device, and saving."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import asdict, dataclass, replace
from functools import reduce
from operator import or_
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn

from mlnood.baselines.layout import Layout, Needs
from mlnood.baselines.views import Views
from mlnood.data import Table, as_table
from mlnood.devices import forget_copies, placed
from mlnood.errors import SettingError

Fitted = dict[str, Tensor]

_BUFFER = "fitted_"  # starts each buffer's name, which must not be that of a module's method


@dataclass(eq=False)
class Base(nn.Module, ABC):
    """A base detector. Its fields are its settings; all that it learns is a few named tensors."""

    name: ClassVar[str]
    needs = Needs.NOTHING
    learns = False  # if so, it scores the rows that it was fitted on too well

    def __post_init__(self) -> None:
        nn.Module.__init__(self)
        self.layout: Layout | None = None
        self.is_fitted = not self.learns

    @property
    def score_columns(self) -> list[str]:
        """The names of the columns `<name>_score` that it reads."""
        return []

    def fit(self, data: Any, *, head: Any = None, target: str | None = None) -> Self:
        """Learn from in-distribution rows. Without labels, the predicted classes stand in."""
        table = as_table(data)
        layout = Layout.of(table, target=target, head=head)
        if self.learns:
            self._learn(Views(layout.read(table, to_learn([self])), layout))
        self.layout = layout
        forget_copies(self)
        return self

    def score(self, data: Any) -> Tensor:
        """The detector's own uncalibrated score for each row."""
        if not self.is_fitted:
            raise SettingError(f"fit the '{self.name}' detector before scoring with it")
        table = as_table(data)
        layout = self.layout or Layout.of(table)

        def score_chunk(chunk: Table) -> Tensor:
            evidence = layout.read(chunk, self.needs, scores=self.score_columns)
            return placed(self, chunk.device)(Views(evidence, layout))

        return torch.cat([score_chunk(chunk) for chunk in table.chunks(layout.chunk_rows)])

    def for_layout(self, layout: Layout) -> Self:
        """A copy that has learned nothing yet and, called alone, reads the columns so."""
        fresh = self._copy()
        fresh.layout = layout
        return fresh

    def fitted_on(self, views: Views) -> Self:
        """A fitted copy."""
        fitted = self.for_layout(views.layout)
        fitted._learn(views)
        return fitted

    def forward(self, views: Views) -> Tensor:
        return self._score(views, self._fitted)

    @property
    def _fitted(self) -> Fitted:
        buffers: Any = self._buffers  # `named_buffers` takes as long as scoring a row does
        return {name.removeprefix(_BUFFER): tensor for name, tensor in buffers.items()}

    def _copy(self) -> Self:
        return replace(self)

    def _learn(self, views: Views) -> None:
        self._keep(self._fit(views))

    def _keep(self, fitted: Fitted) -> None:
        for name, tensor in fitted.items():
            self.register_buffer(_BUFFER + name, tensor.cpu().contiguous())
        self.is_fitted = True

    def _fit(self, views: Views) -> Fitted:
        return {}

    @abstractmethod
    def _score(self, views: Views, fitted: Fitted) -> Tensor: ...

    def _require(self, holds: bool, what: str) -> None:
        if not holds:
            raise SettingError(f"{self!r} needs {what}")

    def state(self) -> dict[str, Any]:
        return {"name": self.name, "settings": asdict(self), "fitted": self._fitted}

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> Self:
        base = cls(**state["settings"])
        base._keep(state["fitted"])
        return base


def to_score(bases: Iterable[Base]) -> Needs:
    """All that these detectors read in order to score."""
    return reduce(or_, (base.needs for base in bases), Needs.NOTHING)


def to_learn(bases: Iterable[Base]) -> Needs:
    """All that these detectors read in order to learn."""
    return to_score(bases) | Needs.CLASS | Needs.LABELS
