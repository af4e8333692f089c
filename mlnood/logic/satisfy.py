"""Whether groundings can hold together, by a SAT solver.

A diagram becomes clauses over one variable for each state: a state that is reached, with a value
that is taken, reaches the next state. An atom takes at least one value. It need not be held to
one, since a world that takes several satisfies the clauses with any one of them.
"""

from collections.abc import Iterable, Sequence
from itertools import count

import numpy as np

from mlnood.logic import limits
from mlnood.logic.bundle import Bundle, bundled
from mlnood.logic.program import Grounding

_ROUNDS = 30  # of adding only what is broken, after which the solver gets every grounding


class Undecided(Exception):
    """The solver spent its budget, and found neither a world nor that there is none."""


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

    def read_world(self, world: np.ndarray) -> None:
        """Write the last solution into `world`, keeping each value that it allows."""
        true = set(self.sat.get_model())
        for atom, literals in self.values.items():
            if literals[world[atom]] not in true:
                world[atom] = [literal in true for literal in literals].index(True)

    def core(self, switches: list[int]) -> list[int] | None:
        """Some of `switches` that cannot all be on; None if they can, or the budget is spent."""
        left = limits.SOLVER_CONFLICTS - self.sat.accum_stats()["conflicts"]
        if left <= 0:
            return None
        self.sat.conf_budget(left)
        return sorted(self.sat.get_core()) if self.sat.solve_limited(switches) is False else None


def nearby_world(
    bundles: Sequence[Bundle], start: np.ndarray, allowed: Sequence[np.ndarray] | None = None
) -> np.ndarray | None:
    """A world in which all groundings hold; None if there is none. It may raise `Undecided`.

    The solver is only told of the groundings that the world so far breaks, which are usually few.
    `allowed` marks the values that each atom may take.
    """
    solver, world = Solver(), start.copy()
    for attempt in count():
        broken = [bundle.take(bundle.is_false(world[:, None])[:, 0]) for bundle in bundles]
        if not any(len(bundle.atoms) for bundle in broken):
            break
        added = bundles if attempt == _ROUNDS else broken
        seen = len(solver.values)
        solver.sat.add_clause([solver.switch(g for each in added for g in each.groundings())])
        for atom, literals in list(solver.values.items())[seen:]:
            solver.sat.set_phases([x if i == start[atom] else -x for i, x in enumerate(literals)])
            if allowed is not None:
                ruled_out = np.array(literals)[~allowed[atom]]
                solver.sat.append_formula((-ruled_out[:, None]).tolist())
        solver.sat.conf_budget(limits.SOLVER_CONFLICTS)
        is_satisfiable = solver.sat.solve_limited()
        if is_satisfiable is None:
            raise Undecided
        if not is_satisfiable:
            return None
        solver.read_world(world)
    return world


def conflict(rules: Sequence[Sequence[Grounding]]) -> list[int]:
    """The positions of rules that cannot all hold, although any fewer of them could."""
    bundles = bundled(grounding for groundings in rules for grounding in groundings)
    atoms = np.concatenate([[0], *(bundle.atoms.ravel() for bundle in bundles)])
    try:
        if nearby_world(bundles, np.zeros(np.ptp(atoms) + 1, np.int64)) is not None:
            return []
    except Undecided:
        return []
    solver = Solver()
    switches = {solver.switch(groundings): index for index, groundings in enumerate(rules)}
    core = solver.core(list(switches)) or []
    for spare in core[: limits.CONFLICT_SIZE]:
        if spare in core:
            core = solver.core([switch for switch in core if switch != spare]) or core
    return [switches[switch] for switch in core]
