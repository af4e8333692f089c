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

from mlnood.data.arrays import BLANKS, Fault, all_finite, bounds, cells, numbers, refuse, text
from mlnood.data.layout import index_of
from mlnood.display import listing
from mlnood.errors import did_you_mean
from mlnood.schema import Concept, Value

Kind = Literal["logits", "probs", "values"]

SLACK = 0.011  # how far any row of probabilities may be from summing to one; bfloat16 needs 0.008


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
            return (self.tensor > (0 if self.kind == "logits" else 0.5)).long()
        if self.tensor.is_cpu:  # NumPy's is vectorised, and nearly three times as fast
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
        return self.tensor if self.tensor.dtype == torch.float64 else self.tensor.float()


def predicted(
    concept: Concept, kind: Kind, column: Any, absent: Tensor | None, missing: bool
) -> Output:
    """Check logits or probabilities. `absent` marks the cells of objects that are not there."""
    x = numbers(column)
    if not x.is_floating_point():
        x = x.float()
    shape, width = concept.shape, len(concept.values)
    wide = x.shape[1:] == (*shape, width)
    if not wide:
        x = _shaped(x, shape if concept.boolean else (*shape, width), concept)
    empty = None
    if missing:
        empty = x.isnan().all(-1) if wide else x.isnan()
    ignored = _either(absent, empty)
    if ignored is not None:
        filler = 0 if kind == "logits" else 1 / width
        x = x.masked_fill(ignored.unsqueeze(-1) if wide else ignored, filler)
    if kind == "probs":
        x = _check_probs(x, wide)
    elif not all_finite(x):
        refuse(x.isnan() | (x == torch.inf), x, "a logit of +{}; only -inf has a meaning")
        if wide:
            top = x.amax(-1)
            refuse(top == -torch.inf, top, "every logit is {}, so no value is possible")
    if wide and concept.boolean:  # a two-class head: (false, true)
        log_probs = Output(Concept(concept.name, (0, 1)), kind, x).log_probs()
        odds = log_probs[..., 1] - log_probs[..., 0]
        kind, x = "logits", odds.clamp(max=torch.finfo(torch.float32).max)
    return Output(concept, kind, x, _reported(empty, absent))


def _check_probs(x: Tensor, wide: bool) -> Tensor:
    if not x.numel():
        return x
    plain = x.detach()
    low, high = bounds(plain)
    if not (low >= 0 and high <= 1):
        cause = "{} is not a probability; if these are logits, end the column's name in _logits"
        refuse(~((plain >= -1e-6) & (plain <= 1 + 1e-6)), plain, cause)
        x = x.clamp(0, 1)
    if wide:
        # A product is several times faster than a sum over a short axis.
        sums = (plain @ plain.new_ones(x.shape[-1])).float()
        low, high = bounds(sums)
        if low < 1 - SLACK or high > 1 + SLACK:
            # A row rounded to few decimals may be off by half a step for each of its values.
            slack = torch.full_like(sums, SLACK)
            for steps in (10_000, 1_000, 100):
                scaled = plain.double() * steps
                rounded = ((scaled - scaled.round()).abs() <= 1e-7 * steps).all(-1)
                slack[rounded] = min(max(SLACK, 0.501 * x.shape[-1] / steps), 0.5)
            refuse((sums - 1).abs() > slack, sums, "the probabilities sum to {}, not to 1")
    return x


def observed(concept: Concept, column: Any, absent: Tensor | None, missing: bool) -> Output:
    """Check observed values, and turn them into indices."""
    x, empty = _shaped(cells(column), concept.shape, concept), None
    values = range(2) if concept.boolean else _numbering(concept.values)
    if isinstance(x, np.ndarray):
        x, values = _named(x, concept, absent), range(len(values))
    if missing:
        empty = x.isnan()
    ignored = _either(absent, empty)
    if ignored is not None:
        filler = max((value for value in values if value is not None), default=0)
        x = torch.where(ignored, torch.tensor(filler, device=x.device)[None], x)
    return Output(concept, "values", _indices(x, values, concept), _reported(empty, absent))


@lru_cache(maxsize=4096)
def _numbering(values: tuple[Value, ...]) -> Sequence[int | None]:
    """The number that stands for each value: its index, unless some values are numbers."""
    if int not in map(type, values) or values == tuple(range(len(values))):
        return range(len(values))
    return [value if isinstance(value, int) else None for value in values]


def _indices(x: Tensor, values: Sequence[int | None], concept: Concept) -> Tensor:
    if not x.numel() or (x.dtype == torch.bool and concept.boolean):
        return x
    if x.dtype == torch.bool:
        raise Fault(f"it holds Booleans, but the values are {listing(concept.values)}")
    if isinstance(values, range) and not x.is_floating_point():
        low, high = bounds(x)
        if low >= 0 and high < len(values):
            return x
    x = x.detach().double()
    if concept.boolean:
        refuse((x.abs() != 1) & (x != 0), x, _not_a_value("{}", concept))
        if (x == 0).any():
            refuse(x == -1, x, "{} beside 0 may mean false or unknown; use 0 and 1, or -1 and 1")
        return x == 1
    known = [torch.inf if value is None else value for value in values]
    ordered, order = torch.tensor(known, dtype=x.dtype, device=x.device).sort()
    at = torch.searchsorted(ordered, x.contiguous()).clamp_(max=len(values) - 1)
    refuse((ordered[at] != x) | x.isinf(), x, _not_a_value("{}", concept))
    return order[at]


def _named(column: np.ndarray, concept: Concept, absent: Tensor | None) -> Tensor:
    """Text as value indices, with NaN for empty cells. A Boolean's -1 stays for `_indices`."""
    flat = column.ravel().tolist()
    try:
        codes = dict.fromkeys(flat, 0.0)
    except TypeError:
        raise Fault("expected one value in each cell") from None
    for cell in codes:
        index = index_of(text(cell), concept)
        if index is not None:
            codes[cell] = index
        elif concept.boolean and text(cell) in ("-1", "-1.0"):
            codes[cell] = -1
        else:
            codes[cell] = np.nan if text(cell).casefold() in BLANKS else np.inf
    x = torch.from_numpy(np.fromiter(map(codes.get, flat), float, len(flat)).reshape(column.shape))
    if np.inf in codes.values():
        unknown = x.isinf() if absent is None else x.isinf() & ~absent.cpu()
        for index in unknown.nonzero()[:1].tolist():
            word = text(column[tuple(index)])[:60]
            hint = did_you_mean(word.casefold(), map(str, concept.values))
            raise Fault(_not_a_value(repr(word), concept) + hint, tuple(index))
    return x if absent is None else x.to(absent.device)


def _not_a_value(word: str, concept: Concept) -> str:
    if concept.boolean:
        cause = f"{word} is not a Boolean (true or false, yes or no, 1 or 0, 1 or -1)"
    else:
        cause = f"{word} is not a value of {concept.name} ({listing(concept.values)})"
    return cause + "; a network's outputs go in a _logits or _probs column" * (word == "{}")


def _shaped(x: Any, shape: tuple[int, ...], concept: Concept) -> Any:
    found = tuple(x.shape[1:])
    if found == shape:
        return x
    if found == (*shape, 1):
        return x[..., 0]
    axes = [f"{len(domain.objects)} objects of {domain.name}" for domain in concept.domains]
    if len(shape) > len(axes):
        axes.append(f"{shape[-1]} values ({listing(concept.values)})")
    wanted = " by ".join(axes) or "one entry"
    raise Fault(f"its shape is {_shape(found)}, not {_shape(shape)}: each row needs {wanted}")


def _shape(shape: tuple[int, ...]) -> str:
    return f"({', '.join(['n', *map(str, shape)])})" if shape else "(n,)"


def _either(a: Tensor | None, b: Tensor | None) -> Tensor | None:
    return b if a is None else a if b is None else a | b


def _reported(empty: Tensor | None, absent: Tensor | None) -> Tensor | None:
    """The missing cells, if there are any. An absent object's cells are not missed."""
    if empty is not None and absent is not None:
        empty = empty & ~absent
    return empty if empty is not None and empty.any() else None
