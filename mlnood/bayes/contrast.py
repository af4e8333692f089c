"""Which rules weigh differently: between two groups, two posteriors, or a group and the rest."""

from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mlnood.bayes.draws import WeightDraws, central_quantiles, check_level
from mlnood.bayes.support import surely_matter
from mlnood.display import Records, Tabular, counted, listing
from mlnood.errors import SettingError


@dataclass(frozen=True, eq=False, repr=False)
class Contrast(Tabular):
    """The first's weights less the second's, for the rules that are free in both."""

    names: tuple[str, str]
    labels: list[str]
    samples: Tensor  # (chains, draws, those rules)
    threshold: float  # the size from which a difference matters
    level: float
    problems: list[str]
    floats = ".2f"

    def __post_init__(self) -> None:
        check_level(self.level)

    @property
    def mean(self) -> Tensor:
        return self.samples.mean((0, 1))

    def interval(self, level: float | None = None) -> tuple[Tensor, Tensor]:
        quantiles = central_quantiles(self.level if level is None else level)
        low, high = torch.from_numpy(np.quantile(self.samples.numpy(), quantiles, axis=(0, 1)))
        return low, high

    @cached_property
    def differs(self) -> Tensor:
        """True where the difference surely matters, and its sign is known."""
        return torch.from_numpy(surely_matter(self.samples.numpy(), self.threshold))

    def records(self) -> Records:
        low, high = self.interval()
        columns = {
            "rule": self.labels,
            "mean": self.mean.tolist(),
            "low": low.tolist(),
            "high": high.tolist(),
            "p_positive": (self.samples > 0).double().mean((0, 1)).tolist(),
            "p_matters": (self.samples.abs() > self.threshold).double().mean((0, 1)).tolist(),
            "differs": self.differs.tolist(),
        }
        return [
            dict(zip(columns, line, strict=True)) for line in zip(*columns.values(), strict=True)
        ]

    def notes(self) -> list[str]:
        first, second = self.names
        differing = [record["rule"] for record in self.records() if record["differs"]]
        which = f": {listing(differing)}" if differing else ""
        return [
            f"Weights in {first} less those in {second}. Intervals hold {100 * self.level:g}%.",
            f"Of {counted(len(self.labels), 'rule')}, the data shows a difference beyond "
            f"±{self.threshold:g} in {len(differing)}{which}.",
            *untrusted_notes(self.problems),
        ]

    def to_dict(self) -> dict[str, Any]:
        first, second = self.names
        facts = {"first": first, "second": second, "level": self.level}
        return facts | {"trusted": not self.problems} | super().to_dict()


@dataclass(frozen=True, eq=False, repr=False)
class Differences(Tabular):
    """A line for each rule that weighs differently in a group than in the typical group."""

    contrasts: dict[str, Contrast]
    floats = ".2f"

    def records(self) -> Records:
        return [
            {"group": name} | {key: record[key] for key in ("rule", "mean", "low", "high")}
            for name, contrast in self.contrasts.items()
            if contrast.differs.any()
            for record in contrast.records()
            if record["differs"]
        ]

    def notes(self) -> list[str]:
        found = "Each line is" if self.records() else "The data shows no rule with"
        problems = next(iter(self.contrasts.values())).problems
        return [
            f"{found} a weight in one group that departs from the typical group's.",
            *untrusted_notes(problems),
        ]


def untrusted_notes(problems: list[str]) -> list[str]:
    return [f"This run CANNOT be trusted: {problem}." for problem in problems]


def between(
    first: WeightDraws, second: WeightDraws, names: tuple[str, str], level: float
) -> Contrast:
    """Rules are matched by their text, so the two may have different rule sets."""
    places_in_second = defaultdict(list)
    for place, rule in enumerate(second.rules):
        if rule.weight is None:
            places_in_second[rule.text].append(place)
    pairs = [
        (place, places_in_second[rule.text].pop(0))
        for place, rule in enumerate(first.rules)
        if rule.weight is None and places_in_second[rule.text]
    ]
    if not pairs:
        raise SettingError("the two posteriors have no free rule in common")
    in_first, in_second = map(list, zip(*pairs, strict=True))

    others = second.samples[..., in_second]
    if not first.run or first.run != second.run:
        # Two runs with the same seed share their noise, so the draws are paired at random.
        pooled, shape = others.flatten(0, 1), first.samples.shape[:2]
        order = np.random.default_rng(0).permutation(len(pooled))
        others = pooled[np.resize(order, shape)]
    labels = [first.labels[place] for place in in_first]
    problems = list(dict.fromkeys(first.problems + second.problems))
    samples = first.samples[..., in_first] - others
    return Contrast(names, labels, samples, first.threshold, level, problems)


def differences(posterior: WeightDraws, level: float) -> Differences:
    """Each group against the typical one: the median of an odd number of groups.

    With an even number, the median is of the other groups. So two groups are compared with each
    other, and one odd group never makes the rest look odd.
    """
    posterior.groups.check_any()
    free = posterior.free
    labels = [label for label, is_free in zip(posterior.labels, free, strict=True) if is_free]
    weights = np.stack([each.samples[..., free].numpy() for each in posterior.groups.values()], -1)
    ordered, count = np.sort(weights, -1), weights.shape[-1]
    lower, upper = ordered[..., (count - 1) // 2], ordered[..., count // 2]
    contrasts = {}
    for index, name in enumerate(posterior.groups):
        own = weights[..., index]
        samples = torch.from_numpy(own - np.where(own <= lower, upper, lower))
        names = name, "the typical group"
        contrasts[name] = Contrast(
            names, labels, samples, posterior.threshold, level, posterior.problems
        )
    return Differences(contrasts)
