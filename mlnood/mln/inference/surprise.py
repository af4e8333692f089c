"""How surprising each atom's value is, given all else that its row holds."""

import numpy as np
import torch
from torch import Tensor

from mlnood.logic.bundle import distinct_rows
from mlnood.memory import rows_at_once, working_blocks
from mlnood.mln.arrays import starts
from mlnood.mln.inference.conditionals import Conditionals, Energies
from mlnood.mln.inference.ground_model import GroundModel
from mlnood.mln.inference.planner import Planner
from mlnood.mln.inference.question import Question
from mlnood.mln.inference.result import Quality
from mlnood.mln.inference.solving import solve

_PLAN_WORK = 500_000  # planning one atom's sum takes as long as so many values and groundings do


class Surprise:
    """Under one planner, whose weights are finite."""

    def __init__(self, planner: Planner) -> None:
        self._planner, self._grounds = planner, planner.grounds
        self._prepared: tuple[GroundModel, Conditionals, Energies] | None = None

    def __call__(self, question: Question) -> Tensor:
        """(modelled atoms, rows), NaN where an atom is missing."""
        modelled = self._grounds.modelled
        world, missing = question.world.numpy(), question.missing.numpy()
        found = np.empty((modelled, world.shape[1]))
        for rows, model in self._grounds.models(question.conditions()):
            found[:, rows] = self._with_all_known(model, world[:, rows])
            rows = rows[missing[:, rows].any(0)]
            if not len(rows):
                continue
            is_listed = _has_few_fillings(model, missing[:, rows])
            listed, planned = rows[is_listed], rows[~is_listed]
            found[:, listed] = self._by_listing(model, world[:, listed], missing[:, listed])

            # Only an atom that shares a grounding with a missing one needs a sum over that one.
            is_beside_gap = (model.neighbours @ missing[:, planned]) & ~missing[:, planned]
            facts = np.where(missing[:, planned], -1, world[:, planned]).astype(np.int32)
            for atom in np.flatnonzero(is_beside_gap[:modelled].any(1)).tolist():
                some = is_beside_gap[atom]
                found[atom, planned[some]] = self._by_inference(atom, facts[:, some])
        surprises = torch.from_numpy(found)
        surprises.masked_fill_(question.missing[:modelled], torch.nan)
        return surprises.masked_fill_(question.absent[:modelled], 0)

    def _with_all_known(self, model: GroundModel, world: np.ndarray) -> np.ndarray:
        modelled, prepared = self._grounds.modelled, self._prepared
        if prepared is None or prepared[0] is not model:
            conditionals = Conditionals(model, self._planner.weights, np.float64)
            prepared = self._prepared = model, conditionals, conditionals.of(np.arange(modelled))
        _, conditionals, energies_of = prepared
        first = model.first_value[:modelled]
        found = np.empty((modelled, world.shape[1]))
        for rows in working_blocks(world.shape[1], energies_of.memory + 3 * model.first_value[-1]):
            energies = energies_of(conditionals.one_hot(world[:, rows]), world[:, rows])
            own = np.take_along_axis(energies, first[:, None] + world[:modelled, rows], 0)
            found[:, rows] = own + _log_sums(-energies, first)
        return found

    def _by_listing(self, model: GroundModel, world: np.ndarray, missing: np.ndarray) -> np.ndarray:
        """From every way g to fill a row's gaps, which serves all of its atoms at once.

        1 / P(value | the known rest) is the mean of 1 / P(value | the known rest, g), where g is
        distributed as it is given all that is known.
        """
        choices = np.where(missing, model.sizes[:, None], 1)
        strides, counts = choices.cumprod(0) // choices, choices.prod(0)
        found = np.empty((self._grounds.modelled, len(counts)))
        batch_of = counts.cumsum() // rows_at_once(len(choices))
        for batch in np.unique(batch_of):
            rows = np.flatnonzero(batch_of == batch)
            first = starts(counts[rows])[:-1]
            row = rows.repeat(counts[rows])
            filling = np.arange(len(row)) - first.repeat(counts[rows])
            values = filling // strides[:, row] % choices[:, row]
            filled = np.where(missing[:, row], values, world[:, row])
            log_mass = -model.energy(self._planner.weights, filled)
            weighted = log_mass + self._with_all_known(model, filled)
            found[:, rows] = _log_sums(weighted.T, first).T - _log_sums(log_mass[:, None], first).T
        return found.clip(0)

    def _by_inference(self, atom: int, facts: np.ndarray) -> np.ndarray:
        """With the atom left open. A probability that underflows counts as 1e-308."""
        own_values = torch.from_numpy(self._grounds.first_value[atom] + facts[[atom]])
        facts[atom] = -1
        question, parts = Question.of_facts(self._grounds, facts), list(self._planner.plan(facts))
        answer, engines = solve(self._planner, question, parts, seed=0, needs_best=False)
        Quality.of(engines, answer.consistent, answer.error).warn()
        probs = answer.marginals.gather(0, own_values.long())[0]
        return -probs.clamp(torch.finfo(probs.dtype).tiny, 1).log().numpy()


def _has_few_fillings(model: GroundModel, missing: np.ndarray) -> np.ndarray:
    """Whether to list each row's fillings. Rows with the same gaps would share their plans."""
    _, pattern = distinct_rows(missing.T)
    work = np.bincount(pattern)[pattern] * (model.first_value[-1] + model.grounding_count)
    atoms = len(model.sizes)
    most = np.minimum(atoms * _PLAN_WORK / work, rows_at_once(atoms))
    return np.log(model.sizes) @ missing <= np.log(most)


def _log_sums(logs: np.ndarray, first: np.ndarray) -> np.ndarray:
    """log Σ exp over the runs of lines that start at `first`."""
    top = np.maximum.reduceat(logs, first)
    shifted = logs - top.repeat(np.diff(first, append=len(logs)), 0)
    return top + np.log(np.add.reduceat(np.exp(shifted), first))
