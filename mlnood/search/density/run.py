"""From the user's data to a `Discovery`: hold rows out, describe the rest, and fit detectors."""

from dataclasses import replace

import numpy as np

from mlnood.baselines import Layout
from mlnood.data import Evidence
from mlnood.detector import Detector
from mlnood.detector.choice import bases_for_description
from mlnood.detector.firmness import firmness_of
from mlnood.mln import MLN
from mlnood.search.density.space import SearchSpace
from mlnood.search.density.write_up import Description, describe
from mlnood.search.job import Job, at_least_one
from mlnood.search.result import TOO_FEW, Discovery
from mlnood.search.sets import Split, empty_cells, split


def discovery(job: Job) -> Discovery:
    splits = {
        name: split(job.candidates.explicit, sets, job.seed) for name, sets in job.networks.items()
    }
    searched = Evidence.concat([each.searched for each in splits.values()])
    searched = searched.take(np.random.default_rng(job.seed).permutation(searched.rows))
    held_out = Evidence.concat([each.held_out for each in splits.values()])
    found = describe(job, SearchSpace.of(job, searched), searched, held_out)

    gaps = bool(empty_cells(searched) or empty_cells(held_out))
    detectors = {name: _default_detector(job, found, each, gaps) for name, each in splits.items()}
    first, remarks = next(iter(splits.values())), job.remarks(searched)
    if first.is_too_small:
        remarks.append(TOO_FEW)
    return Discovery(
        rules=found.rules,
        kept=job.candidates.kept,
        findings=found.findings,
        detectors=detectors,
        trace=found.trace,
        kind=job.kind,
        candidates=found.tried,
        stopped=job.clock.stopped,
        remarks=remarks,
        held_out=None if first.is_too_small else first.calibration,
        associations=found.associations,
        bounds=found.bounds,
    )


def _default_detector(job: Job, found: Description, sets: Split, gaps: bool) -> Detector:
    """Its bases learn from the searched rows, and the held-out ones calibrate it."""
    rules, base = found.rules, job.base
    if base is None or (isinstance(base, str) and base == "auto"):
        layout = Layout.of(sets.calibration, rules.concepts, job.target, job.head)
        layout = replace(layout, plain_numbers=tuple(n for n in rules.numbers if not n.domains))
        offered = bases_for_description(layout, sets.train)
        base = [name for name in bases_for_description(layout, sets.calibration) if name in offered]
    missing = "marginalise" if gaps else "error"
    mln = MLN(at_least_one(rules))
    detector = Detector(mln, base, target=job.target, missing=missing)
    if len(rules) and _has_observed_columns(sets.searched):
        true = [place for each in [*found.findings, *found.bounds] for place in each.places]
        detector.firmness = firmness_of(mln, job.candidates.kept, true, sets.searched)
    return detector.fit(sets.calibration, train=sets.train, head=job.head)


def _has_observed_columns(rows: Evidence) -> bool:
    """Among networks' outputs alone, a broken firm rule is mostly a network's own mistake."""
    return bool(rows.numbers) or any(each.kind == "values" for each in rows.outputs.values())
