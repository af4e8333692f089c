"""Finding the bad cell in an array. A table adds the column's name and where the row came from."""

import math

import numpy as np
from torch import Tensor

from mlnood.recording import is_recording, note_refused


class ArrayError(Exception):
    """What is wrong with an array, for a caller who knows its name. Users never see this class."""

    def __init__(self, cause: str, index: tuple[int, ...] = ()) -> None:
        super().__init__(cause)
        self.index = index  # of the bad cell, row first; empty if the whole array is wrong


def refuse_cells(bad: Tensor, tensor: Tensor, cause: str) -> None:
    """Raise an error for the first bad cell, if there is one; `{}` in `cause` shows its value."""
    if is_recording():
        note_refused(bad)
        return
    if not bad.any():
        return
    position = int(bad.byte().argmax())
    index = tuple(map(int, np.unravel_index(position, bad.shape)))
    value = tensor[index].item()
    if math.isnan(value):
        raise ArrayError("the cell is empty or NaN", index)
    raise ArrayError(cause.replace("{}", f"{value:.6g}", 1), index)


def check_finite(tensor: Tensor) -> None:
    if not surely_finite(tensor):
        refuse_cells(~tensor.isfinite(), tensor, "{} is not a finite number")


def surely_finite(tensor: Tensor) -> bool:
    """In one pass, with no temporary. Huge values may give a false alarm, so look closer."""
    if is_recording():
        return False
    if tensor.requires_grad:
        tensor = tensor.detach()
    if tensor.element_size() > 2 or not tensor.numel():
        return math.isfinite(tensor.sum().item())
    low, high = extremes(tensor)  # a sum in half precision would overflow
    return math.isfinite(low + high)


def extremes(tensor: Tensor) -> tuple[float, float]:
    """The least and the greatest cell, or NaN if there is one or they are not known."""
    if is_recording():
        return math.nan, math.nan
    if tensor.numel() == 1:
        value = tensor.item()
        return value, value
    low, high = tensor.aminmax()
    return low.item(), high.item()
