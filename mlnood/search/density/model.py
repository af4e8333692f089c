"""Pseudo-likelihood (Besag, 1975) of base rates, conjunctions of tests, and whole rules.

A conjunction costs its weight in each row where it holds. In the conditional of one of its
columns, that is a product of the column's own test and the *context*: the rest of the conjunction.
So a few matrix products serve thousands of conjunctions. Contexts are centred, which keeps the
base rates right when a weight changes, and credits a conjunction only with what it adds to them.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import sparse
from scipy.optimize import minimize

from mlnood.search.density.columns import UNKNOWN
from mlnood.search.density.design import Design, Rows
from mlnood.search.literals import is_denial, value_of
from mlnood.search.stepwise import PRECISION

# Sorted literals, of which 2i states the i-th test and 2i + 1 denies it; or a whole rule's index.
Conjunction = tuple[int, ...]
Feature = Conjunction | int

_RATE_PRECISION = 0.25  # of the prior that holds a base rate near the value's share of the rows
WHOLE_RULE = 0  # stands for the length of a whole rule
_SETTLED = 0.1  # the gradient, in standard errors, at which a fit stops
_STRETCH = 256  # places; one block for a wide table's pairs would be nearly all zeros
_SMALL_WEIGHT = 1.0  # up to which a parabola tells well enough what a conjunction is worth


def length_of(feature: Feature) -> int:
    return WHOLE_RULE if isinstance(feature, int) else len(feature)


@dataclass(frozen=True)
class Model:
    rates: np.ndarray  # log base rates, for centred contexts
    weights: dict[Feature, float]

    def without(self, features: Sequence[Feature]) -> "Model":
        gone = set(features)
        return Model(self.rates, {key: w for key, w in self.weights.items() if key not in gone})


class Contexts:
    """The truth of conjunctions in some rows, less its mean in the rows that are learned from."""

    def __init__(self, rows: Rows, learned_from: "Contexts | None" = None) -> None:
        self._rows = rows
        self.means: dict[Conjunction, float] = {} if learned_from is None else learned_from.means

    def centred(self, conjunctions: Sequence[Conjunction]) -> np.ndarray:
        """Zero where a cell is empty, as if the context held with its usual chance."""
        rows = self._rows
        found = np.empty((len(conjunctions), len(rows.times)), np.float32)
        for centred, conjunction in zip(found, conjunctions, strict=True):
            literals = np.array(conjunction)
            tests = value_of(literals)
            is_known = rows.is_known[tests].all(0)
            centred[:] = is_known & (rows.truth[tests] != is_denial(literals)[:, None]).all(0)
            if conjunction not in self.means:
                known_rows = max(float(rows.times @ is_known), 1.0)
                self.means[conjunction] = float(centred @ rows.times) / known_rows
            centred -= self.means[conjunction]
            centred *= is_known
        return found

    @cached_property
    def of_tests(self) -> np.ndarray:
        return self.centred([(2 * test,) for test in range(len(self._rows.truth))])


@dataclass(frozen=True)
class _Block:
    """Some contexts and tests, and a *use* for each pair of them that a conjunction is made of."""

    places: np.ndarray  # at which any of the tests holds
    tests: np.ndarray
    masks: np.ndarray  # (tests, places)
    contexts: np.ndarray  # (contexts, rows)
    means: np.ndarray  # of the contexts
    feature: np.ndarray  # of each use, and so on
    test: np.ndarray
    context: np.ndarray
    sign: np.ndarray  # -1 where the test is denied

    def couplings(self, weights: np.ndarray) -> np.ndarray:
        """The energy that each context adds to each place."""
        by_test = np.zeros((len(self.tests), len(self.contexts)), np.float32)
        np.add.at(by_test, (self.test, self.context), self.sign * weights[self.feature])
        return self.masks.T @ by_test

    def by_feature(self, of_uses: np.ndarray, features: int) -> np.ndarray:
        return np.bincount(self.feature, of_uses, features)


@dataclass(frozen=True)
class Conditionals:
    """Each target's distribution given the rest of its row, under one model."""

    design: Design
    rows: Rows
    probs: np.ndarray  # (places, rows)
    by_row: np.ndarray  # the log pseudo-likelihood

    @property
    def total(self) -> float:
        return float(self.by_row @ self.rows.times)

    @cached_property
    def expected(self) -> np.ndarray:
        return self.probs * self.rows.counted

    @cached_property
    def of_tests(self) -> np.ndarray:
        """Each test's chance of holding, (tests, rows); 0 for one of a given column."""
        return (self.design.masks @ self.probs).clip(0, 1)

    @cached_property
    def test_weights(self) -> np.ndarray:
        """How many rows each test's conditional counts for."""
        return (self.rows.is_known & self.design.is_modelled[:, None]) * self.rows.times

    @cached_property
    def test_variances(self) -> np.ndarray:
        return self.of_tests * (1 - self.of_tests) * self.test_weights

    @cached_property
    def test_residuals(self) -> np.ndarray:
        return (self.rows.truth - self.of_tests) * self.test_weights

    @cached_property
    def rate_curvatures(self) -> np.ndarray:
        return (self.expected * (1 - self.probs)).sum(1) @ self.design.rates

    def rule_slopes(self, changes: sparse.csc_array) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """For whole rules: the gradient, the curvature, and that once the base rates give way."""
        design, (places, rows) = self.design, self.probs.shape
        expected, options = self.expected.ravel(), np.arange(places * rows)
        target_of = np.arange(len(design.sizes)).repeat(design.sizes)
        cell_of = (target_of[:, None] * rows + np.arange(rows)).ravel()
        means = sparse.csr_array((self.probs.ravel(), (cell_of, options))) @ changes
        cell_weights = self.rows.counted[design.first_place[:-1]].ravel()
        curvature = expected @ changes.power(2) - cell_weights @ means.power(2)

        of_options = sparse.csr_array((expected, (options // rows, options)))
        of_cells = sparse.csr_array((expected, (options // rows, cell_of)))
        with_rates = design.rates.T @ (of_options @ changes - of_cells @ means)
        explained = (1 - design.shares) / (self.rate_curvatures + _RATE_PRECISION)
        left = curvature - explained @ with_rates.power(2)
        return expected @ changes, curvature.clip(0), left.clip(0)


class Problem:
    """The pseudo-likelihood of some rows, as a function of the base rates and some weights."""

    def __init__(
        self, design: Design, rows: Rows, contexts: Contexts, features: Sequence[Feature]
    ) -> None:
        self.design, self.rows, self.features = design, rows, list(features)
        self._whole = np.flatnonzero([isinstance(each, int) for each in self.features])
        self._changes = rows.changes[:, [self.features[at] for at in self._whole]]
        self._blocks = self._make_blocks(contexts)
        is_known = rows.taken != UNKNOWN
        count = len(rows.times)
        self._is_known = is_known.astype(np.float32)
        self._taken = np.where(is_known, rows.taken, 0) * count + np.arange(count)
        self._observed = np.zeros((design.size, count), np.float32)
        self._observed.flat[self._taken[is_known]] = 1
        self._observed *= rows.counted
        self._runs = design.runs()

    def _make_blocks(self, contexts: Contexts) -> list[_Block]:
        """Pairs share their contexts, and so a block for each stretch of places.

        The longer conjunctions go column by column.
        """
        design = self.design
        roots, is_modelled = design.roots.tolist(), design.is_modelled.tolist()
        stretch = {atom: int(own.min()) // _STRETCH for atom, own in design.places.items()}
        uses = defaultdict(list)
        for index, feature in enumerate(self.features):
            if isinstance(feature, int):
                continue
            for at, literal in enumerate(feature):
                if is_modelled[value_of(literal)]:
                    root, is_pair = roots[value_of(literal)], len(feature) == 2
                    block = is_pair, stretch[root] if is_pair else root
                    uses[block].append((index, literal, feature[:at] + feature[at + 1 :]))
        blocks = []
        for (is_pair, _), own in uses.items():
            features, literals, rests = zip(*own, strict=True)
            number_of = {rest: number for number, rest in enumerate(dict.fromkeys(rests))}
            if is_pair:
                centred = contexts.of_tests[[value_of(literal) for (literal,) in number_of]]
            else:
                centred = contexts.centred(list(number_of))
            tests, test = np.unique(value_of(np.array(literals)), return_inverse=True)
            masks = self.design.masks[tests].toarray()
            places = np.flatnonzero(masks.any(0))
            blocks.append(
                _Block(
                    places=places,
                    tests=tests,
                    masks=masks[:, places],
                    contexts=centred,
                    means=np.array([contexts.means[rest] for rest in number_of]),
                    feature=np.array(features),
                    test=test,
                    context=np.array([number_of[rest] for rest in rests]),
                    sign=np.where(is_denial(np.array(literals)), -1, 1),
                )
            )
        return blocks

    def _weights(self, model: Model) -> np.ndarray:
        return np.array([model.weights.get(feature, 0.0) for feature in self.features])

    def conditionals(self, model: Model) -> Conditionals:
        return self._conditionals(model.rates, self._weights(model))

    def _conditionals(self, rates: np.ndarray, weights: np.ndarray) -> Conditionals:
        logits = np.empty_like(self._observed)
        logits[:] = (self.design.rates @ rates)[:, None]
        if self.rows.fixed is not None:
            logits += self.rows.fixed
        for block in self._blocks:
            logits[block.places] -= block.couplings(weights) @ block.contexts
        if len(self._whole):
            of_whole_rules = self._changes @ weights[self._whole].astype(np.float32)
            logits -= of_whole_rules.reshape(logits.shape)
        for places, size in self._runs:
            run = logits[places].reshape(-1, size, logits.shape[1])
            run -= run.max(1, keepdims=True)
            np.exp(run.clip(-60, None, out=run), out=run)  # smaller numbers are slow to multiply
            run /= run.sum(1, keepdims=True)
        by_row = (np.log(logits.take(self._taken)) * self._is_known).sum(0, dtype=float)
        return Conditionals(self.design, self.rows, logits, by_row)

    def _gradient(self, at: Conditionals) -> tuple[np.ndarray, np.ndarray]:
        """Of minus the log pseudo-likelihood: by the base rates, and by the weights."""
        residuals = self._observed - at.expected
        gradient = np.zeros(len(self.features))
        for block in self._blocks:
            by_test = block.masks @ (residuals[block.places] @ block.contexts.T)
            of_uses = block.sign * by_test[block.test, block.context]
            gradient += block.by_feature(of_uses, len(gradient))
        if len(self._whole):
            gradient[self._whole] = -(at.expected.ravel() @ self._changes)
        return -residuals.sum(1) @ self.design.rates, gradient

    def _curvatures(self, at: Conditionals) -> np.ndarray:
        found = np.zeros(len(self.features))
        for block in self._blocks:
            by_test = at.test_variances[block.tests] @ np.square(block.contexts).T
            found += block.by_feature(by_test[block.test, block.context], len(found))
        if len(self._whole):
            found[self._whole] = at.rule_slopes(self._changes)[1]
        return found

    def fit(self, start: Model, steps: int, tick: Callable[[], None]) -> tuple[Model, Conditionals]:
        """L-BFGS from `start`, in units of the standard errors there."""
        usual, rates = np.log(self.design.shares), len(start.rates)
        origin = np.concatenate([start.rates, self._weights(start)])
        centre = np.concatenate([usual, np.zeros(len(self.features))])
        precision = np.where(np.arange(len(origin)) < rates, _RATE_PRECISION, PRECISION)
        first = latest = self.conditionals(start)
        curvatures = np.concatenate([first.rate_curvatures, self._curvatures(first)])
        scale = (curvatures + precision + 1) ** -0.5

        def objective(move: np.ndarray) -> tuple[float, np.ndarray]:
            nonlocal latest
            tick()
            point = origin + scale * move
            latest = self._conditionals(point[:rates], point[rates:]) if move.any() else first
            pull = precision * (point - centre)
            gradient = np.concatenate(self._gradient(latest)) + pull
            return first.total - latest.total + pull @ (point - centre) / 2, scale * gradient

        options = {"maxiter": steps, "maxfun": 2 * steps, "gtol": _SETTLED, "ftol": 1e-6}
        found = minimize(objective, 0 * origin, jac=True, method="L-BFGS-B", options=options)
        point = origin + scale * found.x
        model = Model(point[:rates], dict(zip(self.features, point[rates:].tolist(), strict=True)))
        return model, latest if found.success else self.conditionals(model)

    def losses(self, model: Model, at: Conditionals) -> np.ndarray:
        """The log pseudo-likelihood that is lost without each feature, if the others stay."""
        weights = self._weights(model)
        found = self._curvatures(at) * weights**2 / 2
        is_large = np.abs(weights) > _SMALL_WEIGHT
        found[is_large] = 0
        for block in self._blocks:
            for use in np.flatnonzero(is_large[block.feature]):
                feature, test = block.feature[use], block.tests[block.test[use]]
                change = float(block.sign[use] * weights[feature])
                shift = change * block.contexts[block.context[use]]
                log_total = np.log1p((at.of_tests[test] * np.expm1(shift)).clip(-1 + 1e-7))
                lost = log_total - self.rows.truth[test] * shift
                found[feature] += lost @ at.test_weights[test]
        for feature in self._whole[is_large[self._whole]]:
            without = self.conditionals(model.without([self.features[feature]]))
            found[feature] = at.total - without.total
        return found

    def energies(self, model: Model) -> np.ndarray:
        """Minus the log base rate of each place, for contexts that are not centred."""
        energies, weights = -(self.design.rates @ model.rates), self._weights(model)
        for block in self._blocks:
            energies[block.places] -= block.couplings(weights) @ block.means
        return energies
