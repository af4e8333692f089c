"""Whether groundings can hold together, by a SAT solver.

A diagram becomes clauses over one variable for each state: a state that is reached, with a value
that is taken, reaches the next state. An atom takes at least one value. It need not be held to
one, since a world that takes several satisfies the clauses with any one of them.
"""

from collections.abc import Iterable, Sequence
from itertools import count

from mlnood.logic import limits
from mlnood.logic.program import Grounding


class Solver:
    def __init__(self) -> None:
        from pysat.solvers import Minisat22

        self.sat = Minisat22()
        self.fresh = count(1)
        self.values: dict[int, list[int]] = {}  # for each atom, a literal for each value

    def switch(self, groundings: Iterable[Grounding]) -> int:
        """A variable which, if assumed, makes all of `groundings` hold."""
        switch = next(self.fresh)
        for _, _, atoms, diagram in groundings:
            states = [switch]
            if not atoms and not diagram.start:
                self.sat.add_clause([-switch])
            for depth, (atom, layer) in enumerate(zip(atoms, diagram.layers, strict=True), 1):
                values, rows = self._values(atom, layer.shape[1]), layer.tolist()
                last = depth == len(atoms)
                below = [] if last else [next(self.fresh) for _ in diagram.layers[depth]]
                for state, row in zip(states, rows, strict=True):
                    for value, target in zip(values, row, strict=True):
                        if not last:
                            self.sat.add_clause([-state, -value, below[target]])
                        elif not target:
                            self.sat.add_clause([-state, -value])
                states = below
        return switch

    def _values(self, atom: int, size: int) -> list[int]:
        if atom not in self.values:
            self.values[atom] = [next(self.fresh) for _ in range(size)]
            self.sat.add_clause(self.values[atom])
        return self.values[atom]

    def core(self, switches: list[int]) -> list[int] | None:
        """Some of `switches` that cannot all be on; None if they can, or the budget is spent."""
        left = limits.SOLVER_CONFLICTS - self.sat.accum_stats()["conflicts"]
        if left <= 0:
            return None
        self.sat.conf_budget(left)
        return sorted(self.sat.get_core()) if self.sat.solve_limited(switches) is False else None


def conflict(rules: Sequence[Sequence[Grounding]]) -> list[int]:
    """The positions of rules that cannot all hold, although any fewer of them could."""
    solver = Solver()
    switches = {solver.switch(groundings): index for index, groundings in enumerate(rules)}
    core = solver.core(list(switches)) or []
    for spare in core[: limits.CONFLICT_SIZE]:
        if spare in core:
            core = solver.core([switch for switch in core if switch != spare]) or core
    return [switches[switch] for switch in core]
