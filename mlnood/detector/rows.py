"""Which rows a user wants explained."""

from collections.abc import Callable
from typing import Any

import numpy as np
from torch import Tensor

from mlnood.checks import check_count
from mlnood.errors import DataError, SettingError


def chosen_rows(
    rows: Any, top: int | None, total: int, score: Callable[[], Tensor]
) -> np.ndarray | None:
    """The numbers in `rows`, or those of the `top` highest scores. None stands for all."""
    if top is not None:
        if rows is not None:
            raise SettingError("pass either rows or top, not both")
        check_count("top", top)
        rows = score().topk(min(top, total)).indices
    if rows is None:
        return None
    numbers = np.atleast_1d(rows.cpu() if isinstance(rows, Tensor) else rows)
    if numbers.dtype == bool:
        numbers = np.flatnonzero(numbers)
    are_whole = numbers.dtype.kind in "iu" and numbers.size > 0
    if not (are_whole and numbers.min() >= 0 and numbers.max() < total):
        raise DataError(f"choose rows by their numbers, from 0 to {total - 1}")
    return numbers
