"""Questions in the rule language, given a formula or a row of data.

What is given simplifies the rules first, and a question visits only the components that it touches.
"""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from itertools import pairwise
from math import exp
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mlnood.checks import check_choice
from mlnood.data import as_table
from mlnood.display import listing
from mlnood.errors import DataError, RuleError, SettingError
from mlnood.logic.bundle import bundled
from mlnood.logic.conditioning import conditioned
from mlnood.logic.program import Diagram, Grounding
from mlnood.logic.satisfy import Undecided, nearby_world
from mlnood.mln.factors import can_reach
from mlnood.mln.inference.calls import Inference
from mlnood.mln.inference.engine import RULED_OUT
from mlnood.mln.inference.ground_model import GroundModel
from mlnood.mln.inference.planner import METHODS, Part, Planner
from mlnood.mln.inference.question import Question, places
from mlnood.mln.inference.result import Quality, QueryResult
from mlnood.mln.inference.solving import log_sum, share, solve
from mlnood.schema import Concept

_KEPT_ANSWERS = 64


class Conditioned:
    """The MLN under fixed weights, on the worlds that agree with a formula, a row or nothing."""

    def __init__(
        self, inference: Inference, weights: np.ndarray, temperatures: dict[str, float], given: Any
    ) -> None:
        self._rules = inference.rules
        self._weights = np.append(weights, np.inf)  # a formula is one more hard rule
        formula = None
        if given is None or isinstance(given, str):
            grounds = inference.grounds(frozenset())
            facts = np.full(len(grounds.sizes), -1, np.int32)
            if given is not None:
                formula = self._rules.query(given)
                _fill_facts(formula, facts)
            question = Question.of_facts(grounds, facts[:, None])
        else:
            question = _row_as_question(inference, given, temperatures)
            grounds, facts = question.grounds, question.facts()[:, 0]
        self._grounds, self._question, self._facts = grounds, question, facts
        self._has_unknown_given = bool((facts[grounds.modelled :] < 0).any())
        self._model = self._with(self._of_rules(weights), self._required(formula))
        what = f"'{given}'" if isinstance(given, str) else "the evidence"
        self._impossible = f"no world satisfies {what} and the hard rules"
        self._check_possible()
        self._parts: dict[str, list[Part]] = {}
        self.probability = lru_cache(_KEPT_ANSWERS)(self._probability)

    def log_partition(self) -> float:
        weights, rules = self._weights[:-1], self._rules
        given = {concept.name for concept in rules.concepts if concept.given}
        given |= {number.name for number in rules.numbers if number.given}
        read = [rule.reads for rule in rules]
        reads_only_given = np.array([bool(names) and names <= given for names in read], bool)
        counted = np.isfinite(weights) & ~reads_only_given
        if_all_held = weights[counted] @ self._grounds.groundings_per_rule[counted]
        settled = self._model.settled_cost(np.append(np.where(counted, weights, 0), 0))
        total = log_sum(self._all_parts("exact"), self._question).item()
        # A row's outputs enter as probabilities, but their potentials are not normalised.
        unary, first = self._question.unary[:, 0].numpy(), self._grounds.first_value[:-1]
        excess = np.logaddexp.reduceat(unary, first)[~self._question.missing[:, 0].numpy()].sum()
        return float(if_all_held - settled + total - excess)

    def _probability(self, query: str) -> float:
        conjuncts = self._required(self._rules.query(query))
        if not all(each.atoms for each in conjuncts):
            return 0.0
        read = np.array([atom for each in conjuncts for atom in each.atoms], np.int64)
        with_query = self._plan(self._with(self._model, conjuncts), read, "exact")
        touched = np.zeros(len(self._facts), bool)
        for part in with_query:
            touched[part.atoms] = True
        without_query = self._plan(self._model, np.flatnonzero(touched), "exact")
        of_all = log_sum(without_query, self._question).item()
        if of_all == -np.inf:
            raise RuleError(self._impossible)
        return min(1.0, exp(log_sum(with_query, self._question).item() - of_all))

    def marginals(self, method: str, seed: int) -> QueryResult:
        planner = Planner(self._grounds, self._weights, method)
        parts = self._all_parts(method)
        answer, engines = solve(planner, self._question, parts, seed, needs_best=False)
        concepts, marginals = self._grounds.modelled_concepts, {}
        for concept, (_, values) in zip(concepts, places(concepts), strict=True):
            by_value = answer.marginals[values].view(*concept.shape, -1)
            marginals[concept.name] = by_value[..., 1] if concept.boolean else by_value
        return QueryResult(marginals, Quality.of(engines, answer.consistent, answer.error))

    def sample(self, count: int, method: str, seed: int) -> QueryResult:
        question, parts = self._question, self._all_parts(method)
        dtype = torch.uint8 if self._grounds.sizes.max() <= 256 else torch.int32
        worlds = question.world.to(dtype).repeat(1, count)
        seeds = np.random.default_rng(seed).integers(2**63, size=len(parts)).tolist()
        error = 0.0
        for part, own_seed in zip(parts, seeds, strict=True):
            unary, world = share(part, question.unary, question.world)
            drawn, own_error = part.engine.sample(unary, world, count, own_seed)
            worlds[part.atoms] = drawn.to(dtype)
            error = max(error, own_error)
        engines, consistent = [part.engine for part in parts], torch.ones(1, dtype=torch.bool)
        quality = Quality.of(engines, consistent, torch.tensor([error]))
        return QueryResult(self._as_data(worlds), quality)

    def _as_data(self, worlds: Tensor) -> dict[str, Any]:
        """With the given concepts that are known. Of a quantity there is only the interval."""
        program, columns = self._grounds.network.program, {}
        given_quantities = [quantity.concept for quantity in program.given_quantities]
        concepts = [*self._grounds.modelled_concepts, *program.given, *given_quantities]
        concepts += program.masks
        for concept, (atoms, _) in zip(concepts, places(concepts), strict=True):
            if atoms.start >= program.modelled and (self._facts[atoms] < 0).any():
                continue
            indices = worlds[atoms].T.reshape(-1, *concept.shape).long()
            if atoms.start in program.quantity_at:
                columns[f"{concept.name}_interval"] = np.array(concept.values)[indices.numpy()]
            else:
                columns[concept.name] = _as_column(concept, indices)
        return columns

    def _all_parts(self, method: str) -> list[Part]:
        check_choice("method", method, METHODS)
        if method not in self._parts:
            self._parts[method] = self._plan(self._model, np.arange(self._grounds.modelled), method)
        return self._parts[method]

    def _plan(self, model: GroundModel, wanted: np.ndarray, method: str) -> list[Part]:
        if self._has_unknown_given:
            self._check_known(model, wanted)
        return Planner(self._grounds, self._weights, method).parts(model, wanted=wanted)

    def _of_rules(self, weights: np.ndarray) -> GroundModel:
        """Groundings that read only unknown given atoms say nothing of the modelled ones."""
        model, bundles = self._grounds.given(self._facts, weights != 0), []
        for bundle in model.bundles:
            reads_modelled = np.any(bundle.atoms < self._grounds.modelled, axis=1)
            bundles.append(bundle.take(reads_modelled) if bundle.diagram.layers else bundle)
        return GroundModel(model.sizes, bundles)

    def _required(self, formula: Grounding | None) -> list[Grounding]:
        """What the facts leave of a formula, as hard groundings."""
        if formula is None:
            return []
        known = {atom: int(self._facts[atom]) for atom in formula.atoms if self._facts[atom] >= 0}
        left = conditioned([formula._replace(rule=len(self._rules))], known)
        return [conjunct for each in left for conjunct in _conjuncts(each)]

    def _with(self, model: GroundModel, required: list[Grounding]) -> GroundModel:
        return GroundModel(model.sizes, [*model.bundles, *bundled(required)])

    def _check_possible(self) -> None:
        is_hard = np.isinf(self._weights)
        hard = [bundle.take(is_hard[bundle.rules]) for bundle in self._model.bundles]
        hard = [bundle for bundle in hard if len(bundle.atoms)]
        if not hard:
            return
        allowed = (self._question.unary[:, 0] > RULED_OUT).numpy()
        start = self._question.world[:, 0].numpy()
        with suppress(Undecided):  # an engine may still tell
            if nearby_world(hard, start, np.split(allowed, self._model.first_value[1:-1])) is None:
                raise RuleError(self._impossible)

    def _check_known(self, model: GroundModel, wanted: np.ndarray) -> None:
        component = model.components()
        is_needed = np.isin(component, component[wanted]) & (self._facts < 0)
        is_needed[: self._grounds.modelled] = False
        if is_needed.any():
            atoms = self._grounds.network.program.atoms
            names = listing(atoms[atom] for atom in np.flatnonzero(is_needed))
            raise SettingError(
                f"the model gives no probability to what is given, and {names} must be known for "
                "this: pass given= a row of data, or a formula that fixes the value of each"
            )


def _row_as_question(inference: Inference, row: Any, temperatures: dict[str, float]) -> Question:
    table = as_table(row)
    if table.rows != 1:
        raise DataError(f"given= takes one row, not {table.rows:,}; infer(data) takes many")
    evidence = inference.read(table, gaps=True)
    question = Question.of(inference.grounds(evidence.masked), evidence, temperatures)
    return replace(question, unary=question.unary.double())


def _as_column(concept: Concept, indices: Tensor) -> Any:
    """In data, a whole number stands for itself, and any other value is given by its index."""
    numbered = [isinstance(value, int) for value in concept.values]
    if all(numbered):
        return torch.tensor(concept.values)[indices]
    if any(numbered):
        return np.array([str(value) for value in concept.values])[indices.numpy()]
    return indices


def _fill_facts(formula: Grounding, facts: np.ndarray) -> None:
    """Write in each atom to which the formula leaves only one value."""
    live = can_reach(formula.diagram, True)[1:]
    for atom, layer, can_hold in zip(formula.atoms, formula.diagram.layers, live, strict=True):
        values = np.flatnonzero(can_hold[layer].any(0))
        if len(values) == 1:
            facts[atom] = values[0]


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
