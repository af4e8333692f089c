"""How far a quantity lies past the threshold at which a false grounding could hold again."""

from collections.abc import Mapping
from functools import lru_cache, reduce

import numpy as np
import torch
from torch import Tensor

from mlnood.logic.program import Diagram, Program
from mlnood.logic.quantities import Cut
from mlnood.mln.arrays import constant, nonzero, starts
from mlnood.mln.intervals import Measured
from mlnood.recording import is_recording

_WIDEST = 256  # states of a layer, past which comparing each pair of them would take too long
_FARTHEST = 1e100  # of a value or a distance, so that infinite ones stay finite


class Overshoots:
    """Every place where a grounding reads a quantity, with the thresholds that matter there."""

    def __init__(self, program: Program) -> None:
        row_of = {atom: row for row, atom in enumerate(program.quantity_at)}
        self._names = [quantity.name for quantity in program.quantity_at.values()]
        tables: dict[tuple[Diagram, int, tuple[Cut, ...]], int] = {}
        uses = []
        for index, grounding in enumerate(program.groundings):
            for layer, atom in enumerate(grounding.atoms):
                if atom in row_of:
                    key = grounding.diagram, layer, program.quantity_at[atom].cuts
                    uses.append((index, row_of[atom], tables.setdefault(key, len(tables))))
        bounds = [mending_thresholds(*key) for key in tables]
        self._groundings, self._quantities, table_of = np.array(uses, np.int64).reshape(-1, 3).T
        self._first_bound = starts([len(each) for each in bounds])[table_of]
        self._bounds = np.concatenate([np.empty((0, 2)), *bounds]).T.copy()

    def total(
        self, false: Tensor, blame: Tensor, measured: Measured, spreads: Mapping[str, float]
    ) -> Tensor:
        """Σ false × blame × log(1 + distance / spread) over groundings and their quantities.

        `false` is (groundings, rows), `blame` (groundings,) and `measured` (quantities, rows).
        """
        device, rows = false.device, false.shape[1]
        groundings, quantities, first_bound, below, above = (
            constant(each, device)
            for each in (self._groundings, self._quantities, self._first_bound, *self._bounds)
        )
        spread = constant([spreads.get(name, 1.0) for name in self._names], device)[quantities]
        false = false.index_select(0, groundings)
        if is_recording():  # a graph has to take every cell
            use = torch.arange(len(groundings))[:, None].expand(-1, rows).flatten()
            row = torch.arange(rows).repeat(len(groundings))
        else:
            use, row = nonzero(false)  # few rows break any one rule

        def of_use(values: Tensor) -> Tensor:
            return values.index_select(0, use)

        cell = of_use(quantities * rows).add_(row)
        value = measured.value.view(-1).index_select(0, cell).clamp_(-_FARTHEST, _FARTHEST)
        bound = of_use(first_bound).add_(measured.interval.view(-1).index_select(0, cell))
        past_below = value - below.index_select(0, bound)
        distance = past_below.minimum(above.index_select(0, bound) - value)
        # A missing value gives NaN here, and one that no threshold would mend gives infinity.
        spreads_past = distance.nan_to_num_(0, 0).div_(of_use(spread)).clamp_(0, _FARTHEST)
        nats = spreads_past.log1p_().mul_(of_use(blame[groundings]))
        if is_recording():
            return (nats.view(len(groundings), rows) * false).sum(0)
        if false.is_floating_point():
            nats *= false[use, row]
        return nats.new_zeros(rows).index_add_(0, row, nats)


@lru_cache(maxsize=1024)
def mending_thresholds(diagram: Diagram, layer: int, cuts: tuple[Cut, ...]) -> np.ndarray:
    """For each interval of the layer's quantity, the nearest threshold below it and above it past
    which the diagram can turn from false to true, (intervals, 2). Infinite where there is none.
    """
    moves = diagram.layers[layer]
    # Neighbouring intervals that the layer treats alike form a run.
    changes = np.flatnonzero((moves[:, 1:] != moves[:, :-1]).any(0))
    of_runs = moves[:, np.r_[0, changes + 1]]
    mends = np.zeros((len(changes) + 1,) * 2, bool)  # from one run to another
    for states in of_runs:
        mends |= _can_improve(diagram, layer + 1, states)
    thresholds = np.array([cuts[change].threshold for change in changes])
    upper_ends, lower_ends = np.r_[thresholds, np.inf], np.r_[-np.inf, thresholds]
    below = np.where(np.tril(mends, -1), upper_ends, -np.inf).max(1)
    above = np.where(np.triu(mends, 1), lower_ends, np.inf).min(1)
    run_of = np.searchsorted(changes, np.arange(len(cuts) + 1))
    return np.stack([below, above], 1)[run_of]


def _can_improve(diagram: Diagram, layer: int, states: np.ndarray) -> np.ndarray:
    """For each pair of these states: can the rest of the atoms end one false and the other true?"""
    pairs = _false_and_true(diagram, layer)
    return states[:, None] != states if pairs is None else pairs[np.ix_(states, states)]


@lru_cache(maxsize=1024)
def _false_and_true(diagram: Diagram, layer: int) -> np.ndarray | None:
    """The same for all states before a layer; None if the diagram is too wide to tell."""
    pairs = np.array([[False, True], [False, False]])
    for moves in reversed(diagram.layers[layer:]):
        if len(moves) > _WIDEST:
            return None
        by_value = (pairs[np.ix_(targets, targets)] for targets in np.unique(moves.T, axis=0))
        pairs = reduce(np.logical_or, by_value)
    return pairs
