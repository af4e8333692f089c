"""The search over scenes: what nearly always holds of a box of some kind, and of an image's counts.

Every *statement* about a box, such as that it lies inside a person, is evaluated for all boxes. A
rule concludes a statement from one of a box's values. It is credited only with the exceptions that
other boxes would have, among those that pass the same value's earlier rules.
"""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from scipy.special import pdtr, rel_entr

from mlnood.data import Scenes, detections
from mlnood.data.ranges import spread
from mlnood.detector import Detector
from mlnood.logic import Rule, Rules
from mlnood.logic import formula as f
from mlnood.logic.geometry import built_in
from mlnood.mln import MLN
from mlnood.mln.scenes.facts import Facts
from mlnood.mln.scenes.geometry import Pairs
from mlnood.schema import Concept
from mlnood.search.clock import Clock
from mlnood.search.density.quantified import letters_for, variable
from mlnood.search.density.thresholds import bounds
from mlnood.search.figures import Tally
from mlnood.search.job import at_least_one
from mlnood.search.result import TOO_FEW, Discovery, Finding, Step, Trace
from mlnood.search.sets import FEWEST_ROWS, held_out_count

_MOST_VALUES = 100  # of a concept; the most common ones
_MOST_BOXES, _MOST_PAIRS = 50_000, 20_000_000  # in the images that are read
_MOST_FOR_A_VALUE = 4  # rules
_MARGIN = 5.0  # nats beyond the log of the number of candidates; boxes of one image are alike
_OUTSIDE = 0.01  # the share of boxes or images that may lie past a bound
_MEASURES = ("area", "width", "height", "x", "y")
# Each with whether the rule's own box comes first.
_RELATIONS = [("inside", True), ("inside", False)]
_RELATIONS += [(name, True) for name in ("overlaps", "above", "below", "left_of", "right_of")]


class _Value(NamedTuple):
    """That a box has one value of a concept."""

    concept: Concept
    position: int

    def formula(self, box: f.Variable) -> f.Formula:
        subject = f.atom(self.concept, box)
        if self.concept.boolean:
            return subject if self.position else f.Not(subject)
        return f.Eq(subject, f.constant(self.concept.values[self.position]))


class _Found(NamedTuple):
    formula: f.Formula
    searched: Tally
    held_out: Tally
    gain: float  # nats


class _Boxes:
    """The likely boxes of some images: their values, their measures and their neighbours."""

    def __init__(self, rules: Rules, scenes: Scenes) -> None:
        """`rules` must read every concept and number that is to be looked at."""
        boxes = np.bincount(scenes.boxes.image_of, minlength=scenes.rows)
        fits = (boxes.cumsum() <= _MOST_BOXES) & (np.square(boxes).cumsum() <= _MOST_PAIRS)
        self.facts = facts = Facts(rules, scenes.take(slice(max(int(fits.sum()), 1))))
        self.images = facts.scenes.rows
        self.real = np.flatnonzero(facts.is_likeliest)
        self.image_of = facts.image_of[self.real]

    def has(self, value: _Value) -> np.ndarray:
        return self.facts.indices[value.concept.name][self.real] == value.position

    def measure(self, name: str) -> np.ndarray:
        source = self.facts.values if name in self.facts.values else self.facts.measures
        return source[name][self.real]

    def related(self, clock: Clock) -> list[np.ndarray]:
        """For each of the relations, the pairs of different boxes that are in it."""
        found: list[list[np.ndarray]] = [[np.empty((2, 0), np.int32)] for _ in _RELATIONS]
        first = self.image_of.searchsorted(np.arange(self.images + 1))
        for images in self.facts.chunks():
            clock.tick()
            own = np.arange(first[images.start], first[images.stop])
            others = np.diff(first)[self.image_of[own]]
            one, other = spread(first[self.image_of[own]], others)
            pairs = np.stack([own[one], other]).astype(np.int32)
            pairs = pairs[:, pairs[0] != pairs[1]]
            geometry = Pairs(self.facts.pixels, *self.real[pairs])
            for parts, (name, own_first) in zip(found, _RELATIONS, strict=True):
                parts.append(pairs[:, geometry.measure(name, swapped=not own_first)])
        return [np.hstack(parts) for parts in found]


class _Search:
    def __init__(self, rules: Rules, excluded: list[str], searched: Scenes, unseen: Scenes) -> None:
        assert rules.detections is not None
        first, second = letters_for(rules)[:2]
        self.box = variable(first, rules.detections)
        self.other = variable(second, rules.detections, free=False)
        concepts = [c for c in rules.concepts if c.domains and c.name not in excluded]
        self.numbers = [n for n in rules.numbers if n.domains and n.name not in excluded]
        self.measures = [name for name in _MEASURES if name not in rules.names]
        self.relations_allowed = [name not in rules.names for name, _ in _RELATIONS]
        reading = [Rule(f.atom(each, self.box)) for each in concepts]
        reading += [Rule(f.atom(each, self.box)) for each in self.numbers]
        self.sets = [_Boxes(rules.with_rules(reading), each) for each in (searched, unseen)]
        self.values = [value for concept in concepts for value in self._common(concept)]
        self.tried = 0

    def _common(self, concept: Concept) -> list[_Value]:
        searched = self.sets[0]
        counts = np.bincount(searched.facts.indices[concept.name][searched.real])
        common = np.sort(np.argsort(-counts, kind="stable")[:_MOST_VALUES])
        return [_Value(concept, position) for position in common.tolist() if counts[position]]

    def run(self, clock: Clock) -> Iterator[_Found]:
        statements, truths = self._statements(clock)
        self.tried = len(self.values) * (2 * len(statements) + 2 * len(self.measures) + 3)
        cost = math.log(self.tried or 1) + _MARGIN
        for value in self.values:
            clock.tick(1)
            yield from self._counts(value, cost)
            yield from self._about(value, statements, truths, cost)

    def _statements(self, clock: Clock) -> tuple[list[tuple[Any, ...]], list[np.ndarray]]:
        """Each as a value and perhaps a relation to a box that has it; their truth in each set."""
        relations = [None, *(at for at, allowed in enumerate(self.relations_allowed) if allowed)]
        statements = [(value, relation) for value in self.values for relation in relations]
        truths = []
        for boxes in self.sets:
            related = boxes.related(clock)
            truth = np.zeros((len(statements), len(boxes.real)), bool)
            for own, (value, relation) in zip(truth, statements, strict=True):
                clock.tick()
                has = boxes.has(value)
                if relation is None:
                    own[:] = has
                else:
                    one, other = related[relation]
                    own[one[has[other]]] = True
            truths.append(truth)
        return statements, truths

    def _statement_formula(self, premise: _Value, value: _Value, relation: int | None) -> f.Formula:
        if relation is None:
            return value.formula(self.box)
        name, own_first = _RELATIONS[relation]
        boxes = [self.box, self.other] if own_first else [self.other, self.box]
        parts = [value.formula(self.other), built_in(name, boxes)]
        may_be_itself = value.concept != premise.concept or value == premise
        if may_be_itself and name in ("inside", "overlaps"):
            parts.append(f.Ne(self.other, self.box))
        return f.Exists(f.And(*parts), self.other)

    def _bounds(self, premise: _Value) -> Iterator[tuple[f.Formula, list[np.ndarray]]]:
        terms = {name: built_in(name, [self.box]) for name in self.measures}
        terms |= {number.name: f.atom(number, self.box) for number in self.numbers}
        for name, term in terms.items():
            usual = self.sets[0].measure(name)[self.sets[0].has(premise)]
            ends = np.quantile(usual, [_OUTSIDE, 1 - _OUTSIDE])
            # Boxes of one size differ by the rounding of their corners, which must set no bound.
            low, high = bounds(np.array([float(f"{end:.9g}") for end in ends]))
            measured = [boxes.measure(name) for boxes in self.sets]
            yield f.Ge(term, f.decimal(low.threshold)), [x >= low.threshold for x in measured]
            yield f.Le(term, f.decimal(high.threshold)), [x <= high.threshold for x in measured]

    def _about(
        self, premise: _Value, statements: list[Any], truths: list[np.ndarray], cost: float
    ) -> Iterator[_Found]:
        """Rules for the boxes with one value, the most telling first."""
        limits, limit_truths = zip(*self._bounds(premise), strict=True)
        tables = [
            np.vstack([truth, ~truth, *(each[at] for each in limit_truths)])
            for at, truth in enumerate(truths)
        ]
        applies = [boxes.has(premise) for boxes in self.sets]
        is_own = [value.concept == premise.concept and way is None for value, way in statements]
        is_open = ~np.array([*is_own, *is_own, *[False] * len(limits)])
        passing = np.ones(len(applies[0]), bool)
        for _ in range(_MOST_FOR_A_VALUE):
            gains = is_open * _gains(tables[0][:, passing], applies[0][passing])
            for at in np.argsort(-gains, kind="stable")[: np.count_nonzero(gains > cost)]:
                searched, held_out = map(_tally, applies, (table[at] for table in tables))
                is_open[at] = False
                if searched.is_telling and held_out.is_borne_out:
                    break
            else:
                return
            passing &= tables[0][at]
            if at >= 2 * len(statements):
                conclusion = limits[at - 2 * len(statements)]
            else:
                conclusion = self._statement_formula(premise, *statements[at % len(statements)])
                conclusion = conclusion if at < len(statements) else f.opposite(conclusion)
            rule = f.Groundings(f.Implies(premise.formula(self.box), conclusion), self.box)
            yield _Found(rule, searched, held_out, float(gains[at]))

    def _counts(self, value: _Value, cost: float) -> Iterator[_Found]:
        """The best limit on an image's boxes with this value, against a Poisson count."""
        counts = [np.bincount(b.image_of[b.has(value)], minlength=b.images) for b in self.sets]
        mean = counts[0].mean()
        low, usual, high = np.quantile(counts[0], [_OUTSIDE, 0.5, 1 - _OUTSIDE], method="nearest")
        total = f.Total(f.Indicator(value.formula(self.other)), self.other)
        found = []
        for comparison, limit, least, most in [
            (f.Eq, usual, usual, usual),
            (f.Le, high, 0, high),
            (f.Ge, low, low, np.inf),
        ]:
            below = pdtr(least - 1, mean) if least else 0
            chance = float(np.clip(pdtr(most, mean) - below, 1e-9, 1 - 1e-9))
            searched, held_out = (
                Tally(len(n), len(n), int(((least <= n) & (n <= most)).sum()), chance)
                for n in counts
            )
            share = searched.holds / searched.cases
            gain = searched.cases * (rel_entr(share, chance) + rel_entr(1 - share, 1 - chance))
            if gain > cost and searched.is_telling and held_out.is_borne_out:
                formula = comparison(total, f.constant(int(limit)))
                found.append(_Found(formula, searched, held_out, float(gain)))
        yield from sorted(found, key=lambda each: -each.gain)[:1]


def _tally(applies: np.ndarray, truth: np.ndarray) -> Tally:
    by_chance = float(truth.mean()) if len(truth) else 0.0
    return Tally(len(truth), int(applies.sum()), int((applies & truth).sum()), by_chance)


def _gains(table: np.ndarray, applies: np.ndarray) -> np.ndarray:
    """For each statement, how much likelier it is to hold where the premise does, in nats."""
    own = table[:, applies].mean(1) if applies.any() else np.zeros(len(table))
    usual = table.sum(1) / max(len(applies), 1)
    return (own > usual) * applies.sum() * (rel_entr(own, usual) + rel_entr(1 - own, 1 - usual))


def discovery(
    rules: Rules,
    train: Any,
    inliers: Any,
    excluded: list[str],
    max_rules: int | None,
    min_gain: float,
    seed: int,
    clock: Clock,
) -> Discovery:
    searched = unseen = detections(train)
    order = np.random.default_rng(seed).permutation(searched.rows)
    if inliers is not None:
        searched, unseen = searched.take(order), detections(inliers)
    elif searched.rows >= FEWEST_ROWS:
        aside = held_out_count(searched.rows)
        searched, unseen = searched.take(order[aside:]), searched.take(order[:aside])

    search, found = _Search(rules, excluded, searched, unseen), []
    with clock.running("searching", " values"):
        for each in search.run(clock):
            found.append(each._replace(gain=each.gain / search.sets[0].images))
    found = sorted((each for each in found if each.gain >= min_gain), key=lambda each: -each.gain)
    kept = list(rules.with_weights(MLN(rules).fit(searched).weights)) if len(rules) else []
    known = {rule.text for rule in kept}
    found = [each for each in found if Rule(each.formula).text not in known][:max_rules]

    written, findings, steps = list(kept), [], [Step(0, 0.0, None, None, "")]
    for formula, (_, applies, holds, _), tally, gain in found:
        rule = Rule(formula, weight=round(math.log((holds + 0.5) / (applies - holds + 0.5)), 3))
        findings.append(
            Finding(
                rule=rule.text,
                weight=rule.weight or 0.0,
                gain=gain,
                support=1 - (tally.applies - tally.holds) / max(tally.cases, 1),
                stability=None,
                candidate=rule.text,
                index=None,
                places=range(len(written), len(written) + 1),
                **tally.figures()._asdict(),
            )
        )
        written.append(rule)
        steps.append(Step(len(findings), steps[-1].score + gain, None, None, f"+ {rule.text}"))
    result = rules.with_rules(written)
    return Discovery(
        rules=result,
        kept=len(kept),
        findings=findings,
        detectors={"0": Detector(at_least_one(result)).fit(unseen)},
        trace=Trace("summed gain", steps, len(findings)),
        kind="scenes",
        candidates=search.tried,
        stopped=clock.stopped,
        remarks=[TOO_FEW] if unseen is searched else [],
        held_out=None if unseen is searched else unseen,
    )
