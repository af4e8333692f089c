"""The rows that the page explains, each with its picture or with its boxes."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from torch import Tensor

from mlnood.data import Scenes, Table, detections
from mlnood.detector import Explanation
from mlnood.display import listing
from mlnood.errors import DataError, FileError, SettingError, did_you_mean
from mlnood.files import PathLike
from mlnood.report.measures import DataSet

if TYPE_CHECKING:
    from mlnood.report.drawings import Drawing
    from mlnood.report.pictures import Thumbnail


class Card(NamedTuple):
    why: Explanation
    flagged: bool
    picture: "Thumbnail | None" = None
    drawing: "Drawing | None" = None


def highest(data: DataSet, top: int) -> Tensor:
    return data.scored.scores.topk(min(top, data.scored.rows)).indices


def lowest_unflagged(data: DataSet, top: int, alpha: float) -> Tensor:
    rows = data.scored.scores.topk(min(top, data.scored.rows), largest=False).indices
    return rows[~data.scored.flagged(alpha)[rows]]


@dataclass(frozen=True)
class Cards:
    """Makes them. `images` is the column of pixels, or of paths that start from `root`."""

    alpha: float
    images: str | None
    root: PathLike

    def check(self, tables: list[Table]) -> None:
        """Before the work of scoring them."""
        column, inliers = self.images, tables[0]
        if column is not None and not isinstance(column, str):
            raise SettingError(
                "images is the name of a column: put the pixels or paths in the data"
            )
        if column is not None and not any(column in table for table in tables):
            found = f"the inliers have {listing(inliers)}{did_you_mean(column, inliers)}"
            raise DataError(f"no data set has a column '{column}' of images; {found}")
        if isinstance(inliers, Scenes) and not Path(self.root).is_dir():
            raise FileError(f"there is no folder {self.root} of pictures")

    def of(self, data: DataSet, rows: Tensor) -> list[Card]:
        explanations: Any = data.detector.explain(data.table, rows)
        cards = list(map(Card, explanations, data.scored.flagged(self.alpha)[rows].tolist()))
        column = self.images if self.images and self.images in data.table else None
        if data.is_of_scenes:
            from mlnood.report.drawings import drawings

            assert data.detector.rules is not None
            scenes = detections(data.table).take(rows)
            found = drawings(data.detector.rules, scenes, explanations, column, self.root)
            return [card._replace(drawing=each) for card, each in zip(cards, found, strict=True)]
        if column is None:
            return cards

        from mlnood.report.pictures import thumbnails

        pictures = thumbnails(data.table.take(rows), column, self.root)
        return [card._replace(picture=each) for card, each in zip(cards, pictures, strict=True)]
