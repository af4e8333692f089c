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
        rows = score().topk(min(top, total)).indices if total > 1 else [0]
    if rows is None:
        return None
    numbers = np.atleast_1d(rows.cpu() if isinstance(rows, Tensor) else rows)
    if numbers.dtype == bool:
        if numbers.shape != (total,):
            raise DataError(f"a mask needs an entry for each of the {total:,} rows")
        numbers = np.flatnonzero(numbers)
    if not numbers.size:
        raise DataError("no row is chosen, so there is nothing to explain")
    are_whole = numbers.dtype.kind in "iu" and numbers.ndim == 1
    if not (are_whole and numbers.min() >= 0 and numbers.max() < total):
        raise DataError(f"choose rows by their numbers, from 0 to {total - 1}")
    return numbers
