"""Quick approximations. In both, the weights are jointly normal given the horseshoe's scales."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count, islice, repeat
from typing import NamedTuple

import numpy as np
import pyro
import pyro.distributions as dist
import torch
from pyro.infer import SVI, Trace_ELBO
from pyro.optim import PyroOptim
from pyro.optim.clipped_adam import ClippedAdam
from torch import Tensor
from tqdm import trange

from mlnood.bayes.chains import FreeDraws
from mlnood.bayes.geometry import Geometry, Potential
from mlnood.bayes.priors import Scales, horseshoe_variance

_BURN_IN = 50  # Gibbs sweeps over the scales that are thrown away
_DRAWS_PER_SCALES = 10  # so many draws share their scales, and so one Cholesky factor
_MISFIT_DRAWS = 100
_MAX_MISFIT = 1.5  # nats; importance sampling would keep about a tenth of the draws


class _Group(NamedTuple):
    """Draws of the weights that share their scales."""

    weights: np.ndarray  # (draws, free rules)
    noise: np.ndarray  # the standard normal numbers that they were made from
    prior_variance: np.ndarray  # (free rules,)


@dataclass(frozen=True)
class Approximation:
    """Given the scales, the weights are mean + R z, with the mean and R of `Geometry.normal`."""

    geometry: Geometry
    rng: np.random.Generator
    scales: Iterator[Scales | None]  # endless draws; None if no rule has the horseshoe prior
    z_mean: np.ndarray | float = 0.0
    z_deviation: np.ndarray | float = 1.0

    def sample(self, chains: int, draws: int) -> FreeDraws:
        """Draws in the shape that Markov chains would give them."""
        total = chains * draws
        has_scales = self.geometry.model.priors.is_horseshoe.any()
        group_size = _DRAWS_PER_SCALES if has_scales else total
        weights, variances = [], []
        for done in range(0, total, group_size):
            group = self._draw_group(min(group_size, total - done))
            weights.append(group.weights)
            variances.append(np.broadcast_to(group.prior_variance, group.weights.shape))
        return FreeDraws(
            weights=np.concatenate(weights).reshape(chains, draws, -1),
            prior_variance=np.concatenate(variances).reshape(chains, draws, -1),
            diverged=np.zeros((chains, draws), bool),
        )

    def problems(self) -> list[str]:
        """Why the approximation cannot be trusted, if it cannot.

        Were it exact, its log density would differ from the model's by a constant.
        """
        group = self._draw_group(_MISFIT_DRAWS)
        potential = Potential(self.geometry, group.prior_variance, self.geometry.mode)
        differences = []
        for weights, noise in zip(group.weights, group.noise, strict=True):
            exact, _ = potential.of_weights(weights)
            differences.append(exact - noise @ noise / 2)
        misfit = np.std(differences)
        if misfit < _MAX_MISFIT:
            return []
        return [
            f"the posterior is far from normal (the log densities differ by {misfit:.3g} nats, "
            "typically), so use NUTS"
        ]

    def _draw_group(self, size: int) -> _Group:
        prior_variance = self.geometry.model.priors.variance(next(self.scales))
        mean, root = self.geometry.normal(prior_variance)
        noise = self.rng.standard_normal((size, len(mean)))
        z = self.z_mean + self.z_deviation * noise
        return _Group(mean + z @ root.T, noise, prior_variance)


def laplace(geometry: Geometry, rng: np.random.Generator) -> Approximation:
    """Take the log-likelihood to be quadratic."""
    scales = geometry.model.priors.initial_scales()
    if scales is None:
        return Approximation(geometry, rng, repeat(None))
    return Approximation(geometry, rng, _gibbs_scales(geometry, scales, rng))


def _gibbs_scales(geometry: Geometry, scales: Scales, rng: np.random.Generator) -> Iterator[Scales]:
    """Endless draws of the scales. Under the quadratic, the weights can be drawn directly."""
    priors = geometry.model.priors
    for sweep in count():
        mean, root = geometry.normal(priors.variance(scales))
        weights = mean + root @ rng.standard_normal(len(mean))
        scales = priors.redraw(scales, weights, rng)
        if sweep >= _BURN_IN:
            yield scales


def svi(geometry: Geometry, rng: np.random.Generator, steps: int) -> Approximation:
    """Improve on the Laplace approximation by Pyro's SVI. Call it inside `isolated`."""
    guide = _Guide(geometry, rng)
    # Over the whole run, the learning rate decays to 3% of its first value.
    settings = {"lr": 0.15, "lrd": 0.03 ** (1 / steps), "clip_norm": 100.0}
    trainer = SVI(geometry.model, guide, PyroOptim(ClippedAdam, settings), Trace_ELBO())
    for _ in trange(steps, desc="fitting", leave=False, disable=None):
        trainer.step()

    z_mean, z_deviation = _learned("z")
    if not guide.has_scales:
        return Approximation(geometry, rng, repeat(None), z_mean, z_deviation)
    scales = _lognormal_scales(*_learned("log_scales"), rng)
    return Approximation(geometry, rng, scales, z_mean, z_deviation)


def _learned(name: str) -> tuple[np.ndarray, np.ndarray]:
    """The mean and the deviation that one of the guide's parameters holds."""
    mean, log_deviation = pyro.param(name).numpy(force=True)
    return mean, np.exp(log_deviation)


def _lognormal_scales(
    mean: np.ndarray, deviation: np.ndarray, rng: np.random.Generator
) -> Iterator[Scales]:
    while True:
        values = rng.lognormal(mean, deviation)
        yield Scales(local=values[:-1], shared=values[-1])


class _Guide:
    """An `Approximation` as a Pyro guide, which starts as the Laplace approximation.

    It has two parameters: "z", and "log_scales", in which the global scale comes last. Each has a
    row of means and a row of log deviations.
    """

    def __init__(self, geometry: Geometry, rng: np.random.Generator) -> None:
        self._priors = priors = geometry.model.priors
        self._mode = torch.from_numpy(geometry.mode)
        self._gradient = torch.from_numpy(geometry.gradient)
        self._curvature = torch.from_numpy(geometry.curvature)
        self._prior_loc = torch.from_numpy(priors.loc)
        self._widest_variance = torch.from_numpy(priors.variance())
        self._is_horseshoe = torch.from_numpy(priors.is_horseshoe)
        self._is_laplace = torch.from_numpy(priors.is_laplace)

        pyro.param("z", torch.zeros(2, len(geometry.mode), dtype=torch.float64))
        initial_scales = priors.initial_scales()
        self.has_scales = initial_scales is not None
        if initial_scales is not None:
            draws = islice(_gibbs_scales(geometry, initial_scales, rng), 50)
            logs = np.log([np.append(scales.local, scales.shared) for scales in draws])
            start = np.stack([logs.mean(0), np.log(logs.std(0))])
            pyro.param("log_scales", torch.from_numpy(start))

    def __call__(self) -> None:
        # This is `Geometry.normal`, in a form that autograd can follow back to the scales.
        prior_variance = self._sample_prior_variance()
        precision = self._curvature + torch.diag(1 / prior_variance)
        upper = torch.linalg.cholesky(precision, upper=True)
        gradient = self._gradient + (self._prior_loc - self._mode) / prior_variance
        gradient = torch.where(self._is_laplace, 0, gradient)

        mean, log_deviation = pyro.param("z")
        normal = dist.Normal(mean, log_deviation.exp()).to_event(1)
        z = pyro.sample("z_draw", normal, infer={"is_auxiliary": True})
        step = torch.cholesky_solve((gradient + z @ upper)[:, None], upper, upper=True)[:, 0]

        # The weights are a linear function of z, so they add only its Jacobian to the density.
        for kind, has_kind in self._priors.by_kind.items():
            chosen = torch.from_numpy(has_kind)
            log_jacobian = upper.diagonal()[chosen].log().sum()
            weights = (self._mode + step)[chosen]
            pyro.sample(f"{kind}_weights", dist.Delta(weights, log_jacobian, event_dim=1))

    def _sample_prior_variance(self) -> Tensor:
        if not self.has_scales:
            return self._widest_variance
        mean, log_deviation = pyro.param("log_scales")
        of_local = dist.LogNormal(mean[:-1], log_deviation[:-1].exp()).to_event(1)
        local = pyro.sample("local_scale", of_local)
        shared = pyro.sample("global_scale", dist.LogNormal(mean[-1], log_deviation[-1].exp()))
        variance = horseshoe_variance(local, shared, self._priors.slab)
        return self._widest_variance.masked_scatter(self._is_horseshoe, variance)
