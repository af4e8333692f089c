"""All that counts settle before the model grows: intervals, determined columns, candidates."""

from dataclasses import dataclass

import numpy as np

from mlnood.data import Evidence
from mlnood.logic import Rule, Rules
from mlnood.logic import formula as f
from mlnood.logic.reads import names_read
from mlnood.memory import rows_at_once
from mlnood.mln import CompiledRules
from mlnood.search.candidates import Candidates
from mlnood.search.density import quantified
from mlnood.search.density.columns import Column, above, cells_of, columns_of
from mlnood.search.density.design import Design, Rows
from mlnood.search.density.determined import Determination, determinations
from mlnood.search.density.links import Link, links
from mlnood.search.density.screening import WholeRules
from mlnood.search.density.thresholds import cuts_for
from mlnood.search.figures import tallies
from mlnood.search.job import Job

_MOST_CELLS = 2_500_000  # values × rows that the model is fitted on
_FEWEST_ROWS = 50
_SUPPORT_ROWS = 2000


@dataclass(frozen=True)
class Survey:
    rules: Rules  # the whole rules: the kept ones, and then the candidates
    ids: list[int]  # of those candidates, in the order in which they were given or proposed
    whole: WholeRules
    columns: list[Column]
    cells: np.ndarray
    determined: list[Determination]
    links: list[Link]
    design: Design

    @classmethod
    def of(cls, job: Job, rows: Evidence) -> "Survey":
        kept, excluded, clock = job.rules, job.candidates.excluded, job.clock
        numbers = [each for each in kept.numbers if not each.domains and each.name not in excluded]
        thresholds = [
            Rule(above(f.atom(number), cut))
            for number, cuts in cuts_for(numbers, rows).items()
            for cut in cuts
        ]
        candidates = job.candidates
        with clock.running("proposing", " steps"):
            if job.generates:
                concepts = [each for each in kept.concepts if each.name not in excluded]
                proposed = map(Rule, quantified.candidates(kept, concepts, rows, clock))
                candidates = Candidates(kept.with_rules([*kept, *proposed]), len(kept))
        ids = candidates.distinct().tolist() if len(candidates) > len(kept) else []
        rules = candidates.explicit.select([*range(len(kept)), *ids])

        # The thresholds are rules here only so that the numbers get their intervals.
        network = CompiledRules(rules.with_rules([*rules, *thresholds])).network(rows.masked)
        columns = [each for each in columns_of(kept, network, rows) if each.name not in excluded]
        cells = cells_of(network, rows)

        determined, linked = [], []
        with clock.running("counting", " steps"):
            if job.generates and job.size >= 2:
                already = [names_read(rule) for rule in kept]
                determined = determinations(columns, cells, set().union(*already), clock)
                linked = [
                    link
                    for link in links(numbers, rows, clock)
                    if {number.name for number in link.numbers} not in already
                ]
        groundings = [each for each in network.program.groundings if each.rule < len(rules)]
        read = {atom for grounding in groundings for atom in grounding.atoms}
        determined = [
            each
            for each in determined
            if each.child.atom not in read and each.gain >= job.min_gain * rows.rows
        ]
        determined = determined[: int(min(job.max_rules, len(determined)))]
        design = Design(network, columns, determined, cells, read)

        atoms = np.zeros(len(rules), int)
        for grounding in groundings:
            modelled = sum(atom < network.modelled for atom in grounding.atoms)
            atoms[grounding.rule] = max(atoms[grounding.rule], min(modelled, 3))
        counted = tallies(rules, rows.take(slice(_SUPPORT_ROWS))) if ids else []
        whole = WholeRules(
            free=job.unweighted.tolist(),
            candidates=np.arange(len(kept), len(rules)),
            may_negate=not job.generates,
            atoms=atoms,
            reads=[frozenset(names_read(rule)) for rule in rules],
            support=np.array([1 - (t.applies - t.holds) / max(t.cases, 1) for t in counted]),
        )
        given_as = [index - len(kept) for index in ids]
        return cls(rules, given_as, whole, columns, cells, determined, linked, design)

    def rows_of(self, cells: np.ndarray) -> Rows:
        """As many of these as the model can afford."""
        reads = sum(len(each.atoms) for each in self.design.network.program.groundings)
        most = rows_at_once(self.design.size + reads / 8, _MOST_CELLS, at_least=_FEWEST_ROWS)
        return Rows.of(self.design, cells, [rule.weight for rule in self.rules], most)
