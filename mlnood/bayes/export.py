"""A posterior in ArviZ's form: InferenceData in ArviZ 0.x, and a DataTree from version 1."""

from collections import Counter
from itertools import compress
from typing import Any

import numpy as np
import torch

from mlnood.bayes.draws import WeightDraws
from mlnood.bayes.fitted import check_has_row_likelihoods, read_fitted
from mlnood.bayes.rows import log_likelihoods, worlds_of
from mlnood.bayes.settings import MAX_NUMBERS
from mlnood.checks import check_seed
from mlnood.data import Evidence
from mlnood.errors import SettingError, import_extra
from mlnood.mln import CompiledRules
from mlnood.mln.arrays import constant
from mlnood.mln.conditions import normalisers, with_conditions
from mlnood.mln.factors import IMPOSSIBLE

# Replicas of the data are made for as many draws as these allow: rows in all, and runs of a plan.
_REPLICATED_ROWS, _PLAN_RUNS = 1 << 23, 1 << 13

Arrays = dict[str, dict[str, np.ndarray]]  # by ArviZ's group, and then by variable


def to_arviz(posterior: WeightDraws, data: Any, missing: str, seed: int) -> Any:
    arviz = import_extra("arviz", "arviz")
    check_seed(seed)
    free = posterior.free
    draws = {name: values.numpy() for name, values in posterior.sites.items()}
    draws["weights"] = posterior.samples[..., free].numpy()
    draws["prior_scales"] = posterior.prior_scales[..., free].numpy()
    for name, values in posterior.inverse_temperatures.items():
        draws[f"{name}_inverse_temperature"] = values.numpy()
    coords: dict[str, Any] = {"rule": list(compress(_distinct(posterior.labels), free))}
    if posterior.groups:
        by_group = [each.samples[..., free] for each in posterior.groups.values()]
        draws["group_weights"] = torch.stack(by_group, 2).numpy()
        coords["group"] = list(posterior.groups)
    statistics = {"diverging": posterior.diverged.numpy().copy()}
    if posterior.energy is not None:
        statistics["energy"] = posterior.energy.numpy().copy()

    arrays = {"posterior": draws, "sample_stats": statistics}
    if data is not None:
        coords["row"], of_rows = _of_rows(posterior, data, missing, seed)
        arrays |= of_rows
    dims = {"weights": ["rule"], "prior_scales": ["rule"], "group_weights": ["group", "rule"]}
    return from_groups(arviz, arrays, coords=coords, dims=dims | {"broken": ["row"]})


def from_groups(arviz: Any, arrays: Arrays, **axes: Any) -> Any:
    if arviz.__version__.startswith("0."):
        return arviz.from_dict(**arrays, **axes)
    return arviz.from_dict(arrays, **axes)


def _of_rows(
    posterior: WeightDraws, data: Any, missing: str, seed: int
) -> tuple[np.ndarray, Arrays]:
    """The places of the fitted rows; and their log-likelihoods, false groundings and replicas."""
    check_has_row_likelihoods(posterior)
    chains, draws = posterior.diverged.shape
    if chains * draws * posterior.rows > MAX_NUMBERS:
        raise SettingError(
            f"ArviZ holds a number for each draw and row, and {chains * draws:,} draws of "
            f"{posterior.rows:,} rows are more than {MAX_NUMBERS:,}; `loo` has no such limit"
        )
    compiled = CompiledRules(posterior.rules)
    groups = read_fitted(posterior, compiled, data, missing, distinct=False)
    places = np.sort(np.concatenate([rows.places for rows in groups.values()]))

    log_likelihood = np.empty((chains * draws, len(places)))
    observed = np.empty(len(places), np.int64)
    replicators, generator = {}, torch.Generator().manual_seed(seed)
    for name, (evidence, own, _) in groups.items():
        columns = np.searchsorted(places, own)
        weights = posterior.of(name).samples.flatten(0, 1).numpy()
        log_likelihood[:, columns] = log_likelihoods(compiled, evidence, weights).T.numpy()
        observed[columns] = compiled.violations(evidence, "hard").sum(1).numpy()
        replicators[name] = columns, _Replicator(compiled, evidence)

    patterns = sum(len(each.patterns) for _, each in replicators.values())
    affordable = min(_REPLICATED_ROWS // len(places), _PLAN_RUNS // patterns) // chains
    replicas = np.empty((chains, np.clip(affordable, 1, draws), len(places)), np.int64)
    for name, (columns, replicator) in replicators.items():
        for at in np.ndindex(replicas.shape[:2]):
            replicas[at][columns] = replicator.broken(posterior.of(name).samples[at], generator)
    return places, {
        "log_likelihood": {"broken": log_likelihood.reshape(chains, draws, -1)},
        "observed_data": {"broken": observed},
        "posterior_predictive": {"broken": replicas},
    }


class _Replicator:
    """Draws a world for each of some rows, with that row's given facts and objects."""

    def __init__(self, compiled: CompiledRules, evidence: Evidence) -> None:
        self._network = network = compiled.network(evidence.masked)
        self._rows = evidence.rows
        conditions = worlds_of(compiled, evidence)[0][:, network.conditions]
        patterns, pattern_of = np.unique(conditions, axis=0, return_inverse=True)
        worlds = constant(with_conditions(network, patterns.T))
        self.patterns = [
            (part, worlds[:, [index]], np.flatnonzero(pattern_of.ravel() == index))
            for part in normalisers(network, patterns.T)
            for index in range(part.patterns.start, part.patterns.stop)
        ]

    def broken(self, weights: torch.Tensor, generator: torch.Generator) -> np.ndarray:
        """How many groundings are false in each row's new world."""
        broken = np.empty(self._rows, np.int64)
        for part, world, rows in self.patterns:
            by_grounding = weights.clamp(max=IMPOSSIBLE)[part.rule_of, None]
            drawn = torch.cat(list(part.plan.sample(by_grounding, len(rows), generator, world)), 1)
            broken[rows] = self._network.false_in(drawn).sum(0).numpy()
        return broken


def _distinct(labels: list[str]) -> list[str]:
    """A label that several rules share gains each one's place in the file, counted from 1."""
    times = Counter(labels)
    return [
        f"{label} (rule {place})" if times[label] > 1 else label
        for place, label in enumerate(labels, 1)
    ]
