"""`describe`: run the search without outliers, and write its model out as rules."""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from scipy.special import ndtr

from mlnood.data import Evidence
from mlnood.logic import Rule, Rules
from mlnood.logic import formula as f
from mlnood.mln import CompiledRules
from mlnood.search.density.base_rates import BaseRates, weighted
from mlnood.search.density.columns import above, cells_of
from mlnood.search.density.growth import Growth, Stage
from mlnood.search.density.model import Contexts, Feature, Problem
from mlnood.search.density.space import SearchSpace
from mlnood.search.density.ties import balancing_energies, ties_among
from mlnood.search.density.wording import Worded, Wording
from mlnood.search.figures import tallies
from mlnood.search.job import Job, first
from mlnood.search.result import Finding, Step, Trace

_LISTED = 3  # changes that a step of the trace spells out
_BALANCING_ROWS = 5000


@dataclass(frozen=True)
class Description:
    rules: Rules  # kept rules, findings, associations, bounds, base rates
    findings: list[Finding]
    associations: list[Finding]
    bounds: list[Finding]
    trace: Trace
    tried: int


class _Found(NamedTuple):
    worded: Worded
    gain: float  # nats a row
    stability: float | None = 1.0
    candidate: str | None = None
    number: int | None = None  # of the candidate


def describe(job: Job, space: SearchSpace, rows: Evidence, held_out: Evidence) -> Description:
    """`rows` choose and weigh the rules, and `held_out` only measures them."""
    held_out_cells = cells_of(space.design.network, held_out)
    wording = Wording(space.cells, held_out_cells)
    determined = first(list(_determined(space, wording, rows.rows)), job.max_rules)
    linked = sorted(_linked(job, space, held_out), key=lambda each: -each.gain)

    # Links are no part of the model's fit, but they compete with its features for room.
    room = job.max_rules - len(determined)
    growth = Growth(job, space)
    growth.run(room, rival_gains=[each.gain for each in linked])
    model = growth.path[-1].model
    grown = _grown(job, space, growth, wording, rows, held_out)
    counted = determined + first(linked, room - len(grown))
    found = sorted([*counted, *grown.values()], key=lambda each: -each.gain)

    kept = [_with_weight(rule, model.weights.get(at)) for at, rule in enumerate(job.rules)]
    stated = job.rules.with_rules(kept + [rule for each in found for rule in each.worded.rules])
    base_rates = _base_rates(space, growth, found, stated, rows)
    bounds, other_rates = base_rates.of_columns()
    other_rates += base_rates.of_relations(job.rules, job.candidates.excluded)

    rules = list(kept)
    true = [each for each in found if each.worded.is_true]
    # An association with a lift under 1 only offsets other rules, and says little on its own.
    weaker = sorted((each for each in found if not each.worded.is_true), key=_is_offset)
    limits = [_Found(wording.bound(test, rule), 0.0, None) for test, rule in bounds.items()]
    findings, associations, bounds_found = (_listed(each, rules) for each in (true, weaker, limits))
    return Description(
        rules=job.rules.with_rules([*rules, *other_rates]),
        findings=findings,
        associations=associations,
        bounds=bounds_found,
        trace=_trace(space, growth, held_out_cells, counted, grown),
        tried=len(space.ids) + max(growth.costs.rivals.get(2, 0), len(counted)),
    )


def proposals(job: Job, rows: Evidence) -> list[f.Formula]:
    """For a search with outliers: thresholds, and the rules on numbers and objects that hold."""
    job = replace(job, max_rules=math.inf, min_gain=0.0)
    space = SearchSpace.of(job, rows)
    described = describe(job, space, rows, rows).rules[len(job.rules) :]
    numbers = {number.name for number in job.rules.numbers}
    relations = {concept.name for concept in job.rules.concepts if concept.domains}
    formulas = [rule.formula for rule in described if rule.reads & (numbers | relations)]
    for number, cuts in space.cuts.items():
        formulas += [above(f.atom(number), cut) for cut in cuts[1:-1]]
    return formulas


def _is_offset(found: _Found) -> bool:
    lift = found.worded.figures.lift
    return lift is not None and lift < 1


def _with_weight(rule: Rule, weight: float | None) -> Rule:
    if weight is None:
        return rule
    return replace(rule, weight=float(f"{weight:.4g}"), prior=None)


def _listed(section: list[_Found], rules: list[Rule]) -> list[Finding]:
    """The findings, whose rules are appended to `rules`."""
    findings = []
    for worded, gain, stability, candidate, index in section:
        figures = worded.figures
        broken = (figures.applies or 0.0) * (1 - (figures.confidence or 0.0))
        findings.append(
            Finding(
                rule=worded.text,
                weight=worded.rules[0].weight or 0.0,
                gain=gain,
                support=1 - broken,
                stability=stability,
                candidate=candidate or worded.text,
                index=index,
                places=range(len(rules), len(rules) + len(worded.rules)),
                **figures._asdict(),
            )
        )
        rules += worded.rules
    return findings


def _determined(space: SearchSpace, wording: Wording, rows: int) -> Iterator[_Found]:
    of_classes = defaultdict(list)
    for each in space.determined:
        if each.parent.predicted:
            of_classes[each.parent].append(each)
        else:
            is_said_better = space.has_link([each.parent, each.child])
            yield _Found(wording.determination(each, is_said_better), each.gain / rows)
    for family in of_classes.values():
        gain = sum(each.gain for each in family) / rows
        for worded, share in sorted(wording.profiles(family), key=lambda each: -each[1]):
            yield _Found(worded, gain * share)


def _linked(job: Job, space: SearchSpace, held_out: Evidence) -> Iterator[_Found]:
    rules = job.rules.with_rules(weighted(link.formula, link.weight) for link in space.links)
    for link, rule, tally in zip(space.links, rules, tallies(rules, held_out), strict=True):
        if link.gain >= job.min_gain:
            yield _Found(Worded([rule], tally.figures(), tally.is_borne_out), link.gain)


def _grown(
    job: Job,
    space: SearchSpace,
    growth: Growth,
    wording: Wording,
    rows: Evidence,
    held_out: Evidence,
) -> dict[Feature, _Found]:
    last = growth.path[-1]
    whole = [feature for feature in last.losses if isinstance(feature, int)]
    worded_whole = dict(zip(whole, _whole(space, last, whole, rows, held_out), strict=True))
    found: dict[Feature, _Found] = {}
    for feature, loss in last.losses.items():
        # In resamples of the rows, the root of twice the gain varies by about 1.
        margin = math.sqrt(2 * max(loss, 0)) - math.sqrt(2 * growth.costs.of(feature))
        stability = None if job.clock.stopped else float(ndtr(margin / math.sqrt(2)))
        gain, weight = loss / growth.count, last.model.weights[feature]
        if isinstance(feature, int):
            index = space.ids[feature - len(job.rules)]
            text = space.rules[feature].text
            found[feature] = _Found(worded_whole[feature], gain, stability, text, index)
            continue
        tests = space.design.tests_in(feature)
        is_said_better = space.has_link(test.column for test in tests)
        worded = wording.conjunction(tests, weight, as_association=is_said_better)
        found[feature] = _Found(worded, gain, stability)
    return found


def _whole(
    space: SearchSpace, last: Stage, features: list[int], rows: Evidence, held_out: Evidence
) -> Iterator[Worded]:
    """Each with a positive weight, and as an implication only if that is true."""
    rules = []
    for feature in features:
        rule, weight = space.rules[feature], last.model.weights[feature]
        if weight < 0:
            rule = Rule(f.negated(rule.formula))
        rules.append(_with_weight(rule, abs(weight)))
    chosen = space.rules.with_rules(rules)
    counts = zip(rules, tallies(chosen, rows), tallies(chosen, held_out), strict=True)
    for rule, searched, unseen in counts:
        is_true = searched.is_borne_out and unseen.is_borne_out
        body = f.head_and_body(rule.formula)[1]
        if not is_true and type(body) is f.Implies:
            formula = f.with_body(rule.formula, f.Not(f.opposite(body)))
            rule = Rule(formula, rule.name, rule.weight)
        yield Worded([rule], unseen.figures(), is_true)


def _base_rates(
    space: SearchSpace, growth: Growth, found: list[_Found], stated: Rules, rows: Evidence
) -> BaseRates:
    """As fitted, with what wording moved to them; ties balanced, and given facts level."""
    model = growth.path[-1].model
    base_rates = BaseRates(space.design, growth.problem(model).energies(model))
    for each in found:
        for column, energies in each.worded.shifts:
            base_rates.add(column, energies)

    def draft() -> Rules:
        bounds, others = base_rates.of_columns()
        return stated.with_rules([*stated, *bounds.values(), *others])

    rows = rows.take(slice(_BALANCING_ROWS))
    if ties := ties_among(model, space.design, space.cells):
        for test, energy in balancing_energies(ties, draft(), space.determined, rows).items():
            base_rates.add(test.column, energy * test.by_value())
    read = {name for each in found for rule in each.worded.rules for name in rule.reads}
    if given := [each for each in space.columns if each.declared.given and each.name in read]:
        base_rates.level(given, space.cells[:, : rows.rows], _modelled_scores(draft(), rows))
    return base_rates


def _modelled_scores(rules: Rules, rows: Evidence) -> np.ndarray:
    """The hard reading of the soft rules that read more than given facts."""
    given = {concept.name for concept in rules.concepts if concept.given}
    given |= {number.name for number in rules.numbers if number.given}
    weights = [0.0 if rule.hard or rule.reads <= given else rule.weight for rule in rules]
    return CompiledRules(rules).score(rows, np.array(weights), "hard").numpy()


def _trace(
    space: SearchSpace,
    growth: Growth,
    held_out_cells: np.ndarray,
    counted: list[_Found],
    grown: dict[Feature, _Found],
) -> Trace:
    """A step for each round. It names only the rules that stayed to the end."""
    rows = space.rows_of(held_out_cells)
    contexts, count = Contexts(rows, growth.contexts), float(rows.times.sum())
    steps: list[Step] = []
    earlier: set[Feature] = set()
    for stage in growth.path:
        problem = Problem(space.design, rows, contexts, list(stage.model.weights))
        by_row = problem.conditionals(stage.model).by_row
        mean = float(by_row @ rows.times) / count
        error = math.sqrt(rows.times @ (by_row - mean) ** 2) / count
        added = [grown[each] for each in stage.losses if each in grown and each not in earlier]
        added = sorted(added if steps else counted, key=lambda each: -each.gain)
        lines = [f"+ {each.worded.text}" for each in added[:_LISTED]]
        if len(added) > _LISTED:
            lines.append(f"+ {len(added) - _LISTED:,} more")
        size = len(counted) + len(stage.losses)
        steps.append(Step(size, stage.score, mean, error, "\n".join(lines)))
        earlier.update(stage.losses)
    return Trace("log pseudo-likelihood", steps, len(steps) - 1)
