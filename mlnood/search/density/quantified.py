"""First-order candidates, proposed from counts: clauses, `exists`, and bounds on a count.

A *scope* is one, two or three variables. Bindings of them are sampled from the rows, and every
*literal* that the variables allow is read off for each. Combinations of literals that are much
rarer than their parts would suggest become candidates. Bindings from one row depend on each other,
so these counts only nominate: the model decides.
"""

import math
import string
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import permutations, product
from typing import NamedTuple

import numpy as np
from scipy.special import bdtr

from mlnood.data import Evidence
from mlnood.logic import Rules, limits
from mlnood.logic import formula as f
from mlnood.logic import syntax as s
from mlnood.schema import Concept, Domain
from mlnood.search.clock import Clock
from mlnood.search.density.columns import most_common
from mlnood.search.density.screening import count_gains, share_gain

_MOST_BINDINGS = 100_000  # that are sampled for a scope
_MOST_CELLS = 4_000_000  # of one relation, in the rows that are read
_MOST_VALUES = 24  # of a concept; the most common ones
_MOST_LITERALS = 150  # in a scope
_MOST_CLAUSES = 20  # of each length, for a scope
_LEAST_GAIN = 8.0  # nats
_RARER = 0.75  # the most that a combination may have of the count that is expected of it
_OUTSIDE = 0.02  # the share of counts that may lie past a bound


class Fact(NamedTuple):
    """That a concept has some value."""

    concept: Concept
    value: int
    truth: np.ndarray  # (rows, *objects); false where an object is absent

    def formula(self, *variables: f.Variable) -> f.Formula:
        subject = f.atom(self.concept, *variables)
        if self.concept.boolean:
            return subject
        return f.Eq(subject, f.constant(self.concept.values[self.value]))


class Literal(NamedTuple):
    formula: f.Formula
    truth: np.ndarray  # for each binding
    variables: frozenset[int]
    subject: tuple[object, ...]  # literals with the same subject say nothing new of each other
    is_given: bool
    denied: bool = False

    def opposite(self) -> "Literal":
        formula = self.formula.args[0] if self.denied else f.Not(self.formula)
        if type(self.formula) in (f.Eq, f.Ne):
            formula = f.opposite(self.formula)
        return self._replace(formula=formula, truth=~self.truth, denied=not self.denied)


def letters_for(rules: Rules) -> list[str]:
    """Names for variables that mean nothing else in these rules."""
    taken = rules.names | {domain.name for domain in rules.domains}
    taken |= {str(value) for concept in rules.concepts for value in concept.values}
    taken |= {str(each) for domain in rules.domains for each in domain.objects}
    names = [
        *"pqrxyz",
        *(f"{letter}{n}" for n in range(1, 99) for letter in string.ascii_lowercase),
    ]
    return [name for name in names if name not in taken]


def variable(name: str, domain: Domain, free: bool = True) -> f.Variable:
    made = f.Variable(name)
    made.values, made.domain, made.free = domain.objects, domain, free
    if not free:
        made.choices = s.Name(domain.name, 0)
    return made


def candidates(
    rules: Rules, concepts: list[Concept], rows: Evidence, clock: Clock
) -> list[f.Formula]:
    relations = [concept for concept in concepts if 0 < len(concept.domains) <= 2]
    if not relations:
        return []
    largest = max(math.prod(concept.shape) for concept in relations)
    rows = rows.take(slice(max(_MOST_CELLS // largest, 1)))
    facts = [fact for each in concepts if len(each.domains) <= 2 for fact in _facts(each, rows)]
    letters = letters_for(rules)
    found = []
    for domains in _scopes(relations):
        clock.tick()
        scope = _Scope.of(domains, letters, facts, rows)
        if len(scope.row):
            for body in [*_clauses(scope, clock), *_counts(scope)]:
                found.append(f.Groundings(body, *scope.variables) if domains else body)
    return found


def _facts(concept: Concept, rows: Evidence) -> list[Fact]:
    output = rows.outputs[concept.name]
    values = output.values().numpy()
    is_known = np.ones(values.shape, bool)
    if (present := rows.present(concept)) is not None:
        is_known &= present.numpy()
    if output.missing is not None:
        is_known &= ~output.missing.numpy()
    counts = np.bincount(values[is_known], minlength=len(concept.values))
    common = most_common(counts, _MOST_VALUES).tolist()
    chosen = [1] if concept.boolean else sorted(common)
    return [Fact(concept, value, (values == value) & is_known) for value in chosen if counts[value]]


def _scopes(relations: list[Concept]) -> list[tuple[Domain, ...]]:
    pairs = [concept.domains for concept in relations if len(concept.domains) == 2]
    singles = [(domain,) for concept in relations for domain in concept.domains]
    chains = [(*one, other[1]) for one, other in product(pairs, pairs) if one[1] == other[0]]
    scopes = dict.fromkeys([(), *singles, *pairs, *chains])
    return [
        domains
        for domains in scopes
        if math.prod(len(domain.objects) for domain in domains) <= limits.EAGER_GROUNDINGS
    ]


@dataclass
class _Scope:
    domains: tuple[Domain, ...]
    variables: list[f.Variable]
    spare_letter: str
    facts: list[Fact]
    rows: Evidence
    row: np.ndarray  # of each binding
    objects: list[np.ndarray]  # for each variable, its object in each binding

    @classmethod
    def of(
        cls, domains: tuple[Domain, ...], letters: list[str], facts: list[Fact], rows: Evidence
    ) -> "_Scope":
        """Bindings of distinct objects that are present."""
        is_binding = np.ones((rows.rows, *(len(domain.objects) for domain in domains)), bool)
        is_binding = is_binding[: max(10 * _MOST_CELLS // is_binding[0].size, 1)]
        present = rows.present(Concept("", domains=domains))
        if present is not None:
            is_binding &= present.numpy()[: len(is_binding)]
        flat = np.flatnonzero(is_binding)
        if len(flat) > _MOST_BINDINGS:
            flat = np.random.default_rng(0).choice(flat, _MOST_BINDINGS, replace=False)
        row, *objects = np.unravel_index(flat, is_binding.shape)
        distinct = np.ones(len(row), bool)
        for one, other in permutations(range(len(domains)), 2):
            if domains[one] == domains[other]:
                distinct &= objects[one] != objects[other]
        variables = [variable(name, domain) for name, domain in zip(letters, domains, strict=False)]
        objects = [each[distinct] for each in objects]
        return cls(domains, variables, letters[len(domains)], facts, rows, row[distinct], objects)

    def literals(self) -> list[Literal]:
        found = [*self._applied(), *self._existential()]
        return [each for each in found if each.truth.any()][:_MOST_LITERALS]

    def _applied(self) -> Iterator[Literal]:
        places = range(len(self.domains))
        for fact in sorted(self.facts, key=lambda fact: -len(fact.concept.domains)):
            arity = len(fact.concept.domains)
            if len(places) == 3 and arity < 2:
                continue  # three variables are only for chains of relations
            # A lone variable may fill both arguments, as in `knows(p, p)`.
            ways = [(0,) * arity] if len(places) == 1 else list(permutations(places, arity))
            for way in ways:
                if tuple(self.domains[at] for at in way) == fact.concept.domains:
                    yield Literal(
                        formula=fact.formula(*(self.variables[at] for at in way)),
                        truth=fact.truth[(self.row, *(self.objects[at] for at in way))],
                        variables=frozenset(way),
                        subject=(fact.concept, way),
                        is_given=fact.concept.given,
                    )

    def _existential(self) -> Iterator[Literal]:
        everything = frozenset(range(len(self.domains)))
        for each in self.countable():
            formula = f.Exists(each.body, each.variable)
            yield Literal(formula, each.counts > 0, everything, each.subject, each.is_given)

    def countable(self) -> Iterator["_Countable"]:
        """With no variable, the objects that have a property; with one, those related to it."""
        if len(self.domains) > 1:
            return
        for fact in self.facts:
            if len(fact.concept.domains) != len(self.domains) + 1:
                continue
            if not self.domains:
                other = variable(self.spare_letter, fact.concept.domains[0], free=False)
                counts = fact.truth.sum(1)[self.row]
                yield _Countable(
                    fact.formula(other), other, counts, (fact.concept,), fact.concept.given
                )
                continue
            for own in (0, 1):
                if fact.concept.domains[own] == self.domains[0]:
                    yield from self._related(fact, own)

    def _related(self, fact: Fact, own: int) -> Iterator["_Countable"]:
        """`own` is the scope's variable's place among the relation's arguments."""
        domain = fact.concept.domains[1 - own]
        other = variable(self.spare_letter, domain, free=False)
        if own == 0:
            related, formula = fact.truth, fact.formula(self.variables[0], other)
        else:
            related, formula = fact.truth.swapaxes(1, 2), fact.formula(other, self.variables[0])
        related = related[self.row, self.objects[0]]
        subject, is_given = (fact.concept, own), fact.concept.given
        yield _Countable(formula, other, related.sum(1), subject, is_given)
        for quality in self.facts:
            if quality.concept.domains == (domain,):
                counts = (related & quality.truth[self.row]).sum(1)
                body = f.And(quality.formula(other), formula)
                yield _Countable(body, other, counts, subject, is_given and quality.concept.given)


class _Countable(NamedTuple):
    body: f.Formula
    variable: f.Variable
    counts: np.ndarray  # for each binding
    subject: tuple[object, ...]
    is_given: bool


def _clauses(scope: _Scope, clock: Clock) -> Iterator[f.Formula]:
    stated = scope.literals()
    if not stated:
        return
    literals = stated + [each.opposite() for each in stated]
    truth = np.array([each.truth for each in literals], np.float32)
    both, bindings = truth @ truth.T, truth.shape[1]
    alone = np.diag(both)

    pairs_by_gain = dict(_too_rare(both, np.outer(alone, alone) / bindings))
    yield from _best(scope, literals, pairs_by_gain)

    triples_by_gain = {}
    for at, anchor in enumerate(stated):
        if len(anchor.variables) == min(len(scope.domains), 2) > 0:
            clock.tick()
            within = truth[:, anchor.truth]
            # What is expected if any one of the three literals makes the other two independent.
            pairs = both[at]
            given_second = pairs[:, None] * both / alone.clip(1)[:, None]
            given_anchor = np.outer(pairs, pairs) / alone[at]
            expected = np.minimum(given_anchor, np.minimum(given_second, given_second.T))
            for pair, gain in _too_rare(within @ within.T, expected):
                triples_by_gain[tuple(sorted((at, *pair)))] = gain
    yield from _best(scope, literals, triples_by_gain)


def _too_rare(
    observed: np.ndarray, expected: np.ndarray
) -> Iterator[tuple[tuple[int, int], float]]:
    gain = count_gains(observed - expected, expected)
    is_rare = np.triu((observed <= _RARER * expected) & (gain > _LEAST_GAIN), 1)
    for one, other in np.argwhere(is_rare).tolist():
        yield (one, other), float(gain[one, other])


def _best(scope: _Scope, literals: list[Literal], by_gain: dict) -> Iterator[f.Formula]:
    """Rules against the rarest combinations."""
    found = 0
    for combination in sorted(by_gain, key=by_gain.__getitem__, reverse=True):
        parts = [literals[at] for at in combination]
        if _makes_a_rule(scope, parts):
            yield _forbidding(parts)
            found += 1
        if found == _MOST_CLAUSES:
            return


def _makes_a_rule(scope: _Scope, parts: list[Literal]) -> bool:
    # As a premise, `exists` would only say what a clause with one more variable does.
    if any(type(part.formula) is f.Exists for part in parts):
        return False
    used = frozenset().union(*(part.variables for part in parts))
    is_joined = len(used) < 2 or any(len(part.variables) == 2 for part in parts)
    if len(used) < len(scope.domains) or not is_joined:
        return False
    has_repeats = len({part.subject for part in parts}) < len(parts)
    reads_objects = any(part.subject[-1] != () for part in parts)
    return reads_objects and not has_repeats and not all(part.is_given for part in parts)


def _forbidding(parts: Sequence[Literal]) -> f.Formula:
    """An implication that concludes with a statement, if the combination denies one."""
    *premises, last = sorted(parts, key=lambda part: part.denied)
    return f.Implies(f.joined(f.And, [each.formula for each in premises]), last.opposite().formula)


def _counts(scope: _Scope) -> Iterator[f.Formula]:
    """Bounds that hold far more often than they would if the objects were independent."""
    for each in scope.countable():
        if each.is_given:
            continue
        domain = each.variable.domain
        assert domain is not None
        objects = np.full(len(each.counts), len(domain.objects))
        if domain.name in scope.rows.masks:
            objects = scope.rows.masks[domain.name].values().numpy().sum(1)[scope.row]
        chance = each.counts.sum() / max(objects.sum(), 1)
        low, high = np.quantile(each.counts, [_OUTSIDE, 1 - _OUTSIDE], method="nearest").tolist()
        usual = int(np.median(each.counts))
        total = f.Total(f.Indicator(each.body), each.variable)
        sides = [(f.Le, high, 0, high), (f.Ge, low, low, objects.max())]
        if np.mean(each.counts == usual) > 0.8:
            sides.append((f.Eq, usual, usual, usual))
        for comparison, limit, least, most in sides:
            holds = np.mean((least <= each.counts) & (each.counts <= most))
            at_most = bdtr(np.minimum(most, objects), objects, chance)
            under = bdtr(np.minimum(least - 1, objects), objects, chance) if least else 0
            by_chance = np.clip(np.mean(at_most - under), 1e-9, 1 - 1e-9)
            gain = share_gain(holds, by_chance)
            if holds > by_chance and gain * len(each.counts) > _LEAST_GAIN:
                yield comparison(total, f.constant(limit))
