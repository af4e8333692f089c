"""Files as a `FeatureSource` for RTL and RTL++: streamed here, or worked on by a cluster."""

import math
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
from torch import Tensor

from mlnood.data import Table, as_table
from mlnood.data.table import CHUNK_ROWS
from mlnood.memory import LARGE, rows_at_once
from mlnood.testtime.batch import check_width, checked

T = TypeVar("T")


class Chunks:
    """A data set's features and scores, a chunk at a time.

    `score` is the name of a column `<name>_score`, or a function of a chunk, such as
    `detector.score`. Data from `load(paths, client=client)` is worked on by that Dask cluster.
    """

    def __init__(self, data: Any, score: str | Callable[[Table], Tensor]) -> None:
        self.table = as_table(data)
        self.score = (lambda chunk: chunk.score(score)) if isinstance(score, str) else score
        opening_rows = next(self.table.chunks(64))
        self.width = opening_rows.features().shape[1]

    def __call__(self, job: Callable[[Tensor, Tensor], T]) -> Iterator[T]:
        return self.map(lambda _, features, scores: job(features, scores))

    def map(self, job: Callable[[Table, Tensor, Tensor], T], multiple_of: int = 1) -> Iterator[T]:
        """`job(chunk, features, scores)` for each chunk, in order.

        The size of a full chunk is rounded up to a multiple of `multiple_of`.
        """
        score, width = self.score, self.width  # so that the table is not sent along with the job

        def work(chunk: Table) -> T:
            features, scores = checked(chunk.features(), score(chunk))
            check_width(features.shape[1], width, "the first file's")
            return job(chunk, features, scores)

        # A chunk yields a d × d matrix, so it should hold several times d rows.
        rows = min(rows_at_once(width, LARGE, at_least=4 * width), CHUNK_ROWS)
        rows = math.ceil(rows / multiple_of) * multiple_of
        return self.table.map(work, rows, "refining")

    def gathered(self) -> tuple[Tensor, Tensor]:
        """All the features and scores, in memory."""
        features, scores = zip(*self(lambda *pair: pair), strict=True)
        return torch.cat(features), torch.cat(scores)
