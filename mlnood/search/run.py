"""`discover`: check the settings, and run one of the searches."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor

from mlnood.checks import check_choice, check_count, check_number, check_seed
from mlnood.data import Evidence, Table
from mlnood.detector import Detector
from mlnood.devices import cpu_by_default
from mlnood.errors import DataError, SettingError
from mlnood.logic import Rule, Rules
from mlnood.search import contrast, labelled, paper
from mlnood.search.candidates import Candidates, with_candidates
from mlnood.search.clock import Clock
from mlnood.search.generate import profiles
from mlnood.search.job import Job, at_least_one
from mlnood.search.literals import FORMS
from mlnood.search.metric import Metric
from mlnood.search.result import Discovery
from mlnood.search.sets import NetworkSets, by_network
from mlnood.search.write_up import write_up

_PAPERS_MIN_GAIN = 0.01


@cpu_by_default
def discover(
    rules: Rules,
    train: Any,
    inliers: Any = None,
    outliers: Any = None,
    *,
    method: str = "default",
    max_rules: int | None = None,
    min_gain: float | None = None,
    metric: str | Callable[[Tensor, Tensor], Any] = "auroc",
    candidates: Any = None,
    size: int | None = None,
    forms: Sequence[str] | None = None,
    exclude: Sequence[str] = (),
    min_support: float = 0.5,
    base: Any = None,
    target: str | None = None,
    head: Any = None,
    time_limit: float | None = None,
    seed: int = 0,
) -> Discovery:
    """Search for rules that tell `inliers` from `outliers` or, with no outliers, describe `train`.

    rules: the declarations, and any rules to keep.
    train, inliers: in-distribution rows. A list or dictionary holds several networks' outputs.
    outliers: a data set, or a list or dictionary of them; with several networks, that for each.
    method: "default", or "paper" for the published greedy pass.
    max_rules: the most rules to find, besides those kept.
    min_gain: what a rule must add to the metric; by default 0.01 for "paper", and otherwise 0.
    metric: "auroc", "fpr95", "aupr", or a function of (inlier, outlier) scores to make high.
    candidates: your own, as Rules, a .rules file, text, or a list of texts; templates expand.
    size, forms: or else generate them, from up to `size` literals (2; without outliers, 3)
        joined by "implies", "or", "and" and "xor". The paper's method has only "implies".
    exclude: concepts that no candidate may read.
    min_support: the share of inliers in which a rule must hold, in the default search with
        outliers.
    base, target, head: as for `Detector`, to find rules that complement base detectors.
        Without outliers, bases that suit the data are the default, and `base=[]` gives none.
    time_limit: seconds after which, as on Ctrl-C, the best result so far is returned.
    """
    clock = Clock(time_limit)
    check_choice("method", method, ("default", "paper"))
    if not isinstance(rules, Rules):
        raise SettingError("rules must come from Rules.load(path) or Rules.parse(text)")
    _check_ranges(max_rules, size, min_gain, min_support, time_limit)
    check_seed(seed)
    if candidates is not None and (size is not None or forms is not None):
        raise SettingError("size and forms are for generated candidates; give those or your own")
    published = method == "paper"
    forms, exclude = _checked_forms(forms, published), _names("exclude", exclude)
    if min_gain is None:
        min_gain = _PAPERS_MIN_GAIN if published else 0.0
    if rules.detections:
        from mlnood.search import scenes  # which needs scipy.special

        if published or any(each is not None for each in (outliers, candidates, base)):
            raise SettingError(
                "a search over detections takes no outliers, candidates, base or other method"
            )
        excluded = sorted(Candidates.checked_names(rules, exclude))
        return scenes.discovery(rules, train, inliers, excluded, max_rules, min_gain, seed, clock)
    networks = by_network(train, inliers, outliers)
    kind = _kind_of_search(networks, published, outliers_given=outliers is not None)
    first_train = next(iter(networks.values())).train

    written = rules if candidates is None else with_candidates(rules, candidates)
    written, excluded = _without_unread(written, exclude, first_train, kind)
    if written.concepts:  # so that a bad base is refused at once
        Detector(at_least_one(written), base, target=target)
    job = Job(
        candidates=Candidates(written, len(rules), excluded),
        networks=networks,
        metric=Metric(metric),
        max_rules=math.inf if max_rules is None else max_rules,
        min_gain=min_gain,
        min_support=min_support,
        seed=seed,
        clock=clock,
        kind=kind,
        base=None if base == [] and kind != "density" else base,
        target=target,
        head=head,
        generates=candidates is None,
        size=size or (3 if kind == "density" else 2),
    )
    if kind == "density":
        from mlnood.search import density  # which needs scipy.sparse

        return density.discovery(job)
    observed = labelled.training_sample(job)
    if job.generates:
        job = replace(job, candidates=_generated(job, observed, forms, with_profiles=size is None))
    if written.numbers and not job.candidates.explicit.ground().atoms:
        raise SettingError(
            "there are only numbers, and this search has no thresholds to try: "
            "list candidates that compare them, such as `speed > 120 -> gear > 4`"
        )
    selection = paper.select(job) if published else contrast.select(job)
    return write_up(job, selection, observed)


def _without_unread(
    rules: Rules, exclude: list[str], train: Table, kind: str
) -> tuple[Rules, list[str]]:
    """The rules less the excluded declarations that the detector is not to read, and the rest.

    It cannot read an absent column. An observed one, such as a label, it would read by its base.
    """
    excluded = Candidates.checked_names(rules, exclude)
    unread = excluded.difference(*(rule.reads for rule in rules))
    first_rows = next(train.chunks(64))
    for concept in rules.concepts:
        if concept.name in unread and train.has(concept):
            is_observed = first_rows.output(concept, missing=True).kind == "values"
            if kind != "density" or not is_observed:
                unread.remove(concept.name)
    if unread:
        rules = rules.without(unread)
    return rules, sorted(excluded & rules.names)


def _check_ranges(
    max_rules: int | None,
    size: int | None,
    min_gain: float | None,
    min_support: float,
    time_limit: float | None,
) -> None:
    if max_rules is not None:
        check_count("max_rules", max_rules, at_least=0)
    if size is not None:
        check_count("size", size)
    if min_gain is not None:
        check_number("min_gain", min_gain, at_least=0)
    if time_limit not in (None, math.inf):
        check_number("time_limit", time_limit, at_least=0)
    check_number("min_support", min_support, at_least=0.5, at_most=1)


def _checked_forms(forms: Sequence[str] | None, published: bool) -> Sequence[str]:
    if forms is None:
        return ["implies"] if published else FORMS
    forms = _names("forms", forms)
    for form in forms:
        check_choice("form", form, FORMS)
    return forms


def _kind_of_search(networks: dict[str, NetworkSets], published: bool, outliers_given: bool) -> str:
    if all(sets.outliers for sets in networks.values()):
        return "paper" if published else "contrast"
    if published:
        raise DataError("the paper's method needs validation outliers")
    if outliers_given:
        raise DataError("there are no outliers")
    return "density"


def _generated(
    job: Job, observed: Evidence, forms: Sequence[str], with_profiles: bool
) -> Candidates:
    rules, excluded = job.rules, sorted(job.candidates.excluded)
    if job.kind == "paper":
        to_try = Candidates(rules, len(rules), excluded)
        to_try.generate_published(forms, job.size)
        return to_try
    added = []
    if with_profiles and "implies" in forms:
        added += profiles(observed, job.candidates.literals.concepts)
    if rules.numbers or rules.domains:
        from mlnood.search.density import proposals  # which needs scipy.sparse

        added += proposals(job, labelled.seen_inliers(job))
    to_try = Candidates(rules.with_rules([*rules, *map(Rule, added)]), len(rules), excluded)
    to_try.generate(forms, job.size)
    return to_try


def _names(setting: str, given: Any) -> list[str]:
    if given is None:
        return []
    names = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    if not all(isinstance(name, str) for name in names):
        raise SettingError(f"{setting} must be a name or a list of names, not {given!r}")
    return names
