"""What base detectors read of the rows: the target's logits and labels, features and the head."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mlnood.checks import check_choice
from mlnood.data import Head, Output, Table
from mlnood.errors import DataError, SettingError
from mlnood.linalg import product
from mlnood.schema import Concept, Domain


@dataclass(frozen=True)
class Layout:
    """What the columns meant at fit time. `target` is None if no one concept has most values."""

    concepts: tuple[Concept, ...]
    predicted: tuple[Concept, ...]  # those that come as logits or probabilities
    target: Concept | None
    width: int | None  # of the features
    head: tuple[Tensor, Tensor] | None  # weight and bias

    @classmethod
    def of(
        cls,
        table: Table,
        concepts: Sequence[Concept] | None = None,
        target: str | None = None,
        head: Any = None,
    ) -> "Layout":
        first = next(table.chunks(64))
        last = None if head is None else Head.of(head)
        concepts = tuple(table.concepts() if concepts is None else concepts)
        if not concepts and last is not None:
            concepts = (Concept(target or "class", tuple(range(max(len(last.weight), 2)))),)
        if target is None:
            most = max((len(concept.values) for concept in concepts), default=0)
            candidates = [concept for concept in concepts if len(concept.values) == most]
        else:
            check_choice("target", str(target).casefold(), [concept.name for concept in concepts])
            candidates = [concept for concept in concepts if concept.name == target.casefold()]
        chosen = candidates[0] if len(candidates) == 1 else None
        width = first.features().shape[1] if "features" in table else None
        predicted = [c for c in concepts if first.output(c, missing=True).kind != "values"]
        return cls(
            concepts, tuple(predicted), chosen, width, last and _checked_head(last, chosen, width)
        )

    @property
    def plain(self) -> list[Concept]:
        """The predicted concepts without arguments. The order of objects may mean nothing."""
        return [concept for concept in self.predicted if not concept.domains]

    @property
    def chunk_rows(self) -> int:
        """Rows to score at a time: enough to share the overhead, few enough to stay in cache."""
        outputs = sum(math.prod(c.shape) * len(c.values) for c in self.concepts)
        return max(2**20 // (outputs + (self.width or 0) + 16), 512)

    def state(self) -> dict[str, Any]:
        return {
            "concepts": [
                [c.name, list(c.values), [[d.name, list(d.objects)] for d in c.domains]]
                for c in self.concepts
            ],
            "predicted": [self.concepts.index(concept) for concept in self.predicted],
            "target": self.target and self.concepts.index(self.target),
            "width": self.width,
            "head": self.head and list(self.head),
        }

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> "Layout":
        concepts = tuple(
            Concept(name, tuple(values), tuple(Domain(d, tuple(objects)) for d, objects in domains))
            for name, values, domains in state["concepts"]
        )
        target = None if state["target"] is None else concepts[state["target"]]
        predicted = tuple(concepts[index] for index in state["predicted"])
        return cls(
            concepts, predicted, target, state["width"], state["head"] and tuple(state["head"])
        )


def _checked_head(head: Head, target: Concept | None, width: int | None) -> tuple[Tensor, Tensor]:
    weight, bias = (
        t.detach().to("cpu", torch.float32, copy=True) for t in (head.weight, head.bias)
    )
    if len(weight) == 1:  # one sigmoid output is the logit of true against a fixed 0
        weight, bias = torch.cat([0 * weight, weight]), torch.cat([0 * bias, bias])
    if width is not None and weight.shape[1] != width:
        raise DataError(f"the head reads {weight.shape[1]} features, but the data has {width}")
    if target is not None and len(weight) != len(target.values):
        raise DataError(
            f"the head has {len(weight)} outputs, but the target '{target.name}' has "
            f"{len(target.values)} values; name the head's concept as the target"
        )
    return weight, bias


class Batch:
    """Some rows. Each view is computed once, however many detectors read it."""

    def __init__(self, table: Table, layout: Layout, missing: bool = False) -> None:
        self.table, self.layout, self.missing = table, layout, missing
        self._outputs: dict[str, Output] = {}

    def output(self, concept: Concept) -> Output:
        if concept.name not in self._outputs:
            self._outputs[concept.name] = self.table.output(concept, self.missing)
        return self._outputs[concept.name]

    def take(self, rows: Tensor) -> "Batch":
        return Batch(self.table.take(rows), self.layout, self.missing)

    def sample(self, rows: int) -> "Batch":
        """At most so many rows, the same ones each time."""
        return self if self.table.rows <= rows else self.take(sample(self.table.rows, rows))

    @property
    def target(self) -> Concept:
        if self.layout.target is not None:
            return self.layout.target
        if not self.layout.concepts:
            raise DataError("this detector needs logits, such as a column 'class_logits'")
        most = max(len(concept.values) for concept in self.layout.concepts)
        tied = [concept.name for concept in self.layout.concepts if len(concept.values) == most]
        raise SettingError(
            f"{', '.join(tied[:4])}{', ...' * (len(tied) > 4)} tie for the most values: name one "
            "as the target, or use the base 'ensemble', which reads them all"
        )

    @property
    def head(self) -> tuple[Tensor, Tensor]:
        if self.layout.head is None:
            raise SettingError("this detector needs the classifier's last layer: pass a head")
        weight, bias = self.layout.head
        return weight.to(self.table.device), bias.to(self.table.device)

    @cached_property
    def features(self) -> Tensor:
        features = self.table.features().detach().float()
        if features.shape[1] != self.layout.width:
            raise DataError(
                f"'features' has {features.shape[1]} columns, but the fit had {self.layout.width}"
            )
        return features

    @cached_property
    def unit(self) -> Tensor:
        return torch.nn.functional.normalize(self.features)

    @cached_property
    def kind(self) -> str | None:
        """How the target arrives: "logits", "probs", "values", or None if it does not."""
        if self.table.has(self.target):
            return self.output(self.target).kind
        return "logits" if self.layout.head and "features" in self.table else None

    @cached_property
    def logits(self) -> Tensor:
        """(n, *target.shape, values). Probabilities give them only up to a constant."""
        if self.kind == "logits" and not self.table.has(self.target):
            weight, bias = self.head
            return product(self.features, weight.T).add_(bias)
        return self.logits_of(self.target)

    @property
    def raw_logits(self) -> Tensor:
        """Logits as the network gave them, for detectors that read their size."""
        if self.kind == "probs":
            raise DataError(
                f"this detector needs '{self.target.name}_logits', whose size probabilities "
                "have lost; 'msp' and 'entropy' work on probabilities"
            )
        return self.logits

    @cached_property
    def all_logits(self) -> Tensor:
        """The plain concepts' logits side by side: centred, or for a Boolean the log-odds."""
        if not self.layout.plain:
            raise DataError("this detector needs a concept with a '_logits' or '_probs' column")
        blocks = []
        for concept in self.layout.plain:
            logits = self.logits_of(concept).float()
            if not logits.sum().isfinite():  # a probability of 0
                logits = logits.where(logits.isfinite(), logits.amax(1, keepdim=True) - 30)
            centre = logits[:, :1] if concept.boolean else logits.mean(1, keepdim=True)
            blocks.append(logits[:, concept.boolean :] - centre)
        return torch.cat(blocks, dim=1)

    def logits_of(self, concept: Concept) -> Tensor:
        output = self.output(concept)
        if output.kind == "values" and (output.missing is None or not output.missing.all()):
            raise DataError(
                f"this detector needs '{concept.name}_logits' or '{concept.name}_probs'; "
                "observed values carry no confidence"
            )
        return output.logits().detach()

    @cached_property
    def predicted(self) -> Tensor:
        """Each row's predicted class. With no one class a row, all rows are of class 0."""
        if not self._has_classes or self.kind is None:
            return torch.zeros(self.table.rows, dtype=torch.int64, device=self.table.device)
        if self.table.has(self.target):
            return self.output(self.target).values()
        return self.logits.argmax(1)

    @cached_property
    def labels(self) -> Tensor:
        """The true classes, or failing those the predicted ones."""
        labels = self.table.labels(self.target) if self._has_classes else None
        return self.predicted if labels is None else labels

    @property
    def classes(self) -> int:
        return len(self.target.values) if self._has_classes else 1

    @property
    def _has_classes(self) -> bool:
        return self.layout.target is not None and not self.layout.target.domains

    def pool(self, concept: Concept, scores: Tensor) -> Tensor:
        """One score a row from one for each tuple of objects: the mean over those present.

        Missing cells are left out too, and a row in which all are missing gives NaN.
        """
        missing = self.output(concept).missing if self.missing else None
        if not concept.domains:
            return scores if missing is None else scores.masked_fill(missing, torch.nan)
        present = torch.ones_like(scores, dtype=torch.bool)
        masked = self.table.masked(concept.domains)
        for axis, domain in enumerate(concept.domains):
            if domain.name in masked:
                shape = [-1 if a == axis else 1 for a in range(len(concept.domains))]
                present &= self.table.output(domain.mask).values().bool().view(len(scores), *shape)
        known = present if missing is None else present & ~missing
        mean = scores.where(known, 0).flatten(1).sum(1) / known.flatten(1).sum(1)
        return mean.where(present.flatten(1).any(1), 0)


def sample(total: int, rows: int) -> Tensor:
    """The sorted indices of a seeded sample."""
    chosen = np.random.default_rng(0).choice(total, min(rows, total), replace=False)
    return torch.from_numpy(np.sort(chosen))


def in_blocks(job: Callable[[Tensor], Tensor], rows: Tensor, width: int) -> Tensor:
    """`job` over blocks of rows, when each row takes `width` numbers of working memory.

    Wide rows come in larger blocks, which a product needs to run at full speed.
    """
    return torch.cat(
        [job(block) for block in rows.split(max(6_000_000 // width, rows.shape[1] // 2, 64))]
    )
