"""A network and its detector as one torch module, from images to scores."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from mlnood.detector import Detector, Explanations, ScoreModule
from mlnood.errors import SettingError
from mlnood.nn.network import ConceptNetwork
from mlnood.nn.reader import Networks, Reader
from mlnood.storage import from_tensor, to_tensor

_QUICK_TO_RECORD = 64  # concepts, which take a few seconds

Given = Mapping[str, Any] | None  # the columns that rules read, but that no network predicts


class DetectorModule(nn.Module):
    """A network and its fitted detector as one module, from images to scores.

    `network` and the options are those that `collect` was given for the detector's data. If the
    rules have given concepts or numbers, each call also takes those columns.

    Under `torch.export` and `torch.compile` it runs the detector's `module()`.
    """

    def __init__(self, network: Networks, detector: Detector, **options: Any) -> None:
        super().__init__()
        if isinstance(network, ConceptNetwork):
            network.check(detector.rules)
        self.outputs = Reader(network, **options)
        self._hold(detector)
        self.register_load_state_dict_pre_hook(_keep_detector_if_none_is_saved)

    def _hold(self, detector: Detector) -> None:
        self.detector = detector
        self._recorded: list[ScoreModule] = []  # in a list, to keep it out of the state_dict
        with suppress(SettingError):  # which matters only if it is exported
            if len(detector.layout.concepts) <= _QUICK_TO_RECORD:
                self.record()

    def record(self) -> ScoreModule:
        """Record the detector as it is now. That cannot be done once torch is tracing."""
        if not self._is_recorded():
            self._recorded = [self.detector.module()]
        return self._recorded[0]

    def _is_recorded(self) -> bool:
        return bool(self._recorded) and self._recorded[0].fitted.scorer is self.detector.scorer

    def forward(self, images: Any, given: Given = None) -> Tensor:
        rows = self._rows(images, given)
        if not (torch.compiler.is_compiling() or torch.jit.is_tracing()):
            return self.detector.score(rows)
        if not self._is_recorded():
            raise SettingError(
                "call record() on this module before you export it: its detector has changed, "
                "is large, or has a part that cannot be exported, which that call will name"
            )
        return self._recorded[0](rows)[0]

    @torch.no_grad()
    def p_value(self, images: Any, given: Given = None) -> Tensor:
        return self.detector.p_value(self._rows(images, given))

    @torch.no_grad()
    def predict(
        self,
        images: Any,
        alpha: float | None = None,
        given: Given = None,
        *,
        fdr: float | None = None,
    ) -> Tensor:
        return self.detector.predict(self._rows(images, given), alpha, fdr=fdr)

    @torch.no_grad()
    def explain(self, images: Any, given: Given = None) -> Explanations:
        return self.detector.explain(self._rows(images, given))

    def _rows(self, images: Any, given: Given) -> dict[str, Any]:
        return {**(given or {}), **self.outputs(images)}

    def get_extra_state(self) -> Tensor:
        return to_tensor("detector", self.detector.state())

    def set_extra_state(self, state: Tensor) -> None:
        self._hold(Detector.from_state(from_tensor(state, "detector")))


def _keep_detector_if_none_is_saved(
    module: DetectorModule, state: dict[str, Any], prefix: str, *_: Any
) -> None:
    """A `state_dict` that 0.1.0 saved holds the network alone."""
    key = f"{prefix}_extra_state"
    if key not in state:
        state[key] = module.get_extra_state()
