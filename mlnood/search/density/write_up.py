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
from mlnood.logic.reads import names_read
from mlnood.schema import Concept
from mlnood.search.density.columns import Test, above, cells_of
from mlnood.search.density.design import UNSEEN, is_within_domain
from mlnood.search.density.determined import child_energies, parent_energies
from mlnood.search.density.growth import Growth, Stage
from mlnood.search.density.model import Contexts, Feature, Problem
from mlnood.search.density.quantified import letters_for, variable
from mlnood.search.density.slips import slip_energies
from mlnood.search.density.survey import Survey
from mlnood.search.density.thresholds import cuts_for
from mlnood.search.density.wording import Worded, Wording, weighted
from mlnood.search.figures import tallies
from mlnood.search.job import Job
from mlnood.search.literals import is_denial, value_of
from mlnood.search.result import Finding, Step, Trace

_LISTED = 3  # changes that a step of the trace spells out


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


def describe(job: Job, rows: Evidence, held_out: Evidence) -> Description:
    """`rows` choose and weigh the rules, and `held_out` only measures them."""
    survey = Survey.of(job, rows)
    held_out_cells = cells_of(survey.design.network, held_out)
    wording = Wording(survey.cells, held_out_cells)
    counted = [*_determined(survey, wording, rows.rows), *_linked(job, survey, held_out)]
    counted = counted[: int(min(job.max_rules, len(counted)))]

    longest = job.size if job.generates else 0
    fitted_on = survey.rows_of(survey.cells)
    growth = Growth(survey.design, fitted_on, survey.whole, longest, job.min_gain, job.clock)
    growth.run(job.max_rules - len(counted))
    last = growth.path[-1]
    energies = growth.problem(last.model).energies(last.model)
    grown = _grown(job, survey, growth, wording, rows, held_out)
    bounds, base_rates = _base_rates(job, survey, wording, energies)

    by_gain = sorted([*counted, *grown.values()], key=lambda each: -each.gain)
    sections = [
        [each for each in by_gain if each.worded.is_true],
        [each for each in by_gain if not each.worded.is_true],
        [_Found(each, 0.0, None) for each in bounds],
    ]
    rules = [_with_weight(rule, last.model.weights.get(at)) for at, rule in enumerate(job.rules)]
    findings, associations, bounds_found = (_listed(section, rules) for section in sections)
    tried = len(survey.ids) + int(growth.costs.rivals.get(2, 0))
    return Description(
        rules=job.rules.with_rules([*rules, *base_rates]),
        findings=findings,
        associations=associations,
        bounds=bounds_found,
        trace=_trace(survey, growth, held_out_cells, counted, grown),
        tried=tried,
    )


def proposals(job: Job, rows: Evidence) -> list[f.Formula]:
    """For a search with outliers: thresholds, and the rules on numbers and objects that hold."""
    found = describe(replace(job, max_rules=math.inf, min_gain=0.0), rows, rows)
    described = found.rules[len(job.rules) :]
    numbers = {number.name for number in job.rules.numbers}
    relations = {concept.name for concept in job.rules.concepts if concept.domains}
    formulas = [rule.formula for rule in described if names_read(rule) & (numbers | relations)]
    plain = [
        n for n in job.rules.numbers if not n.domains and n.name not in job.candidates.excluded
    ]
    for number, cuts in cuts_for(plain, rows).items():
        formulas += [above(f.atom(number), cut) for cut in cuts[1:-1]]
    return formulas


def _with_weight(kept: Rule, weight: float | None) -> Rule:
    if weight is None:
        return kept
    return replace(kept, weight=float(f"{weight:.4g}"), prior=None)


def _listed(section: list[_Found], rules: list[Rule]) -> list[Finding]:
    """The findings, whose rules are appended to `rules`."""
    findings = []
    for (own, figures, _, title), gain, stability, candidate, index in section:
        text = title or own[0].text
        broken = (figures.applies or 0.0) * (1 - (figures.confidence or 0.0))
        findings.append(
            Finding(
                rule=text,
                weight=own[0].weight or 0.0,
                gain=gain,
                support=1 - broken,
                stability=stability,
                candidate=candidate or text,
                index=index,
                places=range(len(rules), len(rules) + len(own)),
                **figures._asdict(),
            )
        )
        rules += own
    return findings


def _determined(survey: Survey, wording: Wording, rows: int) -> Iterator[_Found]:
    of_classes = defaultdict(list)
    for each in survey.determined:
        if each.parent.predicted:
            of_classes[each.parent].append(each)
            continue
        wording.add_energies(each.child, child_energies(each, rows))
        wording.add_energies(each.parent, parent_energies(each, rows))
        yield _Found(wording.determination(each), each.gain / rows)
    for family in of_classes.values():
        gain = sum(each.gain for each in family) / rows
        for worded, share in sorted(wording.profiles(family), key=lambda each: -each[1]):
            yield _Found(worded, gain * share)


def _linked(job: Job, survey: Survey, held_out: Evidence) -> Iterator[_Found]:
    rules = job.rules.with_rules(weighted(link.formula, link.weight) for link in survey.links)
    for link, rule, tally in zip(survey.links, rules, tallies(rules, held_out), strict=True):
        if link.gain >= job.min_gain:
            yield _Found(Worded([rule], tally.figures(), tally.is_borne_out), link.gain)


def _grown(
    job: Job, survey: Survey, growth: Growth, wording: Wording, rows: Evidence, held_out: Evidence
) -> dict[Feature, _Found]:
    last = growth.path[-1]
    whole = [feature for feature in last.losses if isinstance(feature, int)]
    worded_whole = dict(zip(whole, _whole(survey, last, whole, rows, held_out), strict=True))
    linked = [{number.name for number in link.numbers} for link in survey.links]
    found: dict[Feature, _Found] = {}
    for feature, loss in last.losses.items():
        # In resamples of the rows, the root of twice the gain varies by about 1.
        margin = math.sqrt(2 * max(loss, 0)) - math.sqrt(2 * growth.costs.of(feature))
        stability = None if job.clock.stopped else float(ndtr(margin / math.sqrt(2)))
        gain, weight = loss / growth.count, last.model.weights[feature]
        if isinstance(feature, int):
            index = survey.ids[feature - len(job.rules)]
            text = survey.rules[feature].text
            found[feature] = _Found(worded_whole[feature], gain, stability, text, index)
            continue
        tests = _tests(survey, feature)
        is_said_better = any(link <= {test.column.name for test in tests} for link in linked)
        worded = wording.conjunction(tests, weight, as_association=is_said_better)
        found[feature] = _Found(worded, gain, stability)
    return found


def _tests(survey: Survey, conjunction: tuple[int, ...]) -> list[Test]:
    tests = survey.design.tests
    return [tests[value_of(each)]._replace(denied=is_denial(each)) for each in conjunction]


def _whole(
    survey: Survey, last: Stage, features: list[int], rows: Evidence, held_out: Evidence
) -> Iterator[Worded]:
    """Each with a positive weight, and as an implication only if that is true."""
    rules = []
    for feature in features:
        rule, weight = survey.rules[feature], last.model.weights[feature]
        if weight < 0:
            rule = Rule(f.negated(rule.formula))
        rules.append(_with_weight(rule, abs(weight)))
    chosen = survey.rules.with_rules(rules)
    counts = zip(rules, tallies(chosen, rows), tallies(chosen, held_out), strict=True)
    for rule, searched, unseen in counts:
        is_true = searched.is_borne_out and unseen.is_borne_out
        body = f.head_and_body(rule.formula)[1]
        if not is_true and type(body) is f.Implies:
            formula = f.with_body(rule.formula, f.Not(f.opposite(body)))
            rule = Rule(formula, rule.name, rule.weight)
        yield Worded([rule], unseen.figures(), is_true)


def _base_rates(
    job: Job, survey: Survey, wording: Wording, energies: np.ndarray
) -> tuple[list[Worded], list[Rule]]:
    """A class that a network predicts has none: its outputs allow for how common a class is."""
    design = survey.design
    bounds, rules = [], []
    for column in survey.columns:
        if column.atom in design.places:
            places, counts = design.places[column.atom], design.counts[column] + UNSEEN
            own = places - places.min()
            share_of_pool = counts / np.bincount(own, counts)[own]
            wording.add_energies(column, energies[places] - np.log(share_of_pool))
            wording.add_energies(column, slip_energies(column, design.counts[column]))
        is_class = column.predicted and column.size > 2
        if column in wording.energies and not column.declared.given and not is_class:
            own_bounds, own_rules = wording.base_rates(column)
            bounds += own_bounds
            rules += own_rules
    letters = letters_for(job.rules) if job.rules.domains else []
    first_atom = 0
    for concept in design.network.program.concepts:
        if concept.domains and concept.name not in job.candidates.excluded:
            variables = [variable(*each) for each in zip(letters, concept.domains, strict=False)]
            first = energies[design.places[first_atom]]
            if is_within_domain(concept):  # its first atom relates an object to itself
                second = energies[design.places[first_atom + 1]]
                rules += _relation_rates(concept, variables, second)
                rules += _relation_rates(concept, variables[:1] * 2, first - second)
            else:
                rules += _relation_rates(concept, variables, first)
        first_atom += math.prod(concept.shape)
    return bounds, rules


def _relation_rates(
    concept: Concept, arguments: list[f.Variable], energies: np.ndarray
) -> Iterator[Rule]:
    subject = f.atom(concept, *arguments)
    for value, weight in enumerate((energies - energies.min()).round(3)):
        if concept.boolean:
            body = f.Not(subject) if value else subject
        else:
            body = f.Ne(subject, f.constant(concept.values[value]))
        if weight:
            yield weighted(f.Groundings(body, *dict.fromkeys(arguments)), weight)


def _trace(
    survey: Survey,
    growth: Growth,
    held_out_cells: np.ndarray,
    counted: list[_Found],
    grown: dict[Feature, _Found],
) -> Trace:
    """A step for each round. It names only the rules that stayed to the end."""
    rows = survey.rows_of(held_out_cells)
    contexts, count = Contexts(rows, growth.contexts), float(rows.times.sum())
    steps: list[Step] = []
    earlier: set[Feature] = set()
    for stage in growth.path:
        problem = Problem(survey.design, rows, contexts, list(stage.model.weights))
        by_row = problem.conditionals(stage.model).by_row
        mean = float(by_row @ rows.times) / count
        error = math.sqrt(rows.times @ (by_row - mean) ** 2) / count
        added = [grown[each] for each in stage.losses if each in grown and each not in earlier]
        added = sorted(added if steps else counted, key=lambda each: -each.gain)
        lines = [f"+ {each.worded.title or each.worded.rules[0].text}" for each in added[:_LISTED]]
        if len(added) > _LISTED:
            lines.append(f"+ {len(added) - _LISTED:,} more")
        size = len(counted) + len(stage.losses)
        steps.append(Step(size, stage.score, mean, error, "\n".join(lines)))
        earlier.update(stage.losses)
    return Trace("log pseudo-likelihood", steps, len(steps) - 1)
