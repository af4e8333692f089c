"""How surprising each atom's value is, given all else that its row holds."""

import numpy as np
import torch
from torch import Tensor

from mlnood.memory import working_blocks
from mlnood.mln.inference.ground import GroundModel
from mlnood.mln.inference.planner import Planner
from mlnood.mln.inference.question import Question
from mlnood.mln.inference.solving import log_mass


def surprise(planner: Planner, question: Question) -> Tensor:
    """(modelled atoms, rows), NaN where an atom is missing. The planner's weights are finite."""
    grounds, seen = question.grounds, question.seen()
    found = np.empty((grounds.modelled, seen.shape[1]))
    for rows, model in grounds.models(question.conditions()):
        world, missing = question.world[:, rows].numpy(), question.missing[:, rows].numpy()
        found[:, rows] = _with_all_known(model, planner.weights, world, grounds.modelled)
        if not missing.any():
            continue
        # An atom that shares a grounding with a missing one needs a sum over that one's values.
        is_beside_gap = (model.graph(complete=True) @ missing) & ~missing
        for atom in np.flatnonzero(is_beside_gap[: grounds.modelled].any(1)):
            some = rows[is_beside_gap[atom]]
            facts = seen[:, some]
            with_value = log_mass(planner, facts)
            facts[atom] = -1
            found[atom, some] = (log_mass(planner, facts) - with_value).clamp(min=0).numpy()
    surprises = torch.from_numpy(found)
    surprises[question.missing[: grounds.modelled]] = torch.nan
    surprises[question.absent[: grounds.modelled]] = 0
    return surprises


def _with_all_known(
    model: GroundModel, weights: np.ndarray, world: np.ndarray, modelled: int
) -> np.ndarray:
    from mlnood.mln.inference.conditionals import Conditionals  # which loads scipy.sparse

    conditionals = Conditionals(model, weights, np.float64)
    energies_of = conditionals.of(np.arange(modelled))
    first, sizes = model.first_value[:modelled], model.sizes[:modelled]
    found = np.empty((modelled, world.shape[1]))
    for rows in working_blocks(world.shape[1], energies_of.memory + 3 * model.first_value[-1]):
        energies = energies_of(conditionals.one_hot(world[:, rows]), world[:, rows])
        own = np.take_along_axis(energies, first[:, None] + world[:modelled, rows], 0)
        least = np.minimum.reduceat(energies, first)
        total = np.add.reduceat(np.exp(least.repeat(sizes, 0) - energies), first)
        found[:, rows] = own - least + np.log(total)
    return found
