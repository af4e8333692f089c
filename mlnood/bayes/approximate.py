"""Quick approximations. In both, the weights are jointly normal given the horseshoe's scales."""

from collections.abc import Iterator
from itertools import islice, repeat

import numpy as np
import pyro
import pyro.distributions as dist
import torch
from pyro.infer import SVI, Trace_ELBO
from pyro.optim import PyroOptim
from pyro.optim.clipped_adam import ClippedAdam
from tqdm import trange

from mlnood.bayes.chains import Draws
from mlnood.bayes.geometry import Geometry, Potential
from mlnood.bayes.priors import Scales, horseshoe_variance

_BLOCK = 10  # draws that share their scales, and so one Cholesky factor
_MAX_MISFIT = 1.5  # nats; importance sampling would keep about a tenth of the draws


def laplace(
    geometry: Geometry, rng: np.random.Generator, shape: tuple[int, int]
) -> tuple[Draws, list[str]]:
    """Take the log-likelihood to be quadratic. Returns the draws, and any problems."""
    return _draws(geometry, _gibbs(geometry, rng), 0.0, 1.0, rng, shape)


def _gibbs(geometry: Geometry, rng: np.random.Generator) -> Iterator[Scales | None]:
    """The scales' posterior under the quadratic, for which the weights can be drawn directly."""
    priors = geometry.model.priors
    if (scales := priors.initial_scales()) is None:
        yield from repeat(None)
        return
    sweeps = 0
    while True:
        mean, root = geometry.normal(priors.variance(scales))
        scales = priors.redraw(scales, mean + root @ rng.standard_normal(len(mean)), rng)
        if (sweeps := sweeps + 1) > 50:
            yield scales


def svi(
    geometry: Geometry, rng: np.random.Generator, shape: tuple[int, int], steps: int
) -> tuple[Draws, list[str]]:
    """Improve on the Laplace approximation by Pyro's SVI. Call it inside `isolated`."""
    priors = geometry.model.priors
    mode, slope, curvature, loc, widest, sparse, laplacian = map(
        torch.from_numpy,
        (
            geometry.mode,
            geometry.slope,
            geometry.curvature,
            priors.loc,
            priors.variance(),
            priors.sparse,
            priors.laplace,
        ),
    )
    # Each parameter is a location and a log width, of z or of the scales' logarithms.
    pyro.param("z", torch.zeros(2, len(mode), dtype=torch.float64))
    if sparse.any():
        logs = np.log([np.append(*each) for each in islice(_gibbs(geometry, rng), 50) if each])
        pyro.param("scales", torch.from_numpy(np.stack([logs.mean(0), np.log(logs.std(0))])))

    def guide() -> None:
        variance = widest
        if sparse.any():
            centre, width = pyro.param("scales")
            local = pyro.sample(
                "local_scale", dist.LogNormal(centre[:-1], width[:-1].exp()).to_event(1)
            )
            shared = pyro.sample("global_scale", dist.LogNormal(centre[-1], width[-1].exp()))
            variance = widest.masked_scatter(sparse, horseshoe_variance(local, shared, priors.slab))
        # `Geometry.normal`, in a form that autograd can follow to the scales.
        upper = torch.linalg.cholesky(curvature + torch.diag(1 / variance), upper=True)
        pull = torch.where(laplacian, 0, slope + (loc - mode) / variance)
        centre, width = pyro.param("z")
        z = pyro.sample(
            "z_draw", dist.Normal(centre, width.exp()).to_event(1), infer={"is_auxiliary": True}
        )
        step = torch.cholesky_solve((pull + z @ upper)[:, None], upper, upper=True)[:, 0]
        for kind in dict.fromkeys(priors.kind.tolist()):
            chosen = torch.from_numpy(priors.kind == kind)
            jacobian = upper.diagonal()[chosen].log().sum()
            pyro.sample(f"{kind}_weights", dist.Delta((mode + step)[chosen], jacobian, 1))

    settings = {"lr": 0.15, "lrd": 0.03 ** (1 / steps), "clip_norm": 100.0}
    trainer = SVI(geometry.model, guide, PyroOptim(ClippedAdam, settings), Trace_ELBO())
    for _ in trange(steps, desc="fitting", leave=False, disable=None):
        trainer.step()
    learned = {name: value.numpy(force=True) for name, value in pyro.get_param_store().items()}

    def scales() -> Scales | None:
        if "scales" not in learned:
            return None
        values = rng.lognormal(learned["scales"][0], np.exp(learned["scales"][1]))
        return Scales(values[:-1], values[-1])

    shift, stretch = learned["z"][0], np.exp(learned["z"][1])
    return _draws(geometry, (scales() for _ in repeat(None)), shift, stretch, rng, shape)


def _draws(
    geometry: Geometry,
    scales: Iterator[Scales | None],
    shift: np.ndarray | float,
    stretch: np.ndarray | float,
    rng: np.random.Generator,
    shape: tuple[int, int],
) -> tuple[Draws, list[str]]:
    priors, total = geometry.model.priors, shape[0] * shape[1]

    def block(size: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        variance = priors.variance(next(scales))
        mean, root = geometry.normal(variance)
        noise = rng.standard_normal((size, len(mean)))
        return mean + (shift + stretch * noise) @ root.T, np.tile(variance, (size, 1)), noise

    size = _BLOCK if priors.sparse.any() else total
    blocks = [block(min(size, total - start)) for start in range(0, total, size)]
    weights, variance, _ = (
        np.concatenate(each).reshape(*shape, -1) for each in zip(*blocks, strict=True)
    )
    found = Draws(weights, variance, np.zeros(shape, bool))

    # Were the approximation exact, its log density would differ from the model's by a constant.
    weights, variance, noise = block(100)
    exact = Potential(geometry, variance[0], geometry.mode).of_weights
    misfit = np.std([exact(w)[0] - z @ z / 2 for w, z in zip(weights, noise, strict=True)])
    problem = (
        f"the posterior is far from normal (the log densities differ by {misfit:.3g} nats, "
        "typically), so use NUTS"
    )
    return found, [] if misfit < _MAX_MISFIT else [problem]
