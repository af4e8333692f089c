"""Atoms and their values in words, for explanations."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from mlnood.data import Evidence
from mlnood.display import listing
from mlnood.logic.assembly import cell_name
from mlnood.logic.program import Grounding, Program
from mlnood.logic.quantities import leaves, show_constant
from mlnood.mln.network import GroundNetwork
from mlnood.mln.overshoot import mending_thresholds

_NAMED = 4  # of the numbers that a quantity is computed from


def fact(program: Program, atom: int, value: int) -> str:
    """That an atom has a value, as a formula."""
    concept = program.atoms[atom].concept
    if atom in program.quantity_at:  # its values are formulas themselves
        return str(concept.values[value])
    if concept.boolean:
        return str(program.atoms[atom]) if value else f"not {program.atoms[atom]}"
    return f"{program.atoms[atom]} = {concept.values[value]}"


def confidence(probs: np.ndarray, value: int) -> str:
    """The networks' probability for a value; nothing for one that was observed."""
    if probs[value] and np.count_nonzero(probs) == 1:
        return ""
    return _percent(probs[value])


def _percent(probability: float) -> str:
    return f" ({probability:.0%})" if probability >= 0.01 else f" ({100 * probability:.1g}%)"


class Numbers:
    """The numbers and quantities of a batch of rows."""

    def __init__(self, network: GroundNetwork, evidence: Evidence) -> None:
        self._program = network.program
        # Copies, since the words are composed later, when the user's arrays may have changed.
        self._numbers = {
            name: (each.number, each.value.reshape(evidence.rows, -1).numpy(force=True).copy())
            for name, each in evidence.numbers.items()
        }
        if self._program.quantity_at:
            self._values = network.measure(evidence).value.cpu().numpy()
            self._stds = network.deviations(evidence).cpu().numpy()

    @cached_property
    def _index(self) -> dict[int, int]:
        return {atom: index for index, atom in enumerate(self._program.quantity_at)}

    def value(self, row: int, atom: int) -> str:
        """Such as "speed = 110 ± 10"."""
        quantity, index = self._program.quantity_at[atom], self._index[atom]
        thresholds = [cut.threshold for cut in quantity.cuts]
        text = f"{quantity.name} = {_short(self._values[index, row], thresholds)}"
        return f"{text} ± {_short(std)}" if (std := self._stds[index, row]) else text

    def breach(
        self, row: int, grounding: Grounding, layer: int, interval: int, probs: np.ndarray
    ) -> str:
        """Such as "level = 0.41, above 0.35 by 0.06", if that interval breaks the grounding."""
        atom = grounding.atoms[layer]
        quantity, value = self._program.quantity_at[atom], self._values[self._index[atom], row]
        bounds = mending_thresholds(grounding.diagram, layer, quantity.cuts)
        low, high = bounds[interval]
        text = self.value(row, atom)
        if low < high and np.isfinite([low, high]).any():
            text += f", {_past(value, low, high)}"
        if np.count_nonzero(probs) > 1:
            text += _percent(probs[(bounds == bounds[interval]).all(1)].sum())
        return text + self._sources(row, atom)

    def _sources(self, row: int, atom: int) -> str:
        """The numbers that a quantity is computed from, unless it is one of them."""
        quantity, sources = self._program.quantity_at[atom], {}
        for leaf in leaves(quantity.expression):
            if leaf.kind == "number":
                number, values = self._numbers[leaf.name]
                sources[cell_name(number, leaf.cell)] = _short(values[row, leaf.cell])
        if not sources or quantity.name in sources:
            return ""
        return f" ({listing((f'{name} = {value}' for name, value in sources.items()), _NAMED)})"


def _past(value: float, low: float, high: float) -> str:
    """Where a value lies, by the nearer end of the stretch in which it breaks a rule."""
    nearer_low = np.isinf(high) or (np.isfinite(low) and value - low <= high - value)
    if nearer_low:
        side, other_side, threshold, distance = "above", "below", low, value - low
    else:
        side, other_side, threshold, distance = "below", "above", high, high - value
    if distance < 0:  # only its doubt reaches that far
        return f"perhaps {side} {show_constant(threshold)}"
    if distance <= 1e-7 * abs(threshold) and np.float32(value) == np.float32(threshold):
        return f"not {other_side} {show_constant(threshold)}"
    return f"{side} {show_constant(threshold)} by {_short(distance)}"


def _short(value: float, thresholds: Sequence[float] = ()) -> str:
    """Four digits, or as many as the whole part has, or as it takes to tell it from a threshold."""
    digits = max(4, len(f"{abs(value):.0f}")) if abs(value) < 1e15 else 4
    while digits < 7 and float(f"{value:.{digits}g}") in thresholds:
        digits += 1
    return f"{value + 0.0:.{digits}g}"
