"""What a sampler prepares once for a model: the steps of a Gibbs sweep, its blocks and groups."""

from typing import NamedTuple

import numpy as np

from mlnood.mln.inference.blocks import Blocks
from mlnood.mln.inference.conditionals import Conditionals, Energies
from mlnood.mln.inference.ground_model import GroundModel
from mlnood.mln.inference.groups import Group, tied_groups

SUREST = 200  # nats: evidence that is firmer than this, yet not certain, is taken as this firm


class Step(NamedTuple):
    """Atoms of one size that share no grounding, and so can be drawn together."""

    atoms: np.ndarray
    values: np.ndarray
    energies: Energies


class Moves:
    def __init__(self, model: GroundModel, weights: np.ndarray) -> None:
        tied = tied_groups(model, weights)
        blocks = self.blocks = Blocks(model, weights, apart=tied)
        model = self.model = blocks.model
        self.hard = np.isinf(weights)
        self.has_hard = bool(self.hard[model.rule_of].any())
        soft = np.where(self.hard, 0, weights)
        # No change of one atom can gain as much as breaking a hard rule costs.
        heavy = 30 + SUREST * blocks.largest + _strongest_pull(model, soft)
        self.finite_weights = np.where(self.hard, heavy, weights)
        self.conditionals = Conditionals(model, self.finite_weights, np.float32)
        kinds = _colours(model) * (model.sizes.max() + 1) + model.sizes
        members = [np.flatnonzero(kinds == kind) for kind in np.unique(kinds)]
        self.steps = [Step(a, model.values_of(a), self.conditionals.of(a)) for a in members]
        self.groups = []
        for atoms in tied:
            # A whole group can gain more from a broken hard rule than one atom can.
            heavier = np.where(self.hard, heavy * len(atoms), weights)
            self.groups.append(Group(model, heavier, blocks.block_of[atoms]))
        self.heaviest = np.abs(self.finite_weights[model.rule_of] * model.times).max(initial=1)


def _colours(model: GroundModel) -> np.ndarray:
    """A greedy colouring, in which atoms that share a grounding differ."""
    graph = model.neighbours
    degrees = np.diff(graph.indptr)
    colours = np.full(len(degrees), -1)
    for atom in np.argsort(-degrees, kind="stable").tolist():
        neighbours = graph.indices[graph.indptr[atom] : graph.indptr[atom + 1]]
        taken = np.bincount(colours[neighbours] + 1, minlength=len(neighbours) + 2)
        colours[atom] = taken[1:].argmin()
    return colours


def _strongest_pull(model: GroundModel, weights: np.ndarray) -> float:
    """The most that a change of one atom could gain under these weights."""
    pulls = np.zeros(len(model.sizes))
    for bundle in model.bundles:
        np.add.at(pulls, bundle.atoms, np.abs(weights[bundle.rules] * bundle.times)[:, None])
    return float(pulls.max())
