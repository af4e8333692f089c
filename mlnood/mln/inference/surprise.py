"""How surprising each atom's value is, given all else that its row holds."""

import numpy as np
import torch
from torch import Tensor

from mlnood.memory import working_blocks
from mlnood.mln.inference.conditionals import Conditionals, Energies
from mlnood.mln.inference.ground import GroundModel
from mlnood.mln.inference.planner import Planner
from mlnood.mln.inference.question import Question
from mlnood.mln.inference.result import Quality
from mlnood.mln.inference.solving import solve


class Surprise:
    """Under one planner, whose weights are finite."""

    def __init__(self, planner: Planner) -> None:
        self._planner, self._grounds = planner, planner.grounds
        self._prepared: tuple[GroundModel, Conditionals, Energies] | None = None

    def __call__(self, question: Question) -> Tensor:
        """(modelled atoms, rows), NaN where an atom is missing."""
        modelled = self._grounds.modelled
        found = np.empty((modelled, question.world.shape[1]))
        for rows, model in self._grounds.models(question.conditions()):
            found[:, rows] = self._with_all_known(model, question.world.numpy()[:, rows])
            missing = question.missing.numpy()[:, rows]
            if not missing.any():
                continue
            # An atom that shares a grounding with a missing one needs a sum over that one's values.
            is_beside_gap = (model.neighbours @ missing) & ~missing
            seen = question.seen()
            for atom in np.flatnonzero(is_beside_gap[:modelled].any(1)).tolist():
                some = rows[is_beside_gap[atom]]
                found[atom, some] = self._with_gaps(atom, seen[:, some])
        surprises = torch.from_numpy(found)
        surprises.masked_fill_(question.missing[:modelled], torch.nan)
        return surprises.masked_fill_(question.absent[:modelled], 0)

    def _with_all_known(self, model: GroundModel, world: np.ndarray) -> np.ndarray:
        modelled, prepared = self._grounds.modelled, self._prepared
        if prepared is None or prepared[0] is not model:
            conditionals = Conditionals(model, self._planner.weights, np.float64)
            prepared = self._prepared = model, conditionals, conditionals.of(np.arange(modelled))
        _, conditionals, energies_of = prepared
        first, sizes = model.first_value[:modelled], model.sizes[:modelled]
        found = np.empty((modelled, world.shape[1]))
        for rows in working_blocks(world.shape[1], energies_of.memory + 3 * model.first_value[-1]):
            energies = energies_of(conditionals.one_hot(world[:, rows]), world[:, rows])
            own = np.take_along_axis(energies, first[:, None] + world[:modelled, rows], 0)
            least = np.minimum.reduceat(energies, first)
            total = np.add.reduceat(np.exp(least.repeat(sizes, 0) - energies), first)
            found[:, rows] = own - least + np.log(total)
        return found

    def _with_gaps(self, atom: int, facts: np.ndarray) -> np.ndarray:
        """By inference, with the atom left open. A probability that underflows counts as 1e-308."""
        own_values = torch.from_numpy(self._grounds.first_value[atom] + facts[[atom]])
        facts[atom] = -1
        question, parts = Question.of_facts(self._grounds, facts), list(self._planner.plan(facts))
        answer, engines = solve(self._planner, question, parts, seed=0, needs_best=False)
        Quality.of(engines, answer.consistent, answer.error).warn()
        probs = answer.marginals.gather(0, own_values.long())[0]
        return -probs.clamp(torch.finfo(probs.dtype).tiny, 1).log().numpy()
