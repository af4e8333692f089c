"""Groundings with some of their atoms fixed, as given facts and queries fix them."""

from collections.abc import Iterable, Mapping
from functools import lru_cache

from mlnood.logic.diagrams import Forest
from mlnood.logic.program import Diagram, Grounding


def conditioned(groundings: Iterable[Grounding], known: Mapping[int, int]) -> list[Grounding]:
    """With each `known` atom at its value, less the groundings that then always hold.

    The others read only the atoms that still matter: none, if they can no longer hold.
    """
    left = []
    for grounding in groundings:
        rule, binding, atoms, diagram = grounding
        if not known.keys().isdisjoint(atoms):
            layers, diagram = _restricted(diagram, tuple([known.get(atom) for atom in atoms]))
            atoms = tuple([atoms[layer] for layer in layers])
        if atoms or not diagram.start:
            left.append(Grounding(rule, binding, atoms, diagram))
    return left


@lru_cache(maxsize=4096)
def _restricted(
    diagram: Diagram, values: tuple[int | None, ...]
) -> tuple[tuple[int, ...], Diagram]:
    """The layers that still matter when some have these values, and the diagram over them."""
    forest = Forest()
    below = [0, 1]  # the node for each state after the layer
    for level in reversed(range(len(values))):
        rows, value = diagram.layers[level].tolist(), values[level]
        if value is None:
            below = [forest.node(level, tuple([below[state] for state in row])) for row in rows]
        else:
            below = [below[row[value]] for row in rows]
    return forest.layered(below[diagram.start])
