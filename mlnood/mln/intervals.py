"""From a row's numbers to the interval in which each quantity lies, or to each one's probability.

After this step a quantity is an atom like any other.
"""

import math
from collections.abc import Sequence
from itertools import groupby
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from mlnood.data import Evidence, Output
from mlnood.linalg import in_numpy
from mlnood.logic.program import Quantity
from mlnood.logic.quantities import Leaf, Operation, Sum, template
from mlnood.mln import arithmetic
from mlnood.mln.arrays import constant
from mlnood.schema import Concept, Domain

_FEW_CUTS = 32  # up to which comparing with each is quicker than a binary search


class Measured(NamedTuple):
    """Quantities in some rows. It carries no gradient."""

    value: Tensor
    interval: Tensor


class _Cells(NamedTuple):
    """What one leaf reads for each quantity of a family."""

    value: Tensor
    std: Tensor | None = None
    missing: Tensor | None = None


class Family:
    """Quantities that differ only in their objects. Tensors here are (rows, quantities)."""

    def __init__(self, members: Sequence[Quantity], name: str) -> None:
        first = members[0]
        self.form, self._leaves = template(first.expression)
        cells = [[leaf.cell for leaf in template(each.expression)[1]] for each in members]
        self._cells = np.array(cells).T  # (leaves, quantities)
        self._thresholds = np.array([cut.threshold for cut in first.cuts])
        self._strict = np.array([cut.strict for cut in first.cuts])
        self._edges = {torch.float32: self._edges_in("f4"), torch.float64: self._edges_in("f8")}
        [(factor, _), *others] = self.form.terms
        self._is_one_number = isinstance(factor, Leaf) and not others
        # |x| is far from normal near 0, so its probabilities come from those of x.
        is_absolute = isinstance(factor, Operation) and factor.kind == "abs" and not others
        self._folded = factor.operands[0] if isinstance(factor, Operation) and is_absolute else None
        places = (Domain("", tuple(range(len(members)))),) if len(members) > 1 else ()
        self.concept = Concept(name, tuple(range(len(first.cuts) + 1)), places, given=first.given)

    def output(self, evidence: Evidence, with_std: bool) -> Output:
        """If `with_std`, a number that has a `_std` is normal about its value."""
        cells = self._read(evidence)
        value = self._value(cells)
        interval = self._interval(value)
        shape = evidence.rows, *self.concept.shape
        gaps = [each.missing for each in cells if each.missing is not None]
        missing = torch.stack(gaps).any(0).view(shape) if gaps else None
        if not with_std or all(each.std is None for each in cells):
            return Output(self.concept, "values", interval.reshape(shape), missing)
        probs = self._probabilities(cells, interval)
        return Output(self.concept, "probs", probs.reshape(*shape, -1), missing)

    @torch.no_grad()
    def measure(self, evidence: Evidence) -> Measured:
        """A value that is missing comes as NaN."""
        cells = self._read(evidence)
        value = self._value(cells)
        interval = self._interval(value)
        for each in cells:
            if each.missing is not None:
                value = value.masked_fill(each.missing, torch.nan)
        return Measured(value.double(), interval)

    @torch.no_grad()
    def deviations(self, evidence: Evidence) -> Tensor:
        """0 where the value is exact."""
        cells = self._read(evidence)
        if all(each.std is None for each in cells):
            return torch.zeros_like(cells[0].value)
        return self._normal(cells)[1]

    def _read(self, evidence: Evidence) -> list[_Cells]:
        pairs = zip(self._leaves, self._cells, strict=True)
        return [_read_leaf(evidence, leaf, cells) for leaf, cells in pairs]

    def _value(self, cells: list[_Cells]) -> Tensor:
        """One within rounding of a threshold is put on it, so that 0.1 + 0.2 = 0.3 holds."""
        leaves = [each.value.detach() for each in cells]
        if self._is_one_number:
            return leaves[0]
        found = arithmetic.compute(self.form, leaves)
        value, error = found.value, arithmetic.rounding_error(found, leaves)
        thresholds = np.unique(self._thresholds)
        nearest = constant(thresholds, value.device).to(value.dtype)
        if len(thresholds) > 1:
            midpoints = nearest[:-1] / 2 + nearest[1:] / 2
            nearest = nearest[torch.bucketize(value.contiguous(), midpoints)]
        return torch.where((value - nearest).abs_() < error, nearest, value)

    def _edges_in(self, dtype: str) -> np.ndarray:
        """The least value of each interval but the first, in the data's own precision.

        So a 0.1 that was stored in single precision is not above the threshold 0.1.
        """
        largest = np.finfo(dtype).max / 2
        edges = self._thresholds.clip(-largest, largest).astype(dtype)
        just_above = np.nextafter(edges, np.full_like(edges, np.inf))
        return np.sort(np.where(self._strict, just_above, edges))

    def _interval(self, value: Tensor) -> Tensor:
        edges = self._edges[value.dtype]
        if len(edges) > _FEW_CUTS or not in_numpy(value):
            return torch.bucketize(value.contiguous(), constant(edges, value.device), right=True)
        values = np.ascontiguousarray(value.numpy())  # NumPy compares several times as fast
        interval = (values >= edges[0]).view(np.uint8)
        for edge in edges[1:]:
            interval += (values >= edge).view(np.uint8)
        return torch.from_numpy(interval)

    def _normal(self, cells: list[_Cells]) -> tuple[Tensor, Tensor]:
        """The mean and the standard deviation: of the quantity, or of what its `abs` folds."""
        leaves = [_with_finite_gradient(each.value) for each in cells]
        stds = [None if each.std is None else _with_finite_gradient(each.std) for each in cells]
        found = arithmetic.compute(self._folded or self.form, leaves)
        return found.value, arithmetic.standard_deviation(found, stds)

    def _probabilities(self, cells: list[_Cells], interval: Tensor) -> Tensor:
        mean, std = self._normal(cells)
        is_sure = (std == 0) | mean.isinf()
        mean, std = mean.masked_fill(is_sure, 0), std.masked_fill(is_sure, 1)
        bounds = constant(self._thresholds, mean.device).to(mean.dtype)
        if self._folded is None:
            probs = _normal_mass(mean, std, bounds)
        else:
            bounds = bounds.clamp(min=0)
            mirrored = torch.cat([-bounds.flip(0), bounds.new_zeros(1), bounds])
            negative, positive = _normal_mass(mean, std, mirrored).chunk(2, -1)
            probs = negative.flip(-1) + positive
        sure = interval[..., None] == torch.arange(probs.shape[-1], device=probs.device)
        return torch.where(is_sure[..., None], sure, probs)


def families(quantities: Sequence[Quantity]) -> list[Family]:
    """Each run of alike quantities. Their names have a capital, which no declared name has."""

    def likeness(quantity: Quantity) -> tuple[Sum, object]:
        return template(quantity.expression)[0], quantity.cuts

    runs = (list(run) for _, run in groupby(quantities, likeness))
    return [Family(run, f"Intervals of {run[0].name}") for run in runs]


def _read_leaf(evidence: Evidence, leaf: Leaf, cells: np.ndarray) -> _Cells:
    def pick(tensor: Tensor) -> Tensor:
        by_cell = tensor.reshape(evidence.rows, -1)
        if len(cells) == 1:
            return by_cell.narrow(1, int(cells[0]), 1)
        return by_cell.index_select(1, constant(cells, tensor.device))

    if leaf.kind == "mask":
        return _Cells(pick(evidence.masks[leaf.name].values()).double())
    if leaf.kind == "given":
        table = constant(np.array(leaf.table, float), evidence.device)
        return _Cells(table[pick(evidence.outputs[leaf.name].values())])
    found = evidence.numbers[leaf.name]
    std, missing = (None if each is None else pick(each) for each in (found.std, found.missing))
    return _Cells(pick(found.value), std, missing)


def _normal_mass(mean: Tensor, std: Tensor, bounds: Tensor) -> Tensor:
    """The probability of each interval between the bounds, along a new last axis.

    Each is a difference within the tail that the interval lies in, which keeps small ones precise.
    """
    z = ((bounds - mean[..., None]) / (std[..., None] * math.sqrt(2))).clamp(-40, 40)
    zero, one = torch.zeros_like(z[..., :1]), torch.ones_like(z[..., :1])
    below = torch.cat([zero, torch.erfc(-z) / 2, one], -1)
    above = torch.cat([one, torch.erfc(z) / 2, zero], -1)
    in_upper_tail = below[..., :-1] > 0.5
    return torch.where(in_upper_tail, -above.diff(), below.diff()).clamp(min=0)


def _with_finite_gradient(tensor: Tensor) -> Tensor:
    """Where a row divides by zero or holds an infinity, its gradient becomes 0."""
    if not (tensor.requires_grad and torch.is_grad_enabled()):
        return tensor
    tensor = tensor.clone()
    tensor.register_hook(lambda slope: None if slope is None else slope.nan_to_num(0, 0, 0))
    return tensor
