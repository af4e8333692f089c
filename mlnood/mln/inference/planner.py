"""Which engine solves which atoms of which rows.

Rows share one plan where that is cheap, since they are then solved together. Otherwise each row's
facts simplify the rules first, and what is left falls into components that are solved apart.
"""

from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

import numpy as np

from mlnood.errors import TooWideError
from mlnood.logic.bundle import equal_rows
from mlnood.mln.elimination import MAX_CELLS
from mlnood.mln.inference import trellis_builder
from mlnood.mln.inference.engine import Engine, ExactEngine
from mlnood.mln.inference.exact import Eliminating, Independent
from mlnood.mln.inference.ground_model import GroundModel
from mlnood.mln.inference.grounds import Grounds
from mlnood.mln.inference.trellis import TrellisEngine
from mlnood.mln.readings import finite_weights

METHODS = ("auto", "exact", "approximate")

# Cells for each row, up to which a shared plan beats a plan for each pattern of observed atoms,
# and up to which it beats one for each row.
_CHEAP, _AFFORDABLE = 1 << 14, 1 << 20
_MANY_ROWS = 64  # which repay building a trellis
_TINY = 10  # bits: components with no more worlds than this share one plan
_OF_TINY, _OF_SINGLES = -1, -2  # the numbers of the two parts that hold many components
_DENSEST = 24  # links for each atom; a graph with more has a treewidth above this
_KEPT_PLANS = 16
_MARGIN = 20  # nats, by which one more broken hard grounding makes a world less likely

Index = np.ndarray | slice
ALL = slice(None)


class Part(NamedTuple):
    rows: Index
    atoms: Index
    values: Index
    engine: Engine
    settled_cost: float = 0.0  # Σ w v of groundings that the facts settle, and no engine sees


class Planner:
    def __init__(
        self, grounds: Grounds, weights: np.ndarray, method: str, differentiable: bool = False
    ) -> None:
        """`differentiable` keeps to the exact engines that can be differentiated in the weights."""
        self.grounds, self.weights = grounds, weights
        self._method, self._differentiable = method, differentiable
        self._shared: dict[tuple[bytes, bool], ExactEngine | None] = {}
        self._apart: dict[tuple[bytes, bool], list[Part]] = {}

    def plan(self, facts: np.ndarray) -> Iterator[Part]:
        """Parts that cover each atom of each row once. `facts` is (atoms, rows), -1 where open."""
        is_open = facts < 0
        if is_open.all():
            yield from self._by_components(facts[:, 0], ALL, facts.shape[1])
        elif engine := self._shared_engine(np.any(is_open, axis=1), facts.shape[1], _CHEAP):
            yield Part(ALL, ALL, ALL, engine)
        else:
            for rows in equal_rows(is_open.T):
                yield from self._plan_pattern(facts[:, rows], rows)

    def _plan_pattern(self, facts: np.ndarray, rows: np.ndarray) -> Iterator[Part]:
        """For rows that observe the same atoms."""
        groups = equal_rows(facts.T)
        most_cells = _AFFORDABLE if len(groups) > 1 else _CHEAP
        if engine := self._shared_engine(facts[:, 0] < 0, len(rows), most_cells):
            yield Part(rows, ALL, ALL, engine)
            return
        for group in groups:
            yield from self._by_components(facts[:, group[0]], rows[group], len(group))

    def _shared_engine(self, free: np.ndarray, rows: int, most_cells: int) -> ExactEngine | None:
        if self._method == "approximate" or self.grounds.whole is None:
            return None
        key = free.tobytes(), rows >= _MANY_ROWS
        if key not in self._shared:
            _make_room(self._shared)
            self._shared[key] = self._exact_engine(self.grounds.whole, np.flatnonzero(free), rows)
        engine = self._shared[key]
        if isinstance(engine, Eliminating) and engine.plan.cells > most_cells:
            return None
        return engine

    def _by_components(self, facts: np.ndarray, rows: Index, count: int) -> list[Part]:
        key = facts.tobytes(), count >= _MANY_ROWS
        parts = self._apart.get(key)
        if parts is None:
            model = self.grounds.given(facts, self.weights != 0)
            parts = self.parts(model, count)
            parts[0] = parts[0]._replace(settled_cost=model.settled_cost(self.weights))
            if self.grounds.whole is not None:  # larger plans would hold too much memory
                _make_room(self._apart)
                self._apart[key] = parts
        return [part._replace(rows=rows) for part in parts]

    def parts(
        self, model: GroundModel, rows: int = 1, wanted: np.ndarray | None = None
    ) -> list[Part]:
        """For the components of a model that hold a `wanted` atom, or else for all."""
        component = model.components()
        members = np.bincount(component)
        bits = np.bincount(component, np.log2(model.sizes))
        # Each large component is a part. Single atoms make one together, and so do tiny components.
        part_of = np.where(bits > _TINY, np.arange(len(bits)), _OF_TINY)
        part_of[members == 1] = _OF_SINGLES
        is_wanted = np.ones(len(component), bool)
        if wanted is not None:
            is_wanted = np.isin(component, component[wanted])
        parts = []
        for number in np.unique(part_of[component[is_wanted]]):
            atoms = np.flatnonzero(is_wanted & (part_of[component] == number))
            engine = self._engine(model.within(atoms), np.arange(len(atoms)), rows)
            if len(atoms) == len(component):
                parts.append(Part(ALL, ALL, ALL, engine))
            else:
                parts.append(Part(ALL, atoms, model.values_of(atoms), engine))
        return parts

    def relaxed(self, model: GroundModel, free: np.ndarray) -> Engine:
        """An engine for which the hard rules are only heavier than all the others together."""
        counts = np.bincount(model.rule_of, model.times, len(self.weights))
        heavy = finite_weights(self.weights, counts) + _MARGIN * np.isinf(self.weights)
        return Planner(self.grounds, heavy, self._method)._engine(model, free, 1)

    def _engine(self, model: GroundModel, free: np.ndarray, rows: int) -> Engine:
        if all(len(bundle.diagram.layers) == 1 for bundle in model.bundles):
            return Independent(model, self.weights)
        if self._method != "approximate" and (exact := self._exact_engine(model, free, rows)):
            return exact
        if self._method == "exact":
            raise TooWideError(
                f"this cannot be computed exactly: the rules tie {len(free):,} open atoms together "
                f"so closely that the tables would need more than {MAX_CELLS:,} cells"
            )
        from mlnood.mln.inference.sampler import Sampler  # which loads scipy.sparse

        return Sampler(model, self.weights)

    def _exact_engine(self, model: GroundModel, free: np.ndarray, rows: int) -> ExactEngine | None:
        """The quicker of the two that are within their limits."""
        links = model.links[free][:, free].nnz // 2
        eliminating = None
        if links <= _DENSEST * len(free):
            eliminating = Eliminating(model, self.weights, free)
        if eliminating and eliminating.plan.too_wide:
            eliminating = None
        if eliminating and rows < _MANY_ROWS:
            return eliminating
        # A trellis reads the observed atoms too, so it gains nothing from them.
        if self._differentiable or 2 * len(free) < len(model.sizes):
            return eliminating
        if model is self.grounds.whole:
            trellis = self._trellis_of_whole
        else:
            trellis = trellis_builder.build(model, self.weights)
        if trellis is None or (eliminating and trellis.work > 8 * eliminating.plan.cells):
            return eliminating
        return TrellisEngine(model, self.weights, trellis)

    @cached_property
    def _trellis_of_whole(self) -> trellis_builder.Trellis | None:
        """It serves any pattern of observed atoms, so even a failure is worth remembering."""
        assert self.grounds.whole is not None
        return trellis_builder.build(self.grounds.whole, self.weights)


def _make_room(plans: dict) -> None:
    if len(plans) >= _KEPT_PLANS:
        plans.clear()
