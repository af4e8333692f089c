"""Grounding with the evidence first: the cost follows the groundings that the facts leave open.

A grounding matters only if it can still be false. That needs, say, each premise to be possible, so
joining the premises' facts finds the few bindings that are worth a look. Those that see the same
facts are alike, and only one of each kind is compiled.
"""

import math
from collections.abc import Iterator
from functools import reduce
from typing import NamedTuple, cast

import numpy as np

from mlnood.errors import TooWideError
from mlnood.logic import formula as f
from mlnood.logic.bundle import Bundle, distinct_rows, equal_rows, first_places
from mlnood.logic.ground import Grounder
from mlnood.logic.rule import Rule
from mlnood.memory import LARGE, blocks, rows_at_once
from mlnood.schema import Concept, Value

MAX_BINDINGS = 20_000_000  # of one rule, that the facts leave possible

# For each variable, the positions among its values that it takes. The arrays broadcast together.
Positions = dict[f.Variable, np.ndarray]


class _Relation(NamedTuple):
    """The bindings of a few variables that a condition allows."""

    variables: tuple[f.Variable, ...]
    allowed: np.ndarray  # an axis for each variable

    def over(self, variables: tuple[f.Variable, ...]) -> np.ndarray:
        """`allowed` with its axes in this order, and of length one for further variables."""
        order = [self.variables.index(each) for each in variables if each in self.variables]
        added = [axis for axis, each in enumerate(variables) if each not in self.variables]
        return np.expand_dims(self.allowed.transpose(order), added)

    def without(self, variables: tuple[f.Variable, ...]) -> "_Relation":
        axes = tuple(axis for axis, each in enumerate(self.variables) if each in variables)
        kept = tuple(each for each in self.variables if each not in variables)
        return _Relation(kept, np.asarray(self.allowed.any(axes)))


class Joiner:
    """Grounds rules under one set of facts: each atom's value, or -1 where that is open."""

    def __init__(self, grounder: Grounder, facts: np.ndarray) -> None:
        self._vocabulary, self._grounder, self._facts = grounder.vocabulary, grounder, facts

    def ground(self, rule: Rule, index: int) -> list[Bundle]:
        """The groundings that are open or false. Those that became equal are merged."""
        head, body = f.head_and_body(rule.formula)
        variables = tuple(variable for variable in head if variable.values)
        relations = self._conditions(body, truth=False) + list(map(self._present, variables))
        bindings = _join(relations, variables, rule)
        width = sum(column.size for _, column in self._seen(body, _one_binding(variables)))
        bundles: list[Bundle] = []
        for block in blocks(len(bindings), rows_at_once(width, LARGE)):
            bundles += self._compile(rule, index, variables, bindings[block])
        return bundles

    # Which bindings to look at

    def _conditions(self, term: f.Formula, truth: bool) -> list[_Relation]:
        """Relations that must all allow a binding, if the term is to have this truth value."""
        term = f.written_out(term)
        kind, operands = type(term), term.args
        if kind is f.Not:
            return self._conditions(operands[0], not truth)
        if kind is (f.Exists if truth else f.ForAll):
            return [each.without(operands[1:]) for each in self._conditions(operands[0], truth)]
        if kind not in (f.And, f.Or, f.Implies):
            return self._test(term, truth)
        if kind is f.Implies:  # the conclusion, or else the premise's opposite
            premise, conclusion = operands
            parts = [self._conditions(conclusion, truth), self._conditions(premise, not truth)]
        else:
            parts = [self._conditions(operand, truth) for operand in operands]
        needs_every_part = truth if kind is f.And else not truth
        if needs_every_part:
            return [relation for part in parts for relation in part]
        return _either(parts)

    def _test(self, term: f.Formula, truth: bool) -> list[_Relation]:
        """The condition, if the term only tests one atom against constants."""
        subject = term
        members: list[Value | None] = [True]
        if type(term) in (f.Eq, f.Ne, f.In):
            subject, members = term.args[0], list(map(f.value_in, term.args[1:]))
        concept = self._vocabulary.concept_of(subject)
        if concept is None or None in members:
            return []
        is_member = truth != (type(term) is f.Ne)
        # The last entry is the one that an open atom's -1 picks.
        possible = np.array([*((value in members) == is_member for value in concept.values), True])
        variables = tuple(dict.fromkeys(a for a in subject.args[1:] if type(a) is f.Variable))
        grid = np.ix_(*(range(len(variable.values)) for variable in variables))
        atoms = self._atoms(concept, subject.args[1:], dict(zip(variables, grid, strict=True)))
        return [_Relation(variables, np.asarray(possible[self._facts[atoms]]))]

    def _present(self, variable: f.Variable) -> _Relation:
        every = np.arange(len(variable.values))
        mask = variable.domain and self._grounder.masks.get(variable.domain.name)
        if not mask:
            return _Relation((variable,), every >= 0)
        atoms = self._atoms(mask, (variable,), {variable: every})
        return _Relation((variable,), self._facts[atoms] != 0)

    def _atoms(
        self, concept: Concept, arguments: tuple[f.Term, ...], bound: Positions
    ) -> np.ndarray:
        atoms = np.zeros((), np.int64)
        for domain, argument in zip(concept.domains, arguments, strict=True):
            positions = self._vocabulary.positions[domain.name]
            if type(argument) is f.Variable:
                place = np.array([positions[item] for item in argument.values])[bound[argument]]
            else:
                place = np.array(positions[cast(Value, f.value_in(argument))])
            atoms = atoms * len(positions) + place
        return np.asarray(atoms + self._grounder.first_atom[concept.name])

    # What is left of each

    def _compile(
        self, rule: Rule, index: int, variables: tuple[f.Variable, ...], bindings: np.ndarray
    ) -> Iterator[Bundle]:
        _, body = f.head_and_body(rule.formula)
        seen = list(self._seen(body, dict(zip(variables, bindings.T, strict=True))))
        reads = _side_by_side([column for is_atom, column in seen if is_atom], len(bindings))
        others = _side_by_side([column for is_atom, column in seen if not is_atom], len(bindings))
        # An open atom is told apart only by where the grounding first reads it.
        facts = self._facts[reads]
        signatures = np.hstack([np.where(facts < 0, -1 - first_places(reads), facts), others])
        kinds = equal_rows(signatures)
        examples = [alike[0] for alike in kinds]
        values = [
            tuple(variable.values[place] for variable, place in zip(variables, row, strict=True))
            for row in bindings[examples].tolist()
        ]
        compiled = self._grounder.ground(rule.formula, index, values, self._facts)
        for example, grounding, alike in zip(examples, compiled.groundings, kinds, strict=True):
            if grounding.atoms or not grounding.diagram.start:
                place_of = {atom: place for place, atom in enumerate(reads[example].tolist())}
                columns = np.array([place_of[atom] for atom in grounding.atoms], np.int64)
                atoms = reads[alike[:, None], columns]
                first, number = distinct_rows(atoms)
                rules = np.full(len(first), index, np.int32)
                yield Bundle(grounding.diagram, atoms[first], rules, np.bincount(number))

    def _seen(self, term: f.Term, bound: Positions) -> Iterator[tuple[bool, np.ndarray]]:
        """All that a grounding depends on: the atoms that it reads, and other uses of variables.

        Each array has the bindings on its last axis, after one for each quantified variable.
        """
        kind, operands = type(term), term.args
        if concept := self._vocabulary.concept_of(term):
            yield True, self._atoms(concept, operands[1:], bound)
        elif kind is f.Variable:
            yield False, bound.get(term, np.zeros((), int))
        elif kind in (f.Eq, f.Ne) and all(operand in bound for operand in operands):
            left, right = operands
            place_of = {value: place for place, value in enumerate(right.values)}
            as_right = np.array([place_of.get(value, -1) for value in left.values])
            yield False, as_right[bound[left]] == bound[right]
        elif kind in (f.ForAll, f.Exists, f.Total):
            inner = dict(bound)
            for variable in (each for each in operands[1:] if each.values):
                axes = max((places.ndim for places in inner.values()), default=1)
                inner[variable] = np.arange(len(variable.values)).reshape(-1, *[1] * axes)
            yield from self._seen(operands[0], inner)
        else:
            for operand in operands:
                yield from self._seen(operand, bound)


def _one_binding(variables: tuple[f.Variable, ...]) -> Positions:
    return {variable: np.zeros(1, int) for variable in variables}


def _side_by_side(arrays: list[np.ndarray], bindings: int) -> np.ndarray:
    """One row for each binding."""
    columns = [np.broadcast_to(x, (*x.shape[:-1], bindings)).reshape(-1, bindings) for x in arrays]
    return np.concatenate([np.empty((0, bindings), np.int32), *columns], dtype=np.int32).T


def _either(alternatives: list[list[_Relation]]) -> list[_Relation]:
    """One relation for a choice between conditions; none if it would allow all, or be huge."""
    variables = tuple({v: None for part in alternatives for each in part for v in each.variables})
    shape = [len(variable.values) for variable in variables]
    if not all(alternatives) or math.prod(shape) > MAX_BINDINGS:
        return []
    allowed = np.zeros(shape, bool)
    for part in alternatives:
        allowed |= reduce(np.logical_and, [relation.over(variables) for relation in part])
    return [_Relation(variables, allowed)]


def _absorbed(relations: list[_Relation]) -> list[_Relation]:
    """The relations over the most variables, each narrowed by those that it covers."""
    widest: list[_Relation] = []
    for relation in sorted(relations, key=lambda each: -len(each.variables)):
        own = set(relation.variables)
        covering = [place for place, each in enumerate(widest) if own <= set(each.variables)]
        for place in covering:
            variables, allowed = widest[place]
            widest[place] = _Relation(variables, np.asarray(allowed & relation.over(variables)))
        if not covering:
            widest.append(relation)
    return widest


def _join(relations: list[_Relation], variables: tuple[f.Variable, ...], rule: Rule) -> np.ndarray:
    """The bindings that all relations allow, (bindings, variables), by the smallest join first."""
    waiting, bound, count = _absorbed(relations), Positions(), 1
    while waiting and count:
        matches = [_Match(relation, bound, count) for relation in waiting]
        best = min(range(len(waiting)), key=lambda place: matches[place].size)
        del waiting[best]
        count = matches[best].size
        if count > MAX_BINDINGS:
            raise TooWideError(
                f"the evidence leaves more than {MAX_BINDINGS:,} groundings of the rule "
                f"'{rule.label[:80]}' ({rule.where}) open; observe more, or use fewer objects"
            )
        bound = matches[best].extended()
    if not count or not variables:
        return np.zeros((count, len(variables)), np.int32)
    return np.stack([bound[variable] for variable in variables], 1)


class _Match:
    """A relation's entries, lined up with each of the bindings so far."""

    def __init__(self, relation: _Relation, bound: Positions, count: int) -> None:
        self._bound = bound
        shared = tuple(each for each in relation.variables if each in bound)
        self._new = tuple(each for each in relation.variables if each not in bound)
        self._keys = np.zeros(count, np.int64)
        for variable in shared:
            self._keys = self._keys * len(variable.values) + bound[variable]
        key_count = math.prod(len(variable.values) for variable in shared)
        self._allowed = relation.over(shared + self._new).reshape(key_count, -1)
        self._entries_per_key = self._allowed.sum(1)
        self.size = int(self._entries_per_key[self._keys].sum())

    def extended(self) -> Positions:
        """Each binding, once for each entry that agrees with it."""
        copies = self._entries_per_key[self._keys]
        first_entry = (self._entries_per_key.cumsum() - self._entries_per_key)[self._keys]
        entries = np.arange(self.size) + (first_entry - (copies.cumsum() - copies)).repeat(copies)
        cells = np.nonzero(self._allowed)[1][entries]
        bound = {variable: places.repeat(copies) for variable, places in self._bound.items()}
        for variable in reversed(self._new):
            cells, places = np.divmod(cells, len(variable.values))
            bound[variable] = places.astype(np.int32)
        return bound
