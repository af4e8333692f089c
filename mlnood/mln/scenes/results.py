"""What rules say of scenes, for people to read."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from torch import Tensor

from mlnood.display import Records, Tabular, counted, prose, table
from mlnood.mln.inference.result import NamedArrays
from mlnood.schema import Concept

if TYPE_CHECKING:
    import polars

_SHOWN = 10  # lines of a table in print


@dataclass(repr=False)
class Objects(Tabular):
    """A line for each box, in the order of the input."""

    image: list[Any]
    box: np.ndarray  # its place among the boxes of its image, from 0
    score: np.ndarray
    real: np.ndarray  # P(it is real | the scene)
    blame: np.ndarray  # its part of the image's expected reading
    exact: np.ndarray  # whether `real` is

    def records(self) -> Records:
        return _records(vars(self), slice(None))

    def to_frame(self) -> "polars.DataFrame":
        import polars

        return polars.DataFrame(vars(self))

    def notes(self) -> list[str]:
        notes = [f"Boxes: {len(self.real):,}."]
        if approximate := int((~self.exact).sum()):
            notes.append(f"For {approximate:,} of them, `real` is approximate.")
        return notes

    def _most_blamed(self) -> Records:
        return _records(vars(self), np.argsort(-self.blame, kind="stable")[:_SHOWN])

    def __repr__(self) -> str:
        return f"The most blamed:\n{table(self._most_blamed())}\n{prose(self.notes())}"

    def _repr_html_(self) -> str:
        return table(self._most_blamed(), as_html=True) + prose(self.notes(), as_html=True)


@dataclass(eq=False, repr=False)
class InferredBoxes(Tabular, NamedArrays):
    """For each box, in the order of the input: `real_probs` is P(it is real | its scene), and
    `real` its best value. So too for each concept that came as probabilities.
    """

    image: list[Any]
    box: np.ndarray  # its place among the boxes of its image, from 0
    is_exact: np.ndarray
    concepts: Sequence[Concept]
    arrays: dict[str, Tensor]

    @property
    def exact(self) -> bool:
        return bool(self.is_exact.all())

    def to_columns(self, flat: bool = False) -> dict[str, Any]:
        """A data set to write, with values by name. With `flat`, each has a column of its own."""
        columns: dict[str, Any] = {"image": self.image, "box": self.box}
        for concept in [Concept("real"), *self.concepts]:
            name = concept.name
            columns[name] = np.array(concept.values)[self[name].long().numpy()]
            probs = self[f"{name}_probs"].numpy()
            if flat and not concept.boolean:
                names = [f"{name}_probs_{value}" for value in concept.values]
                columns |= zip(names, probs.T, strict=True)
            else:
                columns[f"{name}_probs"] = probs
        return columns | {"exact": self.is_exact}

    def records(self) -> Records:
        return _records(self.to_columns(flat=True), slice(None))

    def to_frame(self) -> "polars.DataFrame":
        import polars

        return polars.DataFrame(self.to_columns(flat=True))

    def notes(self) -> list[str]:
        notes = [f"Real: {int(self['real'].sum()):,} of {len(self.box):,} boxes."]
        if approximate := int((~self.is_exact).sum()):
            notes.append(f"For {approximate:,} boxes the result is approximate.")
        return notes

    def _first(self) -> Records:
        return _records(self.to_columns(flat=True), slice(_SHOWN))

    def __repr__(self) -> str:
        return f"{table(self._first())}\n{prose(self.notes())}"

    def _repr_html_(self) -> str:
        return table(self._first(), as_html=True) + prose(self.notes(), as_html=True)


def _records(columns: Mapping[str, Any], boxes: Any) -> Records:
    chosen = [np.asarray(each)[boxes].tolist() for each in columns.values()]
    return [dict(zip(columns, line, strict=True)) for line in zip(*chosen, strict=True)]


class Term(NamedTuple):
    """One grounding's part of a reading."""

    rule: str
    boxes: list[int]  # by their places in the image
    about: str  # the same in words
    false: float
    contribution: float


@dataclass(repr=False)
class SceneExplanation(Tabular):
    """The terms and `repair_cost` add up to the score, and the largest comes first."""

    row: int
    image: Any
    score: float
    terms: list[Term]
    repairs: list[str]
    repair_cost: float = 0.0  # the −log q of the `map` reading's world

    def records(self) -> Records:
        return [*self._term_records(), *self._cost_records()]

    def _term_records(self) -> Records:
        return [
            {"rule": rule, "boxes": about, "false": false, "contribution": contribution}
            for rule, _, about, false, contribution in self.terms
        ]

    def _cost_records(self) -> Records:
        line = {"rule": "(-log q of the repair)", "boxes": "", "false": None}
        return [line | {"contribution": self.repair_cost}] if self.repair_cost else []

    def notes(self) -> list[str]:
        return self.repairs

    def to_dict(self) -> dict[str, Any]:
        return vars(self) | {"terms": [term._asdict() for term in self.terms]}

    def __repr__(self) -> str:
        head = f"Row {self.row}, image {self.image}: score {self.score:.4g}"
        notes = self.repairs if self.terms or self.repairs else ["No rule is broken."]
        if len(self.terms) > _SHOWN:
            notes = [f"And {counted(len(self.terms) - _SHOWN, 'smaller term')}.", *notes]
        lines = [*self._term_records()[:_SHOWN], *self._cost_records()]
        parts = [prose([head]), table(lines), prose(notes)]
        return "\n".join(filter(None, parts))


class SceneExplanations(list[SceneExplanation], Tabular):
    """A list with one for each image. As a table, it has a line for each term."""

    def records(self) -> Records:
        return [
            {"row": each.row, "image": each.image, **line}
            for each in self
            for line in each.records()
        ]

    def to_dict(self) -> dict[str, Any]:
        return {"rows": [each.to_dict() for each in self]}

    def __repr__(self) -> str:
        more = [f"And {counted(len(self) - _SHOWN, 'more image')}."] if self[_SHOWN:] else []
        return "\n\n".join([*map(repr, self[:_SHOWN]), *more])
