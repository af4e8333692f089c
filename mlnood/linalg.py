"""Passes over many rows, in cache-sized blocks and by the faster library for the device."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from mlnood.memory import CACHED, blocks, rows_at_once
from mlnood.recording import is_recording

_BAND = 256  # columns; narrower products run below full speed
_LARGE_PRODUCT = 2**23  # multiplications
_FEWEST_ROWS = 32  # on each side of a product, or copying the other side would cost most
_MANY_VALUES = 4096  # that repay the steps of a search in Python

# What torch's compiler calls. The public way, by `to_mkldnn`, copies the rows and the result.
_ONEDNN_LINEAR: Any = getattr(torch.ops.mkldnn, "_linear_pointwise", None)


def cached_blocks(features: Tensor, at_least: int = 1) -> list[slice]:
    """Runs of rows that are cheap to copy into float64."""
    size = rows_at_once(features.shape[1], CACHED, at_least=at_least, device=features.device)
    return blocks(len(features), size)


def in_numpy(values: Tensor) -> bool:
    """Whether NumPy can stand in for torch here."""
    return values.is_cpu and not is_recording()


def native(values: Tensor) -> Any:
    """On a CPU, a NumPy view: its BLAS is the faster, and takes XᵀX by syrk at half price.

    Torch and NumPy have a thread pool each, and one spins while the other waits for its cores.
    A pass over the rows therefore stays in one library, using the operators that they share.
    """
    if not in_numpy(values):
        return values
    return (values.float() if values.dtype == torch.bfloat16 else values).numpy()


def library(array: Any) -> Any:
    return torch if isinstance(array, Tensor) else np


def doubles(values: Tensor) -> Any:
    """`native`, in float64."""
    array = native(values)
    return library(array).asarray(array, dtype=library(array).float64)


def lengths(rows: Any) -> Any:
    """What to divide rows by to give them unit length. A row of zeros stays as it is."""
    norms = library(rows).einsum("ij,ij->i", rows, rows) ** 0.5
    return norms + (norms == 0)


def add_product(total: Tensor, left: Any, right: Any) -> None:
    """Add `left @ right`, both native, to `total`."""
    if left.shape[1] < 32 and total.numel() > CACHED:  # writing the product out would cost most
        total.addmm_(torch.as_tensor(left), torch.as_tensor(right))
    else:
        view = native(total)
        view += left @ right


def linear(rows: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`rows @ weight.T + bias`.

    A large one goes to oneDNN, which is a part of torch. Unlike torch's BLAS it uses the widest
    vectors of every maker's processors, but it takes a millisecond to prepare for a new shape.
    """
    if _suits_onednn(rows, weight):
        return _ONEDNN_LINEAR(rows, weight.contiguous(), bias, "none", [], "")
    return functional.linear(rows, weight, bias)


def _suits_onednn(rows: Tensor, weight: Tensor) -> bool:
    if is_recording() or min(rows.shape[0], weight.shape[0]) < _FEWEST_ROWS:
        return False
    is_large = rows.numel() * weight.shape[0] >= _LARGE_PRODUCT
    return is_large and rows.is_cpu and rows.dtype == torch.float32 and _ONEDNN_LINEAR is not None


def product(left: Tensor, right: Tensor) -> Tensor:
    """`left @ right`, for matrices."""
    return linear(left, right.T)


def triangular_product(rows: Tensor, lower: Tensor) -> Tensor:
    """`rows @ lower.T`. A wide one goes in bands, which skip nearly half of the work as zeros."""
    width = lower.shape[0]
    if width < 2 * _BAND:
        return linear(rows, lower)
    ends = range(_BAND, width + _BAND, _BAND)
    return torch.cat([linear(rows[:, :end], lower[end - _BAND : end, :end]) for end in ends], 1)


def count_up_to(bounds: Tensor, values: Tensor) -> Tensor:
    """For each row's finite values, how many of that row's rising bounds are at most as high.

    Torch's binary search branches, and the processor guesses half of those branches wrong. So many
    values take each step of the search together.
    """
    if not in_numpy(values) or values.numel() < _MANY_VALUES:
        return torch.searchsorted(bounds, values, right=True)
    steps = bounds.shape[1].bit_length()
    padded = functional.pad(bounds, (0, 2**steps - bounds.shape[1]), value=torch.inf)
    count = torch.zeros(values.shape, dtype=torch.int64)
    for power in reversed(range(steps)):
        step = 2**power
        count.add_(padded[:, step - 1 :].gather(1, count) <= values, alpha=step)
    return count


def top_k(values: Any, k: int, group: int) -> tuple[Any, Any]:
    """The k largest in each row of a native array, in no order, and the columns that they are in.

    Selection is slow and a maximum is cheap. So the columns are dealt into groups of `group`, and
    only the k groups with the largest maxima are searched: the k largest values lie in those.
    """
    rows, width = values.shape
    groups = width // group
    if groups <= 2 * k or is_recording():
        columns = _largest_columns(values, k)
        return _take(values, columns), columns
    xp = library(values)
    grouped = values[:, : group * groups].reshape(rows, group, groups)
    left_over = values[:, group * groups :]
    best_groups = _largest_columns(xp.amax(grouped, 1), k)
    each_row = np.arange(rows)[:, None]
    members = grouped[each_row, :, best_groups].reshape(rows, k * group)
    contenders = xp.hstack([members, left_over])
    best = _largest_columns(contenders, k)

    # From a place among the contenders back to a column.
    own_group = _take(best_groups, (best // group).clip(max=k - 1))
    member_column = own_group + groups * (best % group)
    left_over_column = best + group * (groups - k)
    return _take(contenders, best), xp.where(best < k * group, member_column, left_over_column)


def _largest_columns(values: Any, k: int) -> Any:
    if isinstance(values, Tensor):
        return values.topk(k, sorted=False).indices
    return values.argpartition(-k)[:, -k:]


def _take(values: Any, columns: Any) -> Any:
    if isinstance(values, Tensor):
        return values.gather(1, columns)
    return np.take_along_axis(values, columns, 1)
