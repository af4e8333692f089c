"""What a network's outputs show of each concept: is it right, and does it add evidence?"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import one_hot

from mlnood.data import as_table
from mlnood.display import Records, Tabular, listing
from mlnood.logic import Rules
from mlnood.nn.heads import choose_target, predicted_by
from mlnood.nn.labels import accuracy
from mlnood.schema import Concept

_ECHO = 0.25  # a concept with less evidence of its own than this is named
_SPARE_ROWS = 20  # beyond a regression's parameters, for its residuals to mean something


def own_evidence(
    rules: Rules, outputs: Mapping[str, Any], target: str | None = None
) -> dict[str, float]:
    """For each concept, the share of its logits' variance that the target's logits leave open.

    Only differences between rows of one class count. Near 0, the concept echoes the target and will
    not contradict it. Concepts with arguments are left out, and so are all if the rows are too few.
    """
    table, main = as_table(outputs), choose_target(rules, target)
    plain = [each for each in predicted_by(rules) if isinstance(each, Concept) and not each.domains]
    if main not in plain:
        return {}
    logits = {each.name: _free_logits(table[f"{each.name}_logits"]) for each in plain}
    of_target = logits.pop(main.name)
    classes = one_hot(of_target.argmax(1)).double()
    both = torch.cat([classes, of_target], 1)
    if len(both) < both.shape[1] + _SPARE_ROWS:
        return {}
    shares = {}
    for name, of_concept in logits.items():
        within_classes = _residual_variance(classes, of_concept)
        left = _residual_variance(both, of_concept)
        shares[name] = min(left / within_classes, 1.0) if within_classes else 0.0
    return shares


def _free_logits(column: Any) -> Tensor:
    """(rows, values), less their mean, which no probability depends on."""
    logits = torch.as_tensor(column).cpu().double()
    if logits.ndim == 1:
        logits = torch.stack([0 * logits, logits], 1)
    return logits - logits.mean(1, keepdim=True)


def _residual_variance(regressors: Tensor, logits: Tensor) -> float:
    fit = torch.linalg.lstsq(regressors, logits, rcond=1e-6, driver="gelsd")
    residuals = logits - regressors @ fit.solution
    return (residuals.square().sum() / (len(logits) - fit.rank)).item()


@dataclass(frozen=True, repr=False)
class Findings(Tabular):
    """For each concept: how it is judged, its accuracy, and its `own_evidence`."""

    target: str
    judged_by: dict[str, str]
    accuracy: dict[str, float]
    own_evidence: dict[str, float]
    measured_on: str
    floats = ".3f"

    @classmethod
    def of(
        cls,
        rules: Rules,
        target: str,
        judged_by: dict[str, str],
        outputs: Mapping[str, Any],
        measured_on: str,
    ) -> "Findings":
        shares = own_evidence(rules, outputs, target)
        return cls(target, judged_by, accuracy(rules, outputs), shares, measured_on)

    def records(self) -> Records:
        figures = {"accuracy": self.accuracy, "own evidence": self.own_evidence}
        measured = {heading: by_name for heading, by_name in figures.items() if by_name}
        return [
            {"concept": name, "judged by": judge}
            | {heading: by_name.get(name) for heading, by_name in measured.items()}
            for name, judge in self.judged_by.items()
        ]

    def notes(self) -> list[str]:
        notes = [f"Measured on {self.measured_on}."]
        if echoes := [name for name, share in self.own_evidence.items() if share < _ECHO]:
            notes.append(
                f"These mostly echo '{self.target}', and will seldom contradict it: "
                f"{listing(echoes)}. Words or a region of their own, in a prompts file, can help."
            )
        return notes
