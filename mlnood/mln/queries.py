"""Exact probabilities under the MLN. A query visits only the components that it touches."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from mlnood.logic.program import Diagram, Grounding
from mlnood.mln.arrays import constant, gradients
from mlnood.mln.elimination import Elimination
from mlnood.mln.factors import IMPOSSIBLE, can_reach
from mlnood.mln.network import GroundNetwork
from mlnood.mln.ordering import components, interaction_graph


class Restriction:
    """The MLN on the worlds where some formulas hold, over the components that hold `atoms`."""

    def __init__(
        self,
        network: GroundNetwork,
        formulas: Sequence[Grounding],
        atoms: Iterable[int],
        question: str,
    ) -> None:
        required = [part for formula in formulas for part in _conjuncts(formula)]
        groundings = [*network.program.groundings, *required]
        # Linking neighbours is enough to find components, and stays linear for long formulas.
        links = (each.atoms[i : i + 2] for each in groundings for i in range(len(each.atoms)))
        graph, wanted = interaction_graph(range(network.modelled), links), set(atoms)
        free = {atom for part in components(graph) if not wanted.isdisjoint(part) for atom in part}
        kept = [each for each in groundings if not each.atoms or each.atoms[0] in free]
        self.plan = Elimination(kept, network.sizes, free).require_exact(question)
        self._rule_of = np.array([each.rule for each in kept], np.int64)

    def _weights(self, weights: np.ndarray) -> Tensor:
        # The required formulas are numbered as rule -1.
        finite = np.append(weights, np.inf).clip(max=IMPOSSIBLE)
        return constant(finite[self._rule_of, None])

    def log_sum(self, weights: np.ndarray) -> float:
        """log Σ exp(−Σ w v); minus infinity if no world is left."""
        value = self.plan.log_sum(self._weights(weights)).item()
        return value if value > -IMPOSSIBLE / 2 else -np.inf

    @gradients()
    def marginals(self, weights: np.ndarray) -> Tensor:
        """The probability of each value of each atom, end to end."""
        sizes = [self.plan.factors.sizes[atom] for atom in self.plan.free]
        unary = torch.zeros(sum(sizes), 1, dtype=torch.float64, requires_grad=True)
        total = self.plan.log_sum(self._weights(weights), unary=unary.split(sizes))
        return torch.autograd.grad(total, unary)[0][:, 0]

    def sample(self, weights: np.ndarray, count: int, generator: torch.Generator) -> Tensor:
        """Worlds, (atoms, count), in the smallest type that holds them."""
        dtype = torch.uint8 if max(self.plan.factors.sizes) <= 256 else torch.int32
        draws = self.plan.sample(self._weights(weights), count, generator)
        return torch.cat([worlds.to(dtype) for worlds in draws], 1)


def _conjuncts(formula: Grounding) -> Iterator[Grounding]:
    """Cut a formula wherever all its true paths meet, so that `a and b` does not tie a to b."""
    layers, live = formula.diagram.layers, can_reach(formula.diagram, True)
    if not layers or not live[0].all():
        yield formula
        return
    cuts = [index for index, states in enumerate(live) if states.sum() == 1]
    for start, stop in pairwise(cuts):
        part = list(layers[start:stop])
        part[0] = part[0][live[start]]
        part[-1] = live[stop][part[-1]].astype(np.int64)
        yield Grounding(formula.rule, (), formula.atoms[start:stop], Diagram(0, tuple(part)))
