"""Any Pyro model, in coordinates where its posterior is nearly standard normal."""

from collections.abc import Callable
from typing import Any

import pyro
import torch
from pyro.infer.autoguide import init_to_median
from pyro.infer.autoguide.initialization import InitMessenger
from pyro.infer.mcmc.util import initialize_model
from pyro.poutine.util import prune_subsample_sites
from torch import Tensor
from torch.autograd.functional import hessian, jacobian

from mlnood.errors import SettingError

_RATES = [0.5] * 30 + [0.2] * 10  # quick steps to get there, and slow ones to settle
_LEAST_CURVATURE = 1e-2  # a Laplace prior has none, and yet it holds its weight
_MOST_GROWTH = 4  # of the precision in one step; a draw on a cliff would otherwise decide it


class Whitened:
    """The latent sites, unconstrained and joined, are centre + root @ z."""

    def __init__(self, model: Callable[[], Any]) -> None:
        self.model = model
        _check_sites(model)
        initial = initialize_model(model, init_strategy=init_to_median)
        start, self._potential, self._transforms, trace = initial
        self.nodes: dict[str, Any] = dict(trace.nodes)
        self._templates: dict[str, Tensor] = start
        self._centre = torch.cat([value.reshape(-1).double() for value in start.values()])
        self.size = len(self._centre)
        self._root = torch.eye(self.size, dtype=torch.float64)
        self._fit()

    def potential(self, z: Tensor) -> Tensor:
        """Minus the log density, less a constant."""
        return self._of_point(self.points(z))

    def points(self, z: Tensor) -> Tensor:
        return self._centre + z @ self._root.T

    def run(self, z: Tensor) -> dict[str, Any]:
        """The nodes of the model's trace at z."""
        unconstrained = self._split(self.points(z))
        values = {name: self._transforms[name].inv(each) for name, each in unconstrained.items()}
        return dict(pyro.poutine.trace(pyro.condition(self.model, values)).get_trace().nodes)

    @property
    def latent(self) -> list[str]:
        return list(self._templates)

    def _of_point(self, point: Tensor) -> Tensor:
        return self._potential(self._split(point)).double()

    def _split(self, point: Tensor) -> dict[str, Tensor]:
        pieces = point.split([each.numel() for each in self._templates.values()])
        return {
            name: piece.reshape(template.shape).to(template.dtype)
            for (name, template), piece in zip(self._templates.items(), pieces, strict=True)
        }

    def _fit(self) -> None:
        """Newton steps, with the gradient and the Hessian averaged over the present normal.

        That is variational inference by natural gradients. The mode itself would not do: in a
        hierarchical model it lies where a scale is zero.
        """
        _, curvature = self._derivatives([self._centre])
        sizes, axes = torch.linalg.eigh(curvature.nan_to_num(0, 0, 0))
        self._root = axes / (1 + sizes.abs()).sqrt()
        for rate in _RATES:
            offset = self._root @ torch.randn(self.size, dtype=torch.float64)
            gradient, curvature = self._derivatives([self._centre + offset, self._centre - offset])
            if not (gradient.isfinite().all() and curvature.isfinite().all()):
                self._root /= 2
                continue
            sizes, axes = torch.linalg.eigh(self._root.T @ curvature @ self._root)
            growth = 1 - rate + rate * sizes.abs().clamp(max=_MOST_GROWTH)
            self._root = self._root @ axes / growth.sqrt()
            step = rate * self._root @ (gradient @ self._root)
            longest = self._root.norm(dim=1).clamp(min=1)
            self._centre = self._centre - step / (step / longest).abs().max().clamp(min=1)
        # Of all roots of this covariance, the symmetric one keeps each z nearest to one variable,
        # so that a mass or a deviation for each z can mend what is left.
        left, lengths, _ = torch.linalg.svd(self._root)
        self._root = left * lengths @ left.T

    def _derivatives(self, points: list[Tensor]) -> tuple[Tensor, Tensor]:
        """The potential's mean gradient and mean Hessian."""
        gradients = [jacobian(self._of_point, point) for point in points]
        hessians = [hessian(self._of_point, point, vectorize=True) for point in points]
        floor = _LEAST_CURVATURE * torch.eye(self.size, dtype=torch.float64)
        return torch.stack(gradients).mean(0), torch.stack(hessians).mean(0) + floor


def _check_sites(model: Callable[[], Any]) -> None:
    """Where Pyro's own messages would not say what to change."""
    at_medians = InitMessenger(init_to_median)(model)
    try:
        with torch.random.fork_rng(devices=[]):
            trace = pyro.poutine.trace(at_medians).get_trace()
    except RuntimeError as error:
        if "Multiple sample sites named" not in str(error):
            raise
        raise SettingError(f"{error}: give each RuleModel a `name` of its own") from None
    latent: dict[str, Any] = dict(prune_subsample_sites(trace).iter_stochastic_nodes())
    if not latent:
        raise SettingError("the model samples nothing: draw its weights with pyro.sample")
    for name, node in latent.items():
        if node["fn"].support.is_discrete:
            raise SettingError(f"the site '{name}' is discrete; sum it out, as in a mixture law")
