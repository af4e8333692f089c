"""Which features might help a model, and what each must gain to be worth having.

A few matrix products give every pair of tests its gradient and curvature at once. Longer
conjunctions are only tried as extensions of the pairs that did best.
"""

import math
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from itertools import product

import numpy as np
from scipy.special import rel_entr

from mlnood.memory import blocks
from mlnood.search.density.design import Design
from mlnood.search.density.model import (
    WHOLE_RULE,
    Conditionals,
    Conjunction,
    Contexts,
    Feature,
    length_of,
)
from mlnood.search.literals import is_denial, negation, value_of, ways_to_pick

_MARGIN = 3.5  # nats; with it, about one search in a hundred finds a rule in pure noise
_MANY = 10  # pairs; past this the margin fades, since a missed one then costs more than a false one
_LEAST_COST = 2.0
_MOST_RANKED = 20_000  # candidates that are looked at one by one in a round
_STRIP = 64  # tests whose pairs are scored together, so that they stay in the cache
_GROWN = 40  # conjunctions that are extended in a round
_ABOUNDING = 24  # conjunctions
_FAR_RARER = 2  # rows that a longer conjunction lacks, for each that it has
_FEWEST_RULED_OUT = 10  # rows, by each test of a longer conjunction alone


@dataclass(frozen=True)
class WholeRules:
    """The rules that are compiled, and not made of tests: the kept ones, and then candidates."""

    free: list[int]  # the kept ones whose weights are to be learned
    candidates: np.ndarray
    may_negate: bool  # the user's candidates may come either way round; proposed ones do not
    atoms: np.ndarray  # for each rule, how many modelled atoms a grounding reads, up to 3
    reads: list[frozenset[str]]
    support: np.ndarray  # the share of its groundings that hold


class Costs:
    """The best of m useless candidates gains about log m by chance, and the k-th best log(m / k).

    So the bar falls as more rules are found, which holds the share of false ones down (Abramovich,
    Benjamini, Donoho and Johnstone, 2006). Gains are in nats of likelihood, whereas
    pseudo-likelihood counts a rule's evidence once for each of its atoms.
    """

    def __init__(self, design: Design, whole: WholeRules, longest: int, least: float) -> None:
        self._design, self._whole, self._least = design, whole, least
        ways = ways_to_pick(Counter(design.roots.tolist()).values(), longest)
        # A pair stands for all four of its cells. A longer conjunction has a choice of signs.
        self.rivals = {k: ways[k] * (2**k if k > 2 else 1) for k in range(2, longest + 1)}
        self.rivals[WHOLE_RULE] = len(whole.candidates)
        self._found: Counter[int] = Counter()

    def count(self, features: Collection[Feature]) -> None:
        self._found = Counter(map(length_of, features))

    def of_length(self, length: int) -> float:
        found = self._found[length]
        rivals = max(self.rivals[length] / (1 + found), 1)
        margin = _MARGIN * (_MANY / max(found, _MANY)) ** 2 if length == 2 else _MARGIN
        return max(math.log(rivals) + margin, _LEAST_COST, self._least / (length or 2))

    def of(self, feature: Feature) -> float:
        """In nats of pseudo-likelihood."""
        if isinstance(feature, int):
            atoms = self._whole.atoms[feature]
        else:
            atoms = sum(self._design.is_modelled[value_of(literal)] for literal in feature)
        return float(atoms * self.of_length(length_of(feature)))


def count_gains(excess: np.ndarray, variance: np.ndarray) -> np.ndarray:
    """The log-likelihood ratio of a count that exceeds its expectation by so much.

    It is taken as Poisson, since a parabola would make far too much of a few rare coincidences.
    """
    variance = variance.clip(1e-3)
    ratio = (excess / variance).clip(-1)
    log_ratio = np.log1p(ratio.clip(-1 + 1e-7))  # far quicker than scipy's xlog1py
    return np.maximum(variance * ((1 + ratio) * log_ratio - ratio), -excess * (ratio == -1))


def share_gain(share: float, by_chance: float) -> float:
    """The log-likelihood ratio of a share that differs from chance, for each case."""
    return float(rel_entr(share, by_chance) + rel_entr(1 - share, 1 - by_chance))


def _slopes(at: Conditionals, contexts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """How much more often than expected each test holds in each context, and the variance of it."""
    variances = at.test_variances
    taken_by_rates = np.square(variances @ contexts.T) / variances.sum(1, keepdims=True).clip(1e-3)
    return at.test_residuals @ contexts.T, variances @ np.square(contexts).T - taken_by_rates


def _best_first(scores: np.ndarray, least: float, most: int) -> Iterator[tuple[int, int]]:
    hopeful = np.flatnonzero(scores > least)
    if len(hopeful) > most:  # sorting them all would be slow
        hopeful = np.flatnonzero(scores >= np.partition(scores.flat[hopeful], -most)[-most])
    order = hopeful[np.argsort(-scores.flat[hopeful], kind="stable")[:most]]
    rows, columns = np.divmod(order, scores.shape[1])
    return zip(rows.tolist(), columns.tolist(), strict=True)


class Screen:
    """The promising features under one model, each with its estimated gain over its cost."""

    def __init__(
        self, at: Conditionals, contexts: Contexts, costs: Costs, barred: Collection[Feature]
    ) -> None:
        self._at, self._contexts, self._costs, self._barred = at, contexts, costs, barred
        self._design = at.design
        self._roots = at.design.roots.tolist()
        self._pair_gains = np.zeros((0, 0))

    def _rare_side(self) -> np.ndarray:
        """1 for each test that holds in under half of the rows, and else -1."""
        means = [self._contexts.means[(2 * test,)] for test in range(len(self._roots))]
        return np.where(np.array(means) < 0.5, 1, -1).astype(np.float32)

    def pairs(self, most_for_a_test: int) -> dict[Feature, float]:
        """Pairs that say nearly the same would share a weight, so only the best is taken."""
        design = self._design
        excess, variance = _slopes(self._at, self._contexts.of_tests)
        modelled, side = design.is_modelled.astype(np.float32), self._rare_side()
        self._pair_gains = np.zeros_like(excess)
        for some in blocks(len(side), _STRIP):
            later = slice(some.start, None)
            atoms = np.add.outer(modelled[some], modelled[later]).clip(1)
            of_rarest_cell = (excess[some, later] + excess[later, some].T) / atoms
            of_rarest_cell *= np.outer(side[some], side[later])
            of_both = (variance[some, later] + variance[later, some].T) / atoms
            is_pair = np.triu(np.not_equal.outer(design.roots[some], design.roots[later]))
            self._pair_gains[some, later] = count_gains(of_rarest_cell, of_both) * is_pair

        # A number's thresholds overlap, and a concept's values do not.
        kinds = [test.column if test.column.cuts else test for test in design.tests]
        cost = self._costs.of_length(2)
        found: dict[Feature, float] = {}
        met: set[tuple[object, int]] = set()
        partners: Counter[object] = Counter()
        for one, other in _best_first(self._pair_gains, cost, _MOST_RANKED):
            meetings = {(kinds[one], self._roots[other]), (kinds[other], self._roots[one])}
            is_busy = min(partners[kinds[one]], partners[kinds[other]]) >= most_for_a_test
            pair = 2 * one, 2 * other
            if not is_busy and met.isdisjoint(meetings) and pair not in self._barred:
                met |= meetings
                partners.update([kinds[one], kinds[other]])
                found[pair] = float(self._pair_gains[one, other]) / cost
        return found

    def longer(self, chosen: Sequence[Conjunction], longest: int) -> dict[Feature, float]:
        """Extensions of the best `chosen` conjunctions or, if they are few, of the near misses.

        Where pairs abound, it leaves out mere tendencies, and conjunctions of several many-valued
        concepts. Those come in large families, of which an arbitrary few make the score unsteady.
        """
        near_misses = [(2 * a, 2 * b) for a, b in _best_first(self._pair_gains, 0, _GROWN)]
        stems = [each for each in dict.fromkeys([*chosen, *near_misses]) if len(each) < longest]
        contexts: list[Conjunction] = []
        for stem in stems[:_GROWN]:
            if len(stem) == 2:  # given the base rates, a pair stands for all four of its cells
                contexts += product(*((literal, negation(literal)) for literal in stem))
            else:
                contexts.append(stem)
        if not contexts:
            return {}
        excess, variance = _slopes(self._at, self._contexts.centred(contexts))
        scores = count_gains(excess * self._rare_side()[:, None], variance)
        pairs_abound = len(chosen) > _ABOUNDING
        is_many_valued = np.array([test.column.is_many_valued for test in self._design.tests])
        for index, context in enumerate(contexts):
            if pairs_abound:
                many_valued = is_many_valued + is_many_valued[value_of(np.array(context))].sum()
                scores[many_valued > 1, index] = 0
            scores[np.isin(self._design.roots, self._roots_of(context)), index] = 0
            scores[:, index] /= self._costs.of_length(len(context) + 1)

        found: dict[Feature, float] = {}
        met: set[frozenset[int]] = set()
        for test, index in _best_first(scores, 1, _MOST_RANKED):
            too_rare = 2 * test + int(excess[test, index] > 0)
            conjunction = tuple(sorted([*contexts[index], too_rare]))
            columns = frozenset(self._roots_of(conjunction))
            is_new = columns not in met and conjunction not in self._barred
            most_rows = abs(excess[test, index]) / _FAR_RARER if pairs_abound else math.inf
            if is_new and self._is_worth_its_length(conjunction, most_rows):
                met.add(columns)
                found[conjunction] = float(scores[test, index])
            if len(found) == _GROWN:
                break
        return found

    def _is_worth_its_length(self, conjunction: Conjunction, most_rows: float) -> bool:
        """It must hold in at most so many rows, and need every one of its tests for that."""
        rows, literals = self._at.rows, np.array(conjunction)
        holds = rows.truth[value_of(literals)] != is_denial(literals)[:, None]
        only_failure = ~holds & (holds.sum(0) == len(literals) - 1)
        is_rare = holds.all(0) @ rows.times <= most_rows
        return bool(is_rare and (only_failure @ rows.times).min() >= _FEWEST_RULED_OUT)

    def _roots_of(self, conjunction: Conjunction) -> list[int]:
        return [self._roots[value_of(literal)] for literal in conjunction]

    def whole_rules(self, whole: WholeRules) -> dict[Feature, float]:
        """For each set of concepts, one rule. These estimates are rough, so near misses count too.

        Given the base rates, `a -> b` gains as much as `b -> a`. The truest such rival is taken.
        """
        ids = np.array(
            [each for each in whole.candidates.tolist() if each not in self._barred], int
        )
        if not len(ids):
            return {}
        gradient, _, curvature = self._at.rule_slopes(self._at.rows.changes[:, ids])
        atoms = whole.atoms[ids].clip(1)
        scores = count_gains(np.abs(gradient) / atoms, curvature / atoms)
        scores *= (whole.may_negate | (gradient > 0)) / self._costs.of_length(WHOLE_RULE)
        support = np.where(gradient > 0, whole.support[ids], 1 - whole.support[ids])
        found: dict[Feature, float] = {}
        for reads in dict.fromkeys(whole.reads[each] for each in ids[scores > 1 / 3]):
            rivals = np.flatnonzero([whole.reads[each] == reads for each in ids])
            as_good = rivals[scores[rivals] > 0.95 * scores[rivals].max()]
            truest = as_good[support[as_good].argmax()]
            found[int(ids[truest])] = float(scores[truest])
        return found
