"""Fit weights to labels, and fit rules that are too large to ground without their evidence."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict
from typing import Any

import numpy as np
import sympy

from mlnood.errors import DataError, TooWideError
from mlnood.logic import Prior, Rule, Rules
from mlnood.mln.fit import FitResult
from mlnood.mln.inference.exact import Eliminating
from mlnood.mln.inference.ground_model import GroundModel
from mlnood.mln.inference.labels import ExactTerms, Examples, PseudoTerms, Tally, pseudo_terms
from mlnood.mln.inference.planner import Part, Planner
from mlnood.mln.inference.result import LabelFit
from mlnood.mln.likelihood import Likelihood
from mlnood.mln.pseudo import PseudoLikelihood, Terms

# An inverse temperature is expected to be near 1, and is kept above 0.
_SCALE_PRIOR, _LEAST_SCALE = Prior("normal", 1, 1), 1e-3
# Exact fitting is chosen while one pass over the data costs no more than either of these.
_COST_OF_PASS, _COST_OF_ROW = 1 << 28, 1 << 14


def output_feature(concept: str) -> Rule:
    """Stands for an output's log-probabilities among the rules. Its weight is 1 / temperature."""
    return Rule(sympy.true, concept, prior=_SCALE_PRIOR)


def with_temperatures(fit: FitResult, rules: int) -> LabelFit:
    """From a fit whose weights go on, after those of the rules, with the outputs'."""
    found = asdict(fit)
    scales = zip(fit.labels[rules:], fit.weights[rules:], strict=True)
    temperatures = {name: 1 / max(scale, _LEAST_SCALE) for name, scale in scales}
    of_rules = {key: found[key][:rules] for key in ("labels", "weights", "broken")}
    return LabelFit(**found | of_rules, temperatures=temperatures)


def likelihood(rules: Rules, batches: Sequence[Examples], outputs: int, method: str) -> Likelihood:
    hard = np.array([rule.hard for rule in rules], bool)
    plans = None if method == "pseudo" else _exact_plans(batches, hard, method)
    of_features = np.pad(hard, (0, outputs))
    if plans:
        exact = [ExactTerms(each, plan, hard) for each, plan in zip(batches, plans, strict=True)]
        usable = [terms.usable.numpy() for terms in exact]
        worlds = (
            (model, examples.truth.numpy()[:, rows[is_usable[rows]]])
            for examples, is_usable in zip(batches, usable, strict=True)
            for rows, model in examples.models()
        )
        return _Exact(exact, _tally(batches, worlds, len(of_features)), of_features)
    pseudo, used = [], []
    for examples in batches:
        for rows, model in examples.models():
            terms = pseudo_terms(examples, model, rows, hard, outputs)
            if terms.usable.any():
                pseudo.append(terms)
                used.append((model, examples.truth.numpy()[:, rows[terms.usable]]))
    return _Pseudo(pseudo, _tally(batches, used, len(of_features)), of_features)


def _tally(
    batches: Sequence[Examples], used: Iterable[tuple[GroundModel, np.ndarray]], features: int
) -> Tally:
    """From the labelled worlds that the fit uses, each with its model."""
    rows, false = 0, np.zeros(features)
    for model, worlds in used:
        rows += worlds.shape[1]
        false += model.false_counts(worlds, features)
    if not rows:
        raise DataError(
            "nothing to fit: every row lacks a value to learn from, or breaks a hard rule"
        )
    return Tally(rows, sum(each.truth.shape[1] for each in batches) - rows, false)


def _exact_plans(
    batches: Sequence[Examples], hard: np.ndarray, method: str
) -> list[list[Part]] | None:
    """A plan for each batch; None if the choice is open and they would take too long to run."""
    weights = np.where(hard, np.inf, 1.0)
    planner = Planner(batches[0].question.grounds, weights, "exact", differentiable=True)
    rows = sum(examples.truth.shape[1] for examples in batches)
    plans: list[list[Part]] = []
    cost = 0
    try:
        for examples in batches:
            plans.append([])
            for part in planner.plan(examples.question.facts()):
                plans[-1].append(part)
                cost += _cost_of(part, examples.truth.shape[1])
                if method == "auto" and cost > max(_COST_OF_PASS, _COST_OF_ROW * rows):
                    return None
    except TooWideError:
        if method == "exact":
            raise
        return None
    return plans


def _cost_of(part: Part, rows_in_batch: int) -> int:
    """Of one pass. The Python of a step takes as long as 40,000 cells."""
    engine = part.engine
    if not isinstance(engine, Eliminating):
        return 0
    rows = rows_in_batch if isinstance(part.rows, slice) else len(part.rows)
    return engine.cost * rows + 40_000 * len(engine.plan.steps)


class _Exact(Likelihood):
    hessian_cost = 1 << 62  # one pass over the data for each parameter

    def __init__(self, terms: list[ExactTerms], tally: Any, hard: np.ndarray) -> None:
        super().__init__(tally, hard)
        self._terms = terms

    def evaluate(self, weights: np.ndarray) -> tuple[float, np.ndarray]:
        found = [terms.evaluate(self.soft(weights)) for terms in self._terms]
        return sum(value for value, _ in found), np.sum([gradient for _, gradient in found], 0)

    def curvature(self, weights: np.ndarray) -> np.ndarray:
        """By differences. Unlabelled atoms can bend it the wrong way, and that part is dropped."""
        step, (_, here) = 1e-5, self.evaluate(weights)
        slopes = [here - self.evaluate(weights + move)[1] for move in step * np.eye(len(weights))]
        sizes, axes = np.linalg.eigh(np.array(slopes) / step)
        return axes * sizes.clip(0) @ axes.T


class _Pseudo(PseudoLikelihood):
    """Over options that were found row by row, and not from counted worlds."""

    def __init__(self, terms: list[PseudoTerms], tally: Any, hard: np.ndarray) -> None:
        Likelihood.__init__(self, tally, hard)
        self._blocks = [each.options for each in terms]
        self._sources = terms

    def _terms(self) -> Iterator[Terms]:
        return (Terms(each.atom, each.row, each.model.neighbours) for each in self._sources)
