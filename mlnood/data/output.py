"""What a network, or an observer, says about one concept; and the checks that it must pass.

Each check is one pass over the data. Only when it fails do we look for the cell and the cause.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from mlnood.data.array_checks import ArrayError, extremes, refuse_cells, surely_finite
from mlnood.data.arrays import BLANKS, as_array, as_numbers, text
from mlnood.data.layout import index_of
from mlnood.display import listing
from mlnood.errors import did_you_mean
from mlnood.linalg import in_numpy
from mlnood.recording import any_true
from mlnood.schema import OTHER, Concept, Value

Kind = Literal["logits", "probs", "values"]

# How far any row of probabilities may be from summing to one; bfloat16 needs 0.008.
SUM_TOLERANCE = 0.011

_PRECISE = (torch.float32, torch.float64)


@dataclass(slots=True)
class Output:
    """One concept's validated column.

    `tensor` is as stored: (n, *concept.shape, values), without the last axis for Booleans and for
    observed values, which are indices. Where `missing` is true, `tensor` holds harmless filler.
    """

    concept: Concept
    kind: Kind
    tensor: Tensor
    missing: Tensor | None = None

    def __len__(self) -> int:
        return self.tensor.shape[0]

    def __getitem__(self, rows: Any) -> "Output":
        missing = None if self.missing is None else self.missing[rows]
        return Output(self.concept, self.kind, self.tensor[rows], missing)

    def values(self) -> Tensor:
        """The index of the most probable value, (n, *shape); the first of equals."""
        if self.kind == "values":
            return self.tensor.long()
        if self.concept.boolean:
            threshold = 0 if self.kind == "logits" else 0.5
            return (self.tensor > threshold).long()
        if in_numpy(self.tensor):  # NumPy's is vectorised, and nearly three times as fast
            return torch.from_numpy(self.floats().numpy(force=True).argmax(-1))
        return self.tensor.argmax(-1)

    def logits(self) -> Tensor:
        """(n, *shape, values). A Boolean's are (0, x); without logits, log-probabilities."""
        if self.kind != "logits":
            return self.log_probs()
        x = self.floats()
        return torch.stack([torch.zeros_like(x), x], -1) if self.concept.boolean else x

    def probs(self) -> Tensor:
        """(n, *shape, values), summing to one."""
        if self.kind == "values":
            indices = torch.arange(len(self.concept.values), device=self.tensor.device)
            return (self.values().unsqueeze(-1) == indices).float()
        x = self.floats()
        if self.kind == "logits":
            return torch.stack([-x, x], -1).sigmoid() if self.concept.boolean else x.softmax(-1)
        return torch.stack([1 - x, x], -1) if self.concept.boolean else x / x.sum(-1, keepdim=True)

    def log_probs(self) -> Tensor:
        """(n, *shape, values); minus infinity for an impossible value."""
        if self.kind != "logits":
            probs = self.probs()
            if not probs.requires_grad:
                return probs.log()
            zero = probs == 0  # kept out of the logarithm, whose gradient there would be NaN
            return probs.masked_fill(zero, 1).log().masked_fill(zero, -torch.inf)
        x = self.floats()
        return logsigmoid(torch.stack([-x, x], -1)) if self.concept.boolean else x.log_softmax(-1)

    def floats(self) -> Tensor:
        """`tensor`, in at least single precision."""
        return self.tensor if self.tensor.dtype in _PRECISE else self.tensor.float()


def predicted(
    concept: Concept, kind: Kind, column: Any, absent: Tensor | None, missing: bool
) -> Output:
    """Check logits or probabilities. `absent` marks the cells of objects that are not there."""
    x = as_numbers(column)
    if not x.is_floating_point():
        x = x.float()
    shape, values = concept.shape, len(concept.values)
    has_value_axis = x.shape[1:] == (*shape, values)  # a Boolean may do without
    if not has_value_axis:
        x = with_row_shape(x, shape if concept.boolean else (*shape, values), concept)
    empty = None
    if missing and not surely_finite(x):
        empty = x.isnan().all(-1) if has_value_axis else x.isnan()
    ignored = _union(absent, empty)
    if ignored is not None:
        filler = 0 if kind == "logits" else 1 / values
        x = x.masked_fill(ignored.unsqueeze(-1) if has_value_axis else ignored, filler)
    if kind == "probs":
        x = _checked_probs(x, has_value_axis)
    elif not surely_finite(x):
        _check_infinite_logits(x, has_value_axis)
    if has_value_axis and concept.boolean:
        x = _log_odds(x, kind)
        kind = "logits"
    return Output(concept, kind, x, _missing_cells(empty, absent))


def with_other(concept: Concept, kind: Kind, column: Any, named: bool) -> Tensor:
    """An open concept's logits or probabilities, with one for OTHER if they lack it.

    `named` columns come with the listed values first, and all that follow those count as OTHER.
    """
    x, listed = as_numbers(column), len(concept.values) - 1
    if not named and x.shape[1:] != (*concept.shape, listed):
        return x
    x, rest = x[..., :listed].to(torch.result_type(x, 0.0)), x[..., listed:]
    if kind == "logits":
        other = rest.to(x.dtype).logsumexp(-1, keepdim=True)
        other = other.where(~x.isnan().all(-1, keepdim=True), torch.nan)  # an empty row stays so
    elif rest.shape[-1]:
        other = rest.sum(-1, keepdim=True)
    else:
        other = (1 - x.sum(-1, keepdim=True)).clamp(min=0)
    place = concept.values.index(OTHER)
    return torch.cat([x[..., :place], other, x[..., place:]], -1)


def _check_infinite_logits(logits: Tensor, has_value_axis: bool) -> None:
    meaningless = logits.isnan() | (logits == torch.inf)
    refuse_cells(meaningless, logits, "a logit of +{}; only -inf has a meaning")
    if has_value_axis:
        highest = logits.amax(-1)
        refuse_cells(highest == -torch.inf, highest, "every logit is {}, so no value is possible")


def _log_odds(x: Tensor, kind: Kind) -> Tensor:
    """A Boolean's one logit, from the outputs of a two-class head: (false, true)."""
    log_probs = Output(Concept("two classes", (0, 1)), kind, x).log_probs()
    log_odds = log_probs[..., 1] - log_probs[..., 0]
    return log_odds.clamp(max=torch.finfo(torch.float32).max)


def _checked_probs(probs: Tensor, has_value_axis: bool) -> Tensor:
    if not probs.numel():
        return probs
    given = probs.detach()
    low, high = extremes(given)
    if not (low >= 0 and high <= 1):  # NaN fails too
        cause = "{} is not a probability; if these are logits, end the column's name in _logits"
        nearly_in_range = (given >= -1e-6) & (given <= 1 + 1e-6)
        refuse_cells(~nearly_in_range, given, cause)
        probs = probs.clamp(0, 1)
    if has_value_axis:
        _check_sums(given)
    return probs


def _check_sums(probs: Tensor) -> None:
    values = probs.shape[-1]
    # A product is several times faster than a sum over a short axis.
    sums = (probs @ probs.new_ones(values)).float()
    low, high = extremes(sums)
    if low >= 1 - SUM_TOLERANCE and high <= 1 + SUM_TOLERANCE:
        return
    # A row rounded to few decimals may be off by half a step for each of its values.
    tolerance = torch.full_like(sums, SUM_TOLERANCE)
    for steps in (10_000, 1_000, 100):
        scaled = probs.double() * steps
        is_rounded = ((scaled - scaled.round()).abs() <= 1e-7 * steps).all(-1)
        allowed = min(max(SUM_TOLERANCE, 0.501 * values / steps), 0.5)
        tolerance = tolerance.masked_fill(is_rounded, allowed)
    refuse_cells((sums - 1).abs() > tolerance, sums, "the probabilities sum to {}, not to 1")


def observed(concept: Concept, column: Any, absent: Tensor | None, missing: bool) -> Output:
    """Check observed values, and turn them into indices."""
    x = with_row_shape(as_array(column), concept.shape, concept)
    codes = range(2) if concept.boolean else _codes(concept.values)
    if isinstance(x, np.ndarray):
        x = _words_to_indices(x, concept, absent)
        codes = range(len(codes))
    empty = x.isnan() if missing else None
    ignored = _union(absent, empty)
    if ignored is not None:
        filler = max((code for code in codes if code is not None), default=0)
        # With an axis of its own, the filler widens a type that is too narrow to hold it.
        x = torch.where(ignored, torch.tensor([filler], device=x.device), x)
    indices = _codes_to_indices(x, codes, concept)
    return Output(concept, "values", indices, _missing_cells(empty, absent))


@lru_cache(maxsize=4096)
def _codes(values: tuple[Value, ...]) -> Sequence[int | None]:
    """The number that stands for each value: its index, unless some values are numbers."""
    if int not in map(type, values) or values == tuple(range(len(values))):
        return range(len(values))
    return [value if isinstance(value, int) else None for value in values]


def _codes_to_indices(x: Tensor, codes: Sequence[int | None], concept: Concept) -> Tensor:
    if not x.numel() or (x.dtype == torch.bool and concept.boolean):
        return x
    if x.dtype == torch.bool:
        raise ArrayError(f"it holds Booleans, but the values are {listing(concept.values)}")
    if isinstance(codes, range) and not x.is_floating_point():
        low, high = extremes(x)
        if low >= 0 and high < len(codes):
            return x
    x = x.detach().double()
    not_a_value = _not_a_value("{}", concept)
    cause = f"{not_a_value}; a network's outputs go in a _logits or _probs column"
    if concept.boolean:
        cure = f"if it has other values, declare 'number {concept.name}' or list them in the rules"
        refuse_cells((x.abs() > 1) & (x == x.round()), x, f"{not_a_value}; {cure}")
        refuse_cells((x.abs() != 1) & (x != 0), x, cause)
        if any_true(x == 0):
            cause = "{} beside 0 may mean false or unknown; use 0 and 1, or -1 and 1"
            refuse_cells(x == -1, x, cause)
        return x == 1
    known = [torch.inf if code is None else code for code in codes]
    ascending, order = torch.tensor(known, dtype=x.dtype, device=x.device).sort()
    positions = torch.searchsorted(ascending, x.contiguous()).clamp_(max=len(codes) - 1)
    unlisted = (ascending[positions] != x) | x.isinf()
    if concept.open:
        refuse_cells(x.isnan(), x, cause)
        return order[positions].masked_fill_(unlisted, concept.values.index(OTHER))
    refuse_cells(unlisted, x, cause)
    return order[positions]


def _words_to_indices(column: np.ndarray, concept: Concept, absent: Tensor | None) -> Tensor:
    cells = column.ravel().tolist()
    try:
        distinct = set(cells)
    except TypeError:
        raise ArrayError("expected one value in each cell") from None
    meanings = {cell: _word_to_index(text(cell), concept) for cell in distinct}
    indices = np.fromiter(map(meanings.get, cells), float, len(cells))
    x = torch.from_numpy(indices.reshape(column.shape))
    if np.inf in meanings.values():
        unknown = x.isinf() if absent is None else x.isinf() & ~absent.cpu()
        if unknown.any():
            index = tuple(unknown.nonzero()[0].tolist())
            word = text(column[index])[:60]
            hint = did_you_mean(word.casefold(), map(str, concept.values))
            if not hint and not concept.boolean:
                hint = "; to accept any value, end the concept's list with '...'"
            raise ArrayError(_not_a_value(repr(word), concept) + hint, index)
    return x if absent is None else x.to(absent.device)


def _word_to_index(word: str, concept: Concept) -> float:
    """NaN for an empty cell, and infinity for an unknown word. A Boolean's -1 is judged later."""
    index = index_of(word, concept)
    if index is not None:
        return index
    if concept.boolean and word in ("-1", "-1.0"):
        return -1
    if word.casefold() in BLANKS:
        return np.nan
    return concept.values.index(OTHER) if concept.open else np.inf


def _not_a_value(word: str, concept: Concept) -> str:
    if concept.boolean:
        return f"{word} is not a Boolean (true or false, yes or no, 1 or 0, 1 or -1)"
    return f"{word} is not a value of {concept.name} ({listing(concept.values)})"


def with_row_shape(x: Any, shape: tuple[int, ...], concept: Concept) -> Any:
    """The array, whose rows must have this shape; a last axis of size one is dropped."""
    found = tuple(x.shape[1:])
    if found == shape:
        return x
    if found == (*shape, 1):
        return x[..., 0]
    axes = [f"{len(domain.objects)} objects of {domain.name}" for domain in concept.domains]
    if len(shape) > len(axes):
        axes.append(f"{shape[-1]} values ({listing(concept.values)})")
    wanted = " by ".join(axes) or "one entry"
    raise ArrayError(
        f"its shape is {_shape_text(found)}, not {_shape_text(shape)}: each row needs {wanted}"
    )


def _shape_text(row_shape: tuple[int, ...]) -> str:
    if not row_shape:
        return "(n,)"
    return f"(n, {', '.join(map(str, row_shape))})"


def _union(absent: Tensor | None, empty: Tensor | None) -> Tensor | None:
    if absent is None:
        return empty
    return absent if empty is None else absent | empty


def _missing_cells(empty: Tensor | None, absent: Tensor | None) -> Tensor | None:
    """None if there are none. An absent object's cells are not missed."""
    if empty is None:
        return None
    if absent is not None:
        empty = empty & ~absent
    return empty if empty.any() else None
