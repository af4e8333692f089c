"""Quick approximations, in which the coefficients are normal given the horseshoe's scales."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import count, repeat
from typing import Any, NamedTuple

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
from mlnood.bayes.geometry import Geometry
from mlnood.bayes.potential import Potential
from mlnood.bayes.precision import Precision
from mlnood.bayes.scales import Scales

_BURN_IN = 50  # Gibbs sweeps over the scales that are thrown away
_DRAWS_PER_SCALES = 10  # so many draws share their scales, and so one Cholesky factor
MISFIT_DRAWS = 100
_MAX_MISFIT = 1.5  # nats; importance sampling would keep about a tenth of the draws


class _Batch(NamedTuple):
    """Draws of the coefficients that share their scales."""

    coefficients: np.ndarray  # (draws, coefficients)
    noise: np.ndarray  # the standard normal numbers that they were made from
    prior_variance: np.ndarray  # (coefficients,)


@dataclass(frozen=True)
class Approximation:
    """Given the scales, a draw is mean + U⁻¹z, with the mean and U of `Geometry.normal`."""

    geometry: Geometry
    rng: np.random.Generator
    scales: Iterator[list[Scales]]  # endless draws
    z_mean: np.ndarray | float = 0.0
    z_deviation: np.ndarray | float = 1.0

    def sample(self, chains: int, draws: int) -> FreeDraws:
        """Draws in the shape that Markov chains would give them."""
        total = chains * draws
        size = _DRAWS_PER_SCALES if self.geometry.prior.horseshoes else total
        coefficients, variances = [], []
        for done in range(0, total, size):
            batch = self._draw_batch(min(size, total - done))
            coefficients.append(batch.coefficients)
            variances.append(np.broadcast_to(batch.prior_variance, batch.coefficients.shape))
        return FreeDraws(
            coefficients=np.concatenate(coefficients).reshape(chains, draws, -1),
            prior_variance=np.concatenate(variances).reshape(chains, draws, -1),
            diverged=np.zeros((chains, draws), bool),
            energy=np.full((chains, draws), np.nan),
        )

    def problems(self) -> list[str]:
        batch = self._draw_batch(MISFIT_DRAWS)
        potential = Potential(self.geometry, batch.prior_variance)
        fits = map(self.geometry.observed.evaluate, batch.coefficients)
        return misfit_problems([potential.of_coefficients(fit)[0] for fit in fits], batch.noise)

    def _draw_batch(self, size: int) -> _Batch:
        prior_variance = self.geometry.prior.variance(next(self.scales))
        mean, precision = self.geometry.normal(prior_variance)
        noise = self.rng.standard_normal((size, len(mean)))
        offsets = [precision.colour(z) for z in self.z_mean + self.z_deviation * noise]
        return _Batch(mean + offsets, noise, prior_variance)


def misfit_problems(potentials: list[float], noise: np.ndarray) -> list[str]:
    """Why a normal approximation cannot be trusted, from the model's potential at its draws.

    Were it exact, its log density would differ from the model's by a constant.
    """
    misfit = np.std(np.array(potentials) - (noise**2).sum(1) / 2)
    if misfit < _MAX_MISFIT:
        return []
    return [
        f"the posterior is far from normal (the log densities differ by {misfit:.3g} nats, "
        "typically), so use NUTS"
    ]


def laplace(geometry: Geometry, rng: np.random.Generator) -> Approximation:
    """Take the log-likelihood to be quadratic."""
    scales = _gibbs_scales(geometry, rng) if geometry.prior.horseshoes else repeat([])
    return Approximation(geometry, rng, scales)


def _gibbs_scales(geometry: Geometry, rng: np.random.Generator) -> Iterator[list[Scales]]:
    """Endless draws of the scales. Under the quadratic, coefficients can be drawn directly."""
    prior, groups = geometry.prior, len(geometry.observed.groups)
    scales = prior.initial_scales()
    for sweep in count():
        mean, precision = geometry.normal(prior.variance(scales))
        coefficients = mean + precision.colour(rng.standard_normal(len(mean)))
        if groups:
            scales, coefficients = prior.shift(scales, coefficients, groups, rng)
        scales = prior.redraw(scales, coefficients, rng)
        if sweep >= _BURN_IN:
            yield scales


def svi(
    model: Callable[[], Any], geometry: Geometry, rng: np.random.Generator, steps: int
) -> Approximation:
    """Improve on the Laplace approximation, by fitting the law of its z to the Pyro model."""
    start = laplace(geometry, rng)

    def guide() -> None:
        prior, scales = geometry.prior, next(start.scales)
        for horseshoe, own in zip(prior.horseshoes, scales, strict=True):
            for site, value in zip(horseshoe.sites, own, strict=True):
                pyro.sample(site, dist.Delta(torch.tensor(value), event_dim=value.ndim))
        mean, precision = geometry.normal(prior.variance(scales))
        z = sample_z(len(mean), is_auxiliary=True)
        # The map from z has no parameter, so its Jacobian is no part of the gradient.
        coefficients = torch.from_numpy(mean) + _Coloured.apply(z, precision)
        for site, places in prior.sites.items():
            pyro.sample(site, dist.Delta(coefficients[places], event_dim=1))

    return Approximation(geometry, rng, start.scales, *fit_z(model, guide, steps))


def sample_z(size: int, is_auxiliary: bool = False) -> Tensor:
    """In a guide: the whitened coordinates, from independent normals that start as standard."""
    mean, log_deviation = pyro.param("z_law", torch.zeros(2, size, dtype=torch.float64))
    law = dist.Normal(mean, log_deviation.exp()).to_event(1)
    return pyro.sample("z", law, infer={"is_auxiliary": is_auxiliary})


def fit_z(
    model: Callable[[], Any], guide: Callable[[], Any], steps: int
) -> tuple[np.ndarray, np.ndarray]:
    """The mean and the deviation of `sample_z`, by Pyro's SVI. Call it inside `isolated`."""
    # Over the whole run, the learning rate decays to 3% of its first value.
    settings = {"lr": 0.15, "lrd": 0.03 ** (1 / steps), "clip_norm": 100.0}
    trainer = SVI(model, guide, PyroOptim(ClippedAdam, settings), Trace_ELBO())
    laws = []
    for _ in trange(steps, desc="fitting", leave=False, disable=None):
        trainer.step()
        laws.append(pyro.param("z_law").numpy(force=True).copy())
    mean, log_deviation = np.mean(laws[steps // 2 :], 0)  # which removes most of the steps' noise
    return mean, np.exp(log_deviation)


class _Coloured(torch.autograd.Function):
    """`Precision.colour`, for autograd."""

    @staticmethod
    def forward(ctx: Any, z: Tensor, precision: Precision) -> Tensor:
        ctx.precision = precision
        return torch.from_numpy(precision.colour(z.numpy(force=True)))

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None]:
        return torch.from_numpy(ctx.precision.pull_back(upstream.numpy())), None
