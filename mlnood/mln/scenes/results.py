"""What rules say of scenes, for people to read."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from mlnood.display import Records, Tabular, counted, prose, table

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

    def _lines(self, boxes: Any) -> Records:
        columns = {name: np.asarray(each)[boxes].tolist() for name, each in vars(self).items()}
        return [
            dict(zip(columns, line, strict=True)) for line in zip(*columns.values(), strict=True)
        ]

    def records(self) -> Records:
        return self._lines(slice(None))

    def to_frame(self) -> "polars.DataFrame":
        import polars

        return polars.DataFrame(vars(self))

    def notes(self) -> list[str]:
        notes = [f"Boxes: {len(self.real):,}."]
        if approximate := int((~self.exact).sum()):
            notes.append(f"For {approximate:,} of them, `real` is approximate.")
        return notes

    def _most_blamed(self) -> Records:
        return self._lines(np.argsort(-self.blame, kind="stable")[:_SHOWN])

    def __repr__(self) -> str:
        return f"The most blamed:\n{table(self._most_blamed())}\n{prose(self.notes())}"

    def _repr_html_(self) -> str:
        return table(self._most_blamed(), as_html=True) + prose(self.notes(), as_html=True)


class Term(NamedTuple):
    """One grounding's part of a reading."""

    rule: str
    boxes: list[int]  # by their places in the image
    about: str  # the same in words
    false: float
    contribution: float


@dataclass(repr=False)
class SceneExplanation(Tabular):
    """The terms add up to the score, and the largest comes first."""

    row: int
    image: Any
    score: float
    terms: list[Term]
    repairs: list[str]
    p_value: float | None = None

    def records(self) -> Records:
        return [
            {"rule": rule, "boxes": about, "false": false, "contribution": contribution}
            for rule, _, about, false, contribution in self.terms
        ]

    def notes(self) -> list[str]:
        return self.repairs

    def to_dict(self) -> dict[str, Any]:
        return vars(self) | {"terms": [term._asdict() for term in self.terms]}

    def __repr__(self) -> str:
        head = f"Row {self.row}, image {self.image}: score {self.score:.4g}"
        if self.p_value is not None:
            head += f", p-value {self.p_value:.2g}"
        notes = self.repairs if self.terms else ["No rule is broken."]
        if len(self.terms) > _SHOWN:
            notes = [f"And {counted(len(self.terms) - _SHOWN, 'smaller term')}.", *notes]
        parts = [prose([head]), table(self.records()[:_SHOWN]), prose(notes)]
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
