"""The forms in which base detectors read evidence. Each is computed once, however many read it."""

from collections.abc import Callable
from functools import cached_property

import torch
from torch import Tensor

from mlnood.baselines.layout import Layout
from mlnood.data import Evidence
from mlnood.data.array_checks import surely_finite
from mlnood.memory import LARGE, blocks, rows_at_once
from mlnood.schema import Concept


class Views:
    """Nothing is checked here: `Layout.read` has made sure of all that the detectors need."""

    def __init__(self, evidence: Evidence, layout: Layout) -> None:
        self.evidence, self.layout, self.rows = evidence, layout, evidence.rows

    def sample(self, rows: int) -> "Views":
        """At most so many rows, the same ones each time."""
        return self if self.rows <= rows else Views(self.evidence.sample(rows), self.layout)

    @cached_property
    def features(self) -> Tensor:
        assert self.evidence.features is not None
        return _plain(self.evidence.features, torch.float32)

    @cached_property
    def unit_features(self) -> Tensor:
        return unit_rows(self.features)

    @property
    def target(self) -> Concept:
        assert self.layout.target is not None
        return self.layout.target

    @cached_property
    def logits(self) -> Tensor:
        """The target's, (n, *target.shape, values). Probabilities give them up to a constant."""
        return self.logits_of(self.target)

    @cached_property
    def energy(self) -> Tensor:
        """Of the target's logits, which two of the default's detectors read."""
        return self.pool(self.target, energy(self.logits))

    def logits_of(self, concept: Concept) -> Tensor:
        logits = self.evidence.outputs[concept.name].logits()
        return _plain(logits, logits.dtype)

    @cached_property
    def all_logits(self) -> Tensor:
        """The plain concepts' logits side by side: centred, or for a Boolean the log-odds."""
        columns = []
        for concept in self.layout.plain:
            output = self.evidence.outputs[concept.name]
            if concept.boolean and output.kind == "logits":
                columns.append(_plain(output.tensor, torch.float32)[:, None])
            elif concept.boolean:
                columns.append(self.logits_of(concept).float().diff())
            else:
                columns.append(_centred(_plain(output.logits(), torch.float32)))
        side_by_side = torch.cat(columns, dim=1)
        if surely_finite(side_by_side):
            return side_by_side
        return torch.cat([self._finite_logits(concept) for concept in self.layout.plain], dim=1)

    def _finite_logits(self, concept: Concept) -> Tensor:
        """The same for one concept, where a probability of 0 stands 30 nats below the largest."""
        logits = self.logits_of(concept).float()
        logits = logits.where(logits.isfinite(), logits.amax(1, keepdim=True) - 30)
        if concept.boolean:
            return logits[:, 1:] - logits[:, :1]
        return _centred(logits)

    @cached_property
    def predicted_classes(self) -> Tensor:
        """With no one class for each row, all rows are of class 0."""
        if self.layout.has_classes and self.target.name in self.evidence.outputs:
            return self.evidence.outputs[self.target.name].values()
        return torch.zeros(self.rows, dtype=torch.int64, device=self.evidence.device)

    @property
    def labels(self) -> Tensor:
        """The true classes, or failing those the predicted ones."""
        return self.predicted_classes if self.evidence.labels is None else self.evidence.labels

    @property
    def class_count(self) -> int:
        return len(self.target.values) if self.layout.has_classes else 1

    @property
    def head(self) -> tuple[Tensor, Tensor]:
        return self.layout.head_on(self.evidence.device)

    def pool(self, concept: Concept, scores: Tensor) -> Tensor:
        """One score a row from one for each tuple of objects: the mean over those present.

        Missing cells are left out too, and a row in which all are missing gives NaN.
        """
        missing = self.evidence.outputs[concept.name].missing
        if not concept.domains:
            return scores if missing is None else scores.masked_fill(missing, torch.nan)
        present = self.evidence.present(concept)
        if present is None:
            present = torch.ones_like(scores, dtype=torch.bool)
        known = present if missing is None else present & ~missing
        mean = scores.where(known, 0).flatten(1).sum(1) / known.flatten(1).sum(1)
        return mean.where(present.flatten(1).any(1), 0)


def _plain(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """In this type and without a gradient. Asking is quicker than a call that does nothing."""
    if tensor.dtype == dtype and not tensor.requires_grad:
        return tensor
    return tensor.detach().to(dtype)


def _centred(logits: Tensor) -> Tensor:
    return logits.sub(logits.sum(1, keepdim=True), alpha=1 / logits.shape[1])


def energy(logits: Tensor) -> Tensor:
    """−log Σ exp, which is what the softmax adds to every logit, the largest among them."""
    return logits.log_softmax(-1).amax(-1).sub_(logits.amax(-1))


def unit_rows(rows: Tensor) -> Tensor:
    return rows / torch.linalg.vector_norm(rows, dim=1, keepdim=True).clamp_min_(1e-12)


def in_blocks(job: Callable[[Tensor], Tensor], rows: Tensor, width: int) -> Tensor:
    """`job` over blocks of rows, when each row takes `width` numbers of working memory."""
    # Wide rows come in larger blocks, which a product needs to run at full speed.
    fewest = max(rows.shape[1] // 2, 64)
    size = rows_at_once(width, LARGE, at_least=fewest, device=rows.device)
    return torch.cat([job(rows[block]) for block in blocks(rows.shape[0], size)])
