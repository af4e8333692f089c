"""Torch's operations that ONNX lacks or gets wrong, in terms of those that it has."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import embedding, pad

aten = torch.ops.aten

_FEW_BOUNDS = 32  # up to which comparing with each is quicker than searching in two steps


def _searchsorted(bounds: Tensor, values: Tensor, *, right: bool = False, **_: Any) -> Tensor:
    """A binary search takes many small steps. This finds a page of bounds, and then a place."""
    count = bounds.shape[-1]
    if bounds.ndim == 1:
        return _searchsorted(bounds[None], values.reshape(1, -1), right=right).view(values.shape)
    is_past = torch.ge if right else torch.gt
    values = values[:, :, None]
    if count <= _FEW_BOUNDS:
        return is_past(values, bounds[:, None]).sum(2)
    page_size = math.isqrt(count) + 1
    pages = count // page_size + 1  # so that the last one is never full
    paged = pad(bounds, (0, pages * page_size - count), value=math.nan).view(-1, pages, page_size)
    page = is_past(values, paged[:, None, :, -1]).sum(2)
    first_page = torch.arange(bounds.shape[0])[:, None] * pages
    on_page = embedding(first_page + page, paged.flatten(0, 1))
    return page * page_size + is_past(values, on_page).sum(2)


def _bucketize(values: Tensor, bounds: Tensor, *, right: bool = False, **_: Any) -> Tensor:
    return _searchsorted(bounds, values, right=right)


def _take(table: Tensor, indices: Tensor) -> Tensor:
    return table.flatten()[indices]


def _logaddexp(left: Tensor, right: Tensor) -> Tensor:
    """The exporter's own form overflows."""
    return left.maximum(right) + (-(left - right).abs()).exp().log1p()


def _nan_to_num(
    x: Tensor, nan: float | None = None, posinf: float | None = None, neginf: float | None = None
) -> Tensor:
    largest = torch.finfo(x.dtype).max
    x = x.masked_fill(x == math.inf, largest if posinf is None else posinf)
    x = x.masked_fill(x == -math.inf, -largest if neginf is None else neginf)
    return x.masked_fill(x.isnan(), nan or 0)


def _sum_bags(
    table: Tensor,
    indices: Tensor,
    offsets: Tensor,
    _scale_by_frequency: bool = False,
    _mode: int = 0,
    _sparse: bool = False,
    per_sample_weights: Tensor | None = None,
    *_: Any,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """`embedding_bag` in its mode "sum", which the exporter would write as a loop over the bags."""
    bag = (torch.arange(indices.shape[0])[:, None] >= offsets).sum(1) - 1
    is_in_bag = (bag == torch.arange(offsets.shape[0])[:, None]).to(table.dtype)
    if per_sample_weights is not None:
        is_in_bag = is_in_bag * per_sample_weights
    return is_in_bag @ table.index_select(0, indices), bag, offsets, offsets


def _copysign(size: Tensor, sign: Tensor) -> Tensor:
    return torch.where(sign < 0, -size.abs(), size.abs())


def _erfc(x: Tensor) -> Tensor:
    """onnxruntime has the error function in single precision only."""
    return 1 - x.float().erf().to(x.dtype)


DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {
    aten.searchsorted.Tensor: _searchsorted,
    aten.bucketize.Tensor: _bucketize,
    aten.take.default: _take,
    aten.logaddexp.default: _logaddexp,
    aten.nan_to_num.default: _nan_to_num,
    aten._embedding_bag.default: _sum_bags,
    aten._embedding_bag_forward_only.default: _sum_bags,
    aten.copysign.Tensor: _copysign,
    aten.erfc.default: _erfc,
}
