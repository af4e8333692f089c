"""Exact probabilities under the MLN. A query visits only the components that it touches."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from mlnood.display import listing
from mlnood.errors import SettingError
from mlnood.logic.conditioning import conditioned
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
        facts: Mapping[int, int],
    ) -> None:
        """`facts` has the values of given atoms: of all those that the answer depends on."""
        self.facts = facts
        required = [part for formula in formulas for part in _conjuncts(formula)]
        groundings = [*network.program.groundings, *required]
        if facts:
            groundings = conditioned(groundings, facts)
        # Linking neighbours is enough to find components, and stays linear for long formulas.
        reads = [[atom for atom in each.atoms if atom < network.modelled] for each in groundings]
        links = (read[i : i + 2] for read in reads for i in range(len(read)))
        graph, wanted = interaction_graph(range(network.modelled), links), set(atoms)
        free = {atom for part in components(graph) if not wanted.isdisjoint(part) for atom in part}
        kept = [
            each
            for each in groundings
            if each.rule < 0 or not each.atoms or not free.isdisjoint(each.atoms)
        ]
        if unknown := sorted({atom for each in kept for atom in each.atoms} - free):
            names = listing(network.program.atoms[atom] for atom in unknown)
            raise SettingError(
                f"the model gives no probability to what is given, and {names} must be known "
                f"for {question}: pass given= a formula that fixes the value of each"
            )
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
        if not sizes:
            return torch.empty(0, dtype=torch.float64)
        unary = torch.zeros(sum(sizes), 1, dtype=torch.float64, requires_grad=True)
        total = self.plan.log_sum(self._weights(weights), unary=unary.split(sizes))
        return torch.autograd.grad(total, unary)[0][:, 0]

    def sample(self, weights: np.ndarray, count: int, generator: torch.Generator) -> Tensor:
        """Worlds, (atoms, count), in the smallest type that holds them."""
        dtype = torch.uint8 if max(self.plan.factors.sizes) <= 256 else torch.int32
        draws = self.plan.sample(self._weights(weights), count, generator)
        worlds = torch.cat([some.to(dtype) for some in draws], 1)
        for atom, value in self.facts.items():
            worlds[atom] = value
        return worlds


def given_facts(network: GroundNetwork, formula: Grounding) -> dict[int, int]:
    """The given atoms to which a formula leaves only one value."""
    facts, live = {}, can_reach(formula.diagram, True)
    for index, (atom, layer) in enumerate(zip(formula.atoms, formula.diagram.layers, strict=True)):
        [values] = live[index + 1][layer].any(0).nonzero()
        if atom >= network.modelled and len(values) == 1:
            facts[atom] = int(values[0])
    return facts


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
