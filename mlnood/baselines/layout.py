"""The door to the base detectors: what the columns meant at fit time, and reading them so."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from enum import Flag, auto
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mlnood.checks import check_choice
from mlnood.data import Evidence, Head, Output, Table
from mlnood.display import listing
from mlnood.errors import DataError, SettingError
from mlnood.linalg import linear
from mlnood.memory import SMALL, rows_at_once
from mlnood.schema import OTHER, Concept, Domain, Number


class Needs(Flag):
    """What a detector reads of the rows. Nothing else is loaded or checked."""

    NOTHING = 0
    CONFIDENCE = auto()  # the target's logits or probabilities
    LOGITS = auto()  # the target's logits as the network gave them, since their size counts
    CLASS = auto()  # the target's most probable value, if the data has it
    LABELS = auto()  # the target's true value, if the data has it
    PREDICTED = auto()  # every concept that came as logits or probabilities
    PLAIN = auto()  # those of them that have no arguments
    OBSERVED = auto()  # the observed concepts and the numbers that have no arguments
    FEATURES = auto()
    TABLE = auto()  # the rows as they came, for the user's own code


@dataclass(frozen=True)
class Layout:
    """What the columns meant at fit time. `target` is None if no one concept has most values."""

    concepts: tuple[Concept, ...]
    predicted: tuple[Concept, ...]  # those that come as logits or probabilities
    target: Concept | None
    width: int | None  # of the features
    head: tuple[Tensor, Tensor] | None  # weight and bias
    spreads: dict[str, float] = field(default_factory=dict)  # of the quantities that rules compare
    plain_numbers: tuple[Number, ...] = ()  # those that the rules declare, with no arguments

    @classmethod
    def of(
        cls,
        table: Table,
        concepts: Sequence[Concept] | None = None,
        target: str | None = None,
        head: Any = None,
    ) -> "Layout":
        first_rows = next(table.chunks(64))
        last_layer = None if head is None else Head.of(head)
        concepts = tuple(table.concepts() if concepts is None else concepts)
        if not concepts and last_layer is not None:
            classes = tuple(range(max(len(last_layer.weight), 2)))
            concepts = (Concept(target or "class", classes),)
        width = first_rows.features().shape[1] if "features" in table else None
        predicted = [c for c in concepts if first_rows.output(c, missing=True).kind != "values"]
        # With a head, the classifier that it gives may have no column of its own.
        chosen = _choose_target(concepts, target, () if last_layer else predicted)
        head = last_layer and _checked_head(last_layer, chosen, width)
        return cls(concepts, tuple(predicted), chosen, width, head)

    def read(
        self,
        table: Table,
        needs: Needs,
        *,
        domains: Sequence[Domain] | None = None,
        numbers: Iterable[Number] = (),
        scores: Iterable[str] = (),
        missing: bool = False,
    ) -> Evidence:
        """Check what `needs` names, and the columns `<name>_score`.

        Rules read every concept, their `numbers` and the masks of their `domains`: give those two
        if there are rules.
        """
        if domains is None and Needs.OBSERVED in needs:
            numbers = self.plain_numbers
        features = self._features(table) if Needs.FEATURES in needs else None
        concepts = self._needed_concepts(table, needs) if domains is None else self.concepts
        if domains is None:
            domains = [domain for concept in concepts for domain in concept.domains]
        from_head = not missing and self._only_from_head(table) and self.target in concepts
        stored = [concept for concept in concepts if not from_head or concept != self.target]
        evidence = Evidence.read(table, stored, domains, missing, numbers)
        if from_head:
            outputs = evidence.outputs | self._head_output(table)
            evidence.outputs = {concept.name: outputs[concept.name] for concept in concepts}
        self._check_kinds(evidence, needs)
        evidence.features = features
        evidence.scores = {name: table.score(name).detach() for name in scores}
        if Needs.LABELS in needs and self.target and self.has_classes:
            evidence.labels = _true_classes(table, self.target)
        if Needs.TABLE in needs:
            evidence.table = table
        return evidence

    def target_kind(self, table: Table) -> str | None:
        """How the target arrives: as "logits", "probs" or "values"; None if it does not."""
        if self.target and table.has(self.target):
            return next(table.chunks(64)).output(self.target, missing=True).kind
        return "logits" if self._only_from_head(table) else None

    def head_on(self, device: torch.device) -> tuple[Tensor, Tensor]:
        if self.head is None:
            raise SettingError("this detector needs the classifier's last layer: pass a head")
        weight, bias = self.head
        return weight.to(device), bias.to(device)

    def _needed_concepts(self, table: Table, needs: Needs) -> Sequence[Concept]:
        needed: list[Concept | None] = []
        if needs & (Needs.CONFIDENCE | Needs.LOGITS):
            needed.append(self.target)
        elif Needs.CLASS in needs and self.target and self.has_classes:
            needed += [self.target] if table.has(self.target) or self._only_from_head(table) else []
        if Needs.PREDICTED in needs:
            needed += self.predicted
        if Needs.PLAIN in needs:
            needed += self.plain
        if Needs.OBSERVED in needs:
            needed += self.observed
        names = {concept.name for concept in needed if concept}
        return [concept for concept in self.concepts if concept.name in names]

    def _features(self, table: Table) -> Tensor:
        features = table.features()
        if features.shape[1] != self.width:
            raise DataError(
                f"'features' has {features.shape[1]} columns, but the fit had {self.width}"
            )
        return features

    def _only_from_head(self, table: Table) -> bool:
        """Whether the target has no column, and the head can give its logits."""
        if self.head is None or self.target is None:
            return False
        return not table.has(self.target) and "features" in table

    def _head_output(self, table: Table) -> dict[str, Output]:
        assert self.target is not None
        weight, bias = self.head_on(table.device)
        logits = linear(self._features(table).detach().float(), weight).add_(bias)
        if self.target.boolean:
            logits = logits[:, 1] - logits[:, 0]
        return {self.target.name: Output(self.target, "logits", logits)}

    def _check_kinds(self, evidence: Evidence, needs: Needs) -> None:
        for concept in self._with_confidence(needs):
            output = evidence.outputs[concept.name]
            if output.kind == "logits":
                continue
            if output.kind == "probs" and Needs.LOGITS in needs and concept == self.target:
                raise DataError(
                    f"this detector needs '{concept.name}_logits', whose size probabilities "
                    "have lost; 'msp' and 'entropy' work on probabilities"
                )
            if output.kind == "values" and (output.missing is None or not output.missing.all()):
                raise DataError(
                    f"this detector needs '{concept.name}_logits' or '{concept.name}_probs'; "
                    "observed values carry no confidence"
                )

    def _with_confidence(self, needs: Needs) -> list[Concept]:
        """The concepts that have to come as logits or probabilities."""
        found = []
        if Needs.LOGITS in needs or Needs.CONFIDENCE in needs:
            found.append(self._required_target())
        for need, concepts in (Needs.PREDICTED, self.predicted), (Needs.PLAIN, self.plain):
            if need not in needs:
                continue
            if not concepts:
                raise DataError("this detector needs a concept with a '_logits' or '_probs' column")
            found += concepts
        return found

    def _required_target(self) -> Concept:
        if self.target is not None:
            return self.target
        if not self.concepts:
            raise DataError("this detector needs logits, such as a column 'class_logits'")
        candidates = _target_candidates(self.concepts, self.predicted)
        tied = listing((concept.name for concept in candidates), most=4)
        raise SettingError(
            f"{tied} tie for the most values: name one as the target, "
            "or use the base 'ensemble', which reads them all"
        )

    @property
    def has_classes(self) -> bool:
        """Whether each row has one class: the value of a target without arguments."""
        return self.target is not None and not self.target.domains

    @cached_property
    def plain(self) -> list[Concept]:
        """The predicted concepts without arguments. The order of objects may mean nothing."""
        return [concept for concept in self.predicted if not concept.domains]

    @cached_property
    def observed(self) -> list[Concept]:
        """The concepts without arguments that come as values."""
        return [each for each in self.concepts if not each.domains and each not in self.predicted]

    @cached_property
    def chunk_rows(self) -> int:
        """Rows to score at a time: enough to share the overhead, few enough to stay in cache."""
        outputs = sum(math.prod(c.shape) * len(c.values) for c in self.concepts)
        cells = outputs + len(self.spreads) / 4 + (self.width or 0)  # an interval takes a byte
        return rows_at_once(cells + 16, SMALL, at_least=512)

    def state(self) -> dict[str, Any]:
        return {
            "concepts": [_concept_state(concept) for concept in self.concepts],
            "predicted": [self.concepts.index(concept) for concept in self.predicted],
            "target": self.target and self.concepts.index(self.target),
            "width": self.width,
            "head": self.head and list(self.head),
            "spreads": list(self.spreads.items()),
            "numbers": [[number.name, number.given] for number in self.plain_numbers],
        }

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> "Layout":
        concepts = _concepts_from(state["concepts"])
        target = None if state["target"] is None else concepts[state["target"]]
        predicted = tuple(concepts[index] for index in state["predicted"])
        head = state["head"] and tuple(state["head"])
        spreads = {name: float(spread) for name, spread in state["spreads"]}
        numbers = tuple(Number(str(name), given=given is True) for name, given in state["numbers"])
        return cls(concepts, predicted, target, state["width"], head, spreads, numbers)


def _concept_state(concept: Concept) -> dict[str, Any]:
    return {
        "name": concept.name,
        "values": list(concept.values),
        "domains": [[domain.name, list(domain.objects)] for domain in concept.domains],
        "given": concept.given,
        "open": concept.open,
        "flags": concept.flags and concept.flags.name,
    }


def _concepts_from(states: list[dict[str, Any]]) -> tuple[Concept, ...]:
    flags = {
        name: Domain(name, tuple(state["name"] for state in states if state["flags"] == name))
        for name in {state["flags"] for state in states} - {None}
    }
    return tuple(
        Concept(
            str(state["name"]),
            tuple(state["values"]),
            tuple(Domain(name, tuple(objects)) for name, objects in state["domains"]),
            given=state["given"] is True,
            open=state["open"] is True and OTHER in state["values"],
            flags=flags.get(state["flags"]),
        )
        for state in states
    )


def _true_classes(table: Table, target: Concept) -> Tensor | None:
    """None if the labels are words and the outputs only numbered, for then nothing pairs them."""
    try:
        return table.labels(target)
    except DataError:
        are_words = isinstance(table.get(f"{target.name}_labels"), np.ndarray)
        if are_words and target.values == tuple(range(len(target.values))):
            return None
        raise


def _with_most_values(concepts: Sequence[Concept]) -> list[Concept]:
    modelled = [concept for concept in concepts if not concept.given]
    most = max((len(concept.values) for concept in modelled), default=0)
    return [concept for concept in modelled if len(concept.values) == most]


def _target_candidates(concepts: Sequence[Concept], predicted: Sequence[Concept]) -> list[Concept]:
    """Those with the most values: of the classifiers, which bases read best, or else of all."""
    classifiers = [concept for concept in predicted if not concept.boolean]
    return _with_most_values(classifiers) or _with_most_values(concepts)


def _choose_target(
    concepts: Sequence[Concept], name: str | None, predicted: Sequence[Concept]
) -> Concept | None:
    if name is None:
        candidates = _target_candidates(concepts, predicted)
        return candidates[0] if len(candidates) == 1 else None
    by_name = {concept.name: concept for concept in concepts}
    check_choice("target", str(name).casefold(), by_name)
    return by_name[name.casefold()]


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
