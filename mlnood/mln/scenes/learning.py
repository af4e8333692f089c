"""Weights of rules about scenes. Both ways to learn them are logistic regressions."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import asdict, replace
from typing import NamedTuple

import numpy as np
import sympy

from mlnood.errors import DataError
from mlnood.logic import Prior, Rule, Rules
from mlnood.logic.formula import count_bindings, head_and_body
from mlnood.logic.geometry import is_box
from mlnood.mln.counts import Counts
from mlnood.mln.fit import FitResult, maximise
from mlnood.mln.inference.result import LabelFit
from mlnood.mln.likelihood import Likelihood
from mlnood.mln.scenes.facts import Facts

REAL = "real"  # under which the temperature of the scores is kept
_COLDEST_SLOPE = 1e-3  # a score that says nothing must not turn into its opposite


def chance(log_odds: np.ndarray) -> np.ndarray:
    return np.exp(-np.logaddexp(0, -log_odds))


class _Logistic(Likelihood):
    """Each line of `features`, times the weights, is the log-odds of its `yes` against its `no`."""

    def __init__(
        self, features: np.ndarray, yes: np.ndarray, no: np.ndarray, rows: int, false: np.ndarray
    ) -> None:
        counts = Counts(("", ()), rows, 0, false.round(), frozenset(), Counter(), None)
        super().__init__(counts, np.zeros(len(false), bool))
        self._features, self._yes, self._no = features, yes, no

    def _log_odds(self, weights: np.ndarray) -> np.ndarray:
        return self._features @ np.where(np.isinf(weights), 0, weights)

    def evaluate(self, weights: np.ndarray) -> tuple[float, np.ndarray]:
        odds = self._log_odds(weights)
        value = -self._yes @ np.logaddexp(0, -odds) - self._no @ np.logaddexp(0, odds)
        return value, (self._yes * chance(-odds) - self._no * chance(odds)) @ self._features

    def curvature(self, weights: np.ndarray) -> np.ndarray:
        odds = self._log_odds(weights)
        variance = (self._yes + self._no) * chance(odds) * chance(-odds)
        return (self._features.T * variance) @ self._features


class OfGroundings(_Logistic):
    """Each weight is the log-odds that a grounding holds. The arrays are (images, rules)."""

    def __init__(self, false: np.ndarray, groundings: np.ndarray) -> None:
        broken = false.sum(0)
        held = (groundings.sum(0) - broken).clip(min=0)
        super().__init__(np.eye(len(broken)), held, broken, len(false), broken)
        self._false, self._groundings = false, groundings

    def score_variance(self, weights: np.ndarray) -> np.ndarray:
        """The groundings of an image share its boxes, so only the images are independent."""
        by_image = self._groundings * chance(-self._log_odds(weights)) - self._false
        return by_image.T @ by_image


class _OfLabels(_Logistic):
    """A line for each labelled box, given the others of its image."""

    exact = False

    def __init__(
        self, features: np.ndarray, real: np.ndarray, image_of: np.ndarray, false: np.ndarray
    ) -> None:
        images, self._image_of = np.unique(image_of, return_inverse=True)
        super().__init__(features, real, 1 - real, len(images), false)

    def score_variance(self, weights: np.ndarray) -> np.ndarray:
        residuals = self._yes - chance(self._log_odds(weights))
        by_image = np.zeros((self.counts.rows, len(weights)))
        np.add.at(by_image, self._image_of, residuals[:, None] * self._features)
        return by_image.T @ by_image


def expected_groundings(rules: Rules, facts: Facts) -> np.ndarray:
    """How many groundings bind only real boxes, on average, (images, rules)."""
    from scipy.special import stirling2

    heads = [head_and_body(rule.formula)[0] for rule in rules]
    box_variables = [sum(map(is_box, variables)) for variables in heads]
    most, images = max(box_variables, default=0), facts.scenes.rows
    boxes = facts.scenes.boxes
    power_sums = [np.bincount(boxes.image_of, boxes.score**k, images) for k in range(most + 1)]
    # The expected number of ways to pick k different real boxes in order, by Newton's identities.
    picks = [np.ones(images)]
    for k in range(1, most + 1):
        orders = np.cumprod([1, *range(k - 1, 0, -1)])
        terms = ((-1) ** i * orders[i] * picks[k - 1 - i] * power_sums[i + 1] for i in range(k))
        picks.append(sum(terms, np.zeros(images)))
    groundings = np.zeros((images, len(rules)))
    for column, (variables, k) in enumerate(zip(heads, box_variables, strict=True)):
        tuples = sum(float(stirling2(k, j, exact=True)) * picks[j] for j in range(k + 1))
        groundings[:, column] = tuples * count_bindings(variables)
    return groundings


def from_ordinary(rules: Rules, false: np.ndarray, groundings: np.ndarray) -> FitResult:
    return maximise(rules, OfGroundings(false, groundings))


class Labelled(NamedTuple):
    """Of some images, the boxes whose labels say something about the weights."""

    features: np.ndarray  # (boxes, rules + 1): times the weights, the log-odds of being real
    real: np.ndarray
    image_of: np.ndarray
    images: int
    false: np.ndarray  # the groundings of each rule, in all

    @classmethod
    def of(
        cls, facts: Facts, labels: np.ndarray, changes: np.ndarray, false: np.ndarray
    ) -> "Labelled":
        """`changes` is (boxes, rules): how many more groundings are false if the box is real."""
        score, image_of = facts.box_score, facts.image_of_box
        is_open = (score > 0) & (score < 1) & ~np.isnan(labels)
        is_open &= ~changes[:, [rule.hard for rule in facts.rules]].any(1)
        log_odds = np.log(score[is_open]) - np.log1p(-score[is_open])
        features = np.column_stack([-changes[is_open], log_odds])
        return cls(features, labels[is_open], image_of[is_open], facts.scenes.rows, false)


def of_labels(rules: Rules, chunks: Iterable[Labelled]) -> tuple[Likelihood, list[Rule]]:
    """The pseudo-likelihood of each label given the others of its scene, and what it weighs."""
    features, real, image_of, images, false = zip(*chunks, strict=True)
    if not any(map(len, real)):
        raise DataError("nothing to fit: no box has both a label and a score between 0 and 1")
    first_images = np.cumsum(images) - images
    rows = np.concatenate([first + own for first, own in zip(first_images, image_of, strict=True)])
    broken = np.append(np.sum(false, 0), 0)
    likelihood = _OfLabels(np.vstack(features), np.concatenate(real), rows, broken)
    slope_of_scores = Rule(sympy.true, REAL, prior=Prior("normal", 1, 1))
    return likelihood, [*rules, slope_of_scores]


def with_temperature(fit: FitResult, images: int) -> LabelFit:
    """From the maximum of `of_labels`, whose last weight is the slope of the scores."""
    of_rules = replace(
        fit,
        labels=fit.labels[:-1],
        weights=fit.weights[:-1],
        broken=fit.broken[:-1],
        excluded=images - fit.rows,
    )
    temperature = 1 / max(fit.weights[-1], _COLDEST_SLOPE)
    return LabelFit(**asdict(of_rules), temperatures={REAL: temperature})
