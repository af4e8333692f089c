"""A built-in prior as arrays, read from a trace of its Pyro program; and Gibbs steps on its scales.

Given the horseshoe's scales, each coefficient is normal or Laplace, independently of the others.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
import pyro
import pyro.distributions as dist
import torch

from mlnood.bayes.priors import WeightPrior, horseshoe_variance

_LATTICE = np.arange(16.0)  # the points among which a scale is redrawn


class Horseshoe(NamedTuple):
    """Some coefficients that share a global scale."""

    places: np.ndarray
    sites: tuple[str, str]  # of the local scales and the global one
    local_width: np.ndarray  # of the half-Cauchy laws
    global_width: float
    slab: float


class Scales(NamedTuple):
    """One horseshoe's latent variables."""

    local: np.ndarray  # λ, one for each of its coefficients
    shared: np.ndarray  # τ, the global scale


@dataclass(frozen=True)
class ConditionalPrior:
    """Each array has one entry for each coefficient."""

    loc: np.ndarray
    scale: np.ndarray  # under a horseshoe, the width of its slab
    is_laplace: np.ndarray
    horseshoes: list[Horseshoe]
    sites: dict[str, np.ndarray]  # the places of each site's coefficients

    @classmethod
    def read(cls, prior: WeightPrior) -> Self:
        """Run the Pyro program once, and take each law from its site."""
        with torch.random.fork_rng(devices=[]), pyro.poutine.block():
            nodes: Any = pyro.poutine.trace(prior).get_trace().nodes
        size = len(nodes["_RETURN"]["value"])
        loc, scale, is_laplace = np.zeros(size), np.zeros(size), np.zeros(size, bool)
        horseshoes, sites = [], {}
        for name, node in nodes.items():
            notes = node.get("infer", {})
            if "places" not in notes:
                continue
            law, places = node["fn"].base_dist, np.array(notes["places"])
            sites[name] = places
            loc[places], scale[places] = law.loc.numpy(), law.scale.numpy()
            is_laplace[places] = isinstance(law, dist.Laplace)
            if "scales" in notes:
                local, shared = (nodes[site]["fn"] for site in notes["scales"])
                widths = local.base_dist.scale.numpy(), shared.scale.item()
                horseshoes.append(Horseshoe(places, notes["scales"], *widths, notes["slab"]))
                scale[places] = notes["slab"]
        return cls(loc, scale, is_laplace, horseshoes, sites)

    def variance(self, scales: list[Scales] | None = None) -> np.ndarray:
        """Each prior's variance. Without `scales`, a horseshoe's is that of its slab."""
        variance = (1 + self.is_laplace) * self.scale**2
        if scales is not None:
            for horseshoe, own in zip(self.horseshoes, scales, strict=True):
                variance[horseshoe.places] = horseshoe_variance(*own, horseshoe.slab)
        return variance

    def initial_scales(self) -> list[Scales]:
        """Where a chain starts."""
        return [
            Scales(each.local_width * each.slab, np.array(each.global_width))
            for each in self.horseshoes
        ]

    def redraw(
        self, scales: list[Scales], coefficients: np.ndarray, rng: np.random.Generator
    ) -> list[Scales]:
        """One Gibbs sweep over the scales, given the coefficients. It reads no likelihood."""
        return [
            _redraw(horseshoe, own, coefficients[horseshoe.places] ** 2, rng)
            for horseshoe, own in zip(self.horseshoes, scales, strict=True)
        ]

    def shift(
        self, scales: list[Scales], coefficients: np.ndarray, groups: int, rng: np.random.Generator
    ) -> tuple[list[Scales], np.ndarray]:
        """A Metropolis step that moves weight between the population and all of its groups.

        Where two groups differ, either may be the one that departs, and small steps seldom cross
        from one account to the other. So for each rule, the sum of two groups' departures is added
        to the population's weight and taken from every departure. That swaps the two accounts,
        undoes itself, and changes no group's weight. Each local scale follows its coefficient.
        """
        before = coefficients.reshape(1 + groups, -1)
        first, second = 1 + rng.permutation(groups)[:2]
        amount = before[first] + before[second]
        after = before - amount
        after[0] = before[0] + amount
        after = after.ravel()

        stretch = abs(after / coefficients)
        pairs = list(zip(self.horseshoes, scales, strict=True))
        moved = [Scales(own.local * stretch[each.places], own.shared) for each, own in pairs]
        gain = self._log_densities(moved, after) - self._log_densities(scales, coefficients)
        by_rule = gain.reshape(before.shape).sum(0) > -rng.exponential(size=len(amount))
        accepted = np.tile(by_rule, 1 + groups)
        stretch = np.where(accepted, stretch, 1)
        moved = [Scales(own.local * stretch[each.places], own.shared) for each, own in pairs]
        return moved, np.where(accepted, after, coefficients)

    def log_density(self, scales: list[Scales], coefficients: np.ndarray) -> float:
        """Of the coefficients and the logarithms of all scales, less a constant."""
        pairs = zip(self.horseshoes, scales, strict=True)
        of_global = sum(float(_log_p_scale(own.shared / each.global_width)) for each, own in pairs)
        return of_global + self._log_densities(scales, coefficients).sum()

    def _log_densities(self, scales: list[Scales], coefficients: np.ndarray) -> np.ndarray:
        """Of each coefficient and the logarithm of its local scale, less a constant."""
        offset = coefficients - self.loc
        under_normal = _log_p_normal(offset**2, self.variance(scales))
        density = np.where(self.is_laplace, -abs(offset) / self.scale, under_normal)
        for horseshoe, own in zip(self.horseshoes, scales, strict=True):
            density[horseshoe.places] += _log_p_scale(own.local / horseshoe.local_width)
        return density


def _redraw(
    horseshoe: Horseshoe, scales: Scales, squares: np.ndarray, rng: np.random.Generator
) -> Scales:
    """The coefficients pin τ down when λ is held still, and the small λ do when τλ is.

    So τ is redrawn both ways, which mixes better than either (Yu and Meng, 2011).
    """
    _, _, local_width, global_width, slab = horseshoe
    local, shared = scales

    def local_given_shared(factor: np.ndarray) -> np.ndarray:
        trial = factor * local
        variance = horseshoe_variance(trial, shared, slab)
        return _log_p_scale(trial / local_width) + _log_p_normal(squares, variance)

    def shared_given_local(factor: np.ndarray) -> np.ndarray:
        variance = horseshoe_variance(local, factor * shared, slab)
        of_coefficients = _log_p_normal(squares, variance).sum(1, keepdims=True)
        return _log_p_scale(factor * shared / global_width) + of_coefficients

    def shared_given_product(factor: np.ndarray) -> np.ndarray:
        of_local = _log_p_scale(local / local_width / factor).sum(1, keepdims=True)
        return _log_p_scale(factor * shared / global_width) + of_local

    spacing = min(1, 1.5 / len(local) ** 0.5)  # each coefficient narrows the law of τ
    local = local * _draw_factors(local_given_shared, len(local), 0.7, rng)
    shared = shared * _draw_factors(shared_given_local, 1, spacing / 2, rng)[0]
    factor = _draw_factors(shared_given_product, 1, spacing, rng)[0]
    return Scales(local / factor, shared * factor)


def _log_p_normal(square: np.ndarray, variance: np.ndarray) -> np.ndarray:
    return -(np.log(variance) + square / variance) / 2


def _log_p_scale(ratio: np.ndarray) -> np.ndarray:
    """The log density of the logarithm of a half-Cauchy variable, given its ratio to the width."""
    return -np.log(ratio + 1 / ratio)


def _draw_factors(
    log_density: Callable[[np.ndarray], np.ndarray],
    count: int,
    spacing: float,
    rng: np.random.Generator,
) -> np.ndarray:
    """The factors by which `count` independent scales move in one step, which keeps their law.

    The logarithm of each moves among a few evenly spaced points, of which the present value is
    equally likely to be any; so the step is exact, and one array operation serves all of them.
    It goes to the opposite quantile of their density, which is twice as far as a fresh draw goes.
    """
    spacing *= 0.5 + rng.random()  # or the chain would never leave one lattice
    place, within = rng.random((2, count))
    present, each = (place * len(_LATTICE)).astype(int), np.arange(count)
    along = np.exp(spacing * _LATTICE)
    densities = log_density(along[:, None] / along[present])
    mass = np.exp(densities - densities.max(0))
    up_to = mass.cumsum(0)
    quantile = up_to[present, each] - within * mass[present, each]
    return along[(up_to[:-1] < up_to[-1] - quantile).sum(0)] / along[present]
