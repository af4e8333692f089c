"""Detectors on a live network, with the interface of pytorch-ood's `Detector`."""

import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Self

import torch
from torch import Tensor, nn

from mlnood.baselines.base import Base
from mlnood.errors import DataError


@contextmanager
def evaluating(network: Any) -> Iterator[None]:
    """Run a network in evaluation mode, and give each of its layers its own mode back."""
    layers = network.modules() if isinstance(network, nn.Module) else ()
    training = [layer for layer in layers if layer.training]
    for layer in training:
        layer.training = False
    try:
        yield
    finally:
        for layer in training:
            layer.training = True


class Live:
    """One of our detectors, base or fused, where a pytorch-ood `Detector` is expected.

    `network` gives a mapping of our columns, or the logits of `target`. If `head` is given, a
    tensor is taken for the features instead. With `epsilon` above 0 each input first moves that
    far in the direction that raises its top softmax at the detector's temperature: that and the
    `ODIN` base make the whole of ODIN.
    """

    requires_fit = True

    def __init__(
        self,
        detector: Any,
        network: Callable[[Tensor], Any],
        *,
        head: nn.Module | None = None,
        target: str | None = None,
        epsilon: float = 0.0,
    ) -> None:
        self.detector, self.network, self.head = detector, network, head
        self.target, self.epsilon = target or "class", epsilon
        self._named_target = target
        if api := sys.modules.get("pytorch_ood.api"):
            api.Detector.register(Live)  # its benchmarks check with isinstance

    def to(self, device: str | torch.device) -> Self:
        for module in (self.network, self.head):
            if isinstance(module, nn.Module):
                module.to(device)
        return self

    def fit(self, data_loader: Iterable[tuple[Tensor, Tensor]]) -> Self:
        """Fit on batches of (inputs, labels), less outliers, whose labels are negative."""
        batches = [
            {**self._outputs(x[y >= 0]), f"{self.target}_labels": y[y >= 0]}
            for x, y in data_loader
            if (y >= 0).any()
        ]
        if not batches:
            raise DataError("the loader gave no in-distribution rows")
        device = next(iter(batches[0].values())).device
        data = {key: torch.cat([batch[key] for batch in batches]).to(device) for key in batches[0]}
        if isinstance(self.detector, Base):
            self.detector.fit(data, head=self.head, target=self._named_target)
        else:  # a fused detector, whose target is one of its settings
            self.detector.target = self.detector.target or self._named_target
            self.detector.fit(data, head=self.head)
        return self

    def predict(self, x: Tensor) -> Tensor:
        columns = self._outputs(x)
        if (
            isinstance(self.detector, Base)
            and self.detector.layout is None
            and self.detector.is_fitted
        ):
            self.detector.fit(columns, target=self._named_target)  # it learns only its target
        return self.detector.score(columns)

    __call__ = predict

    def _outputs(self, x: Tensor) -> dict[str, Tensor]:
        if isinstance(self.network, nn.Module):
            x = x.to(next(self.network.parameters(), x).device)
        with evaluating(self.network):
            x = self._perturbed(x) if self.epsilon else x
            with torch.no_grad():
                return self._columns(x)

    def _columns(self, x: Tensor) -> dict[str, Tensor]:
        output = self.network(x)
        if isinstance(output, Mapping):
            return dict(output)
        if self.head is None:
            return {f"{self.target}_logits": output}
        return {"features": output, f"{self.target}_logits": self.head(output)}

    def _perturbed(self, x: Tensor) -> Tensor:
        with torch.inference_mode(False), torch.enable_grad():
            x = x.detach().clone().requires_grad_()
            logits = self._columns(x).get(f"{self.target}_logits")
            if logits is None:
                raise DataError(f"to perturb inputs, the network must give '{self.target}_logits'")
            logits = logits / getattr(self.detector, "temperature", 1.0)
            (slope,) = torch.autograd.grad(logits.log_softmax(-1).max(-1).values.sum(), x)
        return x.detach() + self.epsilon * slope.sign()
