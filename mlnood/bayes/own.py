"""Users' own priors and models, through Pyro's NUTS and SVI in whitened coordinates."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import pyro
import pyro.distributions as dist
import torch
from pyro.infer import NUTS
from torch import Tensor
from tqdm import tqdm

from mlnood.bayes.approximate import MISFIT_DRAWS, fit_z, misfit_problems, sample_z
from mlnood.bayes.chains import FreeDraws
from mlnood.bayes.diagnostics import Diagnostics
from mlnood.bayes.model import RuleModel
from mlnood.bayes.settings import Settings
from mlnood.bayes.whitening import Whitened
from mlnood.errors import SettingError

# Each step runs the whole Pyro model, so these chains start shorter than those of `chains.py`.
DRAWS = 500
MOST_DRAWS = 2000
_PRIOR_DRAWS = 200
_QUARTILE_RANGE = 1.349  # of a standard normal


class ModelDraws(NamedTuple):
    """What a run of a user's model found."""

    models: dict[str, tuple[RuleModel, FreeDraws]]  # by the name under which each was called
    sites: dict[str, Tensor]  # every latent site, (chains, draws, ...)
    problems: list[str]


def sample_model(model: Callable[[], Any], settings: Settings) -> ModelDraws:
    """Call it inside `isolated`."""
    whitened = Whitened(model)
    rule_models = {
        site: node["infer"]["model"]
        for site, node in whitened.nodes.items()
        if "model" in node.get("infer", {})
    }
    if not rule_models:
        raise SettingError("the model must call at least one RuleModel")
    settings.check_size(whitened.size)

    if settings.method == "nuts":
        z, diverged, energy = _by_nuts(whitened, settings)
    else:
        z, problems = _by_approximation(whitened, settings)
        diverged, energy = np.zeros(z.shape[:2], bool), np.full(z.shape[:2], np.nan)
    values = _values_at(whitened, z, list(rule_models))
    sites = {name: values[name] for name in whitened.latent}
    if settings.method == "nuts":
        problems = _problems_of_sites(sites, diverged)

    models = {}
    for site, variance in _prior_variances(model, list(rule_models)).items():
        coefficients = values[site].numpy()
        variances = np.broadcast_to(variance, coefficients.shape)
        drawn = FreeDraws(coefficients, variances, diverged, energy)
        models[site.removesuffix("/weights")] = rule_models[site], drawn
    return ModelDraws(models, sites, problems)


class _Kernel(NUTS):
    """Pyro's kernel, which also keeps the kinetic energy with which its last trajectory began."""

    kinetic = np.nan

    def _sample_r(self, name: str) -> Any:
        momentum, standard = super()._sample_r(name)
        self.kinetic = sum(each.square().sum().item() for each in standard.values()) / 2
        return momentum, standard


class _Chain:
    """Pyro's `MCMC` can neither lengthen a chain that is slow to mix, nor report its energy."""

    def __init__(self, whitened: Whitened, settings: Settings) -> None:
        self._whitened = whitened
        self._potentials: dict[bytes, float] = {}  # at the points of the present trajectory
        self._kernel = _Kernel(
            potential_fn=self._potential, target_accept_prob=settings.target_accept
        )
        self._sites = {"z": 4 * torch.rand(whitened.size, dtype=torch.float64) - 2}
        self._kernel.initial_params = self._sites
        self._kernel.setup(settings.warmup)
        self._steps = -settings.warmup
        self.z: list[Tensor] = []
        self.energy: list[float] = []

    def _potential(self, sites: dict[str, Tensor]) -> Tensor:
        value = self._whitened.potential(sites["z"])
        self._potentials[_key(sites)] = value.item()
        return value

    def run_to(self, draws: int, progress: tqdm) -> None:
        while self._steps < draws:
            start = _key(self._sites)
            self._potentials = {start: self._potentials.get(start, np.nan)}
            self._sites = self._kernel.sample(self._sites)
            self._steps += 1
            progress.update()
            if self._steps > 0:
                self.z.append(self._sites["z"].detach())
                self.energy.append(self._potentials[start] + self._kernel.kinetic)

    @property
    def diverged(self) -> np.ndarray:
        return np.isin(np.arange(len(self.z)), self._kernel.diagnostics()["divergences"])


def _key(sites: dict[str, Tensor]) -> bytes:
    return sites["z"].numpy(force=True).tobytes()


def _by_nuts(whitened: Whitened, settings: Settings) -> tuple[Tensor, np.ndarray, np.ndarray]:
    """Draws of z, whether each diverged, and its energy."""
    chains = [_Chain(whitened, settings) for _ in range(settings.chains)]
    lengths = [settings.draws] if settings.draws else range(DRAWS, MOST_DRAWS + 1, DRAWS)
    with tqdm(desc="sampling", unit=" draws", leave=False, disable=None) as progress:
        for length in lengths:
            progress.total = len(chains) * (settings.warmup + length)
            for chain in chains:
                chain.run_to(length, progress)
            z = torch.stack([torch.stack(chain.z) for chain in chains])
            if Diagnostics.of(whitened.points(z).numpy()).mixed:
                break
    diverged = np.array([chain.diverged for chain in chains])
    return z, diverged, np.array([chain.energy for chain in chains])


def _by_approximation(whitened: Whitened, settings: Settings) -> tuple[Tensor, list[str]]:
    """Draws from the normal that whitens the model, which SVI first improves; and its problems."""
    mean, deviation = np.zeros(whitened.size), np.ones(whitened.size)

    def model() -> None:
        flat = dist.Normal(torch.zeros(whitened.size), 1).to_event(1).mask(False)
        z = pyro.sample("z", flat)
        with pyro.poutine.block():
            potential = whitened.potential(z)
        pyro.factor("density", -potential)

    if settings.method == "svi":
        mean, deviation = fit_z(model, lambda: sample_z(whitened.size), settings.steps)
    shape = settings.chains, settings.draws or DRAWS, whitened.size
    noise = torch.randn(shape, dtype=torch.float64)
    z = torch.from_numpy(mean) + torch.from_numpy(deviation) * noise
    potentials = [whitened.potential(each).item() for each in z.flatten(0, 1)[:MISFIT_DRAWS]]
    return z, misfit_problems(potentials, noise.flatten(0, 1)[:MISFIT_DRAWS].numpy())


@torch.no_grad()
def _values_at(whitened: Whitened, z: Tensor, model_sites: list[str]) -> dict[str, Tensor]:
    """The draws of each latent site, and under each RuleModel's site those of its coefficients."""
    values: dict[str, list[Tensor]] = {name: [] for name in (*whitened.latent, *model_sites)}
    for draw in z.flatten(0, 1):
        nodes = whitened.run(draw)
        for name in whitened.latent:
            values[name].append(nodes[name]["value"])
        for name in model_sites:
            values[name].append(nodes[name]["infer"]["coefficients"])
    return {name: torch.stack(each).unflatten(0, z.shape[:2]) for name, each in values.items()}


def _problems_of_sites(sites: dict[str, Tensor], diverged: np.ndarray) -> list[str]:
    columns = {name: draws.reshape(*diverged.shape, -1).double() for name, draws in sites.items()}
    labels = [f"'{name}'" for name, draws in columns.items() for _ in range(draws.shape[2])]
    return Diagnostics.of(torch.cat(list(columns.values()), 2).numpy()).problems(labels, diverged)


@torch.no_grad()
def _prior_variances(model: Callable[[], Any], model_sites: list[str]) -> dict[str, np.ndarray]:
    """From the quartiles of draws, since a prior may have no variance. A flat one's is infinite."""
    variances = dict.fromkeys(model_sites, np.array(np.inf))
    with suppress(NotImplementedError), np.errstate(all="ignore"):
        traces: Any = [pyro.poutine.trace(model).get_trace() for _ in range(_PRIOR_DRAWS)]
        for site in model_sites:
            draws = np.array([each.nodes[site]["infer"]["coefficients"].numpy() for each in traces])
            low, high = np.quantile(draws, [0.25, 0.75], axis=0)
            variances[site] = ((high - low) / _QUARTILE_RANGE) ** 2
    return variances
