"""All that counts settle before the model grows: intervals, determined columns, candidates."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from mlnood.data import Evidence
from mlnood.logic import Rule, Rules
from mlnood.logic import formula as f
from mlnood.logic.program import Grounding
from mlnood.logic.quantities import Cut
from mlnood.memory import rows_at_once
from mlnood.mln import CompiledRules
from mlnood.schema import Number
from mlnood.search.candidates import Candidates
from mlnood.search.density import quantified
from mlnood.search.density.columns import Column, above, cells_of, columns_of
from mlnood.search.density.design import Design, Rows
from mlnood.search.density.determined import Determination, determinations
from mlnood.search.density.links import Link, links
from mlnood.search.density.screening import WholeRules
from mlnood.search.density.thresholds import cuts_for
from mlnood.search.figures import tallies
from mlnood.search.job import Job, first

_MOST_CELLS = 2_500_000  # values × rows that the model is fitted on
_FEWEST_ROWS = 50
_SUPPORT_ROWS = 2000


@dataclass(frozen=True)
class SearchSpace:
    rules: Rules  # the whole rules: the kept ones, and then the candidates
    ids: list[int]  # of those candidates, in the order in which they were given or proposed
    whole: WholeRules
    cuts: dict[Number, list[Cut]]
    columns: list[Column]
    cells: np.ndarray
    determined: list[Determination]
    links: list[Link]
    design: Design

    @classmethod
    def of(cls, job: Job, rows: Evidence) -> "SearchSpace":
        kept, excluded = job.rules, job.candidates.excluded
        numbers = [each for each in kept.numbers if not each.domains and each.name not in excluded]
        cuts = cuts_for(numbers, rows, job.clock)
        candidates = _candidates(job, rows)
        ids = candidates.distinct().tolist() if len(candidates) > len(kept) else []
        rules = candidates.explicit.select([*range(len(kept)), *ids])

        # The thresholds are rules here only so that the numbers get their intervals.
        thresholds = [Rule(above(f.atom(number), cut)) for number in cuts for cut in cuts[number]]
        network = CompiledRules(rules.with_rules([*rules, *thresholds])).network(rows.masked)
        columns = [each for each in columns_of(kept, network, rows) if each.name not in excluded]
        cells = cells_of(network, rows)
        groundings = [each for each in network.program.groundings if each.rule < len(rules)]
        read = {atom for grounding in groundings for atom in grounding.atoms}

        determined, linked = [], []
        if job.generates and job.size >= 2:
            with job.clock.running("counting", " steps"):
                determined = _determined(job, columns, cells, read)
                linked = _linked(job, numbers, rows)
        return cls(
            rules=rules,
            ids=[index - len(kept) for index in ids],
            whole=_whole_rules(job, rules, groundings, network.modelled, rows),
            cuts=cuts,
            columns=columns,
            cells=cells,
            determined=determined,
            links=linked,
            design=Design(network, columns, determined, cells, read),
        )

    def has_link(self, columns: Iterable[Column]) -> bool:
        """Whether a link is between two of these. It says better what their intervals would."""
        names = {column.name for column in columns}
        return any(link.names <= names for link in self.links)

    def rows_of(self, cells: np.ndarray) -> Rows:
        """As many of these as the model can afford."""
        reads = sum(len(each.atoms) for each in self.design.network.program.groundings)
        most = rows_at_once(self.design.size + reads / 8, _MOST_CELLS, at_least=_FEWEST_ROWS)
        return Rows.of(self.design, cells, [rule.weight for rule in self.rules], most)


def _candidates(job: Job, rows: Evidence) -> Candidates:
    """The user's own, or else first-order ones."""
    kept, candidates = job.rules, job.candidates
    if job.generates:
        with job.clock.running("proposing", " steps"):
            concepts = [each for each in kept.concepts if each.name not in candidates.excluded]
            proposed = map(Rule, quantified.candidates(kept, concepts, rows, job.clock))
            candidates = Candidates(kept.with_rules([*kept, *proposed]), len(kept))
    return candidates


def _determined(
    job: Job, columns: list[Column], cells: np.ndarray, read: set[int]
) -> list[Determination]:
    """The best, with parents before children. A column that a whole rule reads gets no parent."""
    named = {name for rule in job.rules for name in rule.reads}
    found = [
        each
        for each in determinations(columns, cells, named, job.clock)
        if each.child.atom not in read and each.gain >= job.min_gain * cells.shape[1]
    ]
    best = first(sorted(found, key=lambda each: -each.gain), job.max_rules)
    return [each for each in found if each in best]


def _linked(job: Job, numbers: list[Number], rows: Evidence) -> list[Link]:
    """Those between numbers that no kept rule links already."""
    already = [rule.reads for rule in job.rules]
    found = links(numbers, rows, job.clock)
    return [link for link in found if link.names not in already]


def _whole_rules(
    job: Job, rules: Rules, groundings: list[Grounding], modelled: int, rows: Evidence
) -> WholeRules:
    atoms = np.zeros(len(rules), int)
    for grounding in groundings:
        count = sum(atom < modelled for atom in grounding.atoms)
        atoms[grounding.rule] = max(atoms[grounding.rule], min(count, 3))
    candidates = np.arange(len(job.rules), len(rules))
    counted = tallies(rules, rows.take(slice(_SUPPORT_ROWS))) if len(candidates) else []
    return WholeRules(
        free=job.unweighted.tolist(),
        candidates=candidates,
        may_negate=not job.generates,
        atoms=atoms,
        reads=[rule.reads for rule in rules],
        support=np.array([1 - (t.applies - t.holds) / max(t.cases, 1) for t in counted]),
    )
